"""Turns a request's constraints and tools into a checked llguidance grammar, for any model."""
