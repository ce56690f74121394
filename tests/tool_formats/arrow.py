"""A tool format from outside foveal. It has a module, as the grammars' process imports it."""

from foveal.tool_formats.delimited import DelimitedFormat
from foveal.tool_formats.parsing.calls import JSON_DECODER, make_call
from foveal.tool_formats.parsing.trailing import TrailingToolParser


class ArrowFormat(DelimitedFormat):
    """`<|run|>go => {"x": 1}`"""

    start = "<|run|>"
    after_name = " => "
    separator = "<|run|>"

    def parser(self, functions):
        return TrailingToolParser(self.start, read_call)


def read_call(text):
    name, _, text = text.partition(" => ")
    try:
        arguments, length = JSON_DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    call = make_call({"name": name, "arguments": arguments})
    return ([call], text[length:]) if call else None
