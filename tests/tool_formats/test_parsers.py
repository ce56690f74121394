import json
from dataclasses import replace

import pytest

from foveal import EngineError
from foveal.protocol.outputs import Piece, join
from foveal.protocol.tools import Function, ToolChoice
from foveal.tool_formats.gemma import GemmaFormat
from foveal.tool_formats.glm import GlmFormat
from foveal.tool_formats.hermes import HermesFormat
from foveal.tool_formats.llama import LlamaFormat
from foveal.tool_formats.mistral import MistralArgsFormat, MistralFormat
from foveal.tool_formats.parser import ToolParser
from foveal.tool_formats.parsing.template import find_response_template, only_calls
from foveal.tool_formats.qwen_xml import QwenXmlFormat
from foveal.tool_formats.response_template import ResponseTemplateFormat

PROPERTIES = {"x": {"type": "integer"}, "note": {"type": "string"}}
CHOICE = ToolChoice((Function("go", {"properties": PROPERTIES}, False, "tools[0]"),))
NOTE = "2 is a long note"
ARGUMENTS = json.dumps({"x": 1, "note": NOTE})
JSON = f'<tool_call>\n{{"name": "go", "arguments": {ARGUMENTS}}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=go>\n<parameter=x>\n1\n</parameter>\n"
    f"<parameter=note>\n{NOTE}\n</parameter>\n</function>\n</tool_call>"
)
QWEN3 = ResponseTemplateFormat(only_calls(find_response_template("qwen3")))
MARKED = {
    "hermes": (HermesFormat(), JSON),
    "response template": (QWEN3, JSON),
    "xml": (QwenXmlFormat(), XML),
    "gemma": (GemmaFormat(), f'<|tool_call>call:go{{x:1,note:<|"|>{NOTE}<|"|>}}<tool_call|>'),
    "mistral": (MistralFormat(), f'[TOOL_CALLS][{{"name": "go", "arguments": {ARGUMENTS}}}]'),
    "mistral args": (MistralArgsFormat(), f"[TOOL_CALLS]go[ARGS]{ARGUMENTS}"),
}
ALL = MARKED | {
    "llama": (LlamaFormat(), f'{{"name": "go", "parameters": {ARGUMENTS}}}'),
    "glm": (GlmFormat(), f"go\n{ARGUMENTS}"),
}


def each(formats):
    return pytest.mark.parametrize(("tool_format", "call"), formats.values(), ids=formats)


def feed(tool_format, text, size, end, **options):
    parser = ToolParser(tool_format, CHOICE, new_id=lambda: "id", **options)
    parsed = [parser.feed(text[i : i + size]) for i in range(0, len(text), size)]
    parsed.append(parser.feed("", end))
    return [Piece(0, one.text, tool_calls=one.calls, call_deltas=one.call_deltas) for one in parsed]


def read(tool_format, text, end="whole", **options):
    """The text and the finished calls, which do not depend on how the answer is cut into tokens."""
    wholes = {join(feed(tool_format, text, size, end, **options))[0] for size in (1, 3, 1000)}
    (whole,) = wholes
    calls = [(call.name, call.arguments) for call in whole.tool_calls]
    assert [(one.name, one.arguments) for one in whole.call_deltas if one.is_last] == calls
    for unfinished in (one for one in whole.call_deltas if not one.is_last):
        with pytest.raises(json.JSONDecodeError):
            json.loads(unfinished.arguments)
    return whole.text, calls


@each(MARKED)
def test_calls_are_typed_and_leave_no_blanks(tool_format, call):
    assert read(tool_format, f"I will.\n\n{call}\n{call}") == ("I will.", [("go", ARGUMENTS)] * 2)


@each(ALL)
def test_text_after_a_call_is_kept(tool_format, call):
    assert read(tool_format, call + "\n") == ("", [("go", ARGUMENTS)])
    assert read(tool_format, call + " Done.") == (" Done.", [("go", ARGUMENTS)])


@each(ALL)
def test_the_name_and_the_arguments_are_sent_as_they_come(tool_format, call):
    begun = call[: call.index(" note", call.index("long"))]
    (whole,) = join(feed(tool_format, begun, 1, end=None))
    (delta,) = whole.call_deltas
    assert (delta.name, delta.arguments) == ("go", '{"x": 1, "note": "2 is a long')


@each(ALL)
def test_a_cut_call_is_neither_finished_nor_text(tool_format, call):
    for length in range(call.index("x", call.index("go")), call.index(NOTE) + len(NOTE)):
        assert read(tool_format, call[:length], "cut") == ("", [])


@each(MARKED)
def test_a_call_that_is_cut_before_its_name_is_no_text_either(tool_format, call):
    assert read(tool_format, "So.\n" + call[: call.index("go") + 1], "cut")[0].strip() == "So."


@each(ALL)
def test_a_call_that_the_model_breaks_off_is_an_error(tool_format, call):
    with pytest.raises(EngineError, match="call to 'go' is malformed") as caught:
        read(tool_format, call[: call.index("long")])
    assert caught.value.code == "invalid_tool_call"


@pytest.mark.parametrize(
    "body",
    [
        "oops",
        "[1]",
        '{"arguments": {}}',
        '{"name": "go", "x": 1}',
        '{"name": "go", "arguments": 1}',
    ],
)
def test_markup_that_is_no_call_is_an_error(body):
    with pytest.raises(EngineError, match="malformed"):
        read(HermesFormat(), f"<tool_call>{body}</tool_call>")


@each(ALL)
@pytest.mark.parametrize("text", ["a < b \n", "go\n1", "good \n", '{"name": "Ada"}', "a <tool"])
def test_what_is_no_call_is_not_lost(tool_format, call, text):
    assert read(tool_format, text) == (text, [])


@pytest.mark.parametrize("tool_format", [HermesFormat(), QwenXmlFormat()])
@pytest.mark.parametrize(
    "text",
    [
        "Calls go in <tool_call> tags.",
        "请把调用放在<tool_call>标签中。",
        "The tag is <tool_call>\nIt opens a call.",
        "Use <tool_call>name</tool_call> here",
        "I put calls within <tool_call></tool_call> XML tags.",
        "<tool_call> is the tag, and `<tool_call>` or <tool_call>",
        "```\n<tool_call>\n```\nSo.",
    ],
)
def test_an_answer_may_mention_the_marker(tool_format, text):
    assert read(tool_format, text) == (text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma", '<|tool_call>call:go(a=<|"|>1<|"|>)<tool_call|>'),
        ("gemma", "<|tool_call>call:go"),
        ("mistral args", '[TOOL_CALLS]go{"a": "1"}'),
        ("hermes", ' <tool_call>\ngo(a="1")\n</tool_call>'),
        ("hermes", ' <tool_call>\n```json\n{"name": "go"}\n```</tool_call>'),
        ("hermes", '\n<tool_call>\n"name": "go", "arguments": {}}\n</tool_call>'),
        ("hermes", "<tool_call>\n```python\ngo(x=1)\n```\n</tool_call>"),
        ("hermes", "<tool_call> go(x=1)</tool_call>"),
        ("mistral args", '[TOOL_CALLS] go{"x": 1}'),
        ("gemma", "\n<|tool_call>:go{x:1}<tool_call|>"),
        ("xml", XML.replace("</function>\n", "") + XML),
        ("xml", XML.replace("1\n</parameter>", "1")),
    ],
)
def test_a_bad_call_after_text_is_an_error(name, text):
    with pytest.raises(EngineError, match="malformed"):
        read(ALL[name][0], f"Sure.{text}")


@pytest.mark.parametrize(
    ("name", "after", "text"),
    [
        ("glm", "<|assistant|>\nDone.", "\nDone."),
        ("llama", ' {"result": 3}', ' {"result": 3}'),
        ("hermes", "\n</tool_call>", ""),
    ],
)
def test_what_follows_a_call_need_not_be_one(name, after, text):
    tool_format, call = ALL[name]
    assert read(tool_format, call + after) == (text, [("go", ARGUMENTS)])


@pytest.mark.parametrize("value", ["<function>f</function>", "a</parameter>", "\n<parameter=x>\n"])
def test_a_value_may_quote_the_tags_around_it(value):
    ((_, arguments),) = read(QwenXmlFormat(), XML.replace(NOTE, value))[1]
    assert json.loads(arguments) == {"x": 1, "note": value}


def test_a_grammars_value_may_hold_the_next_parameters_tag():
    parser = ToolParser(QwenXmlFormat(), replace(CHOICE, is_required=True))
    text = XML.replace("<parameter=x>\n1\n</parameter>\n", "").replace(NOTE, "a\n<parameter=x>")
    (call,) = parser.feed(text, "whole").calls
    assert json.loads(call.arguments) == {"note": "a\n<parameter=x>"}


def test_later_calls_in_the_formats_without_a_closing_marker():
    glm, call = ALL["glm"]
    assert read(glm, f"Hi<|assistant|>\n{call}") == ("Hi", [("go", ARGUMENTS)])
    llama, call = ALL["llama"]
    assert read(llama, f"{call}; {call.replace('go', 'other')};")[1][1][0] == "other"
    assert read(llama, f"{call}; so.")[0] == "; so."


def test_a_marker_that_is_cut_is_no_text():
    assert read(HermesFormat(), "Hi.<tool_ca", "cut") == ("Hi.", [])
    assert read(HermesFormat(), "1 <", "cut") == ("1 <", [])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"x": 1.10000000000000000001e999, "note": "\\" </tool_call> é"}', None),
        ("{'x': True, note: 'it\\'s\nso'}", '{"x": true, "note": "it\'s\\nso"}'),
        ('"{\\"x\\": 1}"', '{"x": 1}'),
        ("null", "{}"),
    ],
)
def test_arguments_come_as_they_were_meant(written, arguments):
    for call in (f'"name": "go", "arguments": {written}', f'"arguments": {written}, "name": "go"'):
        text = f"<tool_call>\n{{{call}}}\n</tool_call>"
        assert read(HermesFormat(), text) == ("", [("go", arguments or written)])


def test_a_call_quoted_in_a_typed_answer_stays_there():
    assert read(HermesFormat(), f'"{JSON}"', is_constrained=True) == (f'"{JSON}"', [])
    assert read(HermesFormat(), "<tool", is_constrained=True) == ("<tool", [])
    assert read(HermesFormat(), JSON, is_constrained=True) == ("", [("go", ARGUMENTS)])
