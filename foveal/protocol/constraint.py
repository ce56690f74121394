"""The form that an answer must take: JSON of a schema, a choice, or a regex's or grammar's text."""

from dataclasses import dataclass
from typing import Any, Literal

from foveal.errors import RequestError
from foveal.utils import validation

_REMARKS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
_KEYWORDS = (
    {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if"}
    | {"properties", "patternProperties", "additionalProperties", "required"}
    | {"minProperties", "maxProperties"}
    | {"items", "prefixItems", "minItems", "maxItems"}
    | {"pattern", "format", "minLength", "maxLength"}
    | {"multipleOf", "minimum", "maximum"}
)


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json", "choice", "regex", "grammar"]
    value: Any
    param: str  # its field's name, for errors
    description: str = ""  # shown to the model


def read_schema(value: object, param: str, description: str = "") -> Constraint:
    schema = validation.json_object(value, param)
    if schema.keys() - _REMARKS and not schema.keys() & _KEYWORDS:  # it would allow anything
        remedy = 'Give what is under "schema".' if "schema" in schema else 'Begin with its "type".'
        raise RequestError(f"is not a JSON schema. {remedy}", param=param, code="invalid_grammar")
    return Constraint("json", schema, param, description)
