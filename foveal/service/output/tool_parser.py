from foveal.tool_formats.hermes import HermesToolParser as HermesToolParser
from foveal.tool_formats.parsing.calls import ToolParser as ToolParser
