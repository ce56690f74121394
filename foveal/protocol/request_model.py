"""The base of the requests' pydantic models, and the annotations that their fields use.

A model checks a request's shape. Its `to_...` methods make the neutral types, and check whatever
depends on several fields.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    GetPydanticSchema,
    SkipValidation,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue, SkipJsonSchema
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from foveal.errors import RequestError
from foveal.protocol.sampling import CHECKS, Sampling
from foveal.utils import validation

Item = TypeVar("Item")
Fields = dict[str, Any]  # of one JSON object, without its nulls
# Fields that would change the answer and cannot be honoured, each with the values that are
# accepted because they change nothing.
Unsupported = Mapping[str, tuple[object, ...]]

# pydantic puts a union's tag in an error's `loc`. This prefix tells it from a field's name.
_TAG_PREFIX = "#"
_WANTED_BY_ERROR_TYPE = {
    "string_type": "a string",
    "bool_type": "true or false",
    "list_type": "a list",
}


class RequestModel(BaseModel):
    """An object in a request. Null means absent, unknown fields are ignored, types are strict."""

    model_config = ConfigDict(strict=True)

    unsupported: ClassVar[Unsupported] = {}

    @classmethod
    def read(cls, value: object, param: str = "") -> Self:
        """Returns the model, or raises RequestError. `param` is empty for a whole request."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _to_request_error(error.errors(include_url=False)[0], param) from None

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        """Looks at the fields before pydantic does, and may change them.

        A RequestError from here has a `param` that is relative to this object, or none.
        """

    @model_validator(mode="before")
    @classmethod
    def _before_validation(cls, value: object) -> Fields:
        try:
            fields = validation.present(value, "")
            for name, neutral_values in cls.unsupported.items():
                if name in fields and fields[name] not in neutral_values:
                    raise validation.not_supported(name)
            cls.prepare(fields)
        except RequestError as error:
            raise _Refusal(error) from None
        # A missing field is validated as None, so that its error says what it must be.
        for name in _required_names(cls):
            fields.setdefault(name, None)
        return fields


class VerbatimModel(RequestModel):
    """A model that also keeps its fields as they were sent: in order, and with the unknown ones."""

    as_sent: SkipJsonSchema[SkipValidation[Fields]]

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        fields["as_sent"] = dict(fields)


@cache
def _required_names(model: type[BaseModel]) -> list[str]:
    fields = model.model_fields
    return [field.alias or name for name, field in fields.items() if field.is_required()]


class _Refusal(ValueError):
    """Carries a RequestError through pydantic, which adds the place where it was raised."""

    def __init__(self, error: RequestError) -> None:
        self.param = error.param or ""
        self.message = error.reason
        self.code = error.code


def _to_request_error(error: ErrorDetails, param: str) -> RequestError:
    """Gives one of pydantic's errors its `param`, code and wording. It never echoes the input."""
    for step in error["loc"]:
        if isinstance(step, int):
            param = f"{param}[{step}]"
        elif not step.startswith(_TAG_PREFIX):
            param = _within(param, step)

    value = error["input"]
    context = error.get("ctx", {})
    match error["type"]:
        case "value_error" if isinstance(context["error"], _Refusal):
            refusal = context["error"]
            param = _within(param, refusal.param) or "request"
            return RequestError(refusal.message, param=param, code=refusal.code)
        case "literal_error":
            return validation.not_among(value, re.findall("'(.*?)'", context["expected"]), param)
        case "unknown_tag" if isinstance(value, Mapping):
            name = context["field"]
            return validation.not_among(
                value.get(name), context["tags"].split(), _within(param, name)
            )
        case "unknown_tag":
            return validation.wrong(value, "an object", param)
        case "wrong_kind":
            return validation.wrong(value, context["wanted"], param)
        case "string_unicode":
            return RequestError(
                "holds half a character. Send whole ones.", param=param, code="invalid_value"
            )
        case "too_long":
            return validation.too_many_items(param)
        case error_type if error_type in _WANTED_BY_ERROR_TYPE:
            return validation.wrong(value, _WANTED_BY_ERROR_TYPE[error_type], param)
    return RequestError(f"is not valid. {error['msg']}.", param=param, code="invalid_value")


def _within(param: str, inner: str) -> str:
    if not param or not inner or inner.startswith((".", "[")):
        return param + inner
    return f"{param}.{inner}"


@dataclass(frozen=True)
class Checked:
    """Annotates a field that one of foveal's own checks validates, in place of pydantic."""

    check: validation.Check
    json_type: object = None  # what is sent, if it differs from what the check returns

    def _validate(self, value: object) -> object:
        try:
            return self.check(value, "")
        except RequestError as error:
            raise _Refusal(error) from None

    def __get_pydantic_core_schema__(
        self, source: object, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        sent = handler.generate_schema(self.json_type or source)
        return core_schema.no_info_plain_validator_function(
            self._validate, json_schema_input_schema=sent
        )

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return handler(schema) | _bounds(self.check)


def _bounds(check: validation.Check) -> JsonSchemaValue:
    if not isinstance(check, validation.Integer | validation.Number):
        return {}
    if check.high == math.inf:
        return {"minimum": check.low}
    return {"minimum": check.low, "maximum": check.high}


@dataclass(frozen=True)
class ByField:
    """Annotates a union of models that the Literal in one field tells apart."""

    name: str = "type"
    default: str | None = None

    def __get_pydantic_core_schema__(
        self, source: object, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        models = {
            tag: model
            for model in get_args(source)
            for tag in get_args(model.model_fields[self.name].annotation)
        }

        def tag_of(value: object) -> str | None:
            if not isinstance(value, Mapping):
                return None
            tag = value.get(self.name)
            if tag is None or (tag == "" and self.default):
                tag = self.default
            return _TAG_PREFIX + tag if isinstance(tag, str) and tag in models else None

        return core_schema.tagged_union_schema(
            {_TAG_PREFIX + tag: handler.generate_schema(model) for tag, model in models.items()},
            discriminator=tag_of,
            custom_error_type="unknown_tag",
            custom_error_message="Unknown {field}",
            custom_error_context={"field": self.name, "tags": " ".join(models)},
        )


@dataclass(frozen=True)
class ByKind:
    """Annotates a union of a string with a list or an object. Only the fitting member is tried."""

    wanted: str  # as in "must be a string or a list of parts"

    def __get_pydantic_core_schema__(
        self, source: object, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.tagged_union_schema(
            {_tag_of_type(member): handler.generate_schema(member) for member in get_args(source)},
            discriminator=_tag_of_value,
            custom_error_type="wrong_kind",
            custom_error_message="Must be {wanted}",
            custom_error_context={"wanted": self.wanted},
        )


def _tag_of_type(annotation: object) -> str:
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    if annotation is str or get_origin(annotation) is Literal:
        return f"{_TAG_PREFIX}string"
    if get_origin(annotation) is Sequence:
        return f"{_TAG_PREFIX}list"
    return f"{_TAG_PREFIX}object"


def _tag_of_value(value: object) -> str | None:
    match value:
        case str():
            return f"{_TAG_PREFIX}string"
        case list() | tuple():
            return f"{_TAG_PREFIX}list"
        case Mapping():
            return f"{_TAG_PREFIX}object"
    return None


def _list_schema(source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
    (item_type,) = get_args(source)
    items = core_schema.list_schema(
        handler.generate_schema(item_type),
        max_length=validation.MAX_ITEMS,
        fail_fast=True,  # or a large body could make an error for each of its items
        strict=True,
    )
    return core_schema.no_info_before_validator_function(_tuple_as_list, items)


def _tuple_as_list(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value  # Python's callers pass either


Items = Annotated[Sequence[Item], GetPydanticSchema(_list_schema)]
AnyObject = Annotated[Mapping[str, Any], Checked(validation.mapping)]
JsonObject = Annotated[dict[str, Any], Checked(validation.json_object)]  # safe to write and walk
MaxTokens = Annotated[int, Checked(CHECKS["max_tokens"])]


def if_empty(default: object) -> BeforeValidator:
    """Annotates a field for which clients send an empty value, such as "", to mean none."""
    return BeforeValidator(lambda value: value or default)


def sampling_field(name: str) -> Any:
    """Declares a field that is passed on to `Sampling`, which has its default and its check."""
    return Field(getattr(Sampling, name), json_schema_extra=_bounds(CHECKS[name]))


def with_params(items: Sequence[Item], param: str) -> Iterator[tuple[Item, str]]:
    """Yields each of a list's items with its own `param`."""
    for index, item in enumerate(items):
        yield item, f"{param}[{index}]"
