"""A JPEG XL looks like a PNG of the same samples and the same colours."""

import ctypes
import struct
import zlib
from ctypes import byref, c_size_t, c_uint32, c_void_p

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from foveal.errors import RequestError
from foveal.mm import libjxl
from foveal.mm.decode import decode
from tests.helpers import encoded

D65 = (0.3127, 0.329, 1)
P3 = (0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1)
WIDE = imagecodecs.cms_profile("rgb", whitepoint=D65, primaries=P3, gamma=1.8)
GREY = imagecodecs.cms_profile("gray", whitepoint=D65, gamma=1.4)
COLOURS = [(200, 60, 40), (60, 160, 70), (70, 80, 150), (20, 20, 20)]
PATCHES = np.array([COLOURS], np.uint8).repeat(32, axis=0).repeat(32, axis=1)


def jpeg_xl(samples, colours, is_lossless=True, orientation=1):
    """Encodes with an ICC profile or with code points, which imagecodecs cannot."""
    samples = np.ascontiguousarray(np.atleast_3d(samples))
    height, width, num_channels = samples.shape
    bits = 8 * samples.itemsize
    has_alpha = num_channels in (2, 4)
    lib = libjxl.library()
    lib.JxlEncoderCreate.restype = lib.JxlEncoderFrameSettingsCreate.restype = c_void_p
    encoder = c_void_p(lib.JxlEncoderCreate(None))
    info = (c_uint32 * 51)()  # JxlBasicInfo
    lib.JxlEncoderInitBasicInfo(info)
    info[1:4] = width, height, bits
    info[9] = is_lossless
    info[12:16] = orientation, num_channels - has_alpha, has_alpha, bits if has_alpha else 0
    assert lib.JxlEncoderSetBasicInfo(encoder, info) == 0
    if isinstance(colours, bytes):
        assert lib.JxlEncoderSetICCProfile(encoder, colours, c_size_t(len(colours))) == 0
    else:
        assert lib.JxlEncoderSetColorEncoding(encoder, byref(colours)) == 0
    settings = c_void_p(lib.JxlEncoderFrameSettingsCreate(encoder, None))
    lib.JxlEncoderSetFrameLossless(settings, is_lossless)
    layout = libjxl.PixelFormat(num_channels, 2 if bits == 8 else 3)
    data = samples.tobytes()
    assert lib.JxlEncoderAddImageFrame(settings, byref(layout), data, c_size_t(len(data))) == 0
    lib.JxlEncoderCloseInput(encoder)
    output = ctypes.create_string_buffer(1 << 16)
    room = c_size_t(len(output))
    cursor = c_void_p(ctypes.addressof(output))
    assert lib.JxlEncoderProcessOutput(encoder, byref(cursor), byref(room)) == 0
    lib.JxlEncoderDestroy(encoder)
    return output.raw[: len(output) - room.value]


def code_points(primaries=1, transfer=13, is_grey=False):
    return libjxl.ColorEncoding(
        color_space=is_grey,
        white_point=1,
        primaries=primaries,
        transfer_function=transfer,
        rendering_intent=1,
    )


def seen(data):
    """The middle of each patch."""
    return np.asarray(decode(data, 10**6), int)[16, 16::32]


def srgb_curve(light):
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("is_lossless", [True, False])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA"])
def test_an_icc_profile_is_applied(mode, is_lossless):
    image = Image.fromarray(PATCHES).convert(mode)
    profile = WIDE if "RGB" in mode else GREY
    expected = seen(encoded(image, icc_profile=profile))
    assert np.abs(expected - seen(encoded(image))).max() > 15
    data = jpeg_xl(np.asarray(image), profile, is_lossless)
    assert seen(data) == pytest.approx(expected, abs=0 if is_lossless else 4)


@pytest.mark.parametrize("is_lossless", [True, False])
def test_display_p3_is_brought_to_srgb(is_lossless):
    levels = np.array(COLOURS) / 255
    light = ((levels + 0.055) / 1.055) ** 2.4
    matrix = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
    expected = srgb_curve((light @ matrix.T).clip(0, 1))
    data = jpeg_xl(PATCHES, code_points(primaries=11), is_lossless)
    assert seen(data) == pytest.approx(expected, abs=2 if is_lossless else 5)


@pytest.mark.parametrize("num_channels", [1, 2, 3, 4])
def test_linear_light_keeps_its_shadows(num_channels):
    light = np.array([0.001, 0.005, 0.18, 0.9])
    samples = np.full((32, 128, num_channels), 65535, np.uint16)
    is_grey = num_channels < 3
    samples[..., : 1 if is_grey else 3] = (65535 * light).repeat(32)[:, None]
    data = jpeg_xl(samples, code_points(transfer=8, is_grey=is_grey))
    assert seen(data)[:, 1] == pytest.approx(srgb_curve(light), abs=1.5)


@pytest.mark.parametrize("is_lossless", [True, False])
@pytest.mark.parametrize(("primaries", "transfer"), [(9, 16), (9, 18), (12, 16)])
def test_hdr_is_brought_to_srgb(primaries, transfer, is_lossless):
    samples = PATCHES // 4 + 80
    png = encoded(Image.fromarray(samples))
    chunk = b"cICP" + bytes([primaries, transfer, 0, 1])
    png = png[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + png[33:]
    data = jpeg_xl(samples, code_points(min(primaries, 11), transfer), is_lossless)
    assert seen(data) == pytest.approx(seen(png), abs=0 if is_lossless else 8)


def test_a_turned_file_is_upright_and_a_cut_one_is_refused():
    data = jpeg_xl(PATCHES, code_points(), orientation=6)
    assert np.array_equal(decode(data, 10**6), np.rot90(PATCHES, -1))
    with pytest.raises(RequestError, match="truncated"):
        decode(data[:-8], 10**6)
