"""Videos, from the request to the answer."""

import asyncio
from contextlib import aclosing

import pytest

from foveal import Model, RequestError, Sampling, Settings
from foveal.protocol.openai.messages import read_chat
from foveal.service.input_processor import InputProcessor
from foveal.service.trace import Trace
from tests.engines import Run, make_prompts
from tests.helpers import ask, image, picture, video, video_part
from tests.servers import run_foveal

CLIP = video(37)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_the_answer_is_transformers_own(cases, name):
    case, chat = cases(name), ask(image(picture()), "And", video_part(CLIP), "Why?")
    (prompt,) = make_prompts(case.processor, chat)
    inputs = case.reference.inputs(chat, fps=2)
    assert list(prompt.token_ids) == inputs["input_ids"][0].tolist()
    case.reference.check(Run(case.engine(max_num_batched_tokens=32), [prompt]).tokens[0], inputs)


def test_a_video_that_cannot_fit_is_refused_before_its_frames_are_decoded(cases, monkeypatch):
    monkeypatch.setattr("foveal.mm.video.pool.VideoDecoder.decode", None)
    with pytest.raises(RequestError, match="frames make at least 72 tokens"):
        make_prompts(cases("qwen2_5_vl").processor, ask(video_part(CLIP)), max_model_len=70)


def test_videos_are_scaled_to_fit_the_context_that_is_served(cases):
    """The cache makes this context shorter than the model's."""
    clip = video_part(video(100, draw=lambda n: picture(n, (200, 120))))
    with Model(Settings(model=cases("qwen2_5_vl").folder, kv_cache_tokens=160)) as model:
        for chat in (ask(clip), ask(clip, clip)):
            usage = model.chat(chat, Sampling(max_tokens=1)).usage
            assert 0.5 * 160 <= usage.image_tokens <= 0.9 * 160


def test_a_video_with_timestamps_is_scaled_to_fit_too(cases):
    async def count(context):
        async with aclosing(InputProcessor(Settings(), processor, context)) as inputs:
            prepared = await inputs.prepare(chat, int, Trace())
            return sum((await inputs.tokenize(prepared, Trace())).image_tokens)

    processor = cases("qwen3_vl").processor
    chat = read_chat(
        {"messages": ask(video_part(video(20, draw=lambda n: picture(n, (200, 120)))))}
    )
    whole = asyncio.run(count(None))
    assert whole / 4 < asyncio.run(count(whole)) < 0.9 * whole


def test_a_model_without_video_gets_frames_and_encodes_them_once(server, tmp_path):
    def prompt(**options):
        body = {"messages": ask(video_part(CLIP)), "media_io_kwargs": {"video": options}}
        return server.http.post("/tokenize", json=body).json()["prompt"]

    assert [prompt(**o).count("Frame at") for o in ({}, {"fps": 2}, {"num_frames": 3})] == [4, 7, 3]
    first = server.say(ask(video_part(CLIP), "Why?"), ignore_eos=False)
    hits = server.metric("encoder_cache_hits_total")
    server.say(ask("Look:", video_part(CLIP)))
    assert server.metric("encoder_cache_hits_total") == hits + 4
    (tmp_path / "a.mp4").write_bytes(CLIP)
    flags = ["--server", server.url, "-p", "Why?", "--max-tokens", 12]
    assert (
        run_foveal("describe-image", tmp_path / "a.mp4", *flags).stdout.decode().strip()
        == first.strip()
    )


def test_limits_and_wrong_parts_are_refused(server):
    assert Settings(limit_mm_per_prompt={"video": 1}).limit_videos_per_prompt == 1
    assert "9 videos" in server.refusal(ask(*[video_part(CLIP)] * 9))["message"]
    assert "video_url" in server.refusal(ask(image(CLIP)))["message"]
    error = server.refusal(ask("See", video_part(CLIP[:999])))
    assert (error["code"], error["param"]) == ("invalid_video", "messages[0].content[1].video_url")
