"""Shared infrastructure: JIT compilation, threads, random numbers, arrays and CuPy access."""
