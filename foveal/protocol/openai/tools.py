"""Reads `tools`, `tool_choice` and `parallel_tool_calls`."""

from collections.abc import Mapping
from typing import Any

from foveal.errors import RequestError, quoted
from foveal.protocol.tools import Function, ToolChoice
from foveal.utils import validation


def read_tools(
    request: Mapping[str, Any], nested: bool
) -> tuple[tuple[Any, ...], ToolChoice | None]:
    """Returns the tools as templates take them, and the tool choice. `request` has no nulls.

    Each function is `nested` one level deeper in a chat than in the Responses API.
    """
    shown, functions = [], {}
    for item in validation.items(request.get("tools", ()), "tools"):
        stated, param = read_function(*item, nested)
        if not stated["name"] or stated["name"] in functions:
            raise RequestError(
                "is empty or repeated. Give each tool its own name.", param=f"{param}.name"
            )
        functions[stated["name"]] = _function(stated, param)
        shown.append({"type": "function", "function": stated})
    parallel = validation.boolean(request.get("parallel_tool_calls", True), "parallel_tool_calls")

    choice, names = request.get("tool_choice", "auto"), list(functions)
    if isinstance(choice, Mapping):
        names = [read_function(choice, "tool_choice", nested)[0]["name"]]
        choice, parallel = "required", False
        if names[0] not in functions:
            raise RequestError(f"{quoted(names[0])} is not among the tools.", param="tool_choice")
    choice = validation.choice(choice, ("auto", "none", "required"), "tool_choice")
    if choice == "required" and not functions:
        raise RequestError("requires a call, but there are no tools.", param="tool_choice")
    if choice == "none" or not functions:
        return (), None
    return tuple(shown), ToolChoice(
        tuple(functions[n] for n in names), choice == "required", parallel
    )


def read_function(value: object, param: str, nested: bool = True) -> tuple[dict[str, Any], str]:
    """Returns the function in a tool, a tool choice or a call, and its field's name for errors."""
    function = validation.present(value, param)
    validation.choice(function.pop("type", None) or "function", ("function",), f"{param}.type")
    if nested:
        function = validation.present(function.get("function"), param := f"{param}.function")
    validation.string(function.get("name"), f"{param}.name")
    return function, param


def _function(stated: Mapping[str, Any], param: str) -> Function:
    is_strict = validation.boolean(stated.get("strict", False), f"{param}.strict")
    name = validation.json_object({"name": stated["name"]}, f"{param}.name")["name"]
    param = f"{param}.parameters"
    parameters = validation.json_object(stated.get("parameters", {}), param) or {"properties": {}}
    if parameters.get("type", "object") != "object":
        raise RequestError('must describe an object. Set its type to "object".', param=param)
    return Function(name, parameters | {"type": "object"}, is_strict, param)
