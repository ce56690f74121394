"""Lets Pillow open JPEG XL, with its colour profile. Opening reads the header alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from foveal.errors import RequestError
from foveal.mm import libjxl

_TO_H273_PRIMARIES = {11: 12}  # libjxl has one number for P3, whatever its white
_ICC_COLOUR_SPACE = slice(16, 20)


class JpegXlImage(ImageFile.ImageFile):
    format = "JXL"

    def _open(self) -> None:
        assert self.fp
        self._data = self.fp.read()
        self._header = libjxl.read_header(self._data)
        self._size = self._header.size
        self._mode = "RGBA"  # the most that it can turn out to be
        if self._header.profile[_ICC_COLOUR_SPACE] == b"CMYK":
            raise RequestError(
                "the JPEG XL file is in CMYK, whose black cannot be read. Save it in RGB.",
                code="invalid_image",
            )
        if self._header.profile and not self._header.is_linear:
            self.info["icc_profile"] = self._header.profile
        primaries = self._header.primaries
        self.info["nclx_profile"] = {
            "color_primaries": _TO_H273_PRIMARIES.get(primaries, primaries),
            "transfer_characteristics": self._header.transfer,
        }

    def load(self) -> Any:
        if self._data:
            samples = libjxl.decode(self._data, is_16_bit=self._header.is_linear)
            if self._header.is_linear:
                samples = _linear_to_srgb(samples, self._header)
            image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
            self.im = image.im
            self._mode = image.mode
            self._data = b""
        return Image.Image.load(self)


def register() -> None:
    Image.register_open("JXL", JpegXlImage)


def _linear_to_srgb(samples: NDArray[Any], header: libjxl.Header) -> NDArray[np.uint8]:
    """Applies the profile before 16 bits become 8, which are too coarse for linear shadows."""
    from imagecodecs import CMS, cms_profile, cms_transform

    colours = np.ascontiguousarray(samples[..., : header.num_colours])
    is_grey = header.num_colours == 1
    srgb: NDArray[np.uint8] = cms_transform(
        colours[..., 0] if is_grey else colours,
        header.profile,
        cms_profile("srgb"),
        colorspace="gray" if is_grey else "rgb",
        outcolorspace="rgb",
        outdtype=np.uint8,
        flags=CMS.FLAGS.NOOPTIMIZE if is_grey else 0,  # its shortcut for grey is coarse too
    )
    if not header.has_alpha:
        return srgb
    return np.dstack([srgb, (samples[..., -1] >> 8).astype(np.uint8)])
