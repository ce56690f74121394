"""Compiles a grammar to find its errors, and checks answers against their schemas.

Run as a module, it does so in a child process, which a deadline can end.
"""

import json
import re
from collections.abc import Iterable
from itertools import count
from typing import Any

from foveal.errors import RequestError
from foveal.grammar.arguments import json_rule
from foveal.grammar.loosen import find_culprit, loosenings
from foveal.grammar.schema import Schema, prepare
from foveal.grammar.writer import Grammar
from foveal.utils import process

_MAX_FORCED = 50_000  # bytes of forced text, which is about where llguidance gives up
_MAX_TRIALS = 300  # in the search for the keyword at fault


def check(grammar: Grammar) -> None:
    if not (fault := _fault(grammar.lark)):
        return
    faults = ((param, _fault(part)) for param, part in grammar.parts.items())
    param, fault = next((pair for pair in faults if pair[1]), (next(iter(grammar.parts)), fault))
    raise RequestError(
        f"cannot be enforced ({fault}). Correct or simplify it.",
        param=param,
        code="invalid_grammar",
    )


def loosen(schema: Schema, param: str) -> Schema:
    """Returns the schema, or else the most of it that compiles. A refusal names what does not."""
    from jsonschema import SchemaError

    def fault_of(own: Schema) -> str:
        return _fault(f"start: {json_rule(prepare(own))}\n")

    if not (fault := fault_of(schema)):
        return schema
    try:
        _validator(schema).check_schema(schema)
    except SchemaError as error:
        place = _pointer(error.absolute_path)
    else:
        for loose in loosenings(schema):
            if not (fault := fault_of(loose)):
                return loose
        trials = count()
        place = (
            find_culprit(loose, lambda own: next(trials) < _MAX_TRIALS and not fault_of(own)) or "#"
        )
    raise RequestError(
        f"cannot be enforced at {place[:200]} ({fault}). Correct or simplify it.",
        param=param,
        code="invalid_grammar",
    )


def find_violation(schema: Schema, text: str) -> str | None:
    """Returns the keyword that an answer breaks, and where."""
    from jsonschema.exceptions import best_match
    from referencing import Registry

    validator = _validator(schema)(schema, registry=Registry())  # which fetches no reference
    if not (error := best_match(validator.iter_errors(json.loads(text)))):
        return None
    return f"{_pointer(error.absolute_schema_path)} at {error.json_path}"[:300]


def _validator(schema: Schema) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for

    return validator_for(schema, Draft202012Validator)


def _pointer(path: Iterable[object]) -> str:
    return "/".join(["#", *map(str, path)])


def _run(name: str, *args: Any) -> Any:
    tasks: dict[str, Any] = {task.__name__: task for task in (check, loosen, find_violation)}
    return tasks[name](*args)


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


if __name__ == "__main__":
    process.serve(_run)
