"""Reads a checkpoint's tensors into transformers' model, leaving the quantised ones packed."""
