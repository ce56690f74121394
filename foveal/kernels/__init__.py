"""Tensor functions, three ways: a torch reference, Numba for CPUs and Triton for CUDA."""
