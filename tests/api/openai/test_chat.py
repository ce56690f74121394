"""Replies, streams and refusals, through a real server."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from foveal.api.openai.requests import UNSUPPORTED
from foveal.protocol.sampling import FIELD_NAMES
from tests.engines import Reference
from tests.helpers import ask, data_url, encoded, image, picture, say
from tests.servers import error_of, site

HELLO = [{"role": "user", "content": "Tell me about the sea."}]
LOOK = ask(image(picture()), "Describe this image.")


def events_of(response):
    assert response.status_code == 200, response.text
    *events, last = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def test_the_reply_is_transformers_own(server, tiny_model):
    reference = Reference(tiny_model)
    inputs = reference.inputs(LOOK)
    ids, logprobs = reference.generate(inputs, 12)
    reply = server.chat(LOOK, logprobs=True, top_logprobs=3, skip_special_tokens=False)
    (choice,) = reply.choices
    assert choice.message.content == reference.processor.decode(ids)
    assert choice.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        inputs["input_ids"].numel(),
        12,
    )
    for entry, expected in zip(choice.logprobs.content, logprobs.topk(3).values, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            expected.tolist(), abs=2e-4
        )


def test_a_stream_is_role_then_text_then_reason_then_usage(server):
    response = server.post(LOOK, stream=True, stream_options={"include_usage": True})
    first, *_, ending, usage = events_of(response)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert ending["choices"][0]["finish_reason"] == "length"
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 12)


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_equals_the_whole_reply(server, seed):
    """A random model says half characters all the time, and meets the stop strings by chance."""
    fields = {"temperature": 1, "seed": seed, "n": 3, "max_tokens": 60, "logprobs": True}
    fields |= {"stop": ["e t", "a"][: seed % 3], "ignore_eos": False}
    whole = server.chat(LOOK, **fields).choices
    pieces = [
        choice for chunk in server.chat(LOOK, stream=True, **fields) for choice in chunk.choices
    ]
    assert len({choice.message.content for choice in whole}) == 3
    for choice in whole:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert [p.finish_reason for p in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert sum(len(p.logprobs.content) for p in own[1:]) == len(choice.logprobs.content)


def test_how_an_answer_ends(server, processor):
    (eos,), (letter,) = processor.eos_token_ids, processor.tokenizer.encode("a")

    def ending(token, messages=HELLO, **fields):
        reply = server.chat(messages, logit_bias={token: 100}, **fields)
        (choice,) = reply.choices
        return choice.message.content, choice.finish_reason, reply.usage.completion_tokens

    assert ending(eos, ignore_eos=False) == ("", "stop", 1)
    assert ending(eos, ignore_eos=True) == ("", "length", 12)
    assert ending(letter, max_tokens=None, max_completion_tokens=3) == ("aaa", "length", 3)
    assert ending(letter, stop="aaaa", max_tokens=4000) == ("", "stop", 4)
    assert ending(letter, stop_token_ids=[letter]) == ("", "stop", 1)
    full = server.chat(ask("?" * 4080), max_tokens=None)
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (4096, "length")


def test_a_follow_up_turn_reports_cached_tokens(server):
    first = ask(image(picture(41)), "What is it?")
    cold = server.chat(first).usage
    warm = server.chat([*first, say("assistant", "A cat."), *ask("Why?")]).usage
    assert cold.prompt_tokens_details.cached_tokens == 0
    assert warm.prompt_tokens_details.cached_tokens == cold.prompt_tokens // 16 * 16


def test_concurrent_requests_get_their_own_answers(server):
    chats = [ask(image(picture(100 + i)), "What?") for i in range(60)]  # more than the engine holds
    with ThreadPoolExecutor(len(chats)) as pool:
        together = list(pool.map(server.say, chats))
    assert together == [server.say(chat) for chat in chats]


def test_a_requests_links_are_fetched_concurrently(server):
    both = threading.Barrier(2, timeout=20)

    def respond(request):
        both.wait()
        return 200, {}, encoded(picture(int(request.path[1:])))

    with site(respond) as url:
        linked = server.say(ask(image(url + "/1"), image(url + "/2")))
    assert linked == server.say(ask(image(picture(1)), image(picture(2))))


CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
SAME_PROMPTS = {
    "string content": (HELLO, ask(HELLO[0]["content"])),
    "image_url as a string": (
        ask({"type": "image_url", "image_url": data_url(encoded(picture()))}),
        ask(image(picture())),
    ),
    "developer": ([say("developer", "Hi."), *HELLO], [say("system", "Hi."), *HELLO]),
    "null content": (
        [*HELLO, {"role": "assistant", "content": None, "tool_calls": None, "audio": None}, *HELLO],
        [*HELLO, say("assistant"), *HELLO],
    ),
    "a clean twin": (ask(image(picture().convert("RGBA"))), ask(image(encoded(picture(), "BMP")))),
}


@pytest.mark.parametrize("name", SAME_PROMPTS)
def test_what_is_right_gets_the_answer_of_its_clean_form(server, name):
    assert server.say(SAME_PROMPTS[name][0]) == server.say(SAME_PROMPTS[name][1])


def test_nulls_idle_values_and_unknown_fields_change_nothing(server):
    nulls = dict.fromkeys([*FIELD_NAMES, *UNSUPPORTED, "tools", "stream_options", "model"])
    idle = {"store": False, "response_format": {"type": "text"}, "tools": [], "novelty": {"a": 1}}
    for fields in (nulls, idle):
        reply = server.post(HELLO, **fields | {"max_tokens": 12, "ignore_eos": True}).json()
        assert reply["choices"][0]["message"]["content"] == server.say(HELLO)


def test_an_image_in_a_tool_result_is_seen(server):
    def about(seed):
        result = say("tool", image(picture(seed))) | {"tool_call_id": "c1"}
        return server.say([*HELLO, {"role": "assistant", "tool_calls": [CALL]}, result])

    assert about(1) != about(2)


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (1, 5000), (3, 3), (690, 15420)], ids=str)
def test_any_shape_is_answered(server, size):
    assert server.chat(ask(image(Image.new("RGB", size, "teal")))).usage.completion_tokens == 12


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 2),
        ("top_k", 1.5),
        ("min_p", True),
        ("max_tokens", 0),
        ("max_completion_tokens", "many"),
        ("n", 0),
        ("seed", 2**70),
        ("stop", [1]),
        ("logit_bias", {"cat": 1}),
        ("logit_bias", {"99999": 1}),
        ("top_logprobs", 3),
        ("stream", "yes"),
        ("max_image_tokens", 0),
        ("response_format", "json"),
        ("tool_choice", "required"),
        ("modalities", ["text", "audio"]),
    ],
)
def test_a_bad_or_unsupported_field_is_named(server, field, value):
    assert server.refusal(HELLO, **{field: value})["param"] == field


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("messages", "param", "cause"),
    [
        ([], "messages", "empty"),
        ([{"role": "narrator", "content": "x"}], "messages[0].role", "narrator"),
        ([{"role": "user"}], "messages[0].content", "missing"),
        ([HELLO[0] | {"images": ["x"]}], "messages[0].images", "image_url"),
        (ask("x", {"type": "input_audio"}), "messages[0].content[1].type", "input_audio"),
        (ask(image(picture(), "huge")), "messages[0].content[0].image_url.detail", "low"),
        ([*LOOK, *ask("x", image(b"<html>" * 9999))], "messages[1].content[1].image_url", "HTML"),
        (ask(image("http://localhost:1/")), "messages[0].content[0].image_url", "-media-domains"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_placed_before_any_response(server, messages, param, cause, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(messages, stream=stream)
    assert caught.value.param == param
    assert cause in caught.value.message
    assert len(caught.value.message) < 500


def test_a_long_prompt_is_refused_with_the_images_share(server):
    messages = ask(*[image(picture(size=(96, 96)))] * 110, "Well?")
    error = server.refusal(messages, stream=True)
    count = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    assert error["code"] == "context_length_exceeded"
    assert f"{count:,} tokens (4,400 from 110 images)" in error["message"]
    assert "maximum context length is 4096 tokens" in error["message"]


def test_tokenize_shows_the_prompt_that_is_answered(server, tiny_model):
    messages = ask(image(picture(), "low"), "<image>?", image(picture()))
    shown = server.http.post("/tokenize", json={"messages": messages}).json()
    assert shown["images"] == [
        {"tokens": 4, "start": 6, "width": 32, "height": 32},
        {"tokens": 28, "start": 19, "width": 96, "height": 64},
    ]
    slot = Reference(tiny_model).processor.image_token_id
    starts = [entry["start"] for entry in shown["images"]]
    assert [shown["tokens"][:start].count(slot) for start in starts] == [0, 4]
    assert [shown["tokens"][start] for start in starts] == [slot, slot]
    assert shown["count"] == server.chat(messages).usage.prompt_tokens
    assert shown["prompt"] == Reference(tiny_model).processor.decode(shown["tokens"])


def test_other_mistakes_have_openais_form(server):
    assert server.refusal(HELLO, 404, model="other")["code"] == "model_not_found"
    assert "/v1" in error_of(server.http.post("/chat/completions"), 404)["message"]
    error_of(server.http.get("/v1/chat/completions"), 405)
    for body in (b"", b'{"model": ', b"[]", b"\xff\xfe\xfd", b'{"seed": ' + b"9" * 5000 + b"}"):
        assert (
            error_of(server.http.post("/v1/chat/completions", content=body), 400)["code"]
            == "invalid_json"
        )
    assert server.client.models.retrieve("tiny").id == "tiny"


WORDS = ["role", "content", "type", "text", "image_url", "url", "user", "function", "name", "1"]
# No generated string can be a link: the server may fetch from 127.0.0.1, and nothing spells it.
ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from([*WORDS, "data:", "file:", "<image>", "\ud800"])
    | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3)
    ),
    max_leaves=6,
)
PROPERTY = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else list(value):
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places_in(value[key])


def assert_no_server_error(server, body):
    response = server.http.post("/v1/chat/completions", content=body)
    if response.status_code != 200:
        assert 400 <= response.status_code < 500, response.text
        error_of(response, response.status_code)
    assert 'data: {"error"' not in response.text


@settings(PROPERTY, max_examples=700)
@given(st.integers(0), ANY_JSON)
def test_any_json_in_any_place_is_answered_or_refused(server, place, value):
    messages = [
        *LOOK,
        {"role": "assistant", "tool_calls": [CALL]},
        say("tool", "x") | {"name": "n"},
    ]
    others = ["stream", "stream_options", "tool_choice", "chat_template_kwargs", "cache_salt"]
    body = dict.fromkeys([*FIELD_NAMES, *others, "max_image_tokens", "model", "response_format"])
    body |= {"messages": messages, "tools": [CALL], "temperature": 1, "max_completion_tokens": 2}
    body = json.loads(json.dumps(body))
    holder, key = random.Random(place).choice(list(places_in(body)))
    holder[key] = value
    assert_no_server_error(server, json.dumps(body))


@settings(PROPERTY, max_examples=150)
@given(
    st.binary(), st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP"]), st.integers(0, 200)
)
def test_any_bytes_are_answered_or_refused(server, noise, kind, at):
    assert_no_server_error(server, noise)
    file = encoded(picture(), kind)
    for data in (file[:at] + noise, file[:at] + noise + file[at + len(noise) :]):
        assert_no_server_error(server, json.dumps(server.body(ask(image(data)), max_tokens=1)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_prediction_is_counted_in_the_usage_and_changes_no_text(server, stream):
    fields = {"max_tokens": 60, "ignore_eos": False}
    fields["structured_outputs"] = {"regex": "( the| fox| sea| cat){70}"}
    plain = server.post(HELLO, **fields).json()
    text = plain["choices"][0]["message"]["content"]
    parts = [{"type": "text", "text": part} for part in (text[:50], "?", text[50:])]
    fields |= {"prediction": {"type": "content", "content": parts}, "stop": text[-12:] + "!"}
    if stream:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, reply = events_of(server.post(HELLO, **fields, **options))
        said = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    else:
        said = (reply := server.post(HELLO, **fields).json())["choices"][0]["message"]["content"]
    assert said == text
    assert "completion_tokens_details" not in plain["usage"]
    counts = reply["usage"]["completion_tokens_details"]
    assert 0 < counts["accepted_prediction_tokens"] < reply["usage"]["completion_tokens"]
    assert counts["rejected_prediction_tokens"] > 0
    assert server.refusal(HELLO, prediction={"type": "file"})["param"] == "prediction.type"
