"""What each grammar lets a model write, on both kinds of tokenizer."""

import json

import pytest
from llguidance import LLMatcher

from foveal import RequestError, Settings
from foveal.grammar.check import check
from foveal.grammar.writer import write_grammar
from foveal.processors.vocabulary import guidance_vocabulary
from foveal.protocol.openai.messages import read_chat
from foveal.service.input_processor import load_processor
from foveal.tool_formats.hermes import HermesFormat
from tests import zoo
from tests.helpers import ask

POINT = {"properties": {"x": {"type": "integer", "maximum": 9}}, "required": ["x"]}
ENDLESS = {"properties": {"parent": {"$ref": "#"}}, "required": ["parent"]}


def tool(name, **more):
    return {"type": "function", "function": {"name": name, "parameters": POINT, **more}}


def call(name, x=1):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'x': x}})}\n</tool_call>"


def grammar_of(*options, **fields):
    chat = read_chat({"messages": ask("Hi.")} | fields)
    return write_grammar(chat.constraint, chat.tool_choice, *options, tool_formats=[HermesFormat()])


@pytest.fixture(scope="module", params=["qwen3", "llava"])
def allows(request, tmp_path_factory):
    folder = zoo.BUILDERS[request.param](tmp_path_factory.mktemp("model"))
    processor = load_processor(Settings(model=folder))
    vocabulary = guidance_vocabulary(processor)
    spellings = [processor.tokenizer.token_bytes(i) for i in range(processor.vocab_size)]

    def walk(grammar, text):
        """Whether some run of allowed tokens spells the text, and may then end."""
        start = LLMatcher(vocabulary, grammar.lark, log_level=0)
        assert not start.is_error(), start.get_error()
        paths = [(start, text.encode())]
        for _ in range(3000):
            if not paths:
                break
            matcher, rest = paths.pop()
            allowed = [i for i, is_on in enumerate(matcher.compute_logit_bias()) if is_on]
            if not rest and processor.eos_token_ids & set(allowed):
                return True
            fitting = [i for i in allowed if spellings[i] and rest.startswith(spellings[i])]
            for i in sorted(fitting, key=lambda i: len(spellings[i]))[-1:]:
                (copy := matcher.deep_copy()).consume_token(i)
                paths.append((copy, rest[len(spellings[i]) :]))
        return False

    return walk


def schema(value):
    return {"structured_outputs": {"json": value}}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        (schema(POINT), ['{"x": -3}'], ['{"x": 10}', '{"x": 1, "y": 2}', "{}", "3", '{"x": 1']),
        (schema(POINT | {"additionalProperties": True}), ['{"x": 1, "y": 2}'], ["{}"]),
        (schema({"allOf": [POINT, {"required": ["y"]}]}), ['{"x": 1, "y": 2}'], ['{"x": 1}']),
        (schema(POINT | {"required": ["x", "y"]}), ['{"x": 1, "y": 2}'], ['{"x": 1}']),
        (schema({"type": "string", "format": "date"}), ['"2024-02-29"'], ['"2024-13-01"']),
        (schema({"type": "string", "format": "path", "nullable": True}), ['"a"', "null"], ["1"]),
        (schema({"properties": {"format": {"const": "é"}}}), ['{"format": "é"}'], ['{"a": 1}']),
        (schema({"const": "<image><|im_end|>"}), ['"<image><|im_end|>"'], ['""']),
        ({"response_format": {"type": "json_object"}}, ['{"a": [1, {}]}', "{}"], ["[]"]),
        (
            {"structured_outputs": {"choice": ["the", "the cat", "a/b.*", "🌊\n"]}},
            ["the", "the cat", "a/b.*", "🌊\n"],
            ["the c", "a/bb", " the", ""],
        ),
        ({"structured_outputs": {"regex": r"^\d+/\d+$"}}, ["1/25"], ["1/", "٣/٣"]),
        (
            {"tools": [tool("a"), tool("ab")], "tool_choice": "required"},
            [call("a"), f"{call('ab')}\n{call('a')}"],
            ["Hello.", call("b"), call("a", 10), ""],
        ),
        (
            {"tools": [tool("a"), tool("b")], "tool_choice": tool("b")},
            [call("b")],
            [call("a"), f"{call('b')}\n{call('b')}"],
        ),
        (
            {"tools": [tool("a", strict=True), tool("b")]},
            ["a < b", f"So.\n{call('a')}", call("b", 10), ""],
            [call("a", 10), call("c"), "<tool_call>"],
        ),
        ({"tools": [tool("a")]} | schema(POINT), ['{"x": 1}', call("a")], ["Hello."]),
    ],
)
def test_what_is_allowed(allows, fields, good, bad):
    grammar = grammar_of(**fields)
    assert [text for text in good + bad if allows(grammar, text)] == good


def test_thinking_comes_before_the_grammar(allows):
    thought, answer = "Hm, {a}.\n</think>\n\n", '{"x": 1}'
    texts = [answer, thought + answer, f"<think>{thought}{answer}", thought + "Yes."]
    found = {
        mode: [allows(grammar_of(mode, **schema(POINT)), text) for text in texts]
        for mode in ("never", "begun", "maybe")
    }
    assert found == {
        "never": [True, False, False, False],
        "begun": [False, True, True, False],
        "maybe": [True, False, True, False],
    }


def test_a_model_that_is_free_to_call_gets_no_grammar():
    assert grammar_of(tools=[tool("a")]) is None


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (schema({"type": "wide"}), "structured_outputs.json", "wide"),
        (schema({"$ref": "#/$defs/Gone"}), "structured_outputs.json", "Gone"),
        (schema({"type": "array", "uniqueItems": True}), "structured_outputs.json", "uniqueItems"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "structured_outputs.json", "min"),
        (schema({"$ref": "#"}), "structured_outputs.json", "no text"),
        (schema(ENDLESS), "structured_outputs.json", "no text"),
        ({"structured_outputs": {"regex": r"[^\s\S]"}}, "structured_outputs.regex", "no text"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex", "unclosed"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "structured_outputs.regex", "look-"),
        (
            {"tools": [tool("a"), tool("b", strict=True, parameters={"not": {}})]},
            "tools[1].function.parameters",
            "not",
        ),
    ],
)
def test_a_fault_is_placed_and_named(fields, param, cause):
    with pytest.raises(RequestError, match=rf"cannot be enforced \(.*{cause}") as caught:
        check(grammar_of(**fields))
    assert caught.value.param == param


@pytest.mark.parametrize("stated", [{"name": "a", "schema": POINT}, {"shop": "string"}])
def test_what_only_looks_like_a_schema_is_refused(stated):
    with pytest.raises(RequestError, match="is not a JSON schema"):
        grammar_of(**schema(stated))


def test_a_combination_opens_no_other_object(allows):
    both = {"allOf": [POINT, {"properties": {"y": {"const": 1}}, "required": ["y"]}]}
    grammar = grammar_of(**schema({"properties": {"a": both, "b": POINT}, "required": ["a", "b"]}))
    assert allows(grammar, '{"a": {"x": 1, "y": 1}, "b": {"x": 1}}')
    assert not allows(grammar, '{"a": {"x": 1, "y": 1}, "b": {"x": 1, "y": 1}}')


def test_keywords_that_rule_nothing_out_are_accepted(allows):
    record = {"type": "object", "propertyNames": {"type": "string"}}
    grammar = grammar_of(**schema({"type": "array", "items": record, "uniqueItems": False}))
    assert allows(grammar, '[{"a": 1}]')
