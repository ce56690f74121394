"""Fits the frames of a video that changes its size."""

from PIL import Image


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Brings a frame to its video's size. One of another shape gets black bars, as in a player."""
    if image.size == size:
        return image
    width, height = size
    scale = min(width / image.width, height / image.height)
    inner_width = max(1, round(scale * image.width))
    inner_height = max(1, round(scale * image.height))
    canvas = Image.new("RGB", size)
    corner = ((width - inner_width) // 2, (height - inner_height) // 2)
    canvas.paste(image.resize((inner_width, inner_height)), corner)
    return canvas
