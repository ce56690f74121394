"""The staged proof of the CUDA path. `__main__` says how to run it."""
