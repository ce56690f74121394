"""Every command waits for a server that is loading, and for no other."""

import asyncio
import json
import socket

import pytest

from foveal.cli import client, waiting
from foveal.errors import ConfigError
from tests.cli.batch.mocks import LOADING, answer, as_reply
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
    monkeypatch.setattr(client, "_REFUSAL_SECONDS", 0)
    monkeypatch.setattr(waiting, "_PAUSE_SECONDS", 0)


async def first_model_at(url):
    async with client.connect(client.Target(url)) as http:
        return await client.first_model(http)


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
    monkeypatch.setattr(waiting, "LOADING_SECONDS", 0)
    with site(lambda _: as_reply(*LOADING)) as url, pytest.raises(ConfigError, match="still load"):
        asyncio.run(first_model_at(url))


@pytest.mark.parametrize(("status", "advice"), [(401, "with --api-key"), (404, "check the URL")])
def test_a_wrong_key_or_path_is_not_waited_for(status, advice):
    with site(lambda _: (status, {}, b"")) as url, pytest.raises(ConfigError, match=advice):
        asyncio.run(first_model_at(url))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_that_is_held_as_by_vllm_is_waited_for_and_a_free_one_is_not(
    no_pauses, monkeypatch, host
):
    pauses = []

    async def give_up_the_port_at_last(wait):
        wait.is_announced = True
        pauses.append(wait)
        if len(pauses) == 50:
            held.close()

    monkeypatch.setattr(waiting.ServerWait, "pause_for_loading", give_up_the_port_at_last)
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        url = f"{host}:{held.getsockname()[1]}"
        with pytest.raises(ConfigError, match="stopped before it was ready"):
            asyncio.run(first_model_at(url))
    with pytest.raises(ConfigError, match="nothing listens on that port"):
        asyncio.run(first_model_at(url))
    assert len(pauses) == 50
