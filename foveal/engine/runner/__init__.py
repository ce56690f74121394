"""Executes a scheduled step on a device: the model, its caches, graphs and sampling."""
