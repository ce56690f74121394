"""Parses calls with a response template, which is how transformers describes an answer's parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from foveal.protocol.outputs import FunctionCall
from foveal.protocol.tools import Function
from foveal.tool_formats.parsing.arguments import cast_arguments
from foveal.tool_formats.parsing.calls import TextAndCalls, make_call

ResponseTemplate = Mapping[str, Any]

_FLUSH = "\0"  # matches no delimiter, so it makes a parser release what it has buffered
_SHORT_RUN = 64  # of whitespace characters


def find_response_template(model_type: str) -> ResponseTemplate | None:
    """Returns the template that transformers has for checkpoints of this type that ship none."""
    from foveal.config.transformers_internals import get_response_template

    for name in (model_type, model_type.removesuffix("_text")):
        template = get_response_template(name)
        if template:
            return template
    return None


def calls_template(model_type: str, **changes: object) -> ResponseTemplate:
    """Returns transformers' template for a model type's calls, with some of their keys changed."""
    template = find_response_template(model_type)
    assert template, f"transformers has no response template for {model_type}"
    return only_calls(template, **changes)


def only_calls(template: ResponseTemplate, **changes: object) -> ResponseTemplate:
    """Returns a template that takes everything but the calls for text."""
    calls = {**template["fields"]["tool_calls"], **changes}
    for name in ("open_pattern", "close_pattern"):
        if calls.get(name, "").startswith(r"\s*<"):
            # Otherwise the pattern is tried again from each blank of a long run.
            calls[name] = r"\s*(*SKIP)" + calls[name].removeprefix(r"\s*")
    return {**template, "fields": {"tool_calls": calls, "content": {"content": "text"}}}


class ResponseTemplateToolParser:
    """Parses the calls that a response template describes."""

    def __init__(
        self,
        template: ResponseTemplate,
        functions: Sequence[Function],
        read_arguments: Callable[[str], object] | None = None,
    ) -> None:
        """`template` describes only the calls.

        If it gives their arguments as text, `read_arguments` parses that or raises ValueError.
        """
        self._template = template
        self._read_arguments = read_arguments
        description = template["fields"]["tool_calls"]
        self._closes_late = "close_pattern" in description  # it is recognised one piece late
        self._quotes_strings = description.get("content") not in ("xml-inline", "kv-lines")
        self._schemas = {function.name: function.parameters for function in functions}
        self._parser = self._new_parser()
        self._held = ""
        self._blanks: list[str] = []  # the run of whitespace that the text ends with

    def feed(self, text: str, is_last: bool) -> TextAndCalls:
        shown = ""
        calls: list[FunctionCall] = []
        for piece in self._pieces(text + _FLUSH if is_last else text):
            self._held += piece
            try:
                events = self._parser.feed(piece)
            except (ValueError, TypeError, LookupError, RecursionError):
                shown += self._take(len(self._held))
                self._parser = self._new_parser()
                continue
            for event in events:
                if event["type"] == "region_chunk" and event["field"] == "content":
                    shown += event["text"]
                    self._take(len(event["text"]))
                elif event["type"] == "region_close" and event["field"] == "tool_calls":
                    written = self._take(-len(piece) if self._closes_late else len(self._held))
                    new_calls = self._calls_in(event["value"])
                    calls += new_calls
                    if not new_calls:
                        shown += written
        if is_last:
            shown = (shown + self._held).removesuffix(_FLUSH)
        return shown, calls

    def _pieces(self, text: str) -> Iterator[str]:
        """Yields single characters, to know exactly which text each event consumed.

        The rest of a long run of whitespace comes in one piece, once it has ended. transformers
        searches the whole run again for each piece.
        """
        for character in text:
            if character.isspace():
                self._blanks.append(character)
                if len(self._blanks) <= _SHORT_RUN:
                    yield character
                continue
            if len(self._blanks) > _SHORT_RUN:
                yield "".join(self._blanks[_SHORT_RUN:])
            self._blanks.clear()
            yield character

    def _take(self, stop: int) -> str:
        """Removes the held text before index `stop`, and returns it."""
        taken = self._held[:stop]
        self._held = self._held[stop:]
        return taken

    def _new_parser(self) -> Any:
        from foveal.config.transformers_internals import make_response_parser

        return make_response_parser(self._template)

    def _calls_in(self, value: object) -> list[FunctionCall]:
        items = value if isinstance(value, list) else [value]
        functions = [item.get("function", item) for item in items if isinstance(item, dict)]
        return [call for call in map(self._make_typed_call, functions) if call]

    def _make_typed_call(self, function: object) -> FunctionCall | None:
        """Casts the arguments here, since transformers follows neither `$ref` nor `enum`."""
        if not isinstance(function, dict):
            return None
        arguments = function.get("arguments")
        if self._read_arguments:
            try:
                arguments = self._read_arguments(str(arguments))
            except (ValueError, RecursionError):
                return None
        if isinstance(arguments, dict):
            schema = self._schemas.get(str(function.get("name")), {})
            arguments = cast_arguments(arguments, schema, self._quotes_strings)
            function = function | {"arguments": arguments}
        return make_call(function)
