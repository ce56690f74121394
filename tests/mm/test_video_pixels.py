"""A frame is seen as a player shows it."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from foveal.mm.decode import decode
from tests.helpers import encoded, picture
from tests.mm.videos import opened, write

ONE = 1 << 16


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def matrix(a, b, c, d):
    return struct.pack(">9i", a * ONE, b * ONE, 0, c * ONE, d * ONE, 0, 0, 0, 1 << 30)


@pytest.mark.parametrize("swaps_axes", [False, True])
@pytest.mark.parametrize("first", [1, -1])
@pytest.mark.parametrize("second", [1, -1])
def test_every_display_matrix_is_applied(swaps_axes, first, second):
    a, b, c, d = (0, first, second, 0) if swaps_axes else (first, 0, 0, second)
    before, _, after = write([picture()] * 2).rpartition(matrix(1, 0, 0, 1))  # the track's own
    seen = opened(before + matrix(a, b, c, d) + after).read(1)

    # ISO 14496-12 takes the point (x, y) to (ax + cy, bx + dy).
    pixels = np.asarray(picture())
    y, x = np.indices(pixels.shape[:2])
    columns = a * x + c * y
    rows = b * x + d * y
    expected = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1, 3))
    expected[rows - rows.min(), columns - columns.min()] = pixels
    assert distance(seen, expected) < 8


@pytest.mark.parametrize("kind", ["mp4", "mpegts"])
def test_wide_pixels_are_made_square(kind):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    data = write([Image.new("RGB", (64, 48))] * 2, kind, prepare=widen)
    assert opened(data).read(0).size == (128, 48)


def lettering(colour, top=8):
    image = Image.new("RGBA", (96, 64))
    for left in range(8, 88, 16):
        ImageDraw.Draw(image).rectangle((left, top, left + 7, 55), colour)
    return image


def animated(kind, **options):
    def save(images):
        return encoded(images[0], kind, save_all=True, append_images=images[1:], **options)

    return save


WRITERS = {
    "prores": lambda images: write(images, "mov", "prores_ks", pix_fmt="yuva444p10le"),
    "qtrle": lambda images: write(images, "mov", "qtrle", pix_fmt="argb"),
    "vp9": lambda images: write(images, "webm", "libvpx-vp9", pix_fmt="yuva420p"),
    "gif": animated("GIF", duration=100, disposal=2),
    "webp": animated("WEBP", duration=100, lossless=True),
    "png": animated("PNG", duration=100),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("colour", ["black", "white"])
def test_a_transparent_frame_looks_as_the_same_image_does(kind, colour):
    images = [lettering(colour), lettering(colour, top=24)]
    reader = opened(WRITERS[kind](images))
    for index, image in enumerate(images):
        assert distance(reader.read(index), decode(encoded(image), 10**9)) < 6


def flat_video(size, yuv, colorspace):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=10, options={"preset": "ultrafast"})
        stream.width, stream.height = size
        stream.codec_context.colorspace = colorspace
        frame = av.VideoFrame(*size, "yuv420p")
        frame.colorspace = colorspace
        for plane, level in zip(frame.planes, yuv, strict=True):
            plane.update(bytes([level]) * plane.buffer_size)
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


# The green of 75% colour bars, in each standard's own code values.
GREEN_601 = (112, 72, 58)
GREEN_709 = (133, 63, 52)


@pytest.mark.parametrize(
    ("size", "colorspace", "yuv"),
    [
        ((1280, 720), 2, GREEN_709),
        ((720, 1280), 2, GREEN_709),
        ((1280, 536), 2, GREEN_709),
        ((720, 576), 2, GREEN_601),
        ((480, 640), 2, GREEN_601),
        ((1280, 720), 6, GREEN_601),
        ((64, 48), 1, GREEN_709),
    ],
)
def test_colours_follow_the_tag_or_else_the_size(size, colorspace, yuv):
    seen = opened(flat_video(size, yuv, colorspace)).read(0).getpixel((9, 9))
    assert seen == pytest.approx((0, 191, 0), abs=4)
