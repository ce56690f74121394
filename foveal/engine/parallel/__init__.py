"""Tensor parallelism. Rank 0 runs the engine, and has the others do their shares of each call."""
