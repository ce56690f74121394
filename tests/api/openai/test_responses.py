import json
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from foveal.api.json_writer import json_chunks
from foveal.api.openai.responses import read_with_echo
from foveal.api.openai.responses_builder import ResponseBuilder
from foveal.api.wire_format import RequestContext
from foveal.protocol.outputs import CallDelta, Piece
from foveal.service.trace import Trace
from tests.api.openai.test_typed import TOOLS, Click, Receipt
from tests.helpers import ask, data_url, document, encoded, file, image, picture, say
from tests.servers import Server, error_of, paused

URL, PDF = data_url(encoded(picture())), document([picture(1), picture(2)])
IMAGE, TEXT = {"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Why?"}
LOOK = [{"role": "user", "content": [IMAGE, TEXT]}]
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]
CALL = {"name": "Click", "arguments": '{"x": 1}'}


def post(server, **fields):
    usual = {"input": LOOK, "max_output_tokens": 12}
    return server.http.post("/v1/responses", json=usual | fields)


def events_of(response):
    """Each is checked against the client's own types."""
    events = []
    for block in response.text.strip().split("\n\n"):
        if not block.startswith(":"):
            name, data = (line.partition(": ")[2] for line in block.split("\n"))
            events.append(TypeAdapter(ResponseStreamEvent).validate_json(data))
            assert events[-1].type == name
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def course(events):
    names = [event.type.removeprefix("response.") for event in events]
    return [name for i, name in enumerate(names) if name != names[i - 1]]


@pytest.mark.parametrize(
    ("fields", "messages"),
    [
        ({"input": "Hi.", "instructions": "Be brief."}, [say("system", "Be brief."), *ask("Hi.")]),
        ({"input": LOOK}, ask(image(URL), "Why?")),
        (
            {"input": [{"role": "user", "content": [IMAGE | {"detail": "low"}]}]},
            ask(image(URL, "low")),
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"} | file(PDF)["file"]]}]},
            ask(file(PDF)),
        ),
        (
            {
                "input": [
                    *LOOK,
                    {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
                    {"type": "function_call", "call_id": "c1"} | CALL,
                    {"type": "function_call_output", "call_id": "c1", "output": [TEXT, IMAGE]},
                ]
            },
            [
                *ask(image(URL), "Why?"),
                say("assistant", "So.") | {"tool_calls": [{"id": "c1", "function": CALL}]},
                say("tool", "Why?", image(URL)) | {"tool_call_id": "c1"},
            ],
        ),
    ],
)
def test_it_answers_as_the_same_chat_does(server, fields, messages):
    ours = Response.model_validate(post(server, ignore_eos=True, **fields).json())
    chat = server.chat(messages)
    assert ours.output_text == chat.choices[0].message.content
    assert (ours.usage.input_tokens, ours.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (ours.status, ours.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_text_streams_events(server):
    asked = {"structured_outputs": {"regex": "[a-z]{9}"}}
    events = events_of(post(server, stream=True, **asked))
    assert course(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]
    assert (events[0].response.output, events[2].item.content, events[3].part.text) == ([], [], "")
    text = "".join(event.delta for event in events if event.type.endswith("delta"))
    assert text == events[-1].response.output_text == events[-2].item.content[0].text
    assert text == Response(**post(server, **asked).json()).output_text


def test_a_calls_events(server):
    asked = {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "Click"}}
    events = events_of(post(server, stream=True, max_output_tokens=200, **asked))
    assert course(events) == [
        *("created", "in_progress", "output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    assert events[2].item.arguments == ""
    arguments = "".join(event.delta for event in events[3:-3])
    assert arguments == events[-2].item.arguments == events[-1].response.output[0].arguments


def test_the_clients_helpers_work(server):
    request = {"model": server.model, "input": LOOK}
    whole = server.client.responses.parse(**request, text_format=Receipt).output_parsed
    with server.client.responses.stream(**request, text_format=Receipt) as stream:
        assert stream.get_final_response().output_parsed == whole
    assert isinstance(whole, Receipt)

    request |= {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    with server.client.responses.stream(**request) as stream:
        (call,) = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Click)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": [IMAGE]}
    again = server.client.responses.parse(**request | {"input": [*LOOK, call, result]})
    assert again.usage.input_tokens_details.cached_tokens > 0


def test_thinking_text_and_calls_are_items_of_their_own():
    context = RequestContext(SimpleNamespace(trace=Trace()), "m", None, 5, None)
    call = CallDelta(0, "c1", "go", "{}")
    pieces = [Piece(0, "", reasoning="H"), Piece(0, "A", reasoning="m"), Piece(0, "B")]
    echo = read_with_echo({"input": "Hi."}).echo
    whole = ResponseBuilder(context, echo, tools={}, conversation=None).whole(
        [*pieces, Piece(0, "", "tool_calls", call_deltas=(call,))]
    )
    thought, message, made = Response.model_validate_json("".join(json_chunks(whole))).output
    assert (thought.content[0].text, message.content[0].text, made.call_id) == ("Hm", "AB", "c1")


def test_logprobs_are_included_when_asked_for(server):
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    reply = post(server, structured_outputs={"regex": "x{5}"}, **asked).json()
    entries = Response.model_validate(reply).output[0].content[0].logprobs
    assert "".join(entry.token for entry in entries).strip() == "xxxxx"
    assert {len(entry.top_logprobs) for entry in entries} == {2}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": None}, "input"),
        ({"input": "word " * 5000}, "input"),
        ({"background": True}, "background"),
        ({"reasoning": {"effort": "much"}}, "reasoning.effort"),
        ({"input": [{"role": "user", "content": [IMAGE | TEXT]}]}, "input[0].content[0].image_url"),
        ({"input": [{"type": "reasoning", "content": [IMAGE]}]}, "input[0].content[0].image_url"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "text.format.schema",
        ),
        (
            {"input": [{"role": "user", "content": [TEXT, IMAGE | {"image_url": "data:,x"}]}]},
            "input[0].content[1].image_url",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
            "input[0].content[0].file_id",
        ),
    ],
)
def test_a_refusal_names_the_part_as_it_was_sent(server, fields, param):
    assert error_of(post(server, **fields), 400)["param"] == param


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_continued_without_its_instructions(server, stream):
    def create(**fields):
        reply = server.client.responses.create(model="tiny", max_output_tokens=12, **fields)
        return list(reply)[-1].response if fields.get("stream") else reply

    first, then = create(input=LOOK, instructions="Be brief.", stream=stream), ask(TEXT)
    expected = create(input=[*LOOK, {"role": "assistant", "content": first.output_text}, *then])
    reference = {"type": "item_reference", "id": first.output[0].id}
    for reply in [
        create(input=then, previous_response_id=first.id),
        create(input=[*LOOK, reference, *then]),
    ]:
        assert reply.output_text == expected.output_text
        assert reply.usage.input_tokens == expected.usage.input_tokens
    unstored = post(server, previous_response_id=create(input=LOOK, store=False).id)
    assert error_of(unstored, 400)["code"] == "previous_response_not_found"


def test_a_number_that_json_cannot_hold_is_refused(server):
    body = json.dumps({"input": "Hi.", "text": {"novelty": float("nan")}})
    assert error_of(server.http.post("/v1/responses", content=body), 400)["param"] == "text"


def test_a_lost_engine_fails_the_stream_aloud(tiny_model):
    with Server(tiny_model) as server, paused(server.engine):
        stream = server.client.responses.create(model=server.model, input="Hi.", stream=True)
        server.engine.kill()
        assert [next(stream).type for _ in range(3)][-1] == "response.failed"
        with pytest.raises(openai.APIError, match="Send the request again"):
            next(stream)
