"""A format that foveal does not know needs one class, and one entry in the registry."""

import pytest

from foveal.tool_formats.registry import TOOL_FORMATS
from tests.tiny import make_tokenizer
from tests.tool_formats.arrow import ArrowFormat
from tests.tool_models import ScriptedModel, WeightlessFamily, calls_of, chatml

TEMPLATE = chatml("<|run|>{{ c.function.name }} => {{ c.function.arguments | tojson }}")
USER = {"role": "user", "content": "Go."}
SCHEMA = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": SCHEMA}}]
CALL = '<|run|>go => {"x": 1}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    special = ["<|im_end|>", "<|im_start|>", "<|run|>"]
    tokenizer = make_tokenizer(special, eos_token=special[0], chat_template=TEMPLATE)
    family = WeightlessFamily(tmp_path_factory.mktemp("model"), "llama", tokenizer)
    TOOL_FORMATS.insert(0, ArrowFormat)
    try:
        model = ScriptedModel(family, original=None)
    finally:
        TOOL_FORMATS.remove(ArrowFormat)
    yield model
    model.close()


def test_the_template_shows_the_tools_and_past_calls(model):
    call = {"id": "c1", "type": "function", "function": {"name": "go", "arguments": '{"x": 1}'}}
    prompt = model.prompt([USER, {"role": "assistant", "tool_calls": [call]}], tools=TOOLS)
    assert prompt.startswith("Tools: ")
    assert CALL in prompt
    assert "<tool_call>" not in prompt


def test_free_calls_are_parsed(model):
    piece = model.answer(f"I will.\n{CALL}{CALL}", [USER], tools=TOOLS)
    assert piece.text == "I will."
    assert calls_of(piece) == [("go", {"x": 1})] * 2


def test_a_forced_call_is_held_to_the_format_and_the_schema(model):
    def answer(text):
        return model.answer(text, [USER], tools=TOOLS, tool_choice="required")

    assert calls_of(answer(CALL)) == [("go", {"x": 1})]
    assert answer('<|run|>go => {"x": "a"}') is None
    assert answer('<tool_call>\n{"name": "go", "arguments": {"x": 1}}\n</tool_call>') is None
