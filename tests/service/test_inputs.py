"""How much work the inputs of a request cost."""

import asyncio
import hashlib
from contextlib import aclosing

import pytest

from foveal import RequestError, Sampling, Settings
from foveal.mm.pdf_pages import PdfPages
from foveal.protocol.chat import DocumentPage, MediaFile
from foveal.protocol.completion import RawPrompts
from foveal.protocol.openai.messages import read_chat
from foveal.service.core import Service
from foveal.service.engine_queue import EngineQueue, TileBudget
from foveal.service.input_processor import InputProcessor
from foveal.service.trace import Trace
from tests.engines import make_prompts
from tests.helpers import ask, document, file, image, picture


def spy(monkeypatch, owner, name):
    """Returns a list that gets the first argument of each call."""
    seen, real = [], getattr(owner, name)

    def recorded(*args, **options):
        seen.extend(args[:1])
        return real(*args, **options)

    monkeypatch.setattr(owner, name, recorded)
    return seen


def build(processor, text, limit, is_raw):
    async def main():
        async with aclosing(InputProcessor(Settings(), processor)) as inputs:
            source = RawPrompts((text,)) if is_raw else read_chat({"messages": ask(text)})
            prepared = await inputs.prepare(source, int, Trace())
            (prompt,) = await inputs.build_prompts(prepared, limit, Trace())
            return prompt

    return asyncio.run(main())


@pytest.mark.parametrize("is_raw", [False, True])
def test_a_text_that_is_far_too_long_is_refused_from_its_start(processor, monkeypatch, is_raw):
    texts = spy(monkeypatch, processor.tokenizer, "encode")
    with pytest.raises(RequestError, match=r"at least [\d,]+ tokens; .* context length is 4096"):
        build(processor, "\u6f22\u5b57 " * 600_000, 4096, is_raw)
    assert 0 < sum(map(len, texts)) < 50_000


@pytest.mark.parametrize("is_raw", [False, True])
def test_a_long_text_that_just_fits_is_taken_whole(processor, is_raw):
    text = "The quick brown fox <image>. "[: 20 if is_raw else None] * 5000
    ids = build(processor, text, 10**7, is_raw).token_ids
    assert build(processor, text, len(ids) + 1, is_raw).token_ids == ids


def test_a_document_is_hashed_once(processor, monkeypatch):
    pdf = document([picture(seed) for seed in range(4)])
    hashed = spy(monkeypatch, hashlib, "sha256")
    assert len(make_prompts(processor, ask(file(pdf)))[0].images) == 4
    assert hashed.count(pdf) == 1


def test_images_are_preprocessed_once_when_the_engine_is_full(tiny_model, monkeypatch):
    async def answer(service, seed):
        with service.admit(Trace()) as job:
            chat = read_chat({"messages": ask(image(picture(seed)))})
            await job.generate(chat, Sampling(max_tokens=20))

    async def main():
        settings = Settings(model=tiny_model, max_num_seqs=1, image_cache_bytes=1)
        async with aclosing(Service(settings)) as service:
            await service.start()
            prepared = spy(monkeypatch, service._model.inputs.processor.vision, "prepare")
            await asyncio.gather(*(answer(service, seed) for seed in range(30)))
            return len(prepared)

    assert asyncio.run(main()) == 30


def test_waiting_tiles_are_bounded_and_text_is_still_checked(processor):
    (prompt,), built = make_prompts(processor, ask(image(picture()))), []

    async def enter(queue, has_images):
        async def make():
            built.append(has_images)
            return [prompt] if has_images else []

        await queue.enter(make, has_images, Trace())

    async def main():
        queue = EngineQueue(2, TileBudget(3 * prompt.nbytes))
        tasks = [asyncio.create_task(enter(queue, i < 20)) for i in range(21)]
        for _ in range(50):
            await asyncio.sleep(0)
        assert built == [True] * (2 + 3 + 2) + [False]  # inside, within the bytes, with a permit
        for task in asyncio.as_completed(tasks):
            await task
            queue.leave()

    asyncio.run(main())
    assert len(built) == 21


def test_one_page_of_a_document_is_the_image_that_the_whole_has(processor):
    pdf = document([picture(seed) for seed in range(3)])
    page = DocumentPage(pdf, MediaFile.of(pdf).digest, number=2)
    part = {"type": "image_url", "image_url": {"url": page}}
    whole, alone = make_prompts(processor, ask(file(pdf)), ask(part))
    (only,) = alone.images
    assert [tile.key for tile in only.tiles] == [tile.key for tile in whole.images[1].tiles]


@pytest.mark.parametrize("max_pixels", [1000, 500_000, 1_000_000, 2_000_000])
def test_a_page_is_drawn_within_the_limit_on_pixels(max_pixels):
    width, height = PdfPages(document([picture(size=(595, 842))]), max_pixels).read(1, None).size
    assert 0.9 * max_pixels < width * height <= max_pixels


@pytest.mark.parametrize(
    ("context", "settings", "num_tokens"),
    [
        (None, {}, 48),
        (60, {}, 30),
        (60, {"max_model_len": 60}, 48),
        (60, {"max_image_tokens": 45}, 45),
    ],
)
def test_an_image_takes_half_of_a_context_that_memory_has_shortened(
    cases, context, settings, num_tokens
):
    processor = cases("qwen3_vl").processor

    async def count():
        async with aclosing(InputProcessor(Settings(**settings), processor, context)) as inputs:
            chat = read_chat({"messages": ask(image(picture(1, (400, 300))))})
            prepared = await inputs.prepare(chat, int, Trace())
            return (await inputs.tokenize(prepared, Trace())).image_tokens[0]

    assert 0.75 * num_tokens <= asyncio.run(count()) <= num_tokens


@pytest.mark.parametrize("keeps_end", [False, True])
def test_a_long_text_is_cut_one_window_at_a_time(processor, monkeypatch, keeps_end):
    text = "".join(f"{number} " for number in range(30_000))
    seen = []
    cut = processor.tokenizer.cut
    monkeypatch.setattr(processor.tokenizer, "cut", lambda *a: seen.append(a[0]) or cut(*a))

    async def main():
        async with aclosing(InputProcessor(Settings(), processor)) as inputs:
            return await inputs.text_encoder.cut(text, 70_000, keeps_end)

    kept, count = asyncio.run(main())
    assert text.endswith(kept) if keeps_end else text.startswith(kept)
    assert count == 70_000 == pytest.approx(len(processor.tokenizer.encode(kept)), abs=4)
    assert max(map(len, seen)) == 32_768
