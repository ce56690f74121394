"""Every command waits for a server that is loading, and all try again by one policy."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from foveal.cli.client import readiness, retries
from foveal.cli.client.base import Callbacks
from foveal.cli.client.http import Target
from foveal.cli.client.server import ServerClient
from foveal.errors import ConfigError, EngineError, FovealError
from tests.cli.mocks import LOADING, answer, as_reply, batch_server
from tests.helpers import SAMPLES, ask
from tests.servers import run_foveal, site

NOT_READY = 503, {"error": {"message": "Try again shortly.", "param": None, "code": "not_ready"}}
MODELS = 200, {"data": [{"id": "some/model"}]}


@pytest.mark.parametrize(
    ("command", "method"),
    [
        (["describe-image", SAMPLES / "cat.png", "--server"], "GET"),
        (["convert", SAMPLES / "cat.png", "--server"], "GET"),
        (["run-batch", "-i", "in.jsonl", "-o", "-", "--server"], "GET"),
        (["bench", "--model", "some/model", "--num-requests", 1], "GET"),
        (["chat", "--server"], "POST"),  # the model is listed before it is loaded
    ],
)
def test_a_command_waits_and_says_so(tmp_path, command, method):
    request = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": ask("Hi.")}}
    (tmp_path / "in.jsonl").write_text(json.dumps(request))
    refusals = [LOADING]

    def respond(handler):
        if refusals and (method == "GET" or handler.command == method):
            return as_reply(*refusals.pop())
        if handler.command == "GET":
            return as_reply(*MODELS)
        return answer(json.loads(handler.body), "A cat.")

    with site(respond) as url:
        done = run_foveal(*command, url, cwd=tmp_path, input="Hi.\n", text=True)
    assert done.returncode == 0, done.stderr
    assert f"{url}/v1/ is loading its model. Waiting" in done.stderr


@pytest.fixture
def no_pauses(monkeypatch):
    """Gives the retries a clock on which a pause passes at once."""
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(readiness, "_REFUSAL_SECONDS", 0)
    monkeypatch.setattr(retries, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))


async def first_model_at(url):
    async with aclosing(ServerClient(Target(url))) as client:
        return (await client.find_model()).name


def test_a_url_may_end_at_a_root_path():
    def respond(handler):
        return as_reply(*MODELS) if handler.path == "/vision/v1/models" else (404, {}, b"")

    with site(respond) as url:
        assert asyncio.run(first_model_at(f"{url}/vision")) == "some/model"


def test_a_long_wait_is_announced_once(no_pauses, capsys):
    replies = [MODELS, *[NOT_READY] * 30]
    with site(lambda _: as_reply(*replies.pop())) as url:
        assert asyncio.run(first_model_at(url)) == "some/model"
    assert capsys.readouterr().err.count("is loading its model") == 1


def test_a_wait_ends_with_the_true_cause(no_pauses, monkeypatch):
    monkeypatch.setattr(retries, "LOADING_SECONDS", 0)
    with site(lambda _: as_reply(*LOADING)) as url, pytest.raises(ConfigError, match="still load"):
        asyncio.run(first_model_at(url))


@pytest.mark.parametrize(("status", "advice"), [(401, "with --api-key"), (404, "check the URL")])
def test_a_wrong_key_or_path_is_not_waited_for(status, advice):
    with site(lambda _: (status, {}, b"")) as url, pytest.raises(ConfigError, match=advice):
        asyncio.run(first_model_at(url))


def refusal(status, code=None):
    return status, {"error": {"message": "No.", "param": None, "code": code}}


async def is_answered(url, method):
    async with aclosing(ServerClient(Target(url))) as client:
        if method == "post":
            return (await client.post("chat/completions", b"{}")).is_success
        try:
            return bool(await client.chat({"messages": ask("Hi.")}))
        except FovealError:
            return False


@pytest.mark.parametrize("method", ["chat", "post"])
@pytest.mark.parametrize(
    ("reply", "num_retries"),
    [
        (refusal(429), 120),  # so a run gets through a server that is nearly always full
        (refusal(502), 120),
        (refusal(500), 1),
        (refusal(503, "out_of_memory"), 1),
        (refusal(503, "engine_failed"), 0),
        (refusal(400), 0),
    ],
)
def test_every_request_is_tried_again_by_one_policy(no_pauses, method, reply, num_retries):
    with batch_server(refuse=lambda number: number <= num_retries and reply) as (url, _):
        assert asyncio.run(is_answered(url, method))
    with batch_server(refuse=lambda _: reply) as (url, bodies):
        assert not asyncio.run(is_answered(url, method))
    assert len(bodies) == 1 + num_retries


def test_an_answer_that_has_been_shown_in_part_is_not_begun_again(no_pauses):
    pieces = []

    def respond(handler):
        if handler.command == "GET":
            return as_reply(*MODELS)
        chunk = json.dumps({"choices": [{"delta": {"content": "A c"}}]})
        return 200, {"Content-Type": "text/event-stream"}, f"data: {chunk}\n\n".encode()

    async def chat(url):
        async with aclosing(ServerClient(Target(url))) as client:
            await client.chat({"messages": ask("Hi.")}, Callbacks(pieces.append))

    with site(respond) as url, pytest.raises(EngineError):
        asyncio.run(chat(url))
    assert [piece.text for piece in pieces] == ["A c"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_vllm_that_is_loading_is_waited_for_and_a_closed_port_is_not(
    no_pauses, monkeypatch, host
):
    pauses = []
    wait_for_loading = retries.Retries.wait_for_loading

    async def stop_it_at_last(self):
        await wait_for_loading(self)
        pauses.append(self)
        if len(pauses) == 5:
            vllm.stdin.close()
            vllm.wait()

    monkeypatch.setattr(retries.Retries, "wait_for_loading", stop_it_at_last)
    with socket.socket() as held:  # as vLLM holds its port, without listening
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        program = "import sys; print(flush=True); sys.stdin.read()"
        command = [sys.executable, "-c", program, "/bin/vllm", "serve", f"--port={port}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as vllm:
            vllm.stdout.readline()
            with pytest.raises(ConfigError, match="stopped before it was ready"):
                asyncio.run(first_model_at(f"{host}:{port}"))
        with pytest.raises(ConfigError, match="nothing listens on that port"):
            asyncio.run(first_model_at(f"{host}:{port}"))
    assert len(pauses) == 5
