"""Spares Triton's interpreter two jobs that change no result, and take nearly half its time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from triton.runtime import interpreter


def speed_up() -> None:
    # It would test each integer sum for overflow, and ignore the outcome outside of debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpretedFunction.__call__ = _call_helper


def _call_helper(helper: interpreter.InterpretedFunction, *args: Any, **kwargs: Any) -> Any:
    return _prepare(helper)(*args, **kwargs)


@cache
def _prepare(helper: interpreter.InterpretedFunction) -> Callable[..., Any]:
    """Puts the interpreter's operations in a helper's scope. Triton does that at every call."""
    interpreter._patch_lang(helper.fn)
    function: Callable[..., Any] = helper.rewrite()
    return function
