"""Follows a JSON schema's references, and finds those that no validator could follow."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from foveal.errors import quoted
from foveal.grammar.schema import Schema

if TYPE_CHECKING:
    from referencing._core import Resolver

_MAX_CHAIN = 100  # a validator recurses for each link
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# The keywords, of any draft, that apply their schemas to the same value as their own schema.
_IN_PLACE = {
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
    "dependentSchemas",
    "dependencies",
    "extends",
}
_HOLD_BY_NAME = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
    "$defs",
    "definitions",
}
_HOLD_UNNAMED = {
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
}
_HOLD_SCHEMAS = _IN_PLACE | _HOLD_BY_NAME | _HOLD_UNNAMED


class SchemaFaultError(Exception):
    """A schema is faulty at `place`, which is a JSON pointer."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(place, cause)
        self.place = place
        self.cause = cause


class CircularSchemaError(SchemaFaultError):
    """A schema applies itself to the same value, for ever."""


@dataclass(eq=False)
class Subschema:
    contents: Schema
    place: str
    is_referred_to: bool = False
    # The subschemas that apply to the same value, by the place of the keyword that leads there.
    links: dict[str, "Subschema"] = field(default_factory=dict)


def find_subschemas(schema: Schema) -> list[Subschema]:
    """Returns the schema and each schema that it holds or refers to. Nothing is fetched.

    Raises SchemaFaultError for a reference that leads out of it, to no schema, or in a circle.
    """
    subschemas = _Search(schema).run()
    _check_chains(subschemas)
    return subschemas


def pointer(start: str, *steps: object) -> str:
    escaped = [str(step).replace("~", "~0").replace("/", "~1") for step in steps]
    return "/".join([start, *escaped])


class _Search:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._places = dict(_find_places(root, "#"))
        self._found: dict[int, Subschema] = {}
        self._unvisited: list[tuple[Subschema, Resolver[Schema]]] = []
        dialect = str(root.get("$schema"))
        self._specification = specification_with(dialect, default=DRAFT202012)

    def run(self) -> list[Subschema]:
        self._add(self._root, self._make_resolver())
        while self._unvisited:
            subschema, resolver = self._unvisited.pop()
            self._visit(subschema, resolver)
        return list(self._found.values())

    def _make_resolver(self) -> "Resolver[Schema]":
        uri = self._read_id(self._root)
        resource = self._specification.create_resource(self._root)
        registry: Registry[Schema] = Registry().with_resource(uri, resource)
        # This saves a crawl for each anchor. A schema too malformed for it is refused later.
        with suppress(Exception):
            registry = registry.crawl()
        return registry.resolver(uri)

    def _read_id(self, contents: Schema) -> str:
        place = self._places[id(contents)]
        for keyword in ("$id", "$schema", *_REFERENCES):
            if not isinstance(contents.get(keyword, ""), str):
                raise SchemaFaultError(pointer(place, keyword), "it is not a string")
        try:
            return self._specification.create_resource(contents).id() or ""
        except AttributeError:  # the early drafts' spelling of $id
            raise SchemaFaultError(pointer(place, "id"), "it is not a string") from None

    def _add(self, contents: Schema, resolver: "Resolver[Schema]") -> Subschema:
        if id(contents) not in self._found:
            subschema = Subschema(contents, self._places[id(contents)])
            self._found[id(contents)] = subschema
            self._unvisited.append((subschema, resolver))
        return self._found[id(contents)]

    def _visit(self, subschema: Subschema, resolver: "Resolver[Schema]") -> None:
        self._read_id(subschema.contents)
        for keyword, value in subschema.contents.items():
            if keyword in _REFERENCES:
                self._follow(subschema, keyword, resolver)
            elif keyword in _HOLD_SCHEMAS:
                for contents in _held_schemas(keyword, value):
                    child = self._add(contents, self._enter(contents, resolver))
                    if keyword in _IN_PLACE:
                        subschema.links[child.place] = child

    def _enter(self, contents: Schema, resolver: "Resolver[Schema]") -> "Resolver[Schema]":
        """Returns the resolver for a subschema, whose `$id` may change what references mean."""
        if not self._read_id(contents):
            return resolver
        try:
            return resolver.in_subresource(self._specification.create_resource(contents))
        except ValueError:
            place = pointer(self._places[id(contents)], "$id")
            raise SchemaFaultError(place, "it is not a URI") from None

    def _follow(self, subschema: Subschema, keyword: str, resolver: "Resolver[Schema]") -> None:
        reference = subschema.contents[keyword]
        place = pointer(subschema.place, keyword)
        try:
            target = resolver.lookup(reference)
        except Exception:  # a pointer through a string or a number raises the built-in errors
            cause = f"{quoted(reference)} leads to nothing in this schema, and no other is fetched"
            raise SchemaFaultError(place, cause) from None
        if isinstance(target.contents, dict):
            subschema.links[place] = self._add(target.contents, target.resolver)
            subschema.links[place].is_referred_to = True
        elif not isinstance(target.contents, bool):
            raise SchemaFaultError(place, f"{quoted(reference)} leads to what is not a schema")


def _find_places(value: object, place: str) -> Iterator[tuple[int, str]]:
    """Yields the identity and the place of every object in a JSON value."""
    if isinstance(value, dict):
        yield id(value), place
        for key, item in value.items():
            yield from _find_places(item, pointer(place, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _find_places(item, pointer(place, index))


def _held_schemas(keyword: str, value: object) -> list[Schema]:
    items = [value]
    if isinstance(value, list):
        items = value
    elif isinstance(value, dict) and keyword in _HOLD_BY_NAME:
        items = list(value.values())
    return [item for item in items if isinstance(item, dict)]


def _check_chains(subschemas: list[Subschema]) -> None:
    """Refuses schemas that apply each other to one value for ever, or too many times."""
    graph = {subschema: subschema.links.values() for subschema in subschemas}
    try:
        ordered = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        circle = set(error.args[1])
        place = next(
            place
            for subschema in error.args[1]
            for place, target in subschema.links.items()
            if target in circle and place.endswith(_REFERENCES)
        )
        raise CircularSchemaError(place, "it leads back to itself, for the same value") from None

    lengths: dict[Subschema, int] = {}
    for subschema in ordered:
        lengths[subschema] = 1 + max((lengths[target] for target in graph[subschema]), default=0)
        if lengths[subschema] > _MAX_CHAIN:
            cause = f"it begins a chain of over {_MAX_CHAIN} references and combinations"
            raise SchemaFaultError(subschema.place, cause)
