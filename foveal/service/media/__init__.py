"""Turns the files of a chat into tiles, with a loader for each kind of media."""
