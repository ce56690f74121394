"""Converts an image to what a person would see: upright, unsquashed, opaque, in 8-bit sRGB."""

import io
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

from foveal.mm import hdr
from foveal.mm.background import choose_background

_MAX_STRETCH = 4.5
_ORIENTATIONS = {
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


def as_seen(
    image: Image.Image, reduce_by: int = 1, code_points: tuple[int, int] = (0, 0)
) -> Image.Image:
    """Returns the current frame as RGB. That may be `image` itself, which is never modified."""
    stored_as = next((str(tile.args) for tile in getattr(image, "tile", ())), "")
    image.load()
    orientation = _find_orientation(image)
    primaries, transfer = code_points
    profile = None if hdr.is_hdr(transfer) else image.info.get("icc_profile")
    stretch = [new / old for new, old in zip(with_square_pixels(image), image.size, strict=True)]
    if stored_as in _KEY_TO_8_BITS and "transparency" in image.info:
        key = _KEY_TO_8_BITS[stored_as](image.info["transparency"])
        image = image.copy()
        image.info["transparency"] = key
    if image.mode == "F" or image.mode.startswith("I") or _is_signed(image):
        image = _grey_to_8_bits(image)

    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert("LA" if is_grey else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if is_grey else "RGB")
    elif reduce_by > 1 and image.mode in ("RGB", "CMYK", "L"):  # so that no whole copy is made
        image = image.reduce(reduce_by)
        reduce_by = 1
    image = hdr.to_srgb(_to_srgb(image, profile), primaries, transfer)
    if alpha:
        background = Image.new("RGB", image.size, choose_background(image, alpha))
        image = Image.composite(image, background, alpha)
    if reduce_by > 1:
        image = image.reduce(reduce_by)
    if stretch != [1, 1]:
        image = image.resize((round(image.width * stretch[0]), round(image.height * stretch[1])))
    return image if orientation is None else image.transpose(orientation)


def with_square_pixels(image: Image.Image) -> tuple[int, int]:
    """Returns the size with the coarser axis stretched, where the file's two resolutions differ.

    Other formats than TIFF are believed only about a large difference, as they often carry junk.
    """
    info = image.info
    resolution = info.get("dpi") or info.get("resolution") or info.get("aspect")
    try:
        across, down = map(float, resolution or info["jfif_density"])
        ratio = across / down
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return image.size
    min_stretch = 1.02 if image.format == "TIFF" else 1.4
    if min_stretch < ratio <= _MAX_STRETCH:
        return image.width, round(image.height * ratio)
    if 1 / _MAX_STRETCH <= ratio < 1 / min_stretch:
        return round(image.width / ratio), image.height
    return image.size


def _find_orientation(image: Image.Image) -> Image.Transpose | None:
    try:
        return _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # broken EXIF fails in many ways, and none makes the pixels wrong
        return None


def _is_signed(image: Image.Image) -> bool:
    return bool(getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat) == (2,))


def _grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scales grey samples to 8 bits. Pillow would clip them at 255, turning 16-bit images white."""
    samples = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if tags and image.mode in ("L", "I"):  # Pillow ignores whether the file's samples are signed
        kind = "i" if _is_signed(image) else "u"
        samples = samples.view(f"{kind}{samples.itemsize}")
    if image.mode.startswith("I;16"):
        low = 0.0
        high = 4095.0 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535.0
    else:
        low, high = _guess_range(samples)
    levels = np.nan_to_num(samples.astype(np.float32)).clip(low, high)
    levels = (levels - low) * (255 / (high - low))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        levels = 255 - levels
    grey = Image.fromarray(levels.round().astype(np.uint8))
    key = image.info.get("transparency")
    if key is not None:
        grey.putalpha(Image.fromarray(samples != key))
    return grey


def _guess_range(samples: NDArray[np.number]) -> tuple[float, float]:
    """Returns the first common range that the samples fill, or else their own. Files state none."""
    finite = samples[np.isfinite(samples)]
    if not finite.size:
        return 0.0, 1.0
    low = float(finite.min())
    high = float(finite.max())
    for top in (1.0, 255.0, 65535.0):
        # Resampling overshoots a little. A range far too wide would show the image black.
        if low >= -0.1 * top and top / 16 <= high <= 1.1 * top:
            return 0.0, top
    return (low, high) if high > low else (low, low + 1)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if profile:
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            transform = ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), image.mode, "RGB"
            )
        except (ImageCms.PyCMSError, OSError, TypeError):
            pass  # a viewer also ignores a broken profile
        else:
            if _matters(image.mode, source, transform):
                return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _matters(
    mode: str, source: ImageCms.ImageCmsProfile, transform: ImageCms.ImageCmsTransform
) -> bool:
    """Says whether applying a profile would bring the image nearer to what was meant."""
    if mode == "L":
        # Editors tag grey images with a printer's dot gain by default, which describes ink only.
        return source.profile.device_class != "prtr"
    if mode == "CMYK":
        return True
    # Most RGB profiles are sRGB under some name, and applying them would only add rounding.
    colours = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
    moved = np.asarray(transform.apply(Image.fromarray(colours)), np.int16)
    return bool(np.abs(moved - colours).max() > 1)
