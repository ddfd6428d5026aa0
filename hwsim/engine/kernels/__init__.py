"""The numba kernels of the output stage and of the units beside the array."""
