"""run-batch's input as people save it, and its output over several runs, with a scripted server."""

import json
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from foveal.cli.jsonl import JsonLines
from foveal.cli.run_batch.replies import Replies
from foveal.errors import ConfigError
from tests.cli.describe.test_batch import content, rows
from tests.cli.mocks import LOADING, batch_server
from tests.helpers import ask
from tests.servers import run_foveal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def request(custom_id, text="Hi."):
    return {"custom_id": custom_id, "url": "/v1/chat/completions", "body": {"messages": ask(text)}}


def as_lines(*requests):
    return "".join(json.dumps(one, ensure_ascii=False) + "\r\n" for one in requests)


def run(*requests, **server):
    Path("in.jsonl").write_text(as_lines(*requests))
    with batch_server(**server) as (url, bodies):
        flags = ["-i", "in.jsonl", "-o", "out.jsonl", "--server", url, "--concurrency", 1]
        return run_foveal("run-batch", *flags, text=True).stderr, bodies


@pytest.mark.parametrize("server", [{"model": "other"}, {"root": "other"}])
def test_another_model_may_not_add_to_the_answers(server):
    run(request("a"), root="first")
    before = content()
    said, bodies = run(request("a"), request("b"), **server)
    assert "another model ('first', not 'other')" in said
    assert (bodies, content()) == ([], before)


def test_another_checkpoint_under_the_same_name_is_refused_before_it_loads():
    run(request("a"), root="first")
    flags = ["--model", "other", "--served-model-name", "some/model"]
    done = run_foveal("run-batch", "-i", "in.jsonl", "-o", "out.jsonl", *flags, text=True)
    assert "another model ('first', not 'other')" in done.stderr


def test_a_server_that_comes_back_with_another_model_stops_the_run():
    names = ["first"]

    def restart_at_the_second(number):
        if number == 2:
            names.append("other")
            return LOADING
        return None

    said, _ = run(request("a"), request("b"), model=lambda: names[-1], refuse=restart_at_the_second)
    assert "another model ('first', not 'other')" in said
    assert [row["custom_id"] for row in rows()] == ["a"]


def test_an_answered_line_keeps_its_custom_id_from_a_new_line_before_it():
    run(request("a", "One."))
    said, bodies = run(request("a", "Two."), request("a", "One."), request("a", "One."))
    assert bodies == []
    assert said.endswith("0 answered, 1 done before, 2 failed.\n")
    assert [row["error"] and row["error"]["line"] for row in rows()] == [None, 1, 3]


def test_a_wrong_key_stops_the_run_at_once():
    said, bodies = run(request("a"), request("b"), refuse=lambda _: (401, {"error": "No."}))
    assert "--api-key" in said
    assert (len(bodies), content()) == (1, b"")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([request("a"), request("b")]), "is a JSON array"),
        (json.dumps([request("a"), request("b")], indent=2), "is a JSON array"),
        (f"[{json.dumps(request('a'))},\n{json.dumps(request('b'))}]", "is a JSON array"),
        (json.dumps(request("a"), indent=2), "spreads an object over several lines"),
        ("custom_id,prompt\na,Hi.\n", "has no JSON object"),
    ],
)
def test_a_file_of_another_layout_is_refused_in_one_sentence(text, cause):
    Path("in.json").write_text(text, "utf-16")
    with pytest.raises(ConfigError, match=f"in.json {cause}; put one JSON object on each line"):
        JsonLines(Path("in.json"), "-i")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_piped_requests_in_any_encoding_are_the_same_requests(encoding):
    requests = [request("a", "Café \u0a0a"), request("b", "\u2028😀")]
    run(requests[0])
    with batch_server() as (url, bodies):
        flags = ["-i", "/dev/stdin", "-o", "out.jsonl", "--server", url]
        done = run_foveal("run-batch", *flags, input=as_lines(*requests).encode(encoding))
    assert done.stderr == b"1 answered, 1 done before.\n"
    assert bodies == [requests[1]["body"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_lines_are_read_again_in_any_order_and_encoding(encoding):
    texts = [json.dumps({"n": "é😀\u0a0a" * 700 * n}, ensure_ascii=False) for n in range(5)]
    Path("in.jsonl").write_bytes("\r\n\n".join(texts).encode(encoding))
    with closing(JsonLines(Path("in.jsonl"), "-i")) as lines:
        places = [place for place, _ in lines]
        assert [lines.read(place) for place in reversed(places)] == texts[::-1]
    assert [place.number for place in places] == [1, 3, 5, 7, 9]


def test_utf16_that_has_lost_a_byte_is_refused():
    Path("in.jsonl").write_bytes(as_lines(request("a")).encode("utf-16") + b"\x80")
    with (
        pytest.raises(ConfigError, match="cannot be read"),
        closing(JsonLines(Path("in.jsonl"), "-i")) as lines,
    ):
        list(lines)


def test_a_line_that_is_not_utf8_fails_alone():
    Path("in.jsonl").write_bytes(as_lines(request("a", "é"), request("b")).encode("latin-1"))
    with closing(JsonLines(Path("in.jsonl"), "-i")) as lines, closing(Replies("out")) as replies:
        backlog = replies.find_backlog(lines)
    assert [place.number for place in backlog.to_send] == [2]
    assert "not UTF-8" in backlog.refused[0]["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_requests_stay_on_the_disk(encoding):
    path = Path("in.jsonl")
    path.write_text(as_lines(*(request(str(n), "x" * 50_000) for n in range(200))), encoding)
    tracemalloc.start()
    try:
        with closing(JsonLines(path, "-i")) as lines, closing(Replies("out.jsonl")) as replies:
            backlog = replies.find_backlog(lines)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(backlog.to_send) == 200
    assert peak < path.stat().st_size / 10


def test_an_input_that_is_overwritten_during_the_run_is_not_misread():
    path = Path("in.jsonl")
    path.write_text(as_lines(request("a"), request("b", "x" * 500_000)))
    with closing(JsonLines(path, "-i")) as lines:
        (first, _), _ = lines
        path.write_text(as_lines(request("c")))
        with pytest.raises(ConfigError, match="has changed during the run"):
            lines.read(first)
