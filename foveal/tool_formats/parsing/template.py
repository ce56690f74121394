"""Parses calls with a response template, which is how transformers describes an answer's parts."""

import json
from collections.abc import Mapping
from typing import Any

from foveal.errors import brief
from foveal.tool_formats.parsing.answer import Answer
from foveal.tool_formats.parsing.json_calls import pass_arguments, read_call_object
from foveal.tool_formats.parsing.stream import (
    MalformedCallError,
    Reading,
    TextStream,
)

ResponseTemplate = Mapping[str, Any]

_FLUSH = "\0"  # matches no delimiter, so it makes a parser release what it has buffered
_CONTENT = "{content}"


def find_response_template(model_type: str) -> ResponseTemplate | None:
    """Returns the template that transformers has for checkpoints of this type that ship none."""
    from foveal.config.transformers_internals import get_response_template

    for name in (model_type, model_type.removesuffix("_text")):
        template = get_response_template(name)
        if template:
            return template
    return None


def only_calls(template: ResponseTemplate) -> ResponseTemplate:
    """Returns a template that takes everything but the calls for text."""
    calls = dict(template["fields"]["tool_calls"])
    for name in ("open_pattern", "close_pattern"):
        if calls.get(name, "").startswith(r"\s*<"):
            # Otherwise the pattern is tried again from each blank of a long run.
            calls[name] = r"\s*(*SKIP)" + calls[name].removeprefix(r"\s*")
    return {**template, "fields": {"tool_calls": calls, "content": {"content": "text"}}}


class ResponseTemplateReader:
    """Reads the calls that a response template describes, and nothing else of an answer.

    transformers' parser finds where each begins. Plain JSON is then read as it arrives. Arguments
    in any other form are left to that parser, which gives them at the call's end.
    """

    def __init__(self, template: ResponseTemplate, stream: TextStream, answer: Answer) -> None:
        self._template = template
        self._stream = stream
        self._answer = answer
        self._description = template["fields"]["tool_calls"]
        transform = self._description.get("transform")
        # What a call's name and arguments are made of, or else the whole of it.
        self._source = transform.get("function", transform) if isinstance(transform, dict) else None

    def read(self) -> Reading[None]:
        from foveal.config.transformers_internals import make_response_parser

        while (yield from self._stream.peek()):
            parser = make_response_parser(self._template)
            opening = yield from self._pass_text(parser)
            if opening is not None:
                yield from self._read_region(parser, opening)

    def _pass_text(self, parser: Any) -> Reading[str | None]:
        """Passes text on up to a call, and returns all that the parser has seen of that call."""
        held = ""
        while piece := (yield from self._take_piece()):
            held += piece
            for event in self._feed(parser, piece):
                if event["field"] == "tool_calls":
                    return held
                if event["type"] == "region_chunk":
                    self._answer.write_text(event["text"])
                    held = held[len(event["text"]) :]
        self._answer.write_text(held)
        return None

    def _read_region(self, parser: Any, seen: str) -> Reading[None]:
        from foveal.config.transformers_internals import match_response_opening

        opening = match_response_opening(self._description, seen)
        fields = self._source if isinstance(self._source, dict) else {}
        name = None
        if opening and fields.get("name") == "{name}":
            name = opening.groupdict().get("name")
        if name:
            self._answer.begin_call(name)
        content = fields.get("arguments") if name else self._source
        if opening and content == _CONTENT and self._is_plain_json():
            self._stream.put_back(seen[opening.end() :])
            yield from self._read_json(has_name=bool(name))
        else:
            yield from self._read_whole(parser)

    def _is_plain_json(self) -> bool:
        description = self._description
        has_options = description.get("content_args") or description.get("transform_each")
        is_json = description.get("content") == "json" and not has_options
        return is_json and isinstance(description.get("close"), str)

    def _read_json(self, has_name: bool) -> Reading[None]:
        if has_name:
            yield from pass_arguments(self._stream, self._answer.write_arguments)
        else:
            yield from read_call_object(self._stream, self._answer)
        yield from self._stream.expect_unless_over(self._description["close"].strip())
        self._answer.end_call()

    def _read_whole(self, parser: Any) -> Reading[None]:
        piece = ""
        while piece != _FLUSH:
            piece = (yield from self._take_piece()) or _FLUSH
            for event in self._feed(parser, piece):
                if event["type"] == "region_close" and event["field"] == "tool_calls":
                    # A pattern is recognised only once the next piece shows that it has ended.
                    if "close_pattern" in self._description and piece != _FLUSH:
                        self._stream.put_back(piece)
                    self._write_calls(event["value"])
                    return
        raise self._stream.unexpected("the call's end")

    def _write_calls(self, value: object) -> None:
        answer = self._answer
        is_quoted = self._description.get("content") not in ("xml-inline", "kv-lines")
        for item in value if isinstance(value, list) else [value]:
            name, arguments = _split_call(item)
            if not answer.open_call_name:
                answer.begin_call(name)
            # They are cast here, since transformers follows neither `$ref` nor `enum`.
            for key, argument in arguments.items():
                if isinstance(argument, str):
                    arguments[key] = answer.find_parameter(key).cast(argument, is_quoted)
            answer.write_arguments(json.dumps(arguments, ensure_ascii=False)[1:-1])
            answer.end_call()

    def _take_piece(self) -> Reading[str]:
        """Takes one character, so that it is known exactly which text each event consumed.

        A run of whitespace is taken whole, or transformers would search it again for each piece.
        """
        if not (yield from self._stream.peek()):
            return ""
        blanks = yield from self._stream.take_blanks()
        return blanks or self._stream.take(1)

    def _feed(self, parser: Any, piece: str) -> list[dict[str, Any]]:
        try:
            return list(parser.feed(piece))
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise MalformedCallError(brief(error)) from None


def _split_call(item: object) -> tuple[str, dict[str, Any]]:
    """Returns the name and the arguments of a call that transformers has parsed."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if isinstance(function, dict):
        name = function.get("name")
        arguments = function.get("arguments", function.get("parameters")) or {}
        if name and isinstance(name, str) and isinstance(arguments, dict):
            return name, arguments
    raise MalformedCallError("it is not a name with an object of arguments")
