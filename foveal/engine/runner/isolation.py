"""Confines a fault in a batch to the item that caused it."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_isolated(
    work: Callable[[list[Item]], list[Result]], items: list[Item], device: torch.device
) -> list[Result | Exception]:
    """Runs the items together. If that raises, runs each alone and returns its result or error."""
    try:
        return list(work(items)) if items else []
    except Exception as error:
        if device.type == "cuda":
            torch.cuda.synchronize()  # raises if the context is lost, which ends the process
        if len(items) == 1:
            logger.exception("A request failed in the engine.")
            return [error]
    return [run_isolated(work, [item], device)[0] for item in items]
