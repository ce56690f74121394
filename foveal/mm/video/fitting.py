"""Fits the frames of a video that changes its size."""

from PIL import Image


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Brings a frame to its video's size. One of another shape gets black bars, as in a player."""
    if image.size == size:
        return image
    scale = min(size[0] / image.width, size[1] / image.height)
    inner_size = (max(1, round(scale * image.width)), max(1, round(scale * image.height)))
    canvas = Image.new("RGB", size)
    corner = ((size[0] - inner_size[0]) // 2, (size[1] - inner_size[1]) // 2)
    canvas.paste(image.resize(inner_size), corner)
    return canvas
