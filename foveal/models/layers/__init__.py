"""The layers of the native decoder."""
