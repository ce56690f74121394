"""Fetches and decodes images and documents, for any model."""
