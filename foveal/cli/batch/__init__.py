"""Asks one question about many pictures and pages, and keeps the answers."""
