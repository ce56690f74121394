"""Anthropic's Messages API, through its own client."""

import base64

import anthropic
import pytest

from tests.api.openai.test_typed import Click
from tests.helpers import ask, document, encoded, file, image, picture, say

PNG, PDF = encoded(picture()), document([picture(1), picture(2)])
TOOL = {"name": "click", "input_schema": Click.model_json_schema()}
HELLO = [{"role": "user", "content": "Hello."}]


def block(kind, data, media_type):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


LOOK = ask(block("image", PNG, "image/png"), "Why?")


def client_for(server, api_key="none"):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=server.url, api_key=api_key, max_retries=0, http_client=direct
    )


@pytest.fixture
def messages(server):
    with client_for(server) as client:
        yield client.messages


@pytest.mark.parametrize(
    ("fields", "chat"),
    [
        ({"messages": LOOK}, ask(image(PNG), "Why?")),
        ({"messages": ask(block("document", PDF, "application/pdf"))}, ask(file(PDF))),
        ({"messages": HELLO, "system": "Be brief."}, [say("system", "Be brief."), *HELLO]),
    ],
)
def test_it_answers_and_counts_as_the_same_chat_does(server, messages, fields, chat):
    expected = server.chat(chat, ignore_eos=False)
    whole = messages.create(model="tiny", max_tokens=12, **fields)
    with messages.stream(model="tiny", max_tokens=12, **fields) as stream:
        streamed = stream.get_final_message()
    for reply in (whole, streamed):
        assert [part.text for part in reply.content] == [expected.choices[0].message.content]
        assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 12)
        num_read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert num_read == expected.usage.prompt_tokens
    assert messages.count_tokens(model="tiny", **fields).input_tokens == num_read


def test_a_call_is_made_and_its_result_may_be_a_picture(messages):
    asked = {"model": "tiny", "max_tokens": 300, "tools": [TOOL], "messages": HELLO}
    forced = asked | {"tool_choice": {"type": "tool", "name": "click"}}
    whole = messages.create(**forced)
    with messages.stream(**forced) as stream:
        assert stream.get_final_message().content[0].input == whole.content[0].input
    (call,) = whole.content
    assert (whole.stop_reason, call.name) == ("tool_use", "click")
    Click.model_validate(call.input)

    def count(content):
        result = {"type": "tool_result", "tool_use_id": call.id, "content": content}
        turns = [*HELLO, {"role": "assistant", "content": whole.content}, *ask(result)]
        return messages.count_tokens(model="tiny", tools=[TOOL], messages=turns).input_tokens

    assert count(LOOK[0]["content"]) > count("Why?") + 4


def test_a_begun_answer_is_continued_and_a_stop_sequence_is_named(server, messages):
    begun = [*HELLO, say("assistant", "It is")]
    text = server.say(begun, continue_final_message=True, ignore_eos=False)
    stop = next(letter for letter in text[2:] if letter.isalpha())
    reply = messages.create(model="tiny", max_tokens=12, messages=begun, stop_sequences=[stop])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)
    assert "".join(part.text for part in reply.content) == text.partition(stop)[0]


def test_the_clients_helper_parses_a_typed_answer(messages):
    reply = messages.create(
        model="tiny",
        max_tokens=99,
        messages=HELLO,
        output_config={"format": {"type": "json_schema", "schema": TOOL["input_schema"]}},
    )
    assert Click.model_validate_json(reply.content[0].text).button in ("left", "right")


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "other"),
        ({"max_tokens": None}, "invalid_request_error", "max_tokens"),
        ({"messages": ask("word " * 5000)}, "invalid_request_error", "prompt is too long"),
        (
            {"messages": ask("a", block("image", b"no", "image/png"))},
            "invalid_request_error",
            "messages[0].content[1].source",
        ),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "invalid_request_error",
            "tools[0].type",
        ),
    ],
)
def test_errors_have_anthropics_shape(messages, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        messages.create(
            timeout=60, **{"model": "tiny", "max_tokens": 5, "messages": HELLO} | fields
        )
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert words in body["error"]["message"]
