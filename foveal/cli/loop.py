"""Runs a command's coroutine."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


def run_to_end(main: Coroutine[Any, Any, Result]) -> Result:
    """Runs like `asyncio.run`, but does not wait for threads, which may be in a long download."""
    return asyncio.Runner().run(main)
