"""Validates schemas, and finished answers against the keywords that no grammar can enforce."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jsonschema import SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import Draft202012Validator, extend, validator_for
from referencing import Registry

from foveal.errors import RequestError, brief
from foveal.grammar.references import SchemaFaultError, Subschema, find_subschemas, pointer
from foveal.grammar.schema import Schema

Keyword = Callable[[Validator, object, object, Schema], Iterator[ValidationError]]


def refusal(param: str, cause: str, place: str | None = None) -> RequestError:
    """Returns the error for a faulty schema, regex or grammar."""
    where = f" at {_printable(place[:200])}" if place else ""
    return RequestError(
        f"cannot be enforced{where} ({_printable(cause[:200])}). Correct or simplify it.",
        param=param,
        code="invalid_grammar",
    )


def validate_schema(subschemas: list[Subschema]) -> None:
    """Raises SchemaFaultError unless each part that a validator may reach is a valid schema."""
    root = subschemas[0]
    root_type = _validator_type(root, Draft202012Validator)
    for subschema in subschemas:
        _check_patterns(subschema)
    for subschema in subschemas:
        # The root's check covers neither other drafts nor what only a reference makes a schema.
        if subschema is root or subschema.is_referred_to or "$schema" in subschema.contents:
            _check_subschema(subschema, _validator_type(subschema, root_type))


@dataclass(frozen=True)
class UnenforcedSchema:
    """A schema that its grammar enforces only in part."""

    schema: Schema
    param: str

    def find_violation(self, text: str) -> str | None:
        """Returns the keyword that an answer breaks, and where."""
        try:
            answer = json.loads(text)
        except (ValueError, RecursionError):
            return "the limits of Python's JSON parser"
        try:
            error = best_match(self._make_validator().iter_errors(answer))
        except SchemaFaultError as fault:
            raise refusal(self.param, fault.cause, fault.place) from None
        if not error:
            return None
        keyword = pointer("#", *error.absolute_schema_path)
        return _printable(f"{keyword} at {error.json_path}"[:300])

    def _make_validator(self) -> Validator:
        """Returns a validator that names the keyword at which it fails, as on an overflow."""
        subschemas = find_subschemas(self.schema)
        places = {id(subschema.contents): subschema.place for subschema in subschemas}

        def naming_its_place(name: str, keyword: Keyword) -> Keyword:
            def apply(
                validator: Validator, value: object, instance: object, schema: Schema
            ) -> Iterator[ValidationError]:
                try:
                    yield from keyword(validator, value, instance, schema) or ()
                except (SchemaFaultError, MemoryError):
                    raise
                except Exception as error:
                    place = pointer(places.get(id(schema), "#"), name)
                    raise SchemaFaultError(place, brief(error)) from None

            return apply

        base = _validator_type(subschemas[0], Draft202012Validator)
        keywords = {name: naming_its_place(name, rule) for name, rule in base.VALIDATORS.items()}
        validator_type: type[Validator] = extend(base, keywords)  # type: ignore[no-untyped-call]
        return validator_type(self.schema, registry=Registry())  # which fetches no reference


def _validator_type(subschema: Subschema, default: type[Validator]) -> type[Validator]:
    try:
        return validator_for(subschema.contents, default)
    except ValueError:
        raise SchemaFaultError(pointer(subschema.place, "$schema"), "it is not a URI") from None


def _check_subschema(subschema: Subschema, validator_type: type[Validator]) -> None:
    try:
        validator_type.check_schema(subschema.contents)
    except SchemaError as error:
        place = pointer(subschema.place, *error.absolute_path)
        raise SchemaFaultError(place, error.message) from None
    except RecursionError:
        raise SchemaFaultError(subschema.place, "it is nested too deeply") from None


def _check_patterns(subschema: Subschema) -> None:
    """Compiles a schema's own patterns, as `check_schema` misses some and raises on others."""
    for keyword in ("pattern", "patternProperties"):
        value = subschema.contents.get(keyword)
        patterns = list(value) if isinstance(value, dict) else [value]
        try:
            for pattern in patterns:
                if isinstance(pattern, str):
                    re.compile(pattern)
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise SchemaFaultError(pointer(subschema.place, keyword), str(error)) from None


def _printable(text: str) -> str:
    """Escapes line breaks and control codes, which a property's name may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
