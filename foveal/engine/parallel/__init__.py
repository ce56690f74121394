"""Tensor parallelism. Rank 0 runs the engine, and every rank runs one shard of the model."""
