"""Runs a command's coroutine."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


def run_to_end(main: Coroutine[Any, Any, Result]) -> Result:
    """As `asyncio.run`, but without waiting for threads, which may be in a long download."""
    return asyncio.Runner().run(main)
