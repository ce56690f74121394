import json

import pytest

from foveal.protocol.tools import Function
from foveal.tool_formats.gemma import GemmaFormat
from foveal.tool_formats.glm import GlmFormat
from foveal.tool_formats.hermes import HermesFormat, HermesToolParser
from foveal.tool_formats.llama import LlamaFormat
from foveal.tool_formats.mistral import MistralFormat
from foveal.tool_formats.parsing.calls import AllOrNothing
from foveal.tool_formats.parsing.template import calls_template
from foveal.tool_formats.qwen_xml import QwenXmlFormat
from foveal.tool_formats.response_template import ResponseTemplateFormat

PROPERTIES = {"x": {"type": "integer"}, "note": {"type": "string"}}
FUNCTIONS = [Function("go", {"properties": PROPERTIES}, False, "tools[0]")]
GEMMA = '<|tool_call>call:go{x:1,note:<|"|>2<|"|>}<tool_call|>'
JSON = '<tool_call>\n{"name": "go", "arguments": {"x": 1, "note": "2"}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=go>\n<parameter=x>\n1\n</parameter>\n"
    "<parameter=note>\n2\n</parameter>\n</function>\n</tool_call>"
)


def parsed(tool_format):
    return lambda: tool_format.parser(FUNCTIONS)


FORMATS = pytest.mark.parametrize(
    ("make", "call"),
    [
        (parsed(HermesFormat()), JSON),
        (parsed(ResponseTemplateFormat(calls_template("qwen3"))), JSON),
        (parsed(QwenXmlFormat()), XML),
        (parsed(GemmaFormat()), GEMMA),
    ],
    ids=["tagged", "qwen3", "qwen3_5", "gemma4"],
)


def read(make, text):
    """The text and the calls, which do not depend on how the answer is cut into tokens."""
    results = []
    for size in (1, 3, 1000):
        reader, starts = make(), range(0, len(text), size)
        found = [reader.feed(text[i : i + size], i + size >= len(text)) for i in starts]
        calls = [(call.name, call.arguments) for _, calls in found for call in calls]
        results.append(("".join(shown for shown, _ in found), calls))
    assert results[1:] == results[:-1]
    return results[0]


@FORMATS
def test_calls_are_typed_and_leave_no_blanks(make, call):
    expected = ("go", json.dumps({"x": 1, "note": "2"}))
    assert read(make, f"I will.\n\n{call}\n{call}") == ("I will.", [expected] * 2)
    assert read(make, f"{call}Done.") == ("Done.", [expected])


@FORMATS
def test_half_a_call_is_never_taken_for_one(make, call):
    for length in range(1, len(call)):
        assert read(make, f"So {call[:length]}") == (f"So {call[:length]}", [])


@FORMATS
@pytest.mark.parametrize(
    "text", ["a < b \n", "<tool_call>oops</tool_call> b", "<tool_call>[1]</tool_call>"]
)
def test_what_is_no_call_is_not_lost(make, call, text):
    assert read(make, text) == (text, [])


def test_arguments_come_as_they_were_written():
    arguments = '{"x": 1.10000000000000000001e999, "note": "\\" </tool_call> é"}'
    text = f'<tool_call>\n{{"name": "go", "arguments": {arguments}}}\n</tool_call>'
    assert read(HermesToolParser, text) == ("", [("go", arguments)])


def test_a_call_quoted_in_a_typed_answer_stays_there():
    def make():
        return AllOrNothing(HermesToolParser(), ["<tool_call>"])

    assert read(make, f'"{JSON}"') == (f'"{JSON}"', [])
    assert read(make, "<tool") == ("<tool", [])
    assert len(read(make, JSON)[1]) == 1


@pytest.mark.parametrize(
    ("tool_format", "call"),
    [
        (MistralFormat(), '[TOOL_CALLS][{"name": "go", "arguments": {"x": "[TOOL_CALLS]"}}]'),
        (LlamaFormat(), '{"name": "go", "parameters": {"x": "[TOOL_CALLS]"}}'),
        (GlmFormat(), 'go \n{"x": "[TOOL_CALLS]"}'),
    ],
)
def test_a_call_that_ends_the_answer(tool_format, call):
    make = parsed(tool_format)
    assert read(make, call + "\n") == ("", [("go", '{"x": "[TOOL_CALLS]"}')])
    assert read(make, call + " Done.") == (" Done.", read(make, call)[1])
    for text in [*(call[:n] for n in range(1, len(call))), "go\n1", "good \n"]:
        assert read(make, text) == (text, [])
