"""Triton on a pretend GPU: its kernels are interpreted, or else only bound to their arguments."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from tests.pretend_gpu.card import find_caller, unwatched
from tests.pretend_gpu.modes import list_tensors

_MAX_LATER_AXES = 65_535  # of a grid


def are_interpreted():
    return triton.knobs.runtime.interpret


class Driver:
    """Tells Triton which GPU to compile for, which is all that it needs short of a launch."""

    def __init__(self, capability):
        major, minor = capability
        self._target = GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return self._target.arch  # Triton keeps a binder and kernels for each device

    def get_current_stream(self, _):
        return 0


@contextmanager
def watched(card):
    driver = Driver(card.capability)
    interpret = InterpretedFunction.run

    def run_interpreted(kernel, *args, grid, warmup, **named):
        launch = partial(interpret, kernel, *args, grid=grid, warmup=warmup, **named)
        with unwatched():
            _check_launch(card, kernel, grid, list_tensors(args, named))
            launch()
        card.record(launch)

    def bind(kernel, *args, grid, warmup, **named):
        with unwatched():
            _check_launch(card, kernel, grid, list_tensors(args, named))
            *_, binder = kernel.device_caches[driver.get_current_device()]
            _, specialization, options = binder(*args, **named)
        key = f"{kernel.__module__}.{kernel.__name__} {specialization} {options}"
        if key not in card.compiled:
            card.refuse_capture(f"compiling {kernel.__name__}")
            card.compiled[key] = find_caller()

    with (
        patch.object(InterpretedFunction, "run", run_interpreted),
        patch.object(triton.JITFunction, "run", bind),
        patch.object(triton.runtime.driver, "_active", driver),
    ):
        yield


def _check_launch(card, kernel, grid, tensors):
    if not all(card.holds(tensor) for tensor in tensors if tensor.numel()):
        card.fail(f"{kernel.__name__} is given a tensor on the host")
    if any(size > _MAX_LATER_AXES for size in grid[1:]):
        card.fail(f"{kernel.__name__} is given a grid of {grid}")
