"""Huge photos are read at a reduced size. These tests lower the size that counts as huge."""

import numpy as np
import pytest
from PIL import Image

from foveal.mm import images
from foveal.mm.decode import decode, open_file
from tests.helpers import SAMPLES, encoded, picture


def read(data, min_side):
    return open_file(data, 10**9, is_document=False).read(1, min_side)


@pytest.fixture
def every_image_is_huge(monkeypatch):
    monkeypatch.setattr(images, "_MAX_EXACT_PIXELS", 0)


def test_an_ordinary_photo_is_never_reduced():
    assert read(encoded(Image.new("L", (6000, 4000)), "JPEG"), 10).size == (6000, 4000)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("size", "min_side", "reduced"),
    [
        ((800, 640), 10, (80, 100)),
        ((800, 640), 161, (320, 400)),
        ((804, 640), 10, (160, 201)),
        ((801, 640), 10, (640, 801)),
    ],
)
def test_a_reduced_photo_keeps_its_shape_and_is_upright(
    every_image_is_huge, kind, size, min_side, reduced
):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(picture(size=size), kind, exif=exif)
    small, whole = read(data, min_side), decode(data, 10**9)
    assert small.size == reduced
    assert np.abs(np.asarray(small, int) - whole.resize(reduced, Image.Resampling.BOX)).mean() < 2
    assert open_file(data, 10**9, False).measure(1, min_side)[1] == reduced[0] * reduced[1]


@pytest.mark.parametrize("detail", ["low", "high"])
def test_a_family_makes_the_same_tokens_of_a_reduced_photo(every_image_is_huge, seeing, detail):
    def pixels_of(prepared):
        leaves = [leaf for tile in prepared.tiles for leaf in tile.parts or [tile]]
        return np.concatenate([leaf.inputs["pixels"].ravel() for leaf in leaves]).astype(int)

    family = seeing.processor.vision
    side = family.min_source_side(detail, None)
    with Image.open(SAMPLES / "rocket.jpg") as photo:
        data = encoded(photo.resize((side * 6, side * 4)), "JPEG", quality=95)
    small = read(data, side)
    assert small.height == side
    ours, exact = (family.prepare(np.array(x), detail, None) for x in (small, decode(data, 10**9)))
    assert ours.text == exact.text
    assert np.abs(pixels_of(ours) - pixels_of(exact)).mean() < 1
