"""Which frames of a video are indexed."""

from contextlib import closing

import pytest
from PIL import Image, ImageDraw

from foveal.cli.search.moments import VideoScanner
from foveal.protocol.chat import MediaFile
from tests.helpers import picture, video


def with_square(left):
    frame = Image.new("RGB", (128, 96), "white")
    ImageDraw.Draw(frame).rectangle((left, 40, left + 12, 52), "black")
    return frame


def slide(number):
    frame = Image.new("RGB", (1280, 720), "white")
    lines = ["Revenue rose in March", "Costs fell by a tenth", "Hiring begins in June"]
    ImageDraw.Draw(frame).text((100, 100), lines[number], "black", font_size=14)
    return frame


@pytest.fixture(scope="module")
def scanner():
    with closing(VideoScanner(10**6)) as scanner:
        yield scanner


@pytest.mark.parametrize(
    ("num_frames", "draw", "times"),
    [
        pytest.param(3, lambda _: picture(), [0], id="shorter than a sample"),
        pytest.param(250, lambda _: picture(), [0], id="still"),
        pytest.param(40, lambda n: picture(n // 10), [0, 1, 2, 3], id="scenes"),
        pytest.param(90, lambda n: with_square(n // 30 * 20), [0, 3, 6], id="slides"),
        pytest.param(60, lambda n: slide(n // 20), [0, 2, 4], id="slides in small print"),
        pytest.param(29, lambda n: picture(n // 21), [0, 2.8], id="a scene in the last second"),
        pytest.param(50, lambda n: with_square(n // 40 * 20), [0, 4], id="a last slide"),
        pytest.param(250, lambda n: with_square(n * 0.4), [0, 10, 20, 24.9], id="moving"),
    ],
)
def test_a_video_has_a_moment_for_each_new_picture(scanner, num_frames, draw, times):
    file = MediaFile.of(video(num_frames, draw=draw))
    assert [moment.time for moment in scanner.find_moments(file)] == times
