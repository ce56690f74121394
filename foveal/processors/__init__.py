"""Turns prompt text and images into a checked Prompt. Each model family has one file."""
