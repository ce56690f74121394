"""Reads a checkpoint's tensors into a WeightStore, leaving the quantised ones packed."""
