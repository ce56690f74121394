"""Confines a fault in a batch to the item that caused it."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


def check_device(device: torch.device) -> None:
    """Raises if a failure has cost a GPU its context, which ends the process."""
    if device.type == "cuda":
        torch.cuda.synchronize()


def run_isolated(
    work: Callable[[list[Item]], list[Result]], items: list[Item], device: torch.device
) -> list[Result | Exception]:
    """Runs the items together. If that raises, runs each alone and returns its result or error."""
    try:
        return list(work(items)) if items else []
    except Exception as error:
        check_device(device)
        if len(items) == 1:
            logger.exception("A request failed in the engine.")
            return [error]
    return [run_isolated(work, [item], device)[0] for item in items]


def run_isolated_rows(
    work: Callable[[list[Item]], Tensor], items: list[Item], device: torch.device
) -> tuple[Tensor | None, dict[int, Exception]]:
    """Runs work that gives one tensor in the way of `run_isolated`.

    Returns the rows of the items that did not fail, if any, and the others' errors by their index.
    """

    def run(some: list[Item]) -> list[Tensor]:
        rows = work(some)
        # The next item's run may overwrite a graph's output.
        return [rows if len(some) == len(items) else rows.clone()]

    results = run_isolated(run, items, device)
    parts = [rows for rows in results if isinstance(rows, Tensor)]
    errors = {i: error for i, error in enumerate(results) if isinstance(error, Exception)}
    if len(parts) > 1:
        return torch.cat(parts), errors
    return parts[0] if parts else None, errors
