"""Reads every format but PDF, with Pillow. A huge photo is read at a reduced size."""

import io
import math
import mmap
import re
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from PIL import Image, TiffImagePlugin
from PIL.ImageFile import ImageFile

from foveal.errors import RequestError, is_out_of_memory
from foveal.mm import formats, hdr, jpeg_xl, tiff
from foveal.mm.colour import as_seen, with_square_pixels

Result = TypeVar("Result")

# Resizing takes memory in proportion to the longest side, however few pixels there are.
_MAX_SIDE = 500_000
_MAX_EXACT_PIXELS = 2**25  # an image up to this size is never reduced


class ImageReader:
    """Reads one file's pages. Only a TIFF has more than one."""

    def __init__(self, data: bytes, kind: str, max_pixels: int) -> None:
        self._data = data
        self._kind = kind
        self._max_pixels = max_pixels
        # What the last page to be measured needs. libwebp allocates before it tells the size.
        self._working_bytes = 2**30 if kind == "WEBP" else 0
        if kind == "HEIF":
            import pi_heif

            pi_heif.register_heif_opener()
        jpeg_xl.register()
        # Pillow's own reader garbles 16-bit colour that is stored one channel at a time.
        TiffImagePlugin.READ_LIBTIFF = True

    def count_pages(self) -> int:
        return self._attempt(lambda: len(self._frames))

    def measure(self, page: int, min_side: int | None) -> tuple[int, int]:
        """Returns the bytes that `read` works in, and the pixels that it returns, from headers."""
        return self._attempt(lambda: self._measure(self._seek(page), min_side))

    def read(self, page: int, min_side: int | None) -> Image.Image:
        """Returns a page as a person sees it. A huge one may be reduced as far as `min_side`."""
        return self._attempt(lambda: self._read(self._seek(page), min_side))

    @cached_property
    def _image(self) -> ImageFile:
        return Image.open(io.BytesIO(self._data), formats=[self._kind])

    @cached_property
    def _frames(self) -> list[int]:
        """The frames that are pages."""
        return tiff.find_pages(self._data) if self._kind == "TIFF" else [0]

    def _seek(self, page: int) -> ImageFile:
        if self._kind == "TIFF":
            self._image.seek(self._frames[page - 1])
        check_size(with_square_pixels(self._image), self._max_pixels)
        return self._image

    def _measure(self, image: ImageFile, min_side: int | None) -> tuple[int, int]:
        num_stored = math.prod(with_square_pixels(image))
        num_pixels = num_stored // _reduction(image.size, min_side) ** 2
        if self._kind == "JPEG":
            self._working_bytes = 8 * num_pixels
            if "progressive" in image.info:  # it keeps all of its coefficients
                self._working_bytes += 6 * num_stored
        else:
            is_plain = image.mode in ("1", "L", "RGB") and not image.has_transparency_data
            is_direct = self._kind in ("PNG", "BMP", "TIFF")  # others have buffers of their own
            self._working_bytes = num_stored * (8 if is_plain and is_direct else 20)
        return self._working_bytes, num_pixels

    def _read(self, image: ImageFile, min_side: int | None) -> Image.Image:
        self._measure(image, min_side)
        width = image.width
        factor = _reduction(image.size, min_side)
        if self._kind == "JPEG" and factor > 1:  # libjpeg reduces as it decodes
            image.draft(None, (width // factor, image.height // factor))
        if self._kind == "TIFF":
            _use_native_order(image)
        remaining_factor = factor * image.width // width
        return as_seen(image, remaining_factor, hdr.find_code_points(image, self._data))

    def _attempt(self, work: Callable[[], Result]) -> Result:
        """Runs the work, and again without the file's metadata if that fails."""
        try:
            with warnings.catch_warnings(action="ignore"):  # Pillow warns of metadata that it skips
                return work()
        except RequestError:
            raise
        except Exception as error:  # plug-ins raise anything from SyntaxError to struct.error
            if is_out_of_memory(error):
                raise
        vars(self).pop("_image", None)
        # Some libraries report a failed allocation as a broken file. This raises if it was one.
        mmap.mmap(-1, self._working_bytes + 1, mmap.MAP_PRIVATE).close()
        stripped = formats.without_metadata(self._data, self._kind)
        if stripped == self._data:
            raise RequestError(
                f"the {self._kind} file is truncated or damaged, or of a kind that cannot be read. "
                "Send the whole file, or save it again.",
                code="invalid_image",
            )
        self._data = stripped
        return self._attempt(work)


def check_size(size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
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


def _reduction(size: tuple[int, int], min_side: int | None) -> int:
    """Returns the factor to reduce by. It divides both sides, so the shape and the tokens stay."""
    if not min_side or size[0] * size[1] <= _MAX_EXACT_PIXELS:
        return 1
    for factor in (8, 4, 2):
        if all(side % factor == 0 and side >= factor * min_side for side in size):
            return factor
    return 1


def _use_native_order(image: ImageFile) -> None:
    """Marks a TIFF as native-endian. libtiff has swapped its bytes, and Pillow would swap again."""
    for index, tile in enumerate(image.tile):
        assert isinstance(tile.args, tuple)
        layout = re.sub(r"(16|32)B([FS])$", r"\1N\2", tile.args[0])
        image.tile[index] = tile._replace(args=(layout, *tile.args[1:]))
