"""Loads any OpenAI-compatible server, and says how it bore up. Needs no model library."""
