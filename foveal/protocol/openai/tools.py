"""The models of `tools` and `tool_choice`, and of the calls in earlier turns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from foveal.errors import RequestError, quoted
from foveal.protocol.chat import Chat, ToolCall
from foveal.protocol.request_model import (
    Checked,
    Items,
    JsonObject,
    RequestModel,
    VerbatimModel,
    if_empty,
)
from foveal.protocol.tools import Function, ToolChoice
from foveal.utils import validation

ToolMode = Literal["auto", "none", "required"]
Arguments = SkipValidation[str | Mapping[str, Any] | None]  # the model wrote them, so any are taken


def _check_callers(value: object, param: str) -> object:
    """Refuses a tool that only code may call, since the model runs no code."""
    if not any(caller == "direct" for caller, _ in validation.items(value, param)):
        raise validation.not_supported(param, 'Add "direct", or leave the tool out')
    return value


AllowedCallers = Annotated[list[str], Checked(_check_callers)]


@dataclass(frozen=True)
class AllowedTools:
    """A choice of some of the tools. The model is still shown all, so its prompt stays cached."""

    names: tuple[str, ...]
    is_required: bool
    is_parallel: bool = True

    @classmethod
    def only(cls, name: str) -> "AllowedTools":
        """Returns the choice that forces one call to one function."""
        return cls((name,), is_required=True, is_parallel=False)


class OfFunctionType(RequestModel):
    """A tool, a choice or a call. Functions are the only type of each."""

    type: Annotated[Literal["function"], if_empty("function")] = "function"


class FunctionName(RequestModel):
    name: str


class FunctionDefinition(VerbatimModel):
    """A function that the model may call. The template is shown all of its fields."""

    name: str
    description: SkipValidation[str] = ""
    strict: bool = False
    parameters: JsonObject = Field(default_factory=dict)

    def to_function(self, param: str) -> Function:
        validation.json_object({"name": self.name}, f"{param}.name")  # a grammar will spell it
        param = f"{param}.parameters"
        parameters = self.parameters or {"properties": {}}
        if parameters.get("type", "object") != "object":
            raise RequestError('must describe an object. Set its type to "object".', param=param)
        return Function(self.name, parameters | {"type": "object"}, self.strict, param)


class ChatTool(OfFunctionType):
    function: FunctionDefinition


class ChatToolChoice(OfFunctionType):
    function: FunctionName

    def to_allowed(self) -> AllowedTools:
        return AllowedTools.only(self.function.name)


class ChatAllowedToolsFields(RequestModel):
    mode: Literal["auto", "required"]
    tools: Items[ChatToolChoice]


class ChatAllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: ChatAllowedToolsFields

    def to_allowed(self) -> AllowedTools:
        names = tuple(tool.function.name for tool in self.allowed_tools.tools)
        return AllowedTools(names, is_required=self.allowed_tools.mode == "required")


class CalledFunction(FunctionName):
    arguments: Arguments = None


class PastToolCall(OfFunctionType):
    function: CalledFunction
    id: Annotated[str, if_empty("")] = ""

    def to_call(self, param: str) -> ToolCall:
        arguments = decode_arguments(self.function.arguments, f"{param}.function.arguments")
        return ToolCall(self.id, self.function.name, arguments)


def decode_arguments(arguments: object, param: str) -> object:
    """Returns a past call's arguments as templates expect them. Broken JSON stays as text."""
    if not arguments:
        return {}
    if isinstance(arguments, str):
        return validation.json_or_text(arguments, param)
    return arguments


def with_tools(
    chat: Chat,
    definitions: Mapping[str, FunctionDefinition],
    choice: ToolMode | AllowedTools,
    is_parallel: bool,
) -> Chat:
    """Returns the chat with its tools and its tool choice. `definitions` is keyed by `param`."""
    functions: dict[str, Function] = {}
    for param, definition in definitions.items():
        if not definition.name or definition.name in functions:
            raise RequestError(
                f"{quoted(definition.name)} is empty or repeated. Give each tool its own name.",
                param=f"{param}.name",
            )
        functions[definition.name] = definition.to_function(param)

    if choice == "none":
        return chat
    if isinstance(choice, str):
        choice = AllowedTools(tuple(functions), is_required=choice == "required")
    unknown = [name for name in choice.names if name not in functions]
    if unknown:
        raise RequestError(f"{quoted(unknown[0])} is not among the tools.", param="tool_choice")
    if not choice.names:
        if choice.is_required:
            raise RequestError(
                "requires a call, but there are no tools that the model may call.",
                param="tool_choice",
            )
        return chat
    allowed = tuple(functions[name] for name in dict.fromkeys(choice.names))
    tool_choice = ToolChoice(
        functions=allowed,
        is_required=choice.is_required,
        is_parallel=is_parallel and choice.is_parallel,
        is_restricted=len(allowed) < len(functions),
    )
    tools = tuple(
        {"type": "function", "function": definition.as_sent} for definition in definitions.values()
    )
    return replace(chat, tools=tools, tool_choice=tool_choice)
