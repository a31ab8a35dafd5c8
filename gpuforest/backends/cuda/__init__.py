"""The GPU backend: CuPy arrays and the kernels of gpuforest/kernels, one module per stage."""
