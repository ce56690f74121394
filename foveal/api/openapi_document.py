"""Generates /openapi.json from the routes' request models and reply types."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import core_schema

from foveal.api.middleware import HEALTH_PATHS
from foveal.api.registry import wire_format_of
from foveal.api.wire_format import Endpoint, Json
from foveal.protocol.request_model import RequestModel

_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class _SchemaGenerator(GenerateJsonSchema):
    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Allows null wherever a field may be absent."""
        if schema["schema"]["type"] != "nullable":
            schema = schema.copy()
            schema["schema"] = core_schema.nullable_schema(schema["schema"])
        return super().default_schema(schema)

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """Narrows an inherited field that a model refuses to the values that it still accepts."""
        json_schema = super().model_schema(schema)
        model: type[RequestModel] = schema["cls"]
        properties = json_schema["properties"]
        for name, neutral_values in model.unsupported.items():
            if name in properties:
                properties[name] = {"enum": [*neutral_values, None]}
        return json_schema

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """Writes anyOf for oneOf, since an item that leaves its type out may fit two members."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # it would only repeat the field's name


@dataclass(frozen=True)
class _Schemas:
    by_type: dict[object, JsonSchemaValue]
    definitions: dict[str, JsonSchemaValue]  # that they refer to

    def content(self, body_type: object) -> Json:
        return {"application/json": {"schema": self.by_type[body_type]}}


def generate(endpoints: dict[str, Endpoint], has_key: bool, root_path: str) -> Json:
    """Returns the OpenAPI document of these endpoints, which are keyed by their paths."""
    schemas = _generate_schemas(tuple(_body_types(endpoints)))
    paths = {}
    for path, endpoint in endpoints.items():
        operation = _operation(path, endpoint, schemas)
        if has_key and path not in HEALTH_PATHS:
            operation["security"] = [{name: []} for name in _SECURITY_SCHEMES]
        method = "post" if endpoint.request else "get"
        paths[path] = {method: operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "foveal", "version": version("foveal")},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": schemas.definitions, "securitySchemes": _SECURITY_SCHEMES},
    }


def _body_types(endpoints: dict[str, Endpoint]) -> Iterable[object]:
    for path, endpoint in endpoints.items():
        if endpoint.request:
            yield endpoint.request
        yield endpoint.reply
        yield wire_format_of(path).error_type


@cache
def _generate_schemas(types: tuple[Any, ...]) -> _Schemas:
    mode: JsonSchemaMode = "validation"
    by_key, shared = TypeAdapter.json_schemas(
        [(body_type, mode, TypeAdapter(body_type)) for body_type in dict.fromkeys(types)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaGenerator,
    )
    by_type = {body_type: by_key[body_type, mode] for body_type in types}
    return _Schemas(by_type, shared["$defs"])


def _operation(path: str, endpoint: Endpoint, schemas: _Schemas) -> Json:
    reply = schemas.content(endpoint.reply)
    if endpoint.reply is str:
        reply = {"text/plain": {"schema": {"type": "string"}}}
    if endpoint.can_stream:
        media_type, _, _ = wire_format_of(path).stream_type.partition(";")
        reply[media_type] = {"schema": {"type": "string"}}
    error = schemas.content(wire_format_of(path).error_type)
    operation: Json = {
        "summary": endpoint.summary,
        "responses": {
            "200": {"description": "The reply", "content": reply},
            "default": {"description": "An error", "content": error},
        },
    }
    if endpoint.request:
        operation["requestBody"] = {"required": True, "content": schemas.content(endpoint.request)}
    return operation
