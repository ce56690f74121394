"""A call in each model's own format is generated, parsed, sent back and rendered again."""

import json
import random
import re

import jsonschema
import pytest

from foveal import EngineError, RequestError
from tests.tool_models import ScriptedModel, calls_of

SCHEMA = {
    "type": "object",
    "properties": {
        "at": {"$ref": "#/$defs/Point"},
        "dry-run": {"type": "boolean"},
        "id": {"enum": ["1", "2"]},
        "level": {"enum": [1, 2]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "text": {"type": "string"},
    },
    "required": ["text"],
    "$defs": {"Point": {"properties": {"x": {"type": "array", "items": {"type": "integer"}}}}},
}
CODE = '  if a[0] < {b: "</tool"}:\n\tné\n\n'
FULL = {"at": {"x": [1, 2]}, "dry-run": True, "id": "1", "level": 2, "note": None, "text": CODE}
USER = {"role": "user", "content": "Go."}
OWN = ["hermes", "xml", "xml, of another type", "gemma", "llama", "glm", "glm chat"]
OWN += ["mistral", "ministral"]


def tools(schema=SCHEMA, **more):
    function = {"name": "edit-file", "description": "Edits.", "parameters": schema, **more}
    return [{"type": "function", "function": function}]


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    return "None" if value is None else json.dumps(value)


def written(kind, *calls):
    """What a model of this kind writes to call the tool with each of these arguments."""

    def dump(value):
        return json.dumps(value, ensure_ascii=False)

    def xml(arguments):
        shown = {k: dump(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in shown.items())
        return f"<function=edit-file>\n{body}</function>"

    def plain(arguments, key="arguments"):
        return dump({"name": "edit-file", key: arguments})

    match kind.replace(",", "").split()[0]:
        case "gemma":
            return "".join(f"<|tool_call>call:edit-file{gemma(c)}<tool_call|>" for c in calls)
        case "mistral":
            return f"[TOOL_CALLS] [{', '.join(map(plain, calls))}]"
        case "ministral":
            return "".join(f"[TOOL_CALLS]edit-file[ARGS]{dump(call)}" for call in calls)
        case "llama":
            return "; ".join(plain(call, "parameters") for call in calls)
        case "glm":
            return "<|assistant|>".join(f"edit-file\n{dump(call)}" for call in calls)
        case "other":
            return "\n".join(f"<|act|>edit-file|{dump(call)}<|done|>" for call in calls)
    body = plain if kind == "hermes" else xml
    return "\n".join(f"<tool_call>\n{body(call)}\n</tool_call>" for call in calls)


def turn(calls, content=None, encode=json.dumps):
    """An assistant's calls, given as ids and arguments, and a result for each."""
    stated = [
        {"id": id, "type": "function", "function": {"name": "edit-file", "arguments": encode(made)}}
        for id, made in calls
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": "Saved."} for id, _ in calls]
    return [{"role": "assistant", "content": content, "tool_calls": stated}, *results]


def reference(model, kind, calls):
    """transformers' tokens, for the messages that this kind of template documents."""
    messages, offered = turn(calls, "", encode=dict), tools()
    if kind.startswith("glm"):
        texts = (json.dumps(made, ensure_ascii=False) for _, made in calls)
        messages = [{"role": "assistant", "metadata": "edit-file", "content": t} for t in texts]
        messages += [{"role": "observation", "content": "Saved."}] * len(calls)
    if kind == "llama":
        messages = [turn([call], "", encode=dict)[0] for call in calls] + messages[1:]
    if kind == "glm chat":
        return model.reference_ids([{"role": "system", "tools": offered}, USER, *messages])
    return model.reference_ids([USER, *messages], tools=offered)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def get(kind):
        if kind not in made:
            made[kind] = ScriptedModel.of(kind, tmp_path_factory.mktemp("model"))
        return made[kind]

    yield get
    for model in made.values():
        model.close()


@pytest.mark.parametrize("calls", [[FULL], [{"text": ""}, {"text": "7", "note": " null"}], [{}]])
@pytest.mark.parametrize("kind", [*OWN, "other"])
def test_a_call_survives_the_round_trip(models, kind, calls):
    model = models(kind)
    piece = model.answer(written(kind, *calls), [USER], tools=tools())
    assert (piece.text, piece.finish_reason) == ("", "tool_calls")
    assert calls_of(piece) == [("edit-file", call) for call in calls]
    past = [(call.id, json.loads(call.arguments)) for call in piece.tool_calls]
    assert model.prompt_ids([USER, *turn(past)], tools=tools()) == reference(model, kind, past)


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("kind", OWN)
def test_a_forced_or_strict_call_is_in_the_models_own_format(models, kind, choice):
    def answer(text):
        return models(kind).answer(text, [USER], tools=tools(strict=True), tool_choice=choice)

    calls = [FULL] if kind == "llama" else [FULL, {"text": "7"}]
    assert calls_of(answer(written(kind, *calls))) == [("edit-file", call) for call in calls]
    for wrong in [{}, FULL | {"level": 3}, FULL | {"id": "3"}, FULL | {"at": {"x": ["a"]}}]:
        assert answer(written(kind, wrong)) is None
    prose = answer("\nI edit-file {a}.")
    assert (prose and prose.text) == (None if choice == "required" else "\nI edit-file {a}.")


SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
SMALL = {"type": "integer", "minimum": 0, "maximum": 5}
TREE = {"properties": {"next": {"$ref": "#/$defs/Tree"}, "n": SMALL}, "required": ["n"]}
FORMATS = ["date", "date-time", "uuid", "ipv4"]


@pytest.mark.parametrize(
    "properties",
    [
        {
            "a": SHORT,
            "b": {"type": "string", "pattern": "^[a-c]{2}$"},
            "c": {"anyOf": [{"enum": ["x", "7"]}, {"type": "null"}]},
            "d": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
            "e": {"$ref": "#/$defs/Tree", "description": "A tree."},
            "f": {"type": ["boolean", "null"]},
            "g": {"const": {"k": ["v", 1]}},
        },
        {name: {"type": "string", "format": name} for name in FORMATS},
        # Neither format can spell all of these, which are then written in JSON.
        {
            "a": {"anyOf": [SHORT, SMALL]},
            "b": {"allOf": [SHORT, {"maxLength": 2}]},
            "c": {"properties": {"d>:": SMALL}, "required": ["d>:"]},
        },
    ],
    ids=["plain", "formats", "combined"],
)
@pytest.mark.parametrize("kind", ["xml", "gemma"])
def test_whatever_the_grammar_allows_fits_the_schema(models, kind, properties):
    schema = {"properties": properties, "required": list(properties)[1::2], "$defs": {"Tree": TREE}}
    fields = {"tools": tools(schema), "tool_choice": "required", "parallel_tool_calls": False}
    seen = set()
    for piece in models(kind).sample(random.Random(0), 12, [USER], **fields):
        ((_, arguments),) = calls_of(piece)
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
        seen |= arguments.keys()
    assert seen == properties.keys()


@pytest.mark.parametrize("kind", ["xml", "gemma"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "string", "maxLength": 5000},
            ["<p>a</p> <| </par <" * 20],
            ['a\n</parameter>b<|"|>'],
        ),
        ({"anyOf": [SMALL, {"type": "integer", "minimum": 100}]}, [5, 100], [6]),
        ({"type": "object", "additionalProperties": SMALL}, [{}, {"a-b": 1, "c": 2}], [{"a": 6}]),
        ({"type": "string", "pattern": "b[0-9]"}, ["b1", "ab1c"], ["ab"]),
    ],
)
def test_which_values_a_forced_call_may_have(models, kind, schema, good, bad):
    fields = {"tools": tools({"properties": {"v": schema}}), "tool_choice": "required"}
    pieces = [models(kind).answer(written(kind, {"v": v}), [USER], **fields) for v in good + bad]
    assert [calls_of(piece)[0][1]["v"] for piece in pieces if piece] == good


@pytest.mark.parametrize("kind", ["xml", "gemma"])
@pytest.mark.parametrize(
    "wrong", [{"type": "wide"}, {"type": "string", "maxLength": "a"}, {"$ref": "#/$defs/Gone"}]
)
def test_a_faulty_schema_is_refused_by_name(models, kind, wrong):
    with pytest.raises(RequestError, match="cannot be enforced") as caught:
        models(kind).answer(
            "", [USER], tools=tools({"properties": {"a": wrong}}), tool_choice="required"
        )
    assert caught.value.param == "tools[0].function.parameters"


@pytest.mark.parametrize("kind", OWN)
def test_a_typed_answer_or_a_call(models, kind):
    model = models(kind)
    fields = {"tools": tools(), "structured_outputs": {"json": {"type": "object"}}}
    quoting = json.dumps({"name": written(kind, {})})
    piece = model.answer(quoting, [USER], **fields)
    assert (piece.text, piece.tool_calls) == (quoting, ())
    # Llama's calls could not be told from a JSON answer, so it is asked for tags.
    call = written("hermes" if kind == "llama" else kind, {"text": "a"})
    assert calls_of(model.answer(call, [USER], **fields)) == [("edit-file", {"text": "a"})]


@pytest.mark.parametrize("kind", OWN)
def test_half_a_call_is_an_error_and_one_call_can_be_the_limit(models, kind):
    with pytest.raises(EngineError, match="'edit-file' is malformed"):
        models(kind).answer(written(kind, FULL).partition("né")[0], [USER], tools=tools())
    two = written(kind, FULL, FULL)
    piece = models(kind).answer(two, [USER], tools=tools(), parallel_tool_calls=False)
    assert calls_of(piece) == [("edit-file", FULL)]


@pytest.mark.parametrize(
    ("kind", "marker"),
    [
        ("xml", ""),
        ("gemma", ""),
        ("mistral", ""),
        ("llama", "<|python_tag|>"),
        ("glm", "<|assistant|>"),
    ],
)
def test_text_before_a_call_comes_back_with_it(models, kind, marker):
    model = models(kind)
    piece = model.answer(f"I will.\n{marker}{written(kind, FULL)}", [USER], tools=tools())
    assert (piece.text, calls_of(piece)) == ("I will.", [("edit-file", FULL)])
    prompt = model.prompt([USER, *turn([("c1", FULL)], piece.text)], tools=tools())
    assert ("I will." in prompt) == (kind not in ("mistral", "llama"))  # as in transformers


@pytest.mark.parametrize("kind", OWN)
def test_a_cut_call_can_be_sent_back(models, kind):
    messages = turn([("c1", '{"text": "hel')], encode=str)
    assert "hel" in models(kind).prompt([USER, *messages], tools=tools())


def test_json_that_names_no_tool_is_llamas_answer(models):
    text = '{"name": "Ada", "parameters": {}}'
    assert models("llama").answer(text, [USER], tools=tools()).text == text


def test_mistral_takes_any_ids_and_any_order_of_turns(models):
    system = {"role": "system", "content": "Be brief."}
    calls = [("call_0123456789_the_first", {}), ("call_0123456789_not_the_first", {})]
    prompt = models("mistral").prompt([system, USER, *turn(calls)], tools=tools())
    ids = re.findall(r'"id": "([A-Za-z0-9]{9})"', prompt)
    assert len(set(ids)) == 2
    assert prompt.endswith("".join(f"[TOOL_RESULTS]{id}: Saved." for id in ids))
    assert "[INST]Be brief.\n\nGo.[/INST]" in prompt
    later = models("mistral").prompt([USER, *turn(calls), USER], tools=tools())
    assert later.endswith(": Saved.</s>[INST]Go.[/INST]")


def test_mistrals_calls_get_ids_that_its_template_takes(models):
    text = '[TOOL_CALLS] [{"name": "edit-file", "arguments": {}, "id": "abcDEF123"}]'
    (call,) = models("mistral").answer(text, [USER], tools=tools()).tool_calls
    assert re.fullmatch("[0-9a-f]{9}", call.id)
    models("ministral").processor.check_tool_call_parser("mistral")


@pytest.mark.parametrize("kind", OWN)
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_though_all_are_shown(models, kind, mode):
    both = [*tools(), {"type": "function", "function": {"name": "wait"}}]

    def allowing(name):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        return {"tools": both, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    model = models(kind)
    call = written(kind, {"text": "a"})
    assert calls_of(model.answer(call, [USER], **allowing("edit-file")))
    refused = model.answer(call, [USER], **allowing("wait"))
    assert not (refused and refused.call_deltas)
    assert model.prompt([USER], **allowing("wait")) == model.prompt([USER], tools=both)


@pytest.mark.parametrize("kind", ["xml", "gemma"])
def test_a_past_call_may_hold_a_source_file(models, kind):
    calls = [("c1", {"text": "a[0] = {b};\n" * 300, "at": {"x": [[]] * 300}})]
    model = models(kind)
    assert model.prompt_ids([USER, *turn(calls)], tools=tools()) == reference(model, kind, calls)


@pytest.mark.parametrize("depth", [150, 100_000])
def test_a_past_call_that_is_too_deep_is_refused(models, depth):
    messages = turn([("c1", f'{{"a": {"[" * depth}{"]" * depth}}}')], encode=str)
    with pytest.raises(RequestError, match="nested over 100 deep") as caught:
        models("xml").prompt([USER, *messages])
    assert caught.value.param == "messages[1].tool_calls[0].function.arguments"


def test_markers_in_a_past_call_stay_text(models):
    model = models("gemma")
    quote = model.original.convert_tokens_to_ids('<|"|>')
    assert model.prompt_ids([USER, *turn([("c1", {"text": 'a<|"|>b'})])]).count(quote) == 2


@pytest.mark.parametrize(
    ("kind", "frame"),
    [
        ("gemma", "<|channel>thought\nHm.\n<channel|>%s"),
        ("glm vision", "<think>Hm.</think><answer>%s"),
        ("mistral", "[THINK]Hm.[/THINK]%s"),
        ("other", "<|hm|>Hm.<|so|>%s"),
    ],
)
def test_thinking_in_a_models_own_tags(models, kind, frame):
    model, call = models(kind), written(kind if kind in ("gemma", "mistral") else "hermes", FULL)
    for text, fields in [("A <b>.", {}), ("12", {"structured_outputs": {"regex": r"\d+"}})]:
        piece = model.answer(frame % text, [USER], **fields)
        assert (piece.reasoning, piece.text) == ("Hm.", text)
    piece = model.answer(frame % call, [USER], tools=tools(), tool_choice="required")
    assert (piece.reasoning, piece.text, calls_of(piece)) == ("Hm.", "", [("edit-file", FULL)])


def test_a_format_with_no_grammar_is_not_shown_when_a_call_is_forced(models):
    prompt = models("other").prompt([USER, *turn([("c1", {})])], tools=tools(strict=True))
    assert (prompt.count("<tool_call>"), prompt.count("<|act|>")) == (2, 0)


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ("<think>Hm.</think>\n<answer>A </answer> B</answer>", "A </answer> B"),
        ("<answer>A</answer>", "A"),
        ("Write <answer>A</answer>", "Write <answer>A</answer>"),
    ],
)
def test_only_the_tags_around_a_whole_answer_are_removed(models, said, text):
    assert models("glm vision").answer(said, [USER]).text == text


@pytest.mark.parametrize("kind", ["xml", "gemma"])
def test_a_schema_may_forbid_a_property(models, kind):
    schema = {"properties": {"a": False, "b": SMALL}, "required": ["b"]}
    fields = {"tools": tools(schema), "tool_choice": "required", "parallel_tool_calls": False}
    (piece,) = models(kind).sample(random.Random(0), 1, [USER], **fields)
    assert calls_of(piece)[0][1].keys() == {"b"}
