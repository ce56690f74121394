"""The generic backend: transformers' own model, with foveal's attention and linear layers."""
