"""A tool format from outside foveal. It has a module, as the grammars' process imports it."""

from foveal.tool_formats.delimited import DelimitedFormat


class ArrowFormat(DelimitedFormat):
    """`<|run|>go => {"x": 1}`"""

    start = "<|run|>"
    after_name = " => "
    separator = "<|run|>"
