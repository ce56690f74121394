"""Refuses the fields of a request that would change its answer, and that foveal cannot honour."""

from collections.abc import Mapping

from foveal.errors import RequestError
from foveal.utils import validation

# Each such field's name, with the values that are accepted because they change nothing.
Unsupported = Mapping[str, tuple[object, ...]]


def refuse_fields(given: Mapping[str, object], unsupported: Unsupported, param: str = "") -> None:
    """Checks an object's fields. `param` is the object's name, unless it is the request itself."""
    for name, neutral_values in unsupported.items():
        value = given.get(name)
        if value is not None and value not in neutral_values:
            raise not_supported(f"{param}.{name}" if param else name)


def refuse_indirect_tool(tool: Mapping[str, object], param: str) -> None:
    """Refuses a tool that only code may call, since the model runs no code."""
    param = f"{param}.allowed_callers"
    callers = tool.get("allowed_callers")
    if callers is None:
        return
    if not any(caller == "direct" for caller, _ in validation.items(callers, param)):
        raise not_supported(param, 'Add "direct", or leave the tool out')


def not_supported(param: str, remedy: str = "Leave it out") -> RequestError:
    return RequestError(f"is not supported. {remedy}.", param=param, code="unsupported_parameter")
