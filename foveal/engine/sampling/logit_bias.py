"""Applies `logit_bias`."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.engine.sampling.logits_processor import LogitsProcessor, Row
from foveal.engine.scheduling.sequence import Sequence, SequenceGroup
from foveal.kernels.transfer import upload
from foveal.protocol.prompt import Indices

_Biases = tuple[Indices, NDArray[np.float32]]  # token ids, and what is added to each


class LogitBias(LogitsProcessor):
    """Adds each request's biases to its rows' scores."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A request's list may be long, so it is read once for all of its choices.
        self._by_request: WeakKeyDictionary[SequenceGroup, _Biases] = WeakKeyDictionary()

    def begin_batch(self, rows: list[Row], vocab_size: int) -> bool:
        places = []  # indices into the flattened scores
        biases = []
        for index, row in enumerate(rows):
            if row.sequence.request.sampling.logit_bias:
                token_ids, values = self._biases_of(row.sequence)
                places.append(index * vocab_size + token_ids)
                biases.append(values)
        if not places:
            return False
        self._places = upload(np.concatenate(places), self._device)
        self._biases = upload(np.concatenate(biases), self._device)
        return True

    def apply(self, scores: Tensor, rows: list[Row]) -> None:
        scores.view(-1).index_add_(0, self._places, self._biases)

    def _biases_of(self, sequence: Sequence) -> _Biases:
        if sequence.group not in self._by_request:
            biases = sequence.request.sampling.logit_bias or {}
            token_ids = np.fromiter(biases.keys(), np.int64)
            self._by_request[sequence.group] = token_ids, np.fromiter(biases.values(), np.float32)
        return self._by_request[sequence.group]
