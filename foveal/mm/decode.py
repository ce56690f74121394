"""Decodes image files. Run as a module, it does so in a process that is allowed to crash."""

import io
import re
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageSequence, TiffImagePlugin

from foveal.errors import RequestError
from foveal.mm import formats, pdf
from foveal.mm.colour import as_seen
from foveal.utils import process

# Resizing takes memory by the longest side, however few the pixels.
_MAX_SIDE = 500_000
_SUBFILE_TYPE = 254


def decode(data: bytes, max_pixels: int, page: int | None = None) -> Image.Image:
    """The first frame, or a document's `page`, as a person sees it."""
    kind = formats.identify(data, is_document=page is not None)
    if page and kind == "PDF":
        return pdf.draw_page(data, page, max_pixels)
    if kind == "HEIF":
        import pi_heif

        pi_heif.register_heif_opener()
    # Pillow's own reader makes noise of 16-bit colour that is stored a channel at a time.
    TiffImagePlugin.READ_LIBTIFF = True
    picture = _try_to_decode(data, kind, max_pixels, page or 1)
    if picture is None and (plainer := formats.without_metadata(data, kind)) != data:
        picture = _try_to_decode(plainer, kind, max_pixels, 1)
    if picture is None:
        raise _damaged(kind)
    return picture


def count_pages(data: bytes, kind: str) -> int:
    if kind == "PDF":
        return pdf.count_pages(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            return len(_page_frames(Image.open(io.BytesIO(data), formats=[kind])))
    except Exception:
        raise _damaged(kind) from None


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


def _damaged(kind: str) -> RequestError:
    return RequestError(
        f"the {kind} file is truncated or damaged, or of a kind that cannot be read. "
        "Send the whole file, or save it again.",
        code="invalid_image",
    )


def _page_frames(tiff: Any) -> list[int]:
    """Without the thumbnails and masks that scanners keep among the pages."""
    frames = enumerate(ImageSequence.Iterator(tiff))
    return [i for i, _ in frames if i == 0 or not tiff.tag_v2.get(_SUBFILE_TYPE, 0) & 0b101]


def _try_to_decode(data: bytes, kind: str, max_pixels: int, page: int) -> Image.Image | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # of metadata that Pillow passes over
            picture = Image.open(io.BytesIO(data), formats=[kind])
            if page > 1:
                picture.seek(_page_frames(picture)[page - 1])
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


def _answer(task: str, *args: Any) -> Any:
    return count_pages(*args) if task == "count" else np.array(decode(*args))


if __name__ == "__main__":
    Image.MAX_IMAGE_PIXELS = None  # check_size does this, by the user's limit
    process.serve(_answer)
