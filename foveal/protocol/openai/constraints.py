"""The models of `response_format` and of vLLM's `structured_outputs`, which make a Constraint."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from foveal.errors import RequestError
from foveal.protocol.constraint import Constraint, read_schema
from foveal.protocol.request_model import ByField, Fields, Items, RequestModel, if_empty
from foveal.utils import validation

# `read_schema` checks these.
Schema = SkipValidation[Mapping[str, Any]]
SchemaOrText = SkipValidation[Mapping[str, Any] | str]

_ANY_OBJECT = {"type": "object"}
_STRUCTURED_NAMES = ("json_object", "json", "choice", "regex", "grammar")


class TextFormat(RequestModel):
    type: Literal["text"]

    def to_constraint(self, param: str) -> Constraint | None:
        return None


class JsonObjectFormat(RequestModel):
    type: Literal["json_object"]
    schema_: Schema | None = Field(default=None, alias="schema")  # llama.cpp's clients put one here

    def to_constraint(self, param: str) -> Constraint:
        if not self.schema_:
            return read_schema(_ANY_OBJECT, param)
        return read_schema(self.schema_, f"{param}.schema")


class DescribedSchema(RequestModel):
    description: Annotated[str, if_empty("")] = ""
    schema_: Schema = Field(alias="schema")

    def to_constraint(self, param: str) -> Constraint:
        return read_schema(self.schema_, f"{param}.schema", self.description)


class JsonSchemaFormat(RequestModel):
    type: Literal["json_schema"]
    json_schema: DescribedSchema

    def to_constraint(self, param: str) -> Constraint:
        return self.json_schema.to_constraint(f"{param}.json_schema")


class StructuredOutputs(RequestModel):
    """vLLM's forms of an answer. One of them may be sent."""

    json_object: bool = False
    json_: SchemaOrText | None = Field(default=None, alias="json")
    choice: Items[str] | None = None
    regex: str | None = None
    grammar: str | None = None

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        for name, value in list(fields.items()):
            if value is False:
                del fields[name]
            elif name not in _STRUCTURED_NAMES:
                raise validation.unknown_name(name, ", ".join(_STRUCTURED_NAMES), "")
        if len(fields) > 1:
            raise RequestError(f"has {' and '.join(fields)}. Send one.")

    def to_constraints(self, prefix: str) -> list[Constraint]:
        """Returns a constraint for each form that is set. `prefix` begins the name of its field."""
        constraints = []
        if self.json_object:
            constraints.append(read_schema(_ANY_OBJECT, f"{prefix}json_object"))
        if self.json_ is not None:
            schema = self.json_
            if isinstance(schema, str):
                schema = validation.parse_json(schema, f"{prefix}json")
            constraints.append(read_schema(schema, f"{prefix}json"))
        if self.choice is not None:
            if not self.choice:
                raise RequestError("is empty. List the allowed answers.", param=f"{prefix}choice")
            constraints.append(Constraint("choice", tuple(self.choice), f"{prefix}choice"))
        if self.regex is not None:
            constraints.append(Constraint("regex", self.regex, f"{prefix}regex"))
        if self.grammar is not None:
            constraints.append(Constraint("grammar", self.grammar, f"{prefix}grammar"))
        return constraints


class ConstraintFields(RequestModel):
    """The fields of a request that set the form of its answer."""

    response_format: (
        Annotated[TextFormat | JsonObjectFormat | JsonSchemaFormat, ByField()] | None
    ) = None
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    # vLLM's older names for the same forms.
    guided_json: SchemaOrText | None = None
    guided_choice: Items[str] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None

    def to_constraint(self) -> Constraint | None:
        guided = StructuredOutputs.model_construct(
            json_=self.guided_json,
            choice=self.guided_choice,
            regex=self.guided_regex,
            grammar=self.guided_grammar,
        )
        candidates: list[Constraint | None] = []
        if self.response_format:
            candidates.append(self.response_format.to_constraint("response_format"))
        candidates += self.structured_outputs.to_constraints("structured_outputs.")
        candidates += guided.to_constraints("guided_")

        constraints = [constraint for constraint in candidates if constraint]
        if len(constraints) > 1:
            first_field = constraints[0].param.partition(".")[0]
            raise RequestError(
                f"cannot be used with {first_field}. Send one.", param=constraints[1].param
            )
        return constraints[0] if constraints else None
