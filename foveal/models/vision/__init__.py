"""The vision encoder: transformers' own towers, run on foveal's kernels."""
