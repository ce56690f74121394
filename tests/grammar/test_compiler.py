"""Faulty schemas are refused by their place, and valid ones are enforced in any spelling."""

import json
from copy import deepcopy

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from foveal import RequestError
from foveal.grammar.compiler import GrammarRequest
from foveal.grammar.writer import write_grammar
from foveal.protocol.constraint import Constraint
from foveal.protocol.tools import Function, ToolChoice
from foveal.tool_formats.gemma import GemmaFormat
from foveal.tool_formats.hermes import HermesFormat
from foveal.tool_formats.parsing.arguments import Parameter
from foveal.tool_formats.qwen_xml import QwenXmlFormat

FORMATS = {"hermes": HermesFormat(), "xml": QwenXmlFormat(), "gemma": GemmaFormat()}
GONE = {"$ref": "#/$defs/Gone"}


def as_answer(schema):
    return GrammarRequest(Constraint("json", schema, "schema"))


def as_tool(schema, form="hermes"):
    """The schema is that of the second tool."""
    functions = (
        Function("first", {"type": "object"}, False, "other"),
        Function("go", schema | {"type": "object"}, False, "schema"),
    )
    choice = ToolChoice(functions, is_required=True)
    return GrammarRequest(None, choice, tool_formats=(FORMATS[form], HermesFormat()))


def accepts(request, text):
    """Whether the grammar allows the text, and any check afterwards passes it."""
    grammar = request.compile()
    matcher = LLMatcher(tokenizer := LLTokenizer("byte"), grammar.lark, log_level=0)
    if not (matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting()):
        return False
    return not any(schema.find_violation(text) for schema in grammar.unenforced.values())


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"not": {"$ref": "#/$defs/d0"}, "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize("make_request", [as_answer, as_tool])
@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"properties": {"a": GONE}}, "#/properties/a/$ref"),
        ({"not": GONE}, "#/not/$ref"),
        ({"if": GONE}, "#/if/$ref"),
        ({"if": {}, "then": GONE}, "#/then/$ref"),
        ({"if": False, "else": {"anyOf": [True, GONE]}}, "#/else/anyOf/1/$ref"),
        ({"dependentSchemas": {"a/b": GONE}}, "#/dependentSchemas/a~1b/$ref"),
        ({"dependencies": {"a": GONE}}, "#/dependencies/a/$ref"),
        ({"propertyNames": GONE}, "#/propertyNames/$ref"),
        ({"properties": {"a": {"contains": GONE}}}, "#/properties/a/contains/$ref"),
        ({"unevaluatedProperties": GONE}, "#/unevaluatedProperties/$ref"),
        ({"not": {"$dynamicRef": "#gone"}}, "#/not/$dynamicRef"),
        ({"not": {"$ref": "#gone"}}, "#/not/$ref"),
        ({"not": {"$ref": "other.json"}}, "#/not/$ref"),
        ({"not": {"$ref": "http://["}}, "#/not/$ref"),
        ({"not": {"$ref": 3}}, "#/not/$ref"),
        ({"not": {"$ref": "#/title"}, "title": "A"}, "#/not/$ref"),
        ({"not": {"$ref": "#/title/a"}, "title": "A"}, "#/not/$ref"),
        ({"not": {"$ref": "#/parts/A"}, "parts": {"A": GONE}}, "#/parts/A/$ref"),
        ({"not": {"$ref": "#/parts/A"}, "parts": {"A": {"type": "wide"}}}, "#/parts/A/type"),
        ({"not": {"$id": "urn:a", "$ref": "#/$defs/A"}, "$defs": {"A": {}}}, "#/not/$ref"),
        ({"not": {"$ref": "#"}}, "#/not/$ref"),
        ({"if": {"$ref": "#/$defs/A"}, "$defs": {"A": {"$ref": "#/$defs/A"}}}, "#/$defs/A/$ref"),
        ({"$ref": "#"}, "#/$ref"),
        (
            {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"$ref": "#/$defs/A"}}},
            "#/$defs/A/$ref",
        ),
        (chain(1000), "#/$defs/d900"),
        ({"not": {}, "$schema": []}, "#/$schema"),
        ({"not": {"$schema": "http://["}}, "#/not/$schema"),
        ({"not": {"$id": 3}}, "#/not/$id"),
        ({"not": {"pattern": "("}}, "#/not/pattern"),
        ({"not": {"pattern": "a{99999999999999999999}"}}, "#/not/pattern"),
        (
            {"not": {"patternProperties": {"a{99999999999999999999}": {}}}},
            "#/not/patternProperties",
        ),
        ({"properties": {"a": {"maxLength": 40.5}}}, "#/properties/a/maxLength"),
        ({"properties": {"a": {"minContains": 0.5}}}, "#/properties/a/minContains"),
        ({"properties": {"a": {"maxItems": -1.0}}}, "#/properties/a/maxItems"),
    ],
)
def test_a_faulty_schema_is_refused_by_its_place(make_request, schema, place):
    with pytest.raises(RequestError) as refusal:
        make_request(schema).compile()
    assert (refusal.value.param, refusal.value.code) == ("schema", "invalid_grammar")
    assert f" at {place} (" in str(refusal.value)


@pytest.mark.parametrize("keyword", ["not", "items"])
def test_a_reference_to_a_file_is_not_read(tmp_path, keyword):
    (tmp_path / "a.json").write_text('{"type": "string"}')
    with pytest.raises(RequestError, match="no other is fetched"):
        as_answer({keyword: {"$ref": (tmp_path / "a.json").as_uri()}}).compile()


def test_a_refusal_is_one_line_of_plain_text():
    name = "a\nINFO \x1b[2J\r"
    with pytest.raises(RequestError) as refusal:
        as_answer({"properties": {name: {"not": {"$ref": f"#/{name}"}}}}).compile()
    assert str(refusal.value).isprintable()


def test_a_keyword_that_fails_only_on_the_answer_is_named():
    schema = {"not": {"multipleOf": 0.3}}
    with pytest.raises(RequestError, match="schema: cannot be enforced at #/not/multipleOf"):
        accepts(as_answer(schema), "9" * 400)


@pytest.mark.parametrize(
    "more",
    [
        {"not": {"$ref": "#/$defs/A"}, "$defs": {"A": {"const": []}}},
        {"not": {"$ref": "#a"}, "$defs": {"A": {"$anchor": "a", "const": []}}},
        {"not": {"$ref": "urn:a"}, "$defs": {"A": {"$id": "urn:a", "const": []}}},
        {"not": {"$dynamicRef": "#a"}, "$defs": {"A": {"$dynamicAnchor": "a", "const": []}}},
        {"contains": {"anyOf": [{"const": 1}, {"$ref": "#"}]}},
        {"not": {"const": []}, "default": GONE, "properties": {"$ref": {"const": GONE}}},
    ],
)
def test_sound_references_are_followed(more):
    request = as_answer({"type": "array"} | more)
    assert accepts(request, "[1]")
    assert not accepts(request, "[]")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda schema: schema,
        lambda schema: {"$ref": "#/$defs/A", "$defs": {"A": {"anyOf": [schema]}}},
        lambda schema: {"$ref": "#/components/A", "components": {"A": schema}},
        lambda schema: {"not": {"not": schema}},
    ],
    ids=["root", "definition", "component", "negation"],
)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minLength": 2.0}, "ab", "a"),
        ({"maxLength": 2.0}, "ab", "abc"),
        ({"minItems": 2.0}, [1, 2], [1]),
        ({"maxItems": 0.0}, [], [1]),
        ({"minProperties": 1.0}, {"a": 1}, {}),
        ({"maxProperties": 1.0}, {"a": 1}, {"a": 1, "b": 2}),
    ],
)
def test_a_whole_number_with_a_point_is_a_bound(wrap, schema, good, bad):
    request = as_answer(wrap(schema))
    assert accepts(request, json.dumps(good))
    assert not accepts(request, json.dumps(bad))


def test_a_count_of_matches_may_have_a_point():
    request = as_answer({"contains": {"const": 1}, "minContains": 2.0, "maxContains": 2.0})
    assert [accepts(request, text) for text in ("[1]", "[1, 1]", "[1, 1, 1]")] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("form", FORMATS)
def test_a_tools_bounds_are_the_same_with_a_point(form):
    def compile_with(bound):
        text = {"type": "string", "maxLength": bound}
        properties = {"a": text, "b": {"type": "array", "items": text, "minItems": bound}}
        return as_tool({"properties": properties}, form).compile()

    assert compile_with(4.0) == compile_with(4)


@pytest.mark.parametrize("more", [{}, {"not": {"type": "null"}}])
def test_values_and_names_that_look_like_bounds_are_left_alone(more):
    value = {"maxLength": 4.0}
    properties = {"maxLength": {"const": value}, "b": {"enum": [value], "default": value}}
    schema = {"properties": properties} | more
    before = json.dumps(schema)
    assert as_answer(schema).compile().lark.count('{"maxLength": 4.0}') == 3
    assert json.dumps(schema) == before


REFERENCES = ["#", "#/$defs/a", "#/$defs", "#/not", "#/anyOf/0", "#/properties/a", "#a", "urn:a"]
DRAFTS = [f"http://json-schema.org/draft-0{n}/schema#" for n in (3, 4, 7)]
DRAFTS += ["https://json-schema.org/draft/2019-09/schema"]
NAMES = st.sampled_from(["a", "b", "", "(", "a\nb", "$ref"])
ODD_VALUES = st.sampled_from(
    [None, True, False, 0, 1, -1, 2.0, 0.5, 1e308, 10**30, "", "a", "(", "#", [], ["a"], [[]], {}]
)
PLAIN_KEYWORDS = st.sampled_from(
    [
        *("type", "enum", "const", "required", "dependentRequired", "format", "pattern"),
        *("minimum", "exclusiveMaximum", "multipleOf", "minLength", "maxItems", "minProperties"),
        *("minContains", "uniqueItems", "nullable", "$ref", "$id", "id", "$anchor", "$schema"),
        *("not", "items", "anyOf", "properties", "additionalProperties", "$defs", "x-guidance"),
    ]
)
ONE_SCHEMA = st.sampled_from(
    [
        *("not", "if", "then", "else", "items", "contains", "propertyNames"),
        *("additionalProperties", "unevaluatedProperties", "unevaluatedItems", "extends"),
    ]
)
MANY_SCHEMAS = st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems", "items"])
NAMED_SCHEMAS = st.sampled_from(
    ["properties", "patternProperties", "$defs", "dependentSchemas", "dependencies"]
)
LEAVES = st.one_of(
    st.tuples(PLAIN_KEYWORDS, ODD_VALUES),
    st.tuples(st.sampled_from(["$ref", "$dynamicRef"]), st.sampled_from(REFERENCES)),
    st.tuples(st.just("type"), st.sampled_from(["string", "object", "array", "number"])),
    st.tuples(st.just("$schema"), st.sampled_from(DRAFTS)),
    st.sampled_from([("$id", "urn:a"), ("$anchor", "a"), ("$recursiveRef", "#")]),
)


def holding(schemas):
    entries = st.one_of(
        LEAVES,
        st.tuples(ONE_SCHEMA, schemas),
        st.tuples(MANY_SCHEMAS, st.lists(schemas, max_size=2)),
        st.tuples(NAMED_SCHEMAS, st.dictionaries(NAMES, schemas, max_size=2)),
    )
    return st.lists(entries, min_size=1, max_size=3).map(dict)


SCHEMAS = holding(st.recursive(st.lists(LEAVES, max_size=2).map(dict), holding, max_leaves=4))
ANSWERS = [None, 3, 0.5, "a", [], [1, "a", [1]], {}, {"a": {"a": 1}, "b": ["a"], "c": "a"}]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(SCHEMAS, st.sampled_from([None, *FORMATS]))
@example({"not": GONE}, None)
def test_any_schema_is_usable_or_refused_by_its_place(schema, form):
    schema = json.loads(json.dumps(schema))
    before = deepcopy(schema)
    request = as_tool(schema, form) if form else as_answer(schema)
    write_grammar(request.constraint, request.tool_choice, tool_formats=request.tool_formats)
    for key, text in {"a": "1", "b": "a"}.items():
        Parameter(key, schema).cast(text, is_quoted=False)
    refusal = None
    try:
        unenforced = request.compile().unenforced
    except RequestError as error:
        refusal = error
    assert schema == before
    if refusal:
        assert str(refusal).startswith("schema: cannot be enforced at #")
        assert str(refusal).isprintable()
        return
    for checked in unenforced.values():
        for answer in ANSWERS:
            violation = checked.find_violation(json.dumps(answer))
            assert violation is None or violation.startswith("#")
