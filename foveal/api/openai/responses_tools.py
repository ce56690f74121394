"""The tools of a Responses request. The model sees each that the client runs as a function."""

import logging
from collections.abc import Collection, Iterator
from functools import cache
from typing import Annotated, Literal, NamedTuple

from foveal.api.paragraphs import join_paragraphs
from foveal.errors import RequestError
from foveal.protocol.openai.tools import (
    AllowedCallers,
    AllowedTools,
    FunctionDefinition,
    OfFunctionType,
)
from foveal.protocol.request_model import ByField, Fields, Items, RequestModel, with_params
from foveal.utils import validation

logger = logging.getLogger(__name__)

INPUT = "input"  # the one argument of the function that stands for a custom tool
HostedType = Literal[
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "video_read",
    "programmatic_tool_calling",
    "tool_search",  # nothing is left for it to find, as every tool is shown
]


def qualify(name: str, namespace: str | None) -> str:
    """Returns a tool's name as the model sees it."""
    return f"{namespace}.{name}" if namespace else name


class ClientTool(NamedTuple):
    """A tool as the client knows it, and the function that the model is shown for it."""

    name: str
    namespace: str | None
    is_custom: bool
    definition: FunctionDefinition
    param: str


def find_tool(name: str, tools: Collection[ClientTool]) -> ClientTool | None:
    """Returns the tool that has this name. A namespace that only one tool fits may be left out."""
    matches = [tool for tool in tools if tool.definition.name == name]
    matches = matches or [tool for tool in tools if tool.name == name]
    return matches[0] if len(matches) == 1 else None


class FlatTool(FunctionDefinition, OfFunctionType):
    """A tool whose function's fields are its own."""

    allowed_callers: AllowedCallers | None = None

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        super().prepare(fields)
        fields["as_sent"].pop("type", None)  # it is the tool's, and not the function's

    def list_tools(self, param: str) -> Iterator[ClientTool]:
        yield ClientTool(self.name, None, False, self, param)


class FreeText(RequestModel):
    type: Literal["text"]

    def describe(self) -> str:
        return "Free text."


class GrammarText(RequestModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str

    def describe(self) -> str:
        kind = "Lark grammar" if self.syntax == "lark" else "regular expression"
        return f"Text that follows this {kind}:\n{self.definition}"


class CustomTool(RequestModel):
    """A tool that takes one text. Open models have been trained to call only functions."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: Annotated[FreeText | GrammarText, ByField()] = FreeText(type="text")
    allowed_callers: AllowedCallers | None = None

    def list_tools(self, param: str) -> Iterator[ClientTool]:
        parameters = {
            "type": "object",
            "properties": {INPUT: {"type": "string", "description": self.format.describe()}},
            "required": [INPUT],
            "additionalProperties": False,
        }
        fields = {"name": self.name, "description": self.description, "parameters": parameters}
        yield ClientTool(self.name, None, True, FunctionDefinition.read(fields, param), param)


class NamespaceTool(RequestModel):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[Annotated[FlatTool | CustomTool, ByField(default="function")]]

    def list_tools(self, param: str) -> Iterator[ClientTool]:
        """Yields its tools. The first one's description begins with the namespace's own."""
        heading = self.description and f"About the {self.name} tools: {self.description}"
        for member, member_param in with_params(self.tools, f"{param}.tools"):
            (tool,) = member.list_tools(member_param)
            fields = tool.definition.as_sent | {"name": qualify(tool.name, self.name)}
            if heading:
                text = validation.string(tool.definition.description, f"{member_param}.description")
                fields["description"] = join_paragraphs([heading, text])
                heading = ""
            definition = FunctionDefinition.read(fields, member_param)
            yield tool._replace(namespace=self.name, definition=definition)


class HostedTool(RequestModel):
    """A tool that the server would have to run. Agents offer one with every request."""

    type: HostedType

    def list_tools(self, param: str) -> Iterator[ClientTool]:
        _log_left_out(self.type)
        yield from ()


@cache
def _log_left_out(tool_type: str) -> None:
    logger.warning("foveal cannot run the tool %s, so no model is offered it.", tool_type)


class TrainedTool(RequestModel):
    """A tool that the client runs, and that has no schema, since OpenAI's models have learnt it."""

    type: Literal["apply_patch", "shell", "local_shell", "computer", "computer_use_preview"]

    def list_tools(self, param: str) -> Iterator[ClientTool]:
        remedy = "No open model knows this tool; offer it as a function or a custom tool"
        raise validation.not_supported(f"{param}.type", remedy)


Tool = Annotated[
    FlatTool | CustomTool | NamespaceTool | HostedTool | TrainedTool, ByField(default="function")
]


class NamedChoice(RequestModel):
    type: Literal["function", "custom", "namespace"] = "function"
    name: str
    namespace: str | None = None

    def to_allowed(self) -> AllowedTools:
        return AllowedTools.only(qualify(self.name, self.namespace))


class HostedChoice(RequestModel):
    type: HostedType

    def to_allowed(self) -> AllowedTools:
        raise RequestError(
            f"foveal cannot run {self.type}. Offer it as a function, and run it yourself.",
            param="tool_choice",
            code="unsupported_parameter",
        )


class AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Annotated[NamedChoice | HostedChoice, ByField(default="function")]]

    def to_allowed(self) -> AllowedTools:
        named = [tool for tool in self.tools if isinstance(tool, NamedChoice)]
        names = tuple(qualify(tool.name, tool.namespace) for tool in named)
        return AllowedTools(names, is_required=self.mode == "required")


ToolChoice = Annotated[NamedChoice | HostedChoice | AllowedChoice, ByField(default="function")]
