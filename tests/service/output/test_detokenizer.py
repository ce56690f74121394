import pytest

from foveal import Sampling
from foveal.engine.messages import Token
from foveal.protocol.outputs import join
from foveal.protocol.tools import ToolChoice
from foveal.service.output.detokenizer import IncrementalDetokenizer, OutputParsers
from foveal.service.output.reasoning_parser import ReasoningParser
from foveal.tool_formats.hermes import HermesFormat
from foveal.tool_formats.parser import ToolParser


@pytest.fixture
def answer(processor):
    def pieces(text, reason="length", max_calls=0, cut=None, reasoning_parser=None, **sampling):
        """What becomes of a model that says `text`."""
        ids, made = processor.tokenizer.encode(text)[:cut], []
        tool_parser = ToolParser(HermesFormat(), ToolChoice(())) if max_calls else None
        reading = OutputParsers(reasoning_parser, tool_parser, is_parallel=max_calls > 1)
        reader = IncrementalDetokenizer(0, processor.tokenizer, Sampling(**sampling), reading)
        while not (made and made[-1].finish_reason):
            token = Token(ids.pop(0), -1.0)
            made.append(reader.add(token, None if ids else reason))
        return made

    return pieces


def test_a_character_is_sent_only_when_it_is_whole(answer):
    pieces = answer("é🌊")
    assert [piece.text for piece in pieces] == ["", "é", "", "", "", "🌊"]
    assert b"".join(p.logprobs[0].token_bytes for p in pieces).decode() == "é🌊"
    assert pieces[0].logprobs[0].token == "bytes:\\xc3"
    assert join(answer("é🌊", cut=4))[0].text == "é\ufffd"


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("ck br", "The qui", "stop"),
        (["fox", "own f"], "The quick br", "stop"),
        ("quick brawn", "The quick brown fox", "length"),
        ("fox jumps", "The quick brown fox", "length"),
    ],
)
def test_stop_strings(answer, stop, text, reason):
    (whole,) = join(answer("The quick brown fox", stop=stop))
    assert (whole.text, whole.finish_reason) == (text, reason)


@pytest.mark.parametrize(
    ("skip", "text"), [(None, "a<bbox>b"), (True, "ab"), (False, "a<bbox><pad>b")]
)
def test_task_tokens_are_visible_unless_skipped(answer, skip, text):
    said = answer("a<bbox><pad>b<end_of_utterance>", "stop", skip_special_tokens=skip)
    assert join(said)[0].text == text


CALL = '<tool_call>\n{"name": "click", "arguments": {"x": 1}}\n</tool_call>'


@pytest.mark.parametrize("max_calls", [1, 9])
def test_tool_calls_are_taken_out_of_the_text(answer, max_calls):
    (whole,) = join(answer(f"I will.{CALL}{CALL}<end_of_utterance>", "stop", max_calls))
    assert (whole.text, whole.finish_reason) == ("I will.", "tool_calls")
    calls = [(call.name, call.arguments) for call in whole.tool_calls]
    assert calls == [("click", '{"x": 1}')] * min(max_calls, 2)


def test_an_answer_that_is_cut_in_its_second_call_does_not_end_as_calls(answer):
    (whole,) = join(answer(CALL + CALL[:-16], max_calls=9))
    assert (whole.text, whole.finish_reason, len(whole.tool_calls)) == ("", "length", 1)
    assert [call.is_last for call in whole.call_deltas] == [True, False]


@pytest.mark.parametrize(
    ("has_begun", "said", "thought", "text"),
    [
        (False, "<think>\nA < b.\n\nSo.\n</think>\n\nYes.\n", "A < b.\n\nSo.", "Yes.\n"),
        (False, "\n<think></think>Yes.", "", "Yes."),
        (
            True,
            "Hm. STOP</think>\n\nNo </think> here. STOP and on",
            "Hm. STOP",
            "No </think> here. ",
        ),
        (True, "Cut off at </thi", "Cut off at </thi", ""),
        (False, " <thin ice", "", " <thin ice"),
        (False, "Write <think> first.", "", "Write <think> first."),
        (False, "<thi", "", "<thi"),
    ],
)
def test_thinking_is_kept_apart(answer, has_begun, said, thought, text):
    (whole,) = join(answer(said, reasoning_parser=ReasoningParser(has_begun), stop="STOP"))
    assert (whole.reasoning, whole.text) == (thought, text)
