"""Request bodies in gzip, and the reader that they share with downloads."""

import gzip
import json
import random

import pytest

from foveal.utils.inflate import InflateError, Inflater
from tests.api.apps import App

BODY = json.dumps({"messages": [{"role": "user", "content": "Hi."}]}).encode()
HEADERS = {"Content-Encoding": "gzip"}


def post(content):
    return App().request("POST", "/v1/chat/completions", content=content, headers=HEADERS)


def test_a_body_of_several_members_is_read_whole():
    reply = post(gzip.compress(BODY[:20]) + gzip.compress(BODY[20:]))
    assert reply.json()["choices"][0]["message"]["content"] == "Hi."


def test_bytes_after_the_stream_are_refused_at_once():
    num_read = 0

    async def chunks():
        nonlocal num_read
        yield gzip.compress(BODY)
        for _ in range(1000):
            num_read += 1
            yield bytes(1000)

    reply = post(chunks())
    assert reply.status_code == 400
    assert "after its end" in reply.json()["error"]["message"]
    assert num_read == 1


@pytest.mark.parametrize("chunk_size", [1, 7, 20_000, 10**6])
def test_members_are_unpacked_however_the_chunks_fall(chunk_size):
    members = [random.Random(0).randbytes(40_000), b"", bytes(100_000), b"end"]
    packed = b"".join(map(gzip.compress, members))
    inflater = Inflater(max_bytes=sum(map(len, members)))
    starts = range(0, len(packed), chunk_size)
    unpacked = b"".join(inflater.feed(packed[start : start + chunk_size]) for start in starts)
    inflater.finish()
    assert unpacked == b"".join(members)
    assert not inflater.has_trailing_bytes


def test_the_limit_is_on_all_members_together():
    assert len(Inflater(max_bytes=2500).feed(gzip.compress(bytes(1000)) * 100)) == 2501


def test_a_flood_of_empty_members_is_refused():
    with pytest.raises(InflateError, match="members"):
        Inflater(max_bytes=100).feed(gzip.compress(b"") * 200_000)
