import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import foveal
from foveal import AsyncModel, Model, Sampling, Settings
from tests.helpers import ROOT, ask, encoded, image, picture, wait_until
from tests.servers import site

SHORT = Sampling(max_tokens=12, ignore_eos=True)
CHAT = ask(image(picture()), "Why?")


def test_every_public_name_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert len(foveal.__all__) == 19
    assert all(getattr(foveal, name) and f"`{name}" in page for name in foveal.__all__)


def test_the_sync_api_answers_as_the_server_does(tiny_model, server, tmp_path):
    expected, path = server.say(CHAT), tmp_path / "a picture.png"
    path.write_bytes(png := encoded(picture()))
    others = set(psutil.Process().children())
    with Model(tiny_model) as model, site(lambda _: (200, {}, png)) as url:
        sources = [path, str(path), png, picture(), url]
        with ThreadPoolExecutor(len(sources)) as pool:
            replies = list(pool.map(lambda source: model.describe(source, "Why?", SHORT), sources))
        assert {(r.text, r.finish_reason, r.usage.image_tokens) for r in replies} == {
            (expected, "length", 28)
        }
        assert "".join(piece.text for piece in model.stream(CHAT, SHORT)) == expected
        weighed = Sampling(max_tokens=1, logprobs=True, top_logprobs=3)
        for piece in (*model.chat(CHAT, weighed).choices, *model.stream(CHAT, weighed)):
            (entry,) = piece.logprobs
            assert entry.top[:1] == (foveal.Logprob(entry.token, entry.token_bytes, entry.logprob),)
            assert (type(entry.top), len(entry.top)) == (tuple, 3)
        questions = ["So?", foveal.Question("Which?", {"cat": "It purrs.", "dog": None})]
        predicate, choice = model.decide(path, questions)
        assert predicate.score == predicate.probabilities[True]
        assert choice.choice == max(choice.probabilities, key=choice.probabilities.get)
        (again,) = model.decide(ask(image(png)), questions[1:])
        assert again.probabilities == pytest.approx(choice.probabilities, abs=1e-4)
        with pytest.raises(foveal.RequestError, match=r"questions\[0\]\.choices"):
            model.decide(path, [foveal.Question("Which?", "cat")])
        schema = {"enum": [{"a": 1}]}
        assert model.describe(png, schema=schema).text == '{"a": 1}'
        assert "".join(piece.text for piece in model.stream(CHAT, schema=schema)) == '{"a": 1}'
        empty = {"type": "object", "properties": {}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": empty}}]
        (call,) = model.chat(CHAT, tools=tools, tool_choice="required").tool_calls[:1]
        assert (call.name, call.arguments) == ("f", "{}")
        assert model.describe(png, sampling=SHORT, max_image_tokens=4).usage.image_tokens == 4
        with pytest.raises(foveal.RequestError, match="chat_template_kwargs"):
            next(model.stream(CHAT, chat_template_kwargs={"messages": []}))
        with pytest.raises(foveal.RequestError, match=r"must be a foveal\.Sampling"):
            model.chat(CHAT, {"max_tokens": 3})
        with pytest.raises(foveal.RequestError, match="--allow-private-media"):
            model.chat(ask(image(url)))  # a message may be a stranger's

        abandoned = model.stream(CHAT, Sampling(ignore_eos=True))
        next(abandoned)
        abandoned.close()
        wait_until(lambda: not model._model._service._queue)
        left_open = model.stream(CHAT, Sampling(ignore_eos=True))
        next(left_open)
    assert set(psutil.Process().children()) <= others
    for call in (lambda: next(left_open), lambda: model.chat(CHAT)):
        with pytest.raises(foveal.UnavailableError):
            call()


def test_the_async_api_answers_as_the_server_does(tiny_model, server):
    async def run():
        async with AsyncModel(Settings(model=tiny_model, max_num_seqs=2)) as model:
            replies = await asyncio.gather(*(model.chat(CHAT, SHORT) for _ in range(15)))
            pieces = [piece.text async for piece in model.stream(CHAT, SHORT)]
            return {"".join(pieces), *(reply.text for reply in replies)}

    assert asyncio.run(run()) == {server.say(CHAT)}


def test_a_model_that_cannot_load_leaves_nothing_running(tmp_path):
    others = set(psutil.Process().children())
    with pytest.raises(foveal.ConfigError, match=r"no config\.json"):
        Model(tmp_path)
    assert set(psutil.Process().children()) <= others
