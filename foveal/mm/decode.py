"""Decodes image files. Run as a module, it does so in a process that is allowed to crash."""

import io
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from foveal import child
from foveal.errors import RequestError
from foveal.mm import formats
from foveal.mm.colour import as_seen

# Resizing takes memory by the longest side, however few the pixels.
_MAX_SIDE = 500_000


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """The first frame as a person sees it."""
    kind = formats.identify(data)
    if kind == "HEIF":
        import pi_heif

        pi_heif.register_heif_opener()
    # Pillow's own reader makes noise of 16-bit colour that is stored a channel at a time.
    TiffImagePlugin.READ_LIBTIFF = True
    picture = _try_to_decode(data, kind, max_pixels)
    if picture is None and (plainer := formats.without_metadata(data, kind)) != data:
        picture = _try_to_decode(plainer, kind, max_pixels)
    if picture is None:
        raise RequestError(
            f"the {kind} file is truncated or damaged, or of a kind that cannot be read. "
            "Send the whole file, or save it again.",
            code="invalid_image",
        )
    return picture


def check_size(picture: Image.Image, max_pixels: int) -> None:
    width, height = picture.size
    if width * height > max_pixels:
        limit = f"{max_pixels:,} pixels (--max-image-pixels)"
    elif max(width, height) > _MAX_SIDE:
        limit = f"{_MAX_SIDE:,} pixels on a side"
    elif not width * height:
        raise RequestError("the image is empty (0 pixels). Send a picture.", code="invalid_image")
    else:
        return
    raise RequestError(
        f"the image is {width}x{height}; the limit is {limit}. Send a smaller one.",
        code="image_too_large",
    )


def _try_to_decode(data: bytes, kind: str, max_pixels: int) -> Image.Image | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # of metadata that Pillow passes over
            picture = Image.open(io.BytesIO(data), formats=[kind])
            check_size(picture, max_pixels)
            if kind == "TIFF":
                picture.tile = [_in_native_order(tile) for tile in picture.tile]
            return as_seen(picture)
    except RequestError:
        raise
    except Exception:  # plug-ins raise anything from SyntaxError to struct.error
        return None


def _in_native_order(tile: Any) -> Any:
    """libtiff has already swapped a big-endian file's bytes, and Pillow would do so again."""
    layout, *rest = tile.args
    return tile._replace(args=(re.sub(r"(16|32)B([FS])$", r"\1N\2", layout), *rest))


def main() -> None:
    parent = child.connect()
    Image.MAX_IMAGE_PIXELS = None  # check_size does this, by the user's limit
    with suppress(EOFError):
        while True:
            try:
                parent.send(np.array(decode(*parent.receive())))
            except RequestError as error:
                parent.send(error)


if __name__ == "__main__":
    main()
