"""Compiles a grammar to find its errors, and finds how much of a schema can be enforced."""

import re
from copy import deepcopy
from itertools import count

from foveal.grammar.lark import json_rule
from foveal.grammar.loosen import find_culprit, loosenings
from foveal.grammar.references import CircularSchemaError, SchemaFaultError, find_subschemas
from foveal.grammar.schema import Schema, prepare, whole_counts
from foveal.grammar.validation import refusal, validate_schema
from foveal.grammar.writer import Grammar

_MAX_FORCED = 50_000  # bytes of forced text, which is about where llguidance gives up
_MAX_TRIALS = 300  # in the search for the keyword at fault


def check(grammar: Grammar) -> None:
    """Raises RequestError, with the name of the field at fault, unless the grammar compiles."""
    fault = _fault(grammar.lark)
    if not fault:
        return
    for param, part in grammar.parts.items():
        part_fault = _fault(part)
        if part_fault:
            raise refusal(param, part_fault)
    raise refusal(next(iter(grammar.parts)), fault)


def refuse_circles(schema: Schema, param: str) -> None:
    """Raises RequestError for a schema that is only itself. It compiles, and fails when reached."""
    try:
        find_subschemas(schema)
    except CircularSchemaError as error:
        raise refusal(param, error.cause, error.place) from None
    except SchemaFaultError:
        pass  # it matters only if the grammar does not compile, and `loosen` then reports it


def loosen(schema: Schema, param: str) -> tuple[Schema, Schema]:
    """Returns the schema as answers are checked against it, and the most of it that compiles.

    A refusal names the keyword that can neither be compiled nor checked afterwards.
    """
    if not _schema_fault(schema):
        return schema, schema
    schema = deepcopy(schema)
    try:
        subschemas = find_subschemas(schema)
        for subschema in subschemas:  # `prepare` misses those that only a reference leads to
            subschema.contents.update(whole_counts(subschema.contents))
        validate_schema(subschemas)
    except SchemaFaultError as error:
        raise refusal(param, error.cause, error.place) from None

    for loose in loosenings(schema):
        fault = _schema_fault(loose)
        if not fault:
            return schema, loose

    trials = count()

    def compiles(trial: Schema) -> bool:
        return next(trials) < _MAX_TRIALS and not _schema_fault(trial)

    raise refusal(param, fault, find_culprit(loose, compiles) or "#")


def _schema_fault(schema: Schema) -> str:
    return _fault(f"start: {json_rule(prepare(schema))}\n")


def _fault(lark: str) -> str:
    from llguidance import LLMatcher

    try:
        report: str = LLMatcher.validate_grammar(lark)
    except UnicodeError:
        return "it holds half a character"
    if not report and not _can_begin(lark):
        return "no text of a usable length fits it, as when a required property holds itself"
    # Only the cause is kept. The rest quotes our grammar, which the caller never saw.
    regex_error = re.search(r"(?m)^error: (.*)", report)
    cause = regex_error[1] if regex_error else report.partition("\n")[0]
    return re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )*", "", cause)[:200]


def _can_begin(lark: str) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0)
    forced = matcher.compute_ff_bytes()
    matcher.compute_logit_bias()
    return not matcher.is_error() and len(forced) < _MAX_FORCED
