"""Races `foveal convert` against Docling's own pipeline."""
