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

# Resizing takes memory in proportion to the longest side, however few pixels there are.
_MAX_SIDE = 500_000
_SUBFILE_TYPE = 254


def decode(data: bytes, max_pixels: int, page: int | None = None) -> Image.Image:
    """Returns the first frame, or a document's `page`, as a person sees it."""
    kind = formats.identify(data, is_document=page is not None)
    if page and kind == "PDF":
        return pdf.draw_page(data, page, max_pixels)
    if kind == "HEIF":
        import pi_heif

        pi_heif.register_heif_opener()
    # Pillow's own reader garbles 16-bit colour that is stored one channel at a time.
    TiffImagePlugin.READ_LIBTIFF = True
    image = _try_to_decode(data, kind, max_pixels, page or 1)
    if image is None and (plainer := formats.without_metadata(data, kind)) != data:
        image = _try_to_decode(plainer, kind, max_pixels, 1)
    if image is None:
        raise _damaged(kind)
    return image


def count_pages(data: bytes, kind: str) -> int:
    if kind == "PDF":
        return pdf.count_pages(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            return len(_page_frames(Image.open(io.BytesIO(data), formats=[kind])))
    except Exception:
        raise _damaged(kind) from None


def check_size(image: Image.Image, max_pixels: int) -> None:
    width, height = image.size
    if width * height > max_pixels:
        limit = f"{max_pixels:,} pixels (--max-image-pixels)"
    elif max(width, height) > _MAX_SIDE:
        limit = f"{_MAX_SIDE:,} pixels on a side"
    elif not width * height:
        raise RequestError("the image is empty (0 pixels). Send an image.", code="invalid_image")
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
    """Lists the frames that are pages, without the thumbnails and masks that scanners add."""
    frames = enumerate(ImageSequence.Iterator(tiff))
    return [i for i, _ in frames if i == 0 or not tiff.tag_v2.get(_SUBFILE_TYPE, 0) & 0b101]


def _try_to_decode(data: bytes, kind: str, max_pixels: int, page: int) -> Image.Image | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of metadata that it ignores
            image = Image.open(io.BytesIO(data), formats=[kind])
            if page > 1:
                image.seek(_page_frames(image)[page - 1])
            check_size(image, max_pixels)
            if kind == "TIFF":
                image.tile = [_in_native_order(tile) for tile in image.tile]
            return as_seen(image)
    except RequestError:
        raise
    except Exception:  # plug-ins raise anything from SyntaxError to struct.error
        return None


def _in_native_order(tile: Any) -> Any:
    """Marks a tile as native-endian. libtiff has swapped its bytes, and Pillow would swap again."""
    layout, *rest = tile.args
    return tile._replace(args=(re.sub(r"(16|32)B([FS])$", r"\1N\2", layout), *rest))


def _answer(task: str, *args: Any) -> Any:
    return count_pages(*args) if task == "count" else np.array(decode(*args))


if __name__ == "__main__":
    Image.MAX_IMAGE_PIXELS = None  # check_size applies the user's limit instead
    process.serve(_answer)
