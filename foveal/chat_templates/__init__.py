"""Renders messages as prompt text, with one placeholder for each image."""
