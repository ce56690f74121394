"""Replays one module's kernel calls on a CPU, where a decode spends most time preparing them."""

from collections.abc import Callable

import torch
from torch import Tensor

from foveal.kernels.reference import Kernels

Operation = Callable[[Tensor], Tensor]

_MAX_ROWS = 4  # with more, the arithmetic outweighs the Python


class Replayed:
    """Applies an operation on [rows, width] to any tensor's last axis."""

    def __init__(self, operation: Operation, kernels: Kernels) -> None:
        self._operation, self._kernels = operation, kernels
        self._has_graphs = kernels.device.type == "cpu" and bool(kernels.graph_sizes(1))
        self._by_shape: dict[torch.Size, Operation] = {}

    def __call__(self, x: Tensor) -> Tensor:
        if replay := self._by_shape.get(x.shape):
            return replay(x)
        if self._has_graphs and x.ndim == 3 and 0 < len(x) * x.shape[1] <= _MAX_ROWS:
            self._by_shape[x.shape] = self._capture(x.shape)
        return self._run(x)

    def _run(self, x: Tensor) -> Tensor:
        output = self._operation(x.reshape(-1, x.shape[-1]).contiguous())
        return output.view(*x.shape[:-1], output.shape[1])

    def _capture(self, shape: torch.Size) -> Operation:
        """Returns the eager operation if a replay differs, as when a kernel falls back on torch."""
        buffer = torch.zeros(shape, dtype=self._kernels.activation_dtype)
        graph = self._kernels.capture(lambda: self._run(buffer))

        def replay(x: Tensor) -> Tensor:
            buffer.copy_(x)
            return graph().clone()

        trial = torch.linspace(-1, 2, buffer.numel(), dtype=buffer.dtype).view(shape)
        return replay if torch.equal(replay(trial), self._run(trial)) else self._run
