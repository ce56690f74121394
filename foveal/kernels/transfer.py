"""Moves data between the host and a GPU without making the host wait for the GPU's queue.

An ordinary copy blocks until all earlier work has finished. On a CPU nothing here copies or waits.
"""

import time
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Returns the array on the device. On a CPU the two share their memory."""
    host = torch.from_numpy(values)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to the host, which is complete once a later `Timestamp` has been reached."""
    return tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=True)


class Timestamp:
    """The moment at which a device finishes all that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        """Returns the time between two moments, which both have to be past."""
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._seconds - earlier._seconds
