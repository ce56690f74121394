"""Decodes JPEG XL with the libjxl that imagecodecs brings, which itself hides a file's colours.

The structures and numbers are those of libjxl's decode.h, and have been stable since 0.9.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_double, c_float, c_int, c_size_t, c_uint8, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

_SUCCESS = 0
_NEED_IMAGE_OUT_BUFFER = 5
_BASIC_INFO = 0x40
_COLOR_ENCODING = 0x100
_FULL_IMAGE = 0x1000
_ORIGINAL_PROFILE = 0
_PROFILE_OF_PIXELS = 1
_UINT8 = 2
_UINT16 = 3
_GREY = 1
_D65 = 1
_SRGB_PRIMARIES = 1
_SRGB_TRANSFER = 13
_LINEAR_TRANSFER = 8


class _BasicInfo(ctypes.Structure):
    _fields_ = (
        ("have_container", c_int),
        ("xsize", c_uint32),
        ("ysize", c_uint32),
        ("bits_per_sample", c_uint32),
        ("exponent_bits_per_sample", c_uint32),
        ("intensity_target", c_float),
        ("min_nits", c_float),
        ("relative_to_max_display", c_int),
        ("linear_below", c_float),
        ("uses_original_profile", c_int),
        ("have_preview", c_int),
        ("have_animation", c_int),
        ("orientation", c_int),
        ("num_color_channels", c_uint32),
        ("num_extra_channels", c_uint32),
        ("alpha_bits", c_uint32),
        ("rest", c_uint8 * 140),
    )


class ColorEncoding(ctypes.Structure):
    _fields_ = (
        ("color_space", c_int),
        ("white_point", c_int),
        ("white_point_xy", c_double * 2),
        ("primaries", c_int),
        ("primaries_xy", c_double * 6),
        ("transfer_function", c_int),
        ("gamma", c_double),
        ("rendering_intent", c_int),
    )


class PixelFormat(ctypes.Structure):
    _fields_ = (
        ("num_channels", c_uint32),
        ("data_type", c_int),
        ("endianness", c_int),
        ("align", c_size_t),
    )


@dataclass(frozen=True)
class Header:
    """What `decode` returns for a file."""

    size: tuple[int, int]  # upright
    num_colours: int  # 1 or 3
    has_alpha: bool
    profile: bytes  # ICC
    primaries: int  # this and the next are libjxl's code points, or 0 if only ICC states them
    transfer: int

    @property
    def is_linear(self) -> bool:
        return self.transfer == _LINEAR_TRANSFER


@cache
def library() -> ctypes.CDLL:
    from imagecodecs import _jpegxl

    libjxl = ctypes.CDLL(_jpegxl.__file__)  # whose symbols include those of what it links to
    libjxl.JxlDecoderCreate.restype = c_void_p
    return libjxl


def read_header(data: bytes) -> Header:
    with _open(data) as decoder:
        return _read_header(decoder)


def decode(data: bytes, is_16_bit: bool) -> NDArray[np.uint8 | np.uint16]:
    """Returns the first frame, upright, as [height, width, channels]."""
    libjxl = library()
    with _open(data) as decoder:
        header = _read_header(decoder)
        width, height = header.size
        num_channels = header.num_colours + (1 if header.has_alpha else 0)
        samples = np.empty((height, width, num_channels), np.uint16 if is_16_bit else np.uint8)
        layout = PixelFormat(num_channels=num_channels, data_type=_UINT16 if is_16_bit else _UINT8)
        _check(libjxl.JxlDecoderProcessInput(decoder), _NEED_IMAGE_OUT_BUFFER)
        address = c_void_p(samples.ctypes.data)
        size = c_size_t(samples.nbytes)
        _check(libjxl.JxlDecoderSetImageOutBuffer(decoder, byref(layout), address, size))
        _check(libjxl.JxlDecoderProcessInput(decoder), _FULL_IMAGE)
    return samples


@contextmanager
def _open(data: bytes) -> Iterator[c_void_p]:
    libjxl = library()
    decoder = c_void_p(libjxl.JxlDecoderCreate(None))
    if not decoder:
        raise MemoryError
    try:
        events = _BASIC_INFO | _COLOR_ENCODING | _FULL_IMAGE
        _check(libjxl.JxlDecoderSubscribeEvents(decoder, events))
        _check(libjxl.JxlDecoderSetUnpremultiplyAlpha(decoder, 1))
        _check(libjxl.JxlDecoderSetInput(decoder, data, c_size_t(len(data))))
        libjxl.JxlDecoderCloseInput(decoder)
        yield decoder
    finally:
        libjxl.JxlDecoderDestroy(decoder)


def _read_header(decoder: c_void_p) -> Header:
    libjxl = library()
    info = _BasicInfo()
    _check(libjxl.JxlDecoderProcessInput(decoder), _BASIC_INFO)
    _check(libjxl.JxlDecoderGetBasicInfo(decoder, byref(info)))
    _check(libjxl.JxlDecoderProcessInput(decoder), _COLOR_ENCODING)

    # A lossy file holds absolute colours, so the decoder can give sRGB. Unasked, it would give
    # linear light in place of an ICC profile's colours, which 8 bits are too coarse for.
    if not info.uses_original_profile and not _encoding(decoder, _ORIGINAL_PROFILE):
        srgb = ColorEncoding(
            color_space=_GREY if info.num_color_channels == 1 else 0,
            white_point=_D65,
            primaries=_SRGB_PRIMARIES,
            transfer_function=_SRGB_TRANSFER,
        )
        _check(libjxl.JxlDecoderSetPreferredColorProfile(decoder, byref(srgb)))

    encoding = _encoding(decoder, _PROFILE_OF_PIXELS) or ColorEncoding()
    return Header(
        size=(info.xsize, info.ysize),
        num_colours=info.num_color_channels,
        has_alpha=info.alpha_bits > 0,
        profile=_profile(decoder),
        primaries=encoding.primaries,
        transfer=encoding.transfer_function,
    )


def _encoding(decoder: c_void_p, target: int) -> ColorEncoding | None:
    """Returns the colours as code points, unless only an ICC profile states them."""
    encoding = ColorEncoding()
    status = library().JxlDecoderGetColorAsEncodedProfile(decoder, target, byref(encoding))
    return encoding if status == _SUCCESS else None


def _profile(decoder: c_void_p) -> bytes:
    """Returns the pixels' ICC profile. libjxl makes one up from code points."""
    libjxl = library()
    size = c_size_t()
    if libjxl.JxlDecoderGetICCProfileSize(decoder, _PROFILE_OF_PIXELS, byref(size)) != _SUCCESS:
        return b""
    profile = ctypes.create_string_buffer(size.value)
    _check(libjxl.JxlDecoderGetColorAsICCProfile(decoder, _PROFILE_OF_PIXELS, profile, size))
    return profile.raw


def _check(status: int, expected: int = _SUCCESS) -> None:
    if status != expected:
        raise OSError(f"libjxl's decoder gave status {status}, not {expected}")
