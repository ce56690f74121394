"""Applies a batch's penalties, from a record of each sequence's tokens kept on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.engine.scheduling.sequence import Sequence
from foveal.kernels.transfer import upload
from foveal.protocol.sampling import Sampling

_SPARE_COLUMNS = 256


def has_penalty(sampling: Sampling) -> bool:
    repeats = (sampling.repetition_penalty or 1) != 1
    return repeats or bool(sampling.presence_penalty or sampling.frequency_penalty)


class _Record(NamedTuple):
    row: int
    first_output: int  # its column, which follows the prompt's distinct tokens


class Penalties:
    """Only the repetition penalty counts the prompt, as in transformers.

    A sequence's row of `_history` is uploaded once, and each sampled token is added on the device.
    Only the logits that a row lists are touched. It may list one often, and is padded with its
    first, so each listing writes the same value. Sequences without penalties share row 0.
    """

    def __init__(self, max_num_seqs: int, device: torch.device) -> None:
        self._device = device
        self._history = torch.zeros(max_num_seqs + 1, 1, dtype=torch.int64, device=device)
        self._records: dict[int, _Record] = {}  # by serial, least recently used first

    def begin_batch(self, sequences: list[Sequence]) -> None:
        """Prepares for these sequences, which `apply` and `append` then take step after step."""
        for sequence in sequences:
            if sequence.serial in self._records:
                self._records[sequence.serial] = self._records.pop(sequence.serial)
        indices, factors = [], []
        for sequence in sequences:
            sampling = sequence.request.sampling
            row, first = self._record_of(sequence) if has_penalty(sampling) else (0, 0)
            indices.append((row, first, first + sequence.num_outputs if row else 1))
            repetition = sampling.repetition_penalty or 1
            presence = sampling.presence_penalty or 0
            frequency = sampling.frequency_penalty or 0
            factors.append((1 / repetition, repetition, presence, frequency))
        self._width = max(length for *_, length in indices)
        self._counts_outputs = any(presence or frequency for *_, presence, frequency in factors)
        self._rows, self._firsts, self._lengths = upload(np.array(indices), self._device).T
        self._factors = upload(np.array(factors, np.float32), self._device).split(1, 1)

    def apply(self, logits: Tensor) -> None:
        shrink, grow, presence, frequency = self._factors
        token_ids = self._history[:, : self._width].index_select(0, self._rows)
        scores = logits.gather(1, token_ids)
        scores *= torch.where(scores > 0, shrink, grow)
        if self._counts_outputs:
            columns = torch.arange(self._width, device=self._device)
            is_output = (columns >= self._firsts[:, None]) & (columns < self._lengths[:, None])
            counts = torch.zeros_like(logits).scatter_add_(1, token_ids, is_output.float())
            counts = counts.gather(1, token_ids)
            scores -= presence * (counts > 0) + frequency * counts
        logits.scatter_(1, token_ids, scores)

    def append(self, token_ids: Tensor) -> None:
        self._width += 1
        self._widen(self._width)
        self._history.index_put_((self._rows, self._lengths), token_ids)
        self._lengths += 1

    def forget(self) -> None:
        """Makes every sequence upload its tokens again, as after a failure half-way."""
        self._records.clear()

    def _record_of(self, sequence: Sequence) -> _Record:
        if sequence.serial not in self._records:
            row = len(self._records) + 1
            if row == len(self._history):
                row = self._records.pop(next(iter(self._records))).row
            prompt = list(set(sequence.prompt.token_ids))
            token_ids = prompt + sequence.output_ids
            self._widen(len(token_ids))
            padded = np.full(self._history.shape[1], token_ids[0])
            padded[: len(token_ids)] = token_ids
            self._history[row] = upload(padded, self._device)
            self._records[sequence.serial] = _Record(row, len(prompt))
        return self._records[sequence.serial]

    def _widen(self, width: int) -> None:
        if width > self._history.shape[1]:
            padding = self._history[:, :1].expand(
                -1, width + _SPARE_COLUMNS - self._history.shape[1]
            )
            self._history = torch.cat([self._history, padding], 1)
