"""Checks requests, sends them to the engine, and turns its tokens into pieces of text."""
