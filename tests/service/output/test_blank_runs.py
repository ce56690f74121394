"""A model may write nothing but whitespace, and the parsers run on the event loop."""

import pytest

from foveal.protocol.reasoning import THINK_AND_ANSWER
from foveal.service.output.reasoning_parser import ReasoningParser
from foveal.tool_formats.gemma import GemmaFormat
from foveal.tool_formats.hermes import HermesFormat
from foveal.tool_formats.mistral import MistralFormat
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


@pytest.mark.parametrize("name", CALLS)
def test_a_run_in_an_answer_is_kept_and_one_before_a_call_is_dropped(name):
    texts, calls = feed(FORMATS[name].parser([]), "a", *BLANKS, "b", *BLANKS, CALLS[name])
    assert "".join(texts) == f"a{RUN}b"
    assert [call.name for some in calls for call in some] == ["go"]


@pytest.mark.parametrize("name", CALLS)
def test_a_run_inside_a_call_that_never_ends_is_kept(name):
    begun = CALLS[name].partition("go")[0] + "go"
    texts, calls = feed(FORMATS[name].parser([]), begun, *BLANKS)
    assert "".join(texts) == begun + RUN
    assert not any(calls)


def test_runs_around_and_inside_reasoning():
    parser = ReasoningParser(False, THINK_AND_ANSWER)
    thought = ["<think>", *BLANKS, "a", *BLANKS, "b", *BLANKS, "</think>"]
    spaces = [" " * 32] * len(BLANKS)
    reasonings, texts = feed(parser, *BLANKS, *thought, *spaces, "<answer>c", *BLANKS, "</answer>")
    assert "".join(reasonings) == f"a{RUN}b"
    assert "".join(texts) == f"c{RUN}"
