"""Large bodies and large replies."""

import asyncio
import json
import threading
import weakref
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal import RequestError, Settings
from foveal.api.body import BodyParser
from foveal.api.exchange import AppState, Exchange
from foveal.api.json_writer import json_chunks
from foveal.api.store import ConversationStore
from foveal.config.settings import ServerSettings
from foveal.service.catalog.single import SingleModel
from foveal.service.core import Service
from foveal.service.trace import Trace
from tests.helpers import ask

VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


def parse_all(bodies, read=len):
    async def main():
        parser = BodyParser(64, 2_000_000)
        encoded = (bytearray(json.dumps(body).encode()) for body in bodies)
        return await asyncio.gather(*(parser.parse(body, read) for body in encoded))

    return asyncio.run(main())


@pytest.mark.parametrize("value", [{}, [], "ab"])
def test_a_million_tiny_objects_are_refused_unparsed(value, monkeypatch):
    monkeypatch.setattr(json, "loads", lambda *_, **__: pytest.fail("it was parsed"))
    with pytest.raises(RequestError, match="over 500,000 JSON objects"):
        parse_all([{"padding": [value] * 1_400_000}])


def test_json_inside_a_message_is_only_text():
    assert parse_all([{"text": json.dumps([{"": []}] * 300_000)}]) == [1]


def test_dense_bodies_are_parsed_one_at_a_time_and_freed():
    class Marker:
        pass

    alive, counts = weakref.WeakSet(), []

    def read(body):
        body["marker"] = Marker()
        alive.add(body["marker"])
        threading.Event().wait(0.02)
        counts.append(len(alive))

    parse_all([{"padding": [0.5] * 100_000}] * 8, read)
    assert counts == [1] * 8


@given(VALUES)
def test_chunks_join_to_the_same_json(value):
    assert json.loads("".join(json_chunks(value))) == value
    assert json.loads("".join(json_chunks({"lazy": iter([value] * 3)}))) == {"lazy": [value] * 3}


def test_a_long_list_is_converted_only_as_it_is_written():
    converted = []
    chunks = json_chunks({"a": [{"b": map(converted.append, range(10**6))}]})
    assert len(next(chunks)) < 40_000
    assert len(converted) < 20_000


def test_a_long_list_of_token_ids_is_written_in_chunks():
    assert max(map(len, json_chunks({"tokens": tuple(range(100_000))}))) < 40_000


LOGPROBS = {"top_logprobs": 20, "include": ["message.output_text.logprobs"], "input": "Hi."}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": ask("Hi."), "logprobs": True, "top_logprobs": 20}),
        ("/v1/completions", {"prompt": "Hi.", "logprobs": 20}),
        ("/v1/responses", LOGPROBS),
        ("/v1/responses", LOGPROBS | {"stream": True}),
    ],
)
def test_other_tasks_run_while_a_large_reply_is_written(tiny_model, path, fields):
    """The client takes everything at once, so only the server can let the loop turn."""
    sizes, has_begun = [0], asyncio.Event()

    async def count_turns():
        while True:
            if sizes[-1]:
                sizes.append(0)
            await (asyncio.sleep(0) if has_begun.is_set() else has_begun.wait())

    async def send(message):
        has_begun.set()
        sizes[-1] += len(message.get("body", b""))

    async def main():
        messages = asyncio.Queue()
        body = json.dumps(fields | {"max_tokens": 600, "ignore_eos": True}).encode()
        messages.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "headers": [], "state": {"trace": Trace(), "owner": ""}}
        async with aclosing(Service(Settings(model=tiny_model, kernels="reference"))) as service:
            await service.start()
            state = AppState(
                catalog=SingleModel(service, ["tiny"]),
                settings=ServerSettings(),
                parser=BodyParser(64, 1000),
                store=ConversationStore(0, 1),
            )
            exchange = Exchange(state, path)
            counting = asyncio.create_task(count_turns())
            await exchange(scope, messages.get, send)
            counting.cancel()

    asyncio.run(main())
    assert sum(sizes) > 200_000
    assert max(sizes) < 60_000
