"""Brings HDR pixels, in PQ or HLG, to the sRGB that an ordinary screen would show."""

import re

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.floating]

# Code points of ITU-T H.273.
_PQ = 16
_HLG = 18
_TO_SRGB_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_CODE_POINT_PATTERNS = {"AVIF": rb"colrnclx\0(.)\0(.)", "PNG": rb"\0\0\0\x04cICP(.)(.)"}
_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)  # of each primary, in ITU-R BT.2100
_WHITE_NITS = 203  # a sheet of paper, in ITU-R BT.2408
_KNEE = 0.9  # above it, highlights are squeezed in
_STRIP_PIXELS = 1 << 20


def find_code_points(image: Image.Image, data: bytes) -> tuple[int, int]:
    """Returns the primaries and the transfer function that a file states, or zeros."""
    profile = image.info.get("nclx_profile")
    if profile:
        return profile["color_primaries"], profile["transfer_characteristics"]
    head = data[:65536]
    pattern = _CODE_POINT_PATTERNS.get(image.format or "")
    # Beside a gain map the image itself is ordinary, and the HDR one is what they make together.
    if not pattern or b"tmap" in head[:64]:
        return 0, 0
    found = re.search(pattern, head, re.DOTALL)
    return (found[1][0], found[2][0]) if found else (0, 0)


def is_hdr(transfer: int) -> bool:
    return transfer in (_PQ, _HLG)


def to_srgb(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Converts an RGB image. One with another transfer function is returned as it is."""
    if not is_hdr(transfer):
        return image
    levels = (np.arange(256) + 0.5) / 256  # the middle of the finer levels that each stands for
    light = (_from_pq(levels) if transfer == _PQ else _from_hlg(levels)).astype(np.float32)
    matrix = np.array(_TO_SRGB_PRIMARIES.get(primaries, np.eye(3)), np.float32)
    pixels = np.array(image)
    step = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, step):
        nits = light[pixels[top : top + step]]
        if transfer == _HLG:  # as on a screen of 1,000 nits
            nits *= 1000 * (nits @ _LUMINANCE)[..., None] ** 0.2
        pixels[top : top + step] = _encode((nits @ matrix.T / _WHITE_NITS).clip(0))
    return Image.fromarray(pixels)


def _from_pq(levels: Floats) -> Floats:
    root = levels ** (1 / 78.84375)
    ratio: Floats = (root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)
    return 10_000 * ratio ** (1 / 0.1593018)


def _from_hlg(levels: Floats) -> Floats:
    bright = (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(levels <= 0.5, levels**2 / 3, bright)


def _encode(linear: Floats) -> Floats:
    """Returns linear light as sRGB levels, with its highlights squeezed in."""
    peak = linear.max(-1, keepdims=True).clip(_KNEE)
    linear = linear * (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak
    encoded: Floats = np.where(
        linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055
    )
    return np.round(255 * encoded)
