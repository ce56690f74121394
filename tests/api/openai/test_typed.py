"""Typed answers and tool calls, from a model whose weights are noise: only the grammar helps."""

import asyncio
import datetime
import json
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Literal

import httpx
import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from tests.helpers import ask, image, picture, wait_until
from tests.servers import error_of

LOOK = ask(image(picture(), "low"), "Read it.")
FREE = {"ignore_eos": False, "max_tokens": 600}


class Item(BaseModel):
    name: str = Field(max_length=4)
    count: int = Field(ge=1, le=20)


class Receipt(BaseModel):
    day: datetime.date
    currency: Literal["USD", "€"]
    items: list[Item] = Field(min_length=1, max_length=2)
    is_paid: bool | None


class Click(BaseModel):
    x: int = Field(ge=0, le=99)
    button: Literal["left", "right"]


TOOLS = [openai.pydantic_function_tool(Click), openai.pydantic_function_tool(Item)]


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_every_sampled_answer_fits_the_schema(server):
    schema = Receipt.model_json_schema()
    reply = server.chat(LOOK, response_format=held_to(schema), n=12, temperature=2, seed=1, **FREE)
    assert len({choice.message.content for choice in reply.choices}) == 12
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_the_clients_helpers_parse_a_whole_reply_and_a_stream(server):
    request = {"model": server.model, "messages": LOOK, "response_format": Receipt}
    whole = server.client.chat.completions.parse(**request).choices[0].message.parsed
    with server.client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole
    assert isinstance(whole, Receipt)


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [({"choice": ["cat", "a dog"]}, "cat|a dog"), ({"regex": r" ?\d{3}-[a-f]"}, r" ?\d{3}-[a-f]")],
)
def test_choices_and_regexes(server, asked, pattern):
    fields = {"structured_outputs": asked, "n": 6, "temperature": 2} | FREE
    raw = server.client.completions.create(model=server.model, prompt="A:", extra_body=fields)
    texts = [choice.message.content for choice in server.chat(LOOK, **fields).choices]
    assert all(re.fullmatch(pattern, text) for text in texts + [c.text for c in raw.choices])


def test_a_bias_cannot_break_the_grammar_and_a_limit_is_reported(server):
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {"70": 100}}
    (choice,) = server.chat(LOOK, ignore_eos=False, max_tokens=1, **fields).choices
    assert (choice.message.content, choice.finish_reason) == ("", "length")
    assert server.say(LOOK, ignore_eos=False, max_tokens=2, **fields) == "{"


def test_neighbours_in_a_batch_keep_their_own_answers(server):
    kinds = [{}, {"response_format": held_to(Receipt.model_json_schema())}]
    kinds += [{"structured_outputs": {"regex": "[xyz]{30}"}}]
    alone = [server.say(LOOK, ignore_eos=False, max_tokens=60, **kind) for kind in kinds]
    with ThreadPoolExecutor(9) as pool:
        together = pool.map(
            lambda k: server.say(LOOK, ignore_eos=False, max_tokens=60, **k), kinds * 3
        )
        assert list(together) == alone * 3


def test_the_model_is_shown_the_schema_unless_the_prompt_has_it(server):
    def times_shown(text):
        body = {"messages": ask(text), "response_format": held_to(Click.model_json_schema())}
        return server.http.post("/tokenize", json=body).json()["prompt"].count('"left"')

    assert times_shown("Which button, at what x?") == 1
    assert times_shown(json.dumps(Click.model_json_schema(), indent=2)) == 1


def test_a_decimal_is_written_though_its_pattern_looks_ahead(server):
    class Price(BaseModel):
        amount: Decimal = Field(max_digits=4, decimal_places=2)

    schema = Price.model_json_schema(mode="serialization")
    loose = server.post(LOOK, response_format=held_to(schema), ignore_eos=False, max_tokens=9)
    assert loose.json()["choices"][0]["message"]["content"].strip().startswith('{"am')


def test_what_cannot_be_enforced_is_checked_afterwards(server):
    def post(**more):
        schema = {"type": "array", "items": {"const": 1}, "uniqueItems": True} | more
        return server.post(LOOK, response_format=held_to(schema), **FREE)

    assert post(minItems=1, maxItems=1).json()["choices"][0]["message"]["content"].strip() == "[1]"
    error = error_of(post(minItems=2, maxItems=2), 500)
    assert error["code"] == "schema_violation"
    assert "uniqueItems" in error["message"]


def test_a_refusal_names_the_keyword_and_its_path(server):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": "("}}}
    error = server.refusal(LOOK, response_format=held_to(schema), **FREE)
    assert "#/properties/a/pattern" in error["message"]


def tool_with(schema):
    function = {"name": "go", "parameters": schema}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


@pytest.mark.parametrize("fields", [lambda s: {"response_format": held_to(s)}, tool_with])
def test_a_dangling_reference_is_refused_and_writes_no_line_into_the_log(server, fields):
    schema = {"type": "object", "not": {"$ref": "#/gone\nFORGED LINE"}}
    error = server.refusal(LOOK, **fields(schema), **FREE)
    assert error["code"] == "invalid_grammar"
    assert "at #/not/$ref" in error["message"]
    assert "\nFORGED" not in server.log


def test_a_bound_with_a_point_is_enforced(server):
    schema = {"type": "string", "pattern": "^[a-z]*$", "minLength": 4.0, "maxLength": 4.0}
    assert len(json.loads(server.say(LOOK, response_format=held_to(schema), **FREE))) == 4


def test_slow_schemas_hold_up_no_other_request(server):
    # Each of these classes takes llguidance some 50 ms to fold.
    schema = {"type": "string", "pattern": "(?i)" + r"[\x{0}-\x{10ffff}]" * 1000}
    body = server.body(ask("Hi."), response_format=held_to(schema), **FREE)

    def ask_others():
        wait_until(lambda: server.metric("num_requests_waiting") == 6)
        for choice in ("auto", "required"):
            reply = server.post(ask("Hi."), tools=TOOLS, tool_choice=choice, ignore_eos=False)
            assert reply.status_code == 200

    async def scenario():
        async with httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False) as http:
            posts = [http.post("/v1/chat/completions", json=body) for _ in range(6)]
            slow = [asyncio.create_task(post) for post in posts]
            await asyncio.to_thread(ask_others)
            assert sum(task.cancel() for task in slow) == 6
            await asyncio.wait(slow)

    asyncio.run(scenario())
    wait_until(server.is_idle)


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "wide"}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": held_to({"type": "wide"})}, "response_format.json_schema.schema"),
        ({"response_format": held_to(chain(20_000))}, "response_format.json_schema.schema"),
        ({"response_format": held_to([])}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "Drag"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools[2].function.name"),
    ],
)
def test_what_cannot_be_enforced_is_refused_up_front(server, fields, param, stream):
    assert server.refusal(LOOK, **FREE | fields, stream=stream)["param"] == param


@pytest.mark.parametrize("name", ["Click", "Item", None])
def test_a_forced_call_comes_whole_and_streamed(server, name):
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    request = {"model": server.model, "messages": LOOK, "tools": TOOLS, "tool_choice": choice}
    request |= {"parallel_tool_calls": False}
    (whole,) = server.client.chat.completions.parse(**request).choices
    with server.client.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    for reply in (whole, streamed):
        (call,) = reply.message.tool_calls
        assert (reply.finish_reason, reply.message.content or None) == ("tool_calls", None)
        assert type(call.function.parsed_arguments).__name__ == call.function.name
        assert call.function.name == (name or whole.message.tool_calls[0].function.name)
        assert call.function.arguments == whole.message.tool_calls[0].function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    history = [*LOOK, whole.message.model_dump(), result]
    prompt = server.http.post("/tokenize", json={"messages": history, "tools": TOOLS}).json()
    assert f'"name": "{call.function.name}", "arguments"' in prompt["prompt"]


def test_parallel_calls_are_numbered(server, processor):
    (end,) = processor.eos_token_ids
    fields = {"tools": TOOLS[:1], "tool_choice": "required", "logit_bias": {end: -100}}
    chunks = server.chat(LOOK, stream=True, **fields | FREE | {"max_tokens": 300})
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    firsts = [call for call in calls if call.id]
    assert len(firsts) > 1
    assert [call.index for call in firsts] == list(range(len(firsts)))
    assert len({call.id for call in firsts}) == len(firsts)
    for first in firsts[:-1]:  # the last is cut
        parts = (call.function.arguments for call in calls if call.index == first.index)
        assert Click.model_validate_json("".join(parts))


def test_with_tool_choice_none_the_tools_are_not_offered(server):
    assert server.say(LOOK, tools=TOOLS, tool_choice="none") == server.say(LOOK)
