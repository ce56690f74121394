"""Ends a pooling model's steps with vectors, where a generating one's end with tokens."""

import numpy as np
import torch
from torch import Tensor

from foveal.engine.runner.executor import Executor, PendingOutput, logits_not_finite
from foveal.engine.sampling.logits_processor import Row
from foveal.engine.scheduling.outputs import RunnerOutput


class PoolingExecutor(Executor):
    """Returns the head's output for each prompt as it is. The service normalises or scores it."""

    def _sample_rows(self, logits: Tensor, rows: list[Row], num_logprobs: int | None) -> Tensor:
        return logits.to(torch.float32, copy=True)

    def _read_results(self, results: Tensor, pending: PendingOutput, output: RunnerOutput) -> None:
        for request, vector in zip(pending.sampled, results.numpy(), strict=True):
            if np.isfinite(vector).all():
                output.vectors[request.request_id] = vector.copy()
            else:
                output.errors[request.request_id] = logits_not_finite()
