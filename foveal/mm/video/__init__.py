"""Reads the frames of a video by their time, in child processes."""
