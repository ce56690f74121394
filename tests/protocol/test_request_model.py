"""How pydantic's errors are worded, and what Python's callers may pass."""

import contextlib
import enum
import gc
import subprocess
import sys
import weakref
from types import MappingProxyType

import pytest
from pydantic import ValidationError

from foveal import RequestError
from foveal.protocol.openai.messages import ChatPrompt, read_chat
from tests.helpers import ask

HELLO = {"messages": ask("Hi.")}


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"messages": None}, "invalid_value", "messages: is missing; it must be a list."),
        ({"messages": ask("a") * 10_001}, None, "messages: has over 10,000 items. Send fewer."),
        ({"messages": [3]}, "invalid_value", "messages[0]: must be an object, not a number."),
        (
            {"messages": [{"role": "user", "content": {}}]},
            "invalid_value",
            "messages[0].content: must be a string or a list of parts, not an object.",
        ),
        (
            {"messages": ask("a", {"type": "text", "text": 3})},
            "invalid_value",
            "messages[0].content[1].text: must be a string, not a number.",
        ),
        (
            {"messages": ask({"type": "image_url", "image_url": {}})},
            "invalid_value",
            "messages[0].content[0].image_url.url: is missing; it must be a link or a data URL.",
        ),
        (
            {"response_format": {}},
            "invalid_value",
            "response_format.type: is missing; it must be one of text, json_object, json_schema.",
        ),
        (
            {"tool_choice": "x" * 999},
            "invalid_value",
            f"tool_choice: '{'x' * 40}...' is not supported; use one of auto, none, required.",
        ),
        (
            {"tool_choice": "\ud800"},
            "invalid_value",
            "tool_choice: holds half a character. Send whole ones.",
        ),
        (
            {"parallel_tool_calls": 1},
            "invalid_value",
            "parallel_tool_calls: must be true or false, not a number.",
        ),
        (
            {"mm_processor_kwargs": {"fps": [1, "2"]}},
            "invalid_value",
            "mm_processor_kwargs.fps[1]: must be a number from 0.0001 to 1000, not a string.",
        ),
        (
            {"structured_outputs": {"xml": "a"}},
            "unsupported_parameter",
            "structured_outputs: 'xml' is not supported. Use json_object, json, choice, regex, "
            "grammar.",
        ),
    ],
)
def test_an_error_names_the_field_and_what_it_must_be(fields, code, message):
    with pytest.raises(RequestError) as caught:
        read_chat(HELLO | fields)
    assert str(caught.value) == message
    assert caught.value.param == message.partition(":")[0]
    assert caught.value.code == code


def test_a_list_of_bad_items_makes_one_error():
    with pytest.raises(ValidationError) as caught:
        ChatPrompt.model_validate({"messages": [{"role": "user", "content": [1] * 100}] * 100})
    assert caught.value.error_count() == 1


def test_a_refused_request_is_freed_without_the_garbage_collector():
    class Payload:
        pass

    body = {"messages": [{"role": "user", "audio": Payload()}]}
    payload = weakref.ref(body["messages"][0]["audio"])
    gc.disable()
    try:
        with contextlib.suppress(RequestError):
            read_chat(body)
        del body
        assert payload() is None
    finally:
        gc.enable()


def test_python_may_pass_tuples_mappings_enums_and_bytes():
    role = enum.StrEnum("Role", ["user"]).user
    parts = ("Hi.", {"type": "image_url", "image_url": b"bytes"})
    chat = read_chat(
        {"messages": (MappingProxyType({"role": role, "content": parts, "name": role}),)}
    )
    (message,) = chat.messages
    assert message.role == message.extras["name"] == "user"
    assert message.parts[1].source == b"bytes"


def test_a_template_is_shown_a_function_as_it_was_sent():
    function = {"parameters": {}, "returns": "int", "strict": None, "name": "f"}
    (tool,) = read_chat(HELLO | {"tools": [{"function": function}]}).tools
    assert list(tool["function"]) == ["parameters", "returns", "name"]


def test_the_command_line_starts_without_pydantic():
    command = [sys.executable, "-X", "importtime", "-m", "foveal", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "foveal.protocol.sampling" in imports
    assert "pydantic" not in imports
