"""A model may write nothing but whitespace, and the parsers run on the event loop."""

import pytest

from foveal import EngineError
from foveal.protocol.reasoning import THINK_AND_ANSWER
from foveal.protocol.tools import ToolChoice
from foveal.service.output.reasoning_parser import ReasoningParser
from foveal.tool_formats.gemma import GemmaFormat
from foveal.tool_formats.hermes import HermesFormat
from foveal.tool_formats.mistral import MistralFormat
from foveal.tool_formats.parser import ToolParser
from foveal.tool_formats.qwen_xml import QwenXmlFormat

# A parser that reads the held text again for each token would need hours for these.
BLANKS = ["\n" * 32] * 30_000
RUN = "".join(BLANKS)
CALLS = {
    "hermes": '<tool_call>{"name": "go", "arguments": {}}</tool_call>',
    "mistral": '[TOOL_CALLS][{"name": "go", "arguments": {}}]',
    "xml": "<tool_call>\n<function=go>\n</function>\n</tool_call>",
    "gemma": "<|tool_call>call:go{}<tool_call|>",
}
FORMATS = {
    "hermes": HermesFormat(),
    "mistral": MistralFormat(),
    "xml": QwenXmlFormat(),
    "gemma": GemmaFormat(),
}


def feed(parser, *pieces):
    results = [parser.feed(piece, is_last=False) for piece in pieces]
    return zip(*results, parser.feed("", is_last=True), strict=True)


def parse(name, *pieces):
    parser = ToolParser(FORMATS[name], ToolChoice(()))
    texts, _, calls = zip(*map(parser.feed, pieces), parser.feed("", "whole"), strict=True)
    return "".join(texts), [call.name for some in calls for call in some]


@pytest.mark.parametrize("name", CALLS)
def test_a_run_in_an_answer_is_kept_and_one_before_a_call_is_dropped(name):
    assert parse(name, "a", *BLANKS, "b", *BLANKS, CALLS[name]) == (f"a{RUN}b", ["go"])


@pytest.mark.parametrize("name", CALLS)
def test_a_run_inside_a_call_that_never_ends(name):
    with pytest.raises(EngineError, match="malformed"):
        parse(name, CALLS[name].partition("go")[0] + "go", *BLANKS)


def test_runs_around_and_inside_reasoning():
    parser = ReasoningParser(False, THINK_AND_ANSWER)
    thought = ["<think>", *BLANKS, "a", *BLANKS, "b", *BLANKS, "</think>"]
    spaces = [" " * 32] * len(BLANKS)
    reasonings, texts = feed(parser, *BLANKS, *thought, *spaces, "<answer>c", *BLANKS, "</answer>")
    assert "".join(reasonings) == f"a{RUN}b"
    assert "".join(texts) == f"c{RUN}"
