"""Embeds and scores: composes each input's prompt, runs the engine, and finishes its vectors."""
