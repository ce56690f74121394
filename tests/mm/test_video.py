import numpy as np
import pytest
from PIL import Image

from foveal.errors import RequestError
from foveal.mm.video import VideoReader
from tests.helpers import encoded, picture, video

MANY = 10**9


def numbered(number):
    return Image.new("RGB", (64, 48), (6 * number + 10,) * 3)


def number_on(reader, index):
    return round((np.asarray(reader.read(index + 1, None)).mean() - 10) / 6)


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        *((kind, "libx264") for kind in ("mp4", "matroska", "mpegts", "flv")),
        ("webm", "libvpx-vp9"),
        ("avi", "mpeg4"),
    ],
)
def test_any_frame_is_found_in_any_order(kind, codec):
    reader = VideoReader(video(40, kind, codec, draw=numbered), MANY)
    assert reader.facts == (64, 48, 40, pytest.approx(10))
    order = [0, 1, 39, 20, 20, 6, 7, 8, 3]
    assert [number_on(reader, index) for index in order] == order


def test_uneven_frames_are_sampled_by_the_time_that_they_are_shown():
    reader = VideoReader(video(5, stamps=[0, 1, 2, 3, 80], draw=numbered), MANY)
    assert [number_on(reader, index) for index in range(5)] == [0, 3, 3, 3, 4]


def test_a_turned_video_is_seen_upright():
    reader = VideoReader(video(3, draw=lambda _: picture(), rotation=90), MANY)
    expected = np.asarray(picture().rotate(90, expand=True), float)
    assert np.abs(np.asarray(reader.read(1, None)) - expected).mean() < 8


WHOLE = {"mp4": video(60), "early": video(60, movflags="faststart"), "mkv": video(60, "matroska")}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        *((data[: len(data) // 2], "truncated or damaged") for data in WHOLE.values()),
        (b"#EXTM3U\n#EXTINF:1,\na.ts\n", "playlist"),
        (b"ffconcat version 1.0\nfile a.mp4\n", "playlist"),
        (WHOLE["mp4"].replace(b"url \0\0\0\1", b"url \0\0\0\0"), "refers to other files"),
        (encoded(picture()), "an image, not a video"),
        (video(2, stamps=[0, 10**6]), "24 hours"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_whole_is_refused_by_name(data, words):
    with pytest.raises(RequestError, match=words):
        VideoReader(data, MANY)
