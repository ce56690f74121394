import io
import random
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from foveal import RequestError
from foveal.mm.decode import decode
from tests.helpers import encoded, picture

PHOTO = picture(size=(48, 32))
PIXELS = np.asarray(PHOTO)
RAMP = np.arange(256).reshape(16, 16)
KINDS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]


def seen(data):
    result = decode(data, 10**8)
    assert result.mode == "RGB"
    return np.asarray(result, int)


def assert_looks_like(data, expected, error=0):
    expected = np.asarray(expected, int)
    expected = expected if expected.ndim == 3 else np.dstack([expected] * 3)
    assert seen(data).shape == expected.shape
    assert np.abs(seen(data) - expected).mean() <= error


def refusal(data, max_pixels=10**8):
    with pytest.raises(RequestError) as caught:
        decode(data, max_pixels)
    return str(caught.value)


def chunk(name, body, sound=True):
    return (
        struct.pack(">I", len(body))
        + name
        + body
        + struct.pack(">I", zlib.crc32(name + body) * sound)
    )


def png(width, depth, colour_type, row, *extra, height=1):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + row))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(extra) + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", KINDS)
def test_each_format(kind):
    assert_looks_like(encoded(PHOTO, kind), PHOTO, 0 if kind in ("PNG", "BMP", "TIFF") else 9)


# How a camera stores the upright picture under each orientation, from EXIF's table.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation(kind, orientation):
    data = encoded(Image.fromarray(STORED[orientation]), kind, exif=exif(orientation))
    assert_looks_like(data, PHOTO, 9)


@pytest.mark.parametrize("orientation", STORED)
def test_heic(orientation):
    stored = pillow_heif.from_pillow(Image.fromarray(STORED[orientation]))
    stored.save(buffer := io.BytesIO(), exif=exif(orientation), quality=95)
    assert_looks_like(buffer.getvalue(), PHOTO, 9)
    assert "truncated" in refusal(buffer.getvalue()[:-100])


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("TIFF", "RGBA")])
def test_alpha_is_laid_on_white(kind, mode):
    black = Image.new(mode, (16, 16))
    black.putalpha(Image.fromarray(RAMP.astype(np.uint8)))
    assert_looks_like(encoded(black, kind), 255 - RAMP)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (1, 0, b"\x00", b"\0\0", 255),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x3a", b"\0\3", 170),
        (8, 0, b"\x03\x40", b"\0\3", 64),
        (16, 0, b"\x12\x34\x12\x35", b"\x12\x34", 18),
        (8, 2, b"\1\2\3@@@", b"\0\1\0\2\0\3", 64),
        (16, 2, b"\1\1\2\2\3\3@@@@@@", b"\1\1\2\2\3\3", 64),
    ],
)
def test_a_colour_key_is_white_at_every_depth(depth, colour_type, row, key, other):
    assert_looks_like(png(2, depth, colour_type, row, chunk(b"tRNS", key)), [[255, other]])


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(kind):
    two = Image.frombytes("P", (2, 1), b"\0\1")
    two.putpalette([9, 9, 9, 50, 50, 50])
    assert_looks_like(encoded(two, kind, transparency=0), [[255, 50]])


@pytest.mark.parametrize(
    ("kind", "samples"),
    [
        ("PNG", (RAMP * 257).astype(np.uint16)),
        ("TIFF", (RAMP * 257).astype(">u2")),
        ("TIFF", (RAMP * 257).astype(np.int32)),
        ("TIFF", (RAMP / 255).astype(np.float32)),
        ("TIFF", RAMP.astype(np.float32)),
        ("TIFF", (RAMP * 8.0 - 1000).astype(np.float32)),
        ("TIFF", (RAMP / 80).astype(np.float32)),
        ("TIFF", np.where(RAMP, RAMP / 255, np.nan).astype(np.float32)),
    ],
)
def test_deep_samples_are_scaled_not_clipped(kind, samples):
    assert_looks_like(encoded(Image.fromarray(samples), kind), RAMP)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("JPEG", "CMYK"),
        ("TIFF", "CMYK"),
        ("TIFF", "LAB"),
        ("PNG", "P"),
        ("JPEG", "L"),
        ("TIFF", "1"),
    ],
)
def test_colour_modes(kind, mode):
    stored = PHOTO.convert(mode)
    assert_looks_like(encoded(stored, kind), stored.convert("RGB"), 4)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_IS_BLUE = SRGB.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_honoured(mode):
    stored = PHOTO.convert(mode)
    expected = np.asarray(stored.convert("RGB"))[..., ::-1]
    assert_looks_like(encoded(stored, icc_profile=RED_IS_BLUE), expected, 1)


@pytest.mark.parametrize(("device", "expected"), [(b"mntr", 188), (b"prtr", 128)])
def test_a_grey_profile_is_honoured_unless_it_is_a_presss(device, expected):
    curve = b"curv" + bytes(8)  # no points: linear light
    tags = struct.pack(">I4sII", 1, b"kTRC", 144, len(curve))
    header = struct.pack(">I", 156) + SRGB[4:12] + device + b"GRAY" + SRGB[20:128]
    data = encoded(Image.new("L", (1, 1), 128), icc_profile=header + tags + curve)
    assert_looks_like(data, [[expected]], 1)


@pytest.mark.parametrize("profile", [SRGB, SRGB[:200], b"junk"], ids=["sRGB", "cut", "junk"])
def test_an_idle_or_broken_profile_changes_no_pixel(profile):
    assert_looks_like(encoded(PHOTO, icc_profile=profile), PHOTO)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "AVIF"])
def test_the_first_frame_is_taken(kind):
    data = encoded(PHOTO, kind, save_all=True, append_images=[picture(5, PHOTO.size)])
    assert_looks_like(data, PHOTO, 9)


def test_broken_metadata_is_survived():
    for tags in (b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0junk", exif(6)[:17], exif(77)):
        assert_looks_like(encoded(PHOTO, "JPEG", exif=tags), PHOTO, 9)
        assert_looks_like(encoded(PHOTO, "PNG", exif=tags), PHOTO)
    turned = encoded(Image.fromarray(STORED[6]), "JPEG", exif=exif(6))
    assert_looks_like(turned[:2] + b"\xff\xe0\0\6JFIF" + turned[2:], PHOTO, 9)
    assert_looks_like(png(1, 8, 0, b"@", chunk(b"tEXt", b"a\0b", sound=False)), [[64]])
    long_note = PngImagePlugin.PngInfo()
    long_note.add_text("workflow", "x" * 3_000_000, zip=True)
    assert_looks_like(encoded(PHOTO, pnginfo=long_note), PHOTO)


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_named(kind):
    data = encoded(picture(size=(300, 200)), kind)
    assert "truncated" in refusal(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><body><svg/>", "HTML"),
        (b"<!-- error --><html><title>403</title>", "HTML"),
        (b'<?xml version="1.0"?>\n<svg width="3"/>', "SVG"),
        (b"<svg><title>Logo</title></svg>", "SVG"),
        (b"%PDF-1.7", "PDF"),
        (b"\0\0\0\x18ftypmp42", "video"),
        (b"iVBORw0KGgoAAAA", "twice"),
        (b"BMW makes cars, and this is a text.", "unknown"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "unknown"),
        *((encoded(PHOTO, kind), "unknown") for kind in ("PPM", "TGA", "ICO", "PCX")),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_what_is_no_picture_is_named(data, cause):
    assert cause in refusal(data)


def test_pixels_are_counted_from_the_header():
    assert "9000x9000" in refusal(png(9000, 8, 0, b"", height=9000), 10**6)
    assert "on a side" in refusal(png(2_000_000, 8, 0, b""))


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_a_picture_or_a_refusal(kind):
    rng, outcomes, original = random.Random(0), set(), encoded(PHOTO, kind)
    for _ in range(150):
        data = bytearray(original)
        for _ in range(rng.choice([0, 1, 1, 5])):
            data[rng.randrange(min(len(data), 300))] = rng.randrange(256)
        try:
            outcomes.add(decode(bytes(data), 10**6).mode)
        except RequestError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("samples", "options"),
    [
        ((RAMP / 255).astype(">f4"), {}),
        ((RAMP * 257).astype(">u2"), {}),
        ((RAMP * 257 - 32768).astype(">i2"), {}),
        ((RAMP * 1000 - 99_999).astype(">i4"), {}),
        ((RAMP * 0x01010101).astype("u4"), {}),
        ((RAMP - 128).astype("i1"), {}),
        (np.stack([RAMP * 257] * 3).astype("u2"), {"photometric": "rgb", "planarconfig": 2}),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_a_tiffs_samples_are_read_as_the_type_that_it_states(samples, options, compression):
    tifffile.imwrite(file := io.BytesIO(), samples, compression=compression, **options)
    assert np.array_equal(decode(file.getvalue(), 256), np.dstack([RAMP] * 3))
