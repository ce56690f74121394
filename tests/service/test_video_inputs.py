"""How a request's videos are sampled and counted, and what memory they take."""

import asyncio
import base64
import re
import threading
from contextlib import aclosing

import psutil
import pytest

from foveal import RequestError, Settings
from foveal.llm.arguments import question_about
from foveal.mm.video.limits import FrameLimits, LargerFramesError
from foveal.mm.video.pool import VideoDecoder
from foveal.mm.video.reader import open_video
from foveal.protocol.openai.messages import read_chat
from foveal.service.input_processor import InputProcessor
from foveal.service.trace import Trace
from tests.helpers import ask, document, encoded, image, picture, video_part
from tests.mm.videos import counting, numbered

CLIP = video_part(counting(range(40)))
FAST = {"preset": "ultrafast"}
LARGE = (1920, 1088)


def frames_part(payload):
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{payload}"}}


def jpegs(count):
    files = (encoded(numbered(number), "JPEG") for number in range(count))
    return frames_part(",".join(base64.b64encode(data).decode() for data in files))


def chat_of(*parts, **fields):
    return read_chat({"messages": ask(*parts), **fields})


def with_inputs(processor, work, **settings):
    async def main():
        async with aclosing(InputProcessor(Settings(**settings), processor)) as inputs:
            return await work(inputs)

    return asyncio.run(main())


async def tokenize(inputs, chat):
    return await inputs.tokenize(await inputs.prepare(chat, int, Trace()), Trace())


def times_in(prompt):
    return [float(time) for time in re.findall(r"Frame at ([\d.]+) s", prompt)]


def sampled_times(server, part, **fields):
    reply = server.http.post("/tokenize", json={"messages": ask(part), **fields}).json()
    return times_in(reply["prompt"])


def video_children():
    children = psutil.Process().children()
    living = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in living if "foveal.mm.video.reader" in child.cmdline()]


def test_a_recording_of_changes_is_sampled_over_its_length(server):
    data = counting(range(3), stamps=[0, 10, 20], last_tenths=40, options={"bf": "0"})
    assert sampled_times(server, video_part(data)) == [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]


@pytest.mark.parametrize(
    ("kwargs", "count"),
    [
        ({"fps": 2, "do_sample_frames": True}, 8),
        ({"fps": [2.0]}, 8),
        ({"videos_kwargs": {"fps": 0.5}}, 2),
        ({"num_frames": 5}, 5),
        ({"fps": 2, "videos_kwargs": {"num_frames": 3}}, 3),
        ({"do_sample_frames": False}, 40),
    ],
)
def test_the_processors_kwargs_set_the_sampling(server, kwargs, count):
    assert len(sampled_times(server, CLIP, mm_processor_kwargs=kwargs)) == count


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"fps": [1, 2]}, "one rate"),
        ({"fps": 0}, "fps: must be a number"),
        ({"videos_kwargs": {"max_pixels": 9}}, "'max_pixels' is not supported"),
    ],
)
def test_kwargs_that_cannot_be_honoured_are_refused(kwargs, words):
    with pytest.raises(RequestError, match=words):
        chat_of(CLIP, mm_processor_kwargs=kwargs)


def test_the_servers_kwargs_set_the_sampling_unless_a_request_does(processor):
    async def count_frames(inputs):
        chats = [chat_of(CLIP), chat_of(CLIP, media_io_kwargs={"video": {"fps": 3}})]
        return [len((await inputs.prepare(chat, int, Trace())).items) for chat in chats]

    assert with_inputs(processor, count_frames, mm_processor_kwargs='{"fps": 2}') == [8, 12]


def test_a_list_of_jpegs_is_kept_whole_and_timed_by_fps(server):
    assert sampled_times(server, jpegs(20)) == list(range(20))
    assert sampled_times(server, jpegs(3), mm_processor_kwargs={"fps": [2]}) == [0, 0.5, 1]
    assert sampled_times(server, jpegs(2), media_io_kwargs={"video": {"fps": 0.1}}) == [0, 10]
    assert sampled_times(server, jpegs(6), mm_processor_kwargs={"num_frames": 2}) == [1, 4]
    assert sampled_times(server, jpegs(1)) == [0]


@pytest.mark.parametrize(
    ("payload", "words"),
    [("AAAA,A!AA", "base64 of frame 2"), ("AAAA," * 3000, "2,048 frames"), ("", "in frame 1")],
    ids=["base64", "count", "empty"],
)
def test_a_bad_list_of_jpegs_is_refused(server, payload, words):
    assert words in server.refusal(ask(frames_part(payload)))["message"]


def test_videos_are_counted_apart_from_images(processor):
    async def check(inputs):
        assert (await tokenize(inputs, chat_of(CLIP))).image_tokens
        with pytest.raises(RequestError, match="2 videos; the limit is 1"):
            await tokenize(inputs, chat_of(CLIP, CLIP))
        with pytest.raises(RequestError, match="1 images; the limit is 0"):
            await tokenize(inputs, chat_of(image(picture())))

    with_inputs(processor, check, limit_mm_per_prompt='{"image": 0, "video": 1}')
    with pytest.raises(RequestError, match="1 videos; the limit is 0"):
        with_inputs(
            processor, lambda inputs: tokenize(inputs, chat_of(CLIP)), limit_mm_per_prompt=0
        )


def test_a_document_or_a_tiff_sent_as_an_image_gives_every_page(processor):
    pages = [picture(seed) for seed in range(3)]
    tiff = document(pages, "TIFF")
    chats = [question_about(data, "What?", "auto") for data in (tiff, document(pages))]
    chats.append(chat_of(image(tiff)))

    async def find_pages(inputs):
        requests = [await inputs.prepare(chat, int, Trace()) for chat in chats]
        return [[item.number for item in request.items] for request in requests]

    assert with_inputs(processor, find_pages) == [[1, 2, 3]] * 3


def test_samples_that_would_repeat_a_screen_go_to_one_that_has_none(server):
    """Sixteen even samples of this minute would miss the screen from 10 to 13 s."""
    recording = counting(range(5), stamps=[0, 100, 130, 160, 600], options={"bf": "0"})
    times = sampled_times(server, video_part(recording))
    assert len(times) == 16
    assert times == sorted(times)
    assert [time for time in times if 10 <= time < 13] == [11.5]


def growing(codec):
    """A stream whose header and clock give no sign that its frames grow."""
    small = counting(range(60), "mpegts", codec, stamps=range(2, 62), options={"bf": "0"})
    return small + counting([9] * 9, "mpegts", codec, LARGE, stamps=range(62, 71))


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_a_frame_past_the_reservation_is_not_decoded(codec):
    limits = FrameLimits(max_pixels=10**9, reserved_pixels=10**5)
    with pytest.raises(LargerFramesError):
        open_video(counting([0], "mp4", codec, LARGE), limits)
    with pytest.raises(LargerFramesError):
        open_video(growing(codec), limits).read(65)


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "mpeg4"), ("flv", "flv")])
def test_large_frames_are_read_where_no_header_states_their_size(server, kind, codec):
    assert sampled_times(server, video_part(counting(range(10), kind, codec, LARGE))) == [0.5]


def test_frames_that_grow_are_read_with_more_memory(server):
    assert len(sampled_times(server, video_part(growing("libx264")))) == 7


def test_videos_take_turns_within_the_budget_and_keep_nothing(processor):
    videos = [video_part(counting(range(n, n + 9), size=LARGE, options=FAST)) for n in range(3)]
    num_open = []
    open_videos = set()

    async def read_all(inputs):
        await tokenize(inputs, chat_of(CLIP))
        (child,) = video_children()
        idle_bytes = child.memory_info().rss
        await asyncio.gather(*(tokenize(inputs, chat_of(video)) for video in videos))
        return max(child.memory_info().rss for child in video_children()) - idle_bytes

    def counted_open(decoder, real=VideoDecoder._open):
        facts = real(decoder)
        open_videos.add(decoder)
        num_open.append(len(open_videos))
        return facts

    def counted_close(decoder, real=VideoDecoder._close):
        open_videos.discard(decoder)
        real(decoder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VideoDecoder, "_open", counted_open)
        patch.setattr(VideoDecoder, "_close", counted_close)
        num_kept_bytes = with_inputs(processor, read_all, max_preprocess_bytes="256MiB")
    assert num_open == [1] * 8  # once to lay each out, and once for its frames
    assert num_kept_bytes < 3 * LARGE[0] * LARGE[1]


def test_decoding_ends_when_the_caller_leaves(processor, monkeypatch):
    is_decoding = threading.Event()
    has_ended = threading.Event()
    children = []

    def stalled(decoder, index, real=VideoDecoder.decode):
        children.extend(video_children())
        children[0].suspend()  # as in a frame that is far from its key frame
        is_decoding.set()
        try:
            return real(decoder, index)
        finally:
            has_ended.set()

    async def leave(inputs):
        task = asyncio.create_task(tokenize(inputs, chat_of(CLIP)))
        await asyncio.to_thread(is_decoding.wait)
        monkeypatch.undo()
        task.cancel()
        assert await asyncio.to_thread(has_ended.wait, 30)
        assert not children[0].is_running()
        assert len(times_in((await tokenize(inputs, chat_of(CLIP))).text)) == 4

    monkeypatch.setattr(VideoDecoder, "decode", stalled)
    with_inputs(processor, leave)
