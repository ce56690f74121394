"""Makes a picture what a person would see: upright, on white, in 8-bit sRGB."""

import io
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow brings these PNG samples to 8 bits, but leaves the transparent colour as it was stored.
_KEY_TO_8_BITS: dict[str, Callable[[Any], Any]] = {
    "L;2": lambda key: key * 85 if key < 4 else key,
    "L;4": lambda key: key * 17 if key < 16 else key,
    "RGB;16B": lambda key: tuple(channel >> 8 for channel in key),
}


def as_seen(picture: Image.Image) -> Image.Image:
    """The current frame as RGB. It may be `picture` itself, whose pixels are never changed."""
    stored_as = next((str(tile.args) for tile in getattr(picture, "tile", ())), "")
    picture.load()
    turn, profile = _turn(picture), picture.info.get("icc_profile")
    if stored_as in _KEY_TO_8_BITS and "transparency" in picture.info:
        key = _KEY_TO_8_BITS[stored_as](picture.info["transparency"])
        picture = picture.copy()
        picture.info["transparency"] = key
    if picture.mode == "F" or picture.mode.startswith("I") or _is_signed(picture):
        picture = _grey_to_8_bits(picture)

    alpha = None
    if picture.has_transparency_data:
        is_grey = picture.mode in ("1", "L", "LA", "La")
        picture = picture.convert("LA" if is_grey else "RGBA")
        alpha, picture = picture.getchannel("A"), picture.convert(picture.mode[:-1])
    picture = _to_srgb(picture, profile)
    if alpha:
        picture = Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
    return picture if turn is None else picture.transpose(turn)


def _turn(picture: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken EXIF fails in many ways, and none makes the pixels wrong
        return None


def _is_signed(picture: Image.Image) -> bool:
    return bool(getattr(picture, "tag_v2", {}).get(ExifTags.Base.SampleFormat) == (2,))


def _grey_to_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit pictures white."""
    samples = np.asarray(picture)
    tags: Any = getattr(picture, "tag_v2", {})
    if tags and picture.mode in ("L", "I"):  # Pillow takes each as one type, whatever the file says
        samples = samples.view(f"{'i' if _is_signed(picture) else 'u'}{samples.itemsize}")
    if picture.mode.startswith("I;16"):
        low, high = 0.0, 4095.0 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535.0
    else:
        low, high = _guess_range(samples)
    levels = (np.nan_to_num(samples.astype(np.float32)).clip(low, high) - low) * (
        255 / (high - low)
    )
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        levels = 255 - levels
    grey = Image.fromarray(levels.round().astype(np.uint8))
    if (key := picture.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(samples != key))
    return grey


def _guess_range(samples: Any) -> tuple[float, float]:
    """Such samples state no range: take the first usual one that fits, or else their own."""
    finite = samples[np.isfinite(samples)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    for top in (1.0, 255.0, 65535.0):
        # Resampling overshoots a little. A range far too wide would show the picture black.
        if low >= -0.1 * top and top / 16 <= high <= 1.1 * top:
            return 0.0, top
    return (low, high) if high > low else (low, low + 1)


def _to_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if picture.mode not in ("RGB", "CMYK", "L"):
        picture = picture.convert("RGB")
    if profile:
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            transform = ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), picture.mode, "RGB"
            )
        except (ImageCms.PyCMSError, OSError, TypeError):
            pass  # a viewer, too, shows the plain numbers when the profile is broken
        else:
            if _matters(picture.mode, source, transform):
                return transform.apply(picture)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _matters(
    mode: str, source: ImageCms.ImageCmsProfile, transform: ImageCms.ImageCmsTransform
) -> bool:
    if mode == "L":
        # Editors tag grey with a press's dot gain by default, which says how ink would spread.
        return source.profile.device_class != "prtr"
    if mode == "CMYK":
        return True
    # Most RGB profiles are sRGB under some name, and applying them would only add rounding.
    colours = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
    moved = np.asarray(transform.apply(Image.fromarray(colours)), np.int16)
    return bool(np.abs(moved - colours).max() > 1)
