"""The tensor operations, in three backends: a torch reference, Numba for CPUs, Triton for CUDA."""
