"""Converts a decoded frame to what a player shows: upright, unsquashed, opaque, in sRGB."""

import av
import numpy as np
from PIL import Image

from foveal.mm.colour import as_seen

_UNSPECIFIED = 2  # the code point of ITU-T H.273
_MAX_SD_SIDES = (576, 1279)  # the shorter and the longer
# By the signs of a, b, c and d in the display matrix, which takes (x, y) to (ax + cy, bx + dy).
_ORIENTATIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


def find_orientation(frame: av.VideoFrame) -> Image.Transpose | None:
    """Returns the one of the eight orientations that is nearest to the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(a) + abs(d) >= abs(b) + abs(c):
        return _ORIENTATIONS.get((np.sign(a), 0, 0, np.sign(d)))
    return _ORIENTATIONS.get((0, np.sign(b), np.sign(c), 0))


def to_image(frame: av.VideoFrame, width: int, orientation: Image.Transpose | None) -> Image.Image:
    """Returns the frame as RGB. `width` is the one at which its pixels are square."""
    has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
    pixels = frame.to_ndarray(
        format="rgba" if has_alpha else "rgb24",
        src_colorspace="ITU709" if _is_untagged_hd(frame) else None,
    )
    image = as_seen(Image.fromarray(pixels), code_points=(frame.color_primaries, frame.color_trc))
    if width != image.width:
        image = image.resize((width, image.height))
    return image if orientation is None else image.transpose(orientation)


def _is_untagged_hd(frame: av.VideoFrame) -> bool:
    """Says whether players would assume BT.709, where FFmpeg assumes BT.601."""
    shorter, longer = sorted((frame.width, frame.height))
    is_hd = shorter > _MAX_SD_SIDES[0] or longer > _MAX_SD_SIDES[1]
    return is_hd and frame.colorspace == _UNSPECIFIED and not frame.format.is_rgb
