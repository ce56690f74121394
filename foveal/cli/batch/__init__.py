"""Asks one question about many images and pages, and keeps the answers."""
