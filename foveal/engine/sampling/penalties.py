"""Applies the repetition, presence and frequency penalties."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.engine.sampling.logits_processor import LogitsProcessor, Row
from foveal.engine.scheduling.sequence import Sequence
from foveal.kernels.transfer import upload
from foveal.protocol.sampling import Sampling

_SPARE_COLUMNS = 256


class _Record(NamedTuple):
    """Where a sequence's tokens are in the history."""

    slot: int
    first_output: int  # its column, which follows the prompt's distinct tokens


_UNPENALISED = _Record(slot=0, first_output=0)  # shared by the sequences without penalties


class Penalties(LogitsProcessor):
    """Penalises the tokens that a row has had. As in transformers, only repetition counts a prompt.

    A sequence's tokens are uploaded to a slot of `_history` once, and each sampled token is added
    on the device. Only the scores that a slot lists are touched. It may list one often, as each
    listing writes the same value.
    """

    def __init__(self, max_num_seqs: int, device: torch.device) -> None:
        self._device = device
        self._history = torch.zeros(max_num_seqs + 1, 1, dtype=torch.int64, device=device)
        self._records: dict[int, _Record] = {}  # by serial, least recently used first

    def begin_batch(self, rows: list[Row], vocab_size: int) -> bool:
        params = [row.sequence.request.sampling for row in rows]
        if not any(map(_has_penalty, params)):
            return False
        for row in rows:  # so that no sequence of this batch gives up its slot
            serial = row.sequence.serial
            if serial in self._records:
                self._records[serial] = self._records.pop(serial)

        spans = []  # each row's slot, its first output's column, and its length
        drafted = []  # the slot, the column and the id of each draft token
        for row, sampling in zip(rows, params, strict=True):
            if not _has_penalty(sampling):
                spans.append([*_UNPENALISED, 1])
                continue
            record = self._record_of(row.sequence)
            length = record.first_output + row.num_outputs
            spans.append([*record, length])
            if row.draft:
                drafted.append([record.slot, length - 1, row.draft[-1]])
        self._slots, self._firsts, self._lengths = upload(np.array(spans), self._device).T
        self._width = max(length for _, _, length in spans)
        self._widen(self._width)
        if drafted:
            slots, columns, token_ids = upload(np.array(drafted), self._device).T
            self._history.index_put_((slots, columns), token_ids)

        self._counts_outputs = any(p.presence_penalty or p.frequency_penalty for p in params)
        factors = np.array([_factors(sampling) for sampling in params], np.float32)
        self._factors = upload(factors, self._device).split(1, 1)
        return True

    def apply(self, scores: Tensor, rows: list[Row]) -> None:
        shrink, grow, presence, frequency = self._factors
        columns = torch.arange(self._width, device=self._device)
        is_listed = columns < self._lengths[:, None]
        token_ids = self._history[:, : self._width].index_select(0, self._slots)
        # Past a row's length lie the draft tokens of later rows, or rejected ones.
        token_ids = torch.where(is_listed, token_ids, token_ids[:, :1])
        listed = scores.gather(1, token_ids)
        listed *= torch.where(listed > 0, shrink, grow)
        if self._counts_outputs:
            is_output = is_listed & (columns >= self._firsts[:, None])
            counts = torch.zeros_like(scores).scatter_add_(1, token_ids, is_output.float())
            counts = counts.gather(1, token_ids)
            listed -= presence * counts.clamp_max(1) + frequency * counts
        scores.scatter_(1, token_ids, listed)

    def append(self, token_ids: Tensor) -> None:
        self._width += 1
        self._widen(self._width)
        self._history.index_put_((self._slots, self._lengths), token_ids)
        self._lengths += 1

    def reset(self) -> None:
        self._records.clear()

    def _record_of(self, sequence: Sequence) -> _Record:
        if sequence.serial not in self._records:
            slot = len(self._records) + 1
            if slot == len(self._history):
                oldest = next(iter(self._records))
                slot = self._records.pop(oldest).slot
            prompt_ids = list(set(sequence.prompt.token_ids))
            token_ids = np.array(prompt_ids + sequence.output_ids)
            self._widen(len(token_ids))
            self._history[slot, : len(token_ids)] = upload(token_ids, self._device)
            self._records[sequence.serial] = _Record(slot, len(prompt_ids))
        return self._records[sequence.serial]

    def _widen(self, width: int) -> None:
        num_missing = width - self._history.shape[1]
        if num_missing > 0:
            padding = (0, num_missing + _SPARE_COLUMNS)
            self._history = torch.nn.functional.pad(self._history, padding)


def _has_penalty(sampling: Sampling) -> bool:
    has_repetition = (sampling.repetition_penalty or 1) != 1
    return has_repetition or bool(sampling.presence_penalty or sampling.frequency_penalty)


def _factors(sampling: Sampling) -> list[float]:
    """Returns the factors of a positive and of a negative score, and the two other penalties."""
    repetition = sampling.repetition_penalty or 1
    presence = sampling.presence_penalty or 0
    frequency = sampling.frequency_penalty or 0
    return [1 / repetition, repetition, presence, frequency]
