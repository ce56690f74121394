"""Turns prompt text and images into a checked Prompt. A family's preprocessing has one file."""
