"""Chooses the colour behind a transparent image: white, unless its content would vanish on that."""

import numpy as np
from PIL import Image, ImageFilter

_SIDE = 1024  # at which the image is judged
_LIGHT = 215
_DARK = 60


def choose_background(image: Image.Image, alpha: Image.Image) -> str:
    scale = min(1, _SIDE / max(image.size))
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    grey = np.asarray(image.resize(size, Image.Resampling.NEAREST).convert("L"))
    shape = alpha.resize(size, Image.Resampling.NEAREST)
    threshold = max(1, np.asarray(shape).max() // 2)
    is_shown = np.asarray(shape) >= threshold
    is_edge = is_shown & (np.asarray(shape.filter(ImageFilter.MinFilter(3))) < threshold)
    if not is_edge.any():
        return "white"
    edge = grey[is_edge]
    rows, columns = np.nonzero(is_shown)
    # A white sheet or window has one plain outline, and its content is inside. Lettering is all
    # outline.
    outline = 2 * (np.ptp(rows) + np.ptp(columns) + 2)
    is_lettering = (edge >= _LIGHT).sum() > max(1.1 * outline, 0.25 * len(edge))
    is_all_light = (grey[is_shown] >= _LIGHT).mean() > 0.999
    if not (is_lettering or is_all_light):
        return "white"
    return "grey" if (edge <= _DARK).mean() > 0.1 else "black"
