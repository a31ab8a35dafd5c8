"""The CPU backend: NumPy arrays and Numba loops, with one module per stage."""
