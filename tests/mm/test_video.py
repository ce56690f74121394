"""Which frame a video shows at each time."""

import io

import av
import pytest

from foveal.errors import RequestError
from foveal.mm.video import frame_list
from foveal.mm.video.demuxer import Demuxer
from tests.helpers import encoded, picture, video
from tests.mm.videos import counting, number_on, numbered, numbers_in, opened

IN_ORDER = {"bf": "0"}  # no frame refers to a later one
FIXED_GROUPS = {"x264-params": "scenecut=0"}


def animation(kind, milliseconds, **options):
    first, *others = map(numbered, range(len(milliseconds) + options.get("default_image", 0)))
    return encoded(
        first, kind, save_all=True, append_images=others, duration=milliseconds, **options
    )


def shown_each_second(reader):
    facts = reader.facts
    times = [second + 0.5 for second in range(round(facts.seconds))]
    return [number_on(reader.read(int(time * facts.fps))) for time in times]


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        *((kind, "libx264", FIXED_GROUPS) for kind in ("mp4", "matroska", "mpegts", "flv")),
        *((kind, "libx264", FIXED_GROUPS) for kind in ("avi", "mpeg")),  # which lack some times
        ("mp4", "libx264", {"x264-params": "scenecut=0:open-gop=1:b-adapt=0"}),
        ("mpegts", "libx264", {"x264-params": "scenecut=0:intra-refresh=1"}),
        ("mp4", "libx265", {"x265-params": "log-level=none"}),
        ("webm", "libvpx-vp9", None),
        ("avi", "mpeg4", {"bf": "2", "qmax": "2"}),
        ("asf", "wmv2", None),
        ("flv", "flv", None),
    ],
)
def test_any_frame_is_found_in_any_order(kind, codec, options):
    reader = opened(counting(range(40), kind, codec, options=options))
    assert (reader.facts.num_frames, reader.facts.fps) == (40, pytest.approx(10))
    order = [0, 1, 39, 20, 20, 6, 7, 8, 3, 13, 27, 34]
    assert [number_on(reader.read(index)) for index in order] == order
    assert numbers_in(reader) == list(range(40))


def test_frames_in_order_decode_no_packet_twice_and_skip_whole_groups(monkeypatch):
    reader = opened(counting(range(40), options=IN_ORDER | FIXED_GROUPS))
    decoded = []
    decode = Demuxer._decode

    def recorded(demuxer, packet):
        decoded.append(packet.pts)
        return decode(demuxer, packet)

    monkeypatch.setattr(Demuxer, "_decode", recorded)
    for index in (2, 2, 4, 30, 31):
        reader.read(index)
    assert decoded == [1, 2, 3, 4, 28, 29, 30, 31]


def test_longer_sound_leaves_even_frames_as_they_are():
    facts = opened(counting(range(20), "matroska", sound_seconds=5)).facts
    assert (facts.num_frames, facts.fps) == (20, 10)


def test_one_dropped_frame_does_not_stretch_a_video_to_its_sound():
    stamps = [*range(10), *range(11, 21)]
    data = counting(range(20), stamps=stamps, sound_seconds=20, options=IN_ORDER)
    assert opened(data).facts.seconds == pytest.approx(2.1, abs=0.1)


CONTAINERS = [
    ("mp4", "libx264"),
    ("matroska", "libx264"),
    ("webm", "libvpx-vp9"),
    ("flv", "libx264"),
    ("avi", "mpeg4"),
    ("asf", "wmv2"),
]


@pytest.mark.parametrize(("kind", "codec"), CONTAINERS)
def test_a_frame_for_each_change_is_shown_until_the_next(kind, codec):
    data = counting(
        range(4), kind, codec, stamps=[0, 40, 60, 110], last_tenths=20, options=IN_ORDER
    )
    assert shown_each_second(opened(data)) == [0] * 4 + [1] * 2 + [2] * 5 + [3] * 2


@pytest.mark.parametrize(("kind", "codec"), CONTAINERS)
@pytest.mark.parametrize("count", [1, 10])
def test_a_held_last_frame_keeps_its_time(kind, codec, count):
    data = counting(range(count), kind, codec, last_tenths=61 - count, options=IN_ORDER)
    reader = opened(data)
    assert reader.facts.seconds == pytest.approx(6, abs=0.1)
    assert shown_each_second(reader)[1:] == [count - 1] * 5


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_the_last_change_stays_while_the_sound_goes_on(kind):
    data = counting(range(3), kind, stamps=[0, 10, 30], sound_seconds=6, options=IN_ORDER)
    assert shown_each_second(opened(data)) == [0, 1, 1, 2, 2, 2]


def test_a_long_pause_in_a_transport_stream_of_changes_is_no_join():
    data = counting(range(3), "mpegts", stamps=[0, 150, 170], options=IN_ORDER | {"g": "1"})
    assert shown_each_second(opened(data))[:17] == [0] * 15 + [1] * 2


def test_nor_is_one_between_bursts_of_frames():
    stamps = [*range(14), *range(300, 314)]
    data = counting(range(28), "mpegts", stamps=stamps, options=IN_ORDER | {"g": "1"})
    assert shown_each_second(opened(data))[2:30] == [13] * 28


@pytest.mark.parametrize(
    ("first_stamp", "second_stamp"), [(0, 0), (0, 20), (0, 300), (0, 36_000), (36_000, 0)]
)
@pytest.mark.parametrize("size", [(64, 48), (160, 90)])
def test_joined_transport_streams_give_every_frame_in_order(first_stamp, second_stamp, size):
    first = counting(range(20), "mpegts", stamps=range(first_stamp + 2, first_stamp + 22))
    second_stamps = range(second_stamp + 2, second_stamp + 22)
    second = counting(range(20, 40), "mpegts", size=size, stamps=second_stamps)
    reader = opened(first + second)
    assert reader.facts.seconds == pytest.approx(4)
    assert numbers_in(reader) == list(range(40))
    assert [number_on(reader.read(index)) for index in (30, 10)] == [30, 10]
    assert reader.read(39).size == (64, 48)


def test_a_part_of_another_shape_is_not_squashed():
    data = counting([5], "mpegts") * 2 + counting([30] * 3, "mpegts", size=(128, 48))
    reader = opened(data)
    assert reader.read(reader.facts.num_frames - 1).getbbox() == (0, 12, 64, 36)


@pytest.mark.parametrize(
    ("kind", "codec"),
    [("mp4", "libx264"), ("matroska", "libx264"), ("mpegts", "libx264"), ("webm", "libvpx-vp9")],
)
def test_a_clip_that_begins_between_key_frames_has_all_that_ffmpeg_decodes(kind, codec):
    data = counting(range(30), kind, codec, skip=3, options=FIXED_GROUPS)
    expected = []
    with av.open(io.BytesIO(data)) as container:
        for packet in container.demux():
            try:
                expected += [number_on(frame.to_image()) for frame in packet.decode()]
            except av.InvalidDataError:
                assert not expected
    assert 20 < len(expected) < 27
    assert numbers_in(opened(data)) == expected


def test_so_has_one_that_is_joined_to_another():
    second = counting(range(10, 30), "mpegts", skip=3, options=FIXED_GROUPS)
    reader = opened(counting(range(10), "mpegts") + second)
    assert numbers_in(reader) == [*range(10), *range(17, 30)]


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_is_timed_by_its_frames(kind):
    reader = opened(animation(kind, [2000, 1000, 3000]))
    assert shown_each_second(reader) == [0, 0, 1, 2, 2, 2]
    assert number_on(reader.read(0)) == 0
    even = opened(animation(kind, [200] * 9))
    assert even.facts.fps == pytest.approx(5)
    assert numbers_in(even) == list(range(9))


def test_a_pngs_fallback_image_is_no_frame():
    assert numbers_in(opened(animation("PNG", [100] * 3, default_image=True))) == [1, 2, 3]


def test_a_list_of_images_is_a_video_of_the_first_ones_size():
    images = [numbered(0), numbered(1, (128, 96)), numbered(2)]
    reader = opened(frame_list.pack(encoded(image, "JPEG") for image in images))
    assert numbers_in(reader) == [0, 1, 2]
    assert reader.read(1).size == (64, 48)


WHOLE = [
    video(60),
    video(60, movflags="faststart"),
    video(60, "matroska"),
    video(60, "flv"),
    video(200, "avi", "mpeg4"),
    animation("WEBP", [100] * 9),
    animation("PNG", [100] * 9),
]
STREAM = counting(range(10), "mpegts")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        *((data[: len(data) // 2], "truncated or damaged") for data in WHOLE),
        (WHOLE[2][: len(WHOLE[2]) // 2].ljust(10**6, b"\0"), "truncated or damaged"),
        (STREAM + counting(range(10), "mpegts", "mpeg4"), "truncated or damaged"),
        (
            STREAM + counting(range(10), "mpegts", muxer_options={"mpegts_start_pid": "300"}),
            "different ids",
        ),
        (b"#EXTM3U\n#EXTINF:1,\na.ts\n", "playlist"),
        (b"ffconcat version 1.0\nfile a.mp4\n", "playlist"),
        (WHOLE[0].replace(b"url \0\0\0\1", b"url \0\0\0\0"), "refers to other files"),
        (encoded(picture()), "an image, not a video"),
        (video(2, stamps=[0, 10**6]), "24 hours"),
        (frame_list.pack([b"Dear all"]), "in frame 1, the data is in an unknown format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_whole_is_refused_by_name(data, words):
    with pytest.raises(RequestError, match=words):
        opened(data)
