"""Ollama's API, through its own client. The answers are those of OpenAI's route."""

import json
import math
from contextlib import closing

import ollama
import pytest

from foveal import EngineError, RequestError
from foveal.api.ollama import chat, generate
from foveal.protocol.outputs import FunctionCall, Piece
from tests.api import apps
from tests.helpers import ask, encoded, image, picture
from tests.pooling_models import assert_close
from tests.servers import paused

PNG = encoded(picture())
HELLO = [{"role": "user", "content": "Hello."}]
SHORT = {"num_predict": 8}


@pytest.fixture
def client(server):
    with closing(ollama.Client(server.url, trust_env=False)) as client:
        yield client


def answer(server, messages, **fields):
    return server.say(messages, max_tokens=8, ignore_eos=False, **fields)


def test_a_chat_with_an_image_is_the_same_whole_and_streamed(client, server):
    messages = [{"role": "user", "content": "Why?", "images": [PNG]}]
    expected = server.chat(ask(image(PNG), "Why?"), max_tokens=8, ignore_eos=False, logprobs=True)
    (choice,) = expected.choices
    whole = client.chat("tiny:latest", messages, options=SHORT, logprobs=True, top_logprobs=2)
    *lines, last = client.chat("tiny", messages, options=SHORT, stream=True)
    assert whole.message.content == choice.message.content
    assert "".join(line.message.content for line in lines) == choice.message.content
    assert not any(line.done for line in lines)
    for end in (whole, last):
        assert (end.done, end.done_reason, end.model) == (True, choice.finish_reason, "tiny")
        assert end.prompt_eval_count == expected.usage.prompt_tokens
        assert end.eval_count == expected.usage.completion_tokens
        assert end.total_duration == pytest.approx(end.prompt_eval_duration + end.eval_duration)
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert [entry.logprob for entry in whole.logprobs] == pytest.approx(logprobs, abs=1e-4)
    assert len(whole.logprobs[0].top_logprobs) == 2


def test_a_prompt_goes_through_the_template_unless_it_is_raw(client, server):
    messages = [{"role": "system", "content": "Be brief."}, *ask(image(PNG), "Why?")]
    reply = client.generate("tiny", "Why?", system="Be brief.", images=[PNG], options=SHORT)
    assert reply.response == answer(server, messages)
    raw = client.generate("tiny", "Why?", raw=True, options=SHORT, stream=True)
    completion = server.client.completions.create(model="tiny", prompt="Why?", max_tokens=8)
    assert "".join(line.response for line in raw) == completion.choices[0].text


def test_the_options_are_the_sampling_fields(client, server):
    shared = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    options = {**shared, **SHORT, "repeat_penalty": 1.3, "num_ctx": 8192, "num_gpu": 0}
    text = client.chat("tiny", HELLO, options=options).message.content
    assert text == answer(server, HELLO, **shared, repetition_penalty=1.3) != answer(server, HELLO)
    cut = client.chat("tiny", HELLO, options=options | {"stop": [text[-2:]]})
    assert (cut.message.content, cut.done_reason) == (text[: text.index(text[-2:])], "stop")


def test_format_constrains_the_answer(client):
    reply = client.chat("tiny", HELLO, format={"enum": [{"a": 1}]})
    assert json.loads(reply.message.content) == {"a": 1}
    assert client.generate("tiny", "Hi.", format="json", options=SHORT).response.startswith("{")


def test_the_lists_describe_the_model(client, server):
    (listed,) = client.list().models
    (running,) = client.ps().models
    shown = client.show("tiny")
    assert (listed.model, listed.details.family, running.size_vram) == ("tiny", "idefics3", 0)
    assert listed.size > 0
    assert shown.capabilities == ["completion", "tools", "vision"]
    assert shown.modelinfo["idefics3.context_length"] == running.context_length > 0
    assert server.http.get("/api/version").json().keys() == {"version", "foveal"}
    assert server.http.post("/api/show", json={"name": "other"}).status_code == 404


def test_embeddings_are_transformers_own_and_cut_only_if_asked(embedder, embedder_reference):
    with closing(ollama.Client(embedder.url, trust_env=False)) as client:
        expected = list(map(embedder_reference.embed, ["a cat", "the sea"]))
        assert_close(client.embed("tiny", ["a cat", "the sea"]).embeddings, expected)
        assert_close(client.embeddings("tiny", "a cat").embedding, expected[0])
        assert client.embed("tiny", []).embeddings == []
        (cut,) = client.embed("tiny", "z" * 900, truncate=True, dimensions=8).embeddings
        assert len(cut) == 8
        with pytest.raises(ollama.ResponseError, match="set truncate to true"):
            client.embed("tiny", "z" * 900)


def test_a_silent_stream_is_kept_alive_by_lines_of_json(server):
    body = {"messages": HELLO, "options": SHORT}
    with paused(server.engine), server.http.stream("POST", "/api/chat", json=body) as reply:
        line = json.loads(next(reply.iter_lines()))
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert (line["message"]["content"], line["done"]) == ("", False)


def scripted(monkeypatch, *steps):
    """Returns the lines of a stream whose backend gives these pieces, or raises these errors."""
    remaining = [*steps, None]

    async def start(self, source, sampling):
        pass

    async def next_pieces(self):
        step = remaining.pop(0)
        if isinstance(step, Exception):
            raise step
        return [step] if step else []

    monkeypatch.setattr(apps._EchoRequest, "start", start, raising=False)
    monkeypatch.setattr(apps._EchoRequest, "next_pieces", next_pieces, raising=False)
    reply = apps.App().request("POST", "/api/chat", json={"messages": HELLO})
    return [json.loads(line) for line in reply.text.splitlines()]


def test_thinking_and_calls_come_before_the_last_line(monkeypatch):
    call = FunctionCall("c1", "click", '{"x": 3}')
    ending = Piece(0, "", "tool_calls", tool_calls=(call,))
    lines = scripted(monkeypatch, Piece(0, "", reasoning="Hm."), ending)
    thought, called, last = (ollama.ChatResponse(**line) for line in lines)
    assert thought.message.thinking == "Hm."
    assert called.message.tool_calls[0].function.arguments == {"x": 3}
    assert (called.done, last.done_reason, last.message.tool_calls) == (False, "stop", None)


def test_a_stream_that_fails_ends_with_an_error_line(monkeypatch):
    first, last = scripted(monkeypatch, Piece(0, "A"), EngineError("The engine stopped."))
    assert (first["message"]["content"], last) == ("A", {"error": "The engine stopped."})


def test_a_result_without_a_name_or_an_id_gets_its_calls():
    calls = [{"function": {"name": name, "arguments": {"x": 1}}} for name in ("f", "g", "f")]
    results = [{"role": "tool", "content": "1", "tool_name": "g"}, *[{"role": "tool"}] * 2]
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls, "thinking": "Hm."}, *results]
    source = chat.read_request({"messages": messages, "tools": tools}).source
    _, caller, *answers = source.messages
    ids = [call.id for call in caller.tool_calls]
    assert len(set(ids)) == 3
    assert [one.extras["tool_call_id"] for one in answers] == [ids[1], ids[0], ids[2]]
    assert [one.extras["name"] for one in answers] == ["g", "f", "f"]
    assert caller.extras == {"reasoning_content": "Hm."}
    assert [function.name for function in source.tool_choice.functions] == ["f", "g"]


@pytest.mark.parametrize(
    ("think", "effort"), [(None, None), (False, "none"), (True, "medium"), ("low", "low")]
)
def test_think_is_the_reasoning_effort(think, effort):
    assert generate.read_request({"prompt": "a", "think": think}).source.reasoning_effort == effort


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (0, 0),
        ("0", 0),
        (2.5, 2.5),
        ("1h30m", 5400),
        ("500ms", 0.5),
        ("300s", 300),
        ("-1s", math.inf),
        (-1, math.inf),
    ],
)
def test_keep_alive_is_seconds_or_a_duration(value, seconds):
    assert chat.read_request({"keep_alive": value}).keep_alive == seconds


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"keep_alive": "5 minutes"}, "keep_alive"),
        ({"format": "yaml"}, "format"),
        ({"think": "deeply"}, "think"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"options": {"repeat_penalty": 1.2, "repeat_last_n": 64}}, "options.repeat_last_n"),
        ({"context": [1, 2]}, "context"),
        ({"messages": HELLO}, "messages"),
        ({"image": "AAAA"}, "image"),
        ({"suffix": "b"}, "suffix"),
        ({"raw": True, "images": ["AAAA"]}, "images"),
    ],
)
def test_a_field_is_honoured_or_refused(fields, param):
    with pytest.raises(RequestError) as caught:
        generate.read_request({"prompt": "a"} | fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/api/chat", {"messages": HELLO, "images": ["AAAA"]}, "Put them in a message"),
        ("/api/chat", {"messages": [HELLO[0] | {"image": "AAAA"}]}, "messages[0].image: "),
        ("/api/chat", {"messages": HELLO, "system": "Be brief."}, "the role system"),
        ("/api/chat", {"prompt": "Hello."}, "/api/generate"),
        ("/api/embed", {"prompt": "a"}, "as input"),
        ("/api/embeddings", {"input": "a"}, "use /api/embed"),
    ],
)
def test_nothing_in_another_routes_field_is_lost(path, body, words):
    reply = apps.App().request("POST", path, json=body)
    assert reply.status_code == 400
    assert words in reply.json()["error"]


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda client: client.chat("other", HELLO), 404, "Use 'tiny'"),
        (lambda client: client.chat("tiny", HELLO, think=True), 400, "not support thinking"),
        (lambda client: client.generate("tiny", "a", images=[PNG[:99]]), 400, "images[0]: the"),
        (lambda client: client.generate("tiny", keep_alive=0), 400, "--idle-timeout"),
        (lambda client: client.embed("tiny", "a"), 400, "cannot embed"),
        (lambda client: client.embed("tiny", []), 400, "cannot embed"),
        (lambda client: client.pull("other"), 404, "foveal serve MODEL"),
        (lambda client: client.create("other", from_="tiny"), 404, "--config"),
        (lambda client: client.delete("tiny"), 404, "hf cache rm"),
    ],
)
def test_a_refusal_reaches_the_client_with_its_remedy(client, call, status, words):
    with pytest.raises(ollama.ResponseError) as caught:
        call(client)
    assert caught.value.status_code == status
    assert words in caught.value.error


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/v1/audio/transcriptions", "does not have this route. It takes text"),
        ("/v1/responses/compact", "does not have this route"),
        ("/api/unknown", "/openapi.json"),
        ("/v1/api/chat", "has no /v1"),
        ("/api/tags", "GET"),
    ],
)
def test_a_route_that_foveal_lacks_does_not_blame_the_base_url(path, words):
    text = apps.App().request("POST", path).text
    assert words in text
    assert "ends in /v1" not in text
