import json
from types import SimpleNamespace

import pytest
from transformers.cli.serving.utils import get_response_template

from foveal.service.output.tool_parser import HermesToolParser, ResponseTemplateToolParser

PROPERTIES = {"x": {"type": "integer"}, "note": {"type": "string"}}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {"properties": PROPERTIES}}}]
JSON = '<tool_call>\n{"name": "go", "arguments": {"x": 1, "note": "2"}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=go>\n<parameter=x>\n1\n</parameter>\n"
    "<parameter=note>\n2\n</parameter>\n</function>\n</tool_call>"
)


def parsed(model_type):
    template = get_response_template(None, SimpleNamespace(model_type=model_type))
    return lambda: ResponseTemplateToolParser(template, TOOLS)


FORMATS = pytest.mark.parametrize(
    ("make", "call"),
    [(HermesToolParser, JSON), (parsed("qwen3"), JSON), (parsed("qwen3_5"), XML)],
    ids=["tagged", "qwen3", "qwen3_5"],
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
    text = f'"{JSON}"'
    assert read(lambda: HermesToolParser(is_all_or_nothing=True), text) == (text, [])
    assert len(read(lambda: HermesToolParser(is_all_or_nothing=True), JSON)[1]) == 1
