"""Chooses each step's work and assigns the caches' blocks. It imports no torch."""
