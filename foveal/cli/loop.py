"""Runs a command's coroutine."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


def run_to_end(main: Coroutine[Any, Any, Result]) -> Result:
    """Runs like `asyncio.run`, but does not wait for threads, which may be in a long download."""
    return asyncio.Runner().run(main)


@contextmanager
def first_error() -> Iterator[None]:
    """Raises the first error of a task group as itself."""
    try:
        yield
    except ExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
