"""Captures decode steps as graphs and replays them, which skips the Python between kernels."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE
from foveal.engine.runner.input_batch import dummy_batch
from foveal.kernels.reference import AttentionMetadata, Kernels
from foveal.kernels.selection import make_metadata
from foveal.models.interfaces import InputBatch, LanguageModel, LayerCache, ModelInputs


class DecodeGraphs:
    """A graph reads fixed buffers, so each batch is copied in and padded to a captured size."""

    def __init__(
        self,
        model: LanguageModel,
        caches: Sequence[LayerCache],
        kernels: Kernels,
        sizes: list[int],
        max_model_len: int,
        vocab_size: int,
    ) -> None:
        self._model, self._caches, self._sizes = model, caches, sizes
        self._device, self._vocab_size = kernels.device, vocab_size
        batch = dummy_batch([1] * sizes[-1], -(-max_model_len // BLOCK_SIZE), kernels.device)
        self._inputs, self._metadata = model.prepare_inputs(batch), batch.metadata
        self._pad_from(0)
        self._targets_shape: tuple[int, ...] = ()
        self._targets: list[Tensor] = []
        # On a GPU each graph would hold its own logits. On a CPU, trimming a vocabulary that is
        # no multiple of 16 takes a torch operation, which a graph cannot capture.
        self._includes_logits = kernels.device.type == "cpu" and vocab_size % 16 == 0
        # The largest is captured first, so that the others fit in its memory.
        self._replays = {n: kernels.capture(partial(self._run, n)) for n in sizes[::-1]}

    def covers(self, batch: InputBatch) -> bool:
        is_decode = batch.metadata.max_query_len == 1 and batch.image_rows is None
        return is_decode and len(batch.token_ids) <= self._sizes[-1]

    def replay(self, inputs: ModelInputs, metadata: AttentionMetadata) -> Tensor:
        """Returns the logits of every row."""
        sources, n = _tensors(inputs, metadata), len(metadata.slot_mapping)
        shape = (len(sources), *metadata.block_tables.shape)
        if shape != self._targets_shape:  # slicing takes longer than copying, so slices are kept
            pairs = zip(_tensors(self._inputs, self._metadata), sources, strict=False)
            self._targets = [buffer[tuple(map(slice, source.shape))] for buffer, source in pairs]
            self._targets_shape = shape
        for target, source in zip(self._targets, sources, strict=True):
            target.copy_(source)
        size = self._sizes[bisect_left(self._sizes, n)]
        if n < size:
            self._pad_from(n)
        result = self._replays[size]() if n == size else self._replays[size]()[:n]
        return result if self._includes_logits else self._model.compute_logits(result)

    def equal_eager(self) -> bool:
        """Compares replays with eager steps on new tokens, which shows anything left uncaptured.

        It tries one row and two, since torch skips some copies for a single row.
        """
        for size in self._sizes[:2]:
            indices = torch.arange(size, device=self._device)
            metadata = make_metadata([(i, 1) for i in range(size)], [[0]] * size, self._device)
            metadata = replace(metadata, state_indices=torch.stack([indices * 0 - 1, indices], 1))
            token_ids = indices + self._vocab_size // 3
            batch = InputBatch(token_ids, indices, indices[None] + 1, size, metadata, indices)
            replayed = self.replay(inputs := self._model.prepare_inputs(batch), metadata)
            eager = self._model.compute_logits(self._model.forward(inputs, metadata, self._caches))
            if not torch.equal(replayed, eager):
                return False
        return True

    def _pad_from(self, row: int) -> None:
        """Turns the buffers' later rows into padding, which writes no cache and reads no key."""
        metadata = self._metadata
        assert metadata.state_indices is not None
        metadata.slot_mapping[row:] = metadata.state_indices[row:] = -1
        for buffer in (metadata.key_ends, *self._inputs.values()):
            buffer[row:] = 0

    def _run(self, n: int) -> Tensor:
        whole = self._metadata
        assert whole.state_indices is not None
        metadata = AttentionMetadata(
            slot_mapping=whole.slot_mapping[:n],
            key_starts=whole.key_starts[:n],
            key_ends=whole.key_ends[:n],
            query_start_loc=whole.query_start_loc[: n + 1],
            block_tables=whole.block_tables[:n],
            max_query_len=1,
            state_indices=whole.state_indices[:n],
        )
        inputs = {name: buffer[:n] for name, buffer in self._inputs.items()}
        hidden_states = self._model.forward(inputs, metadata, self._caches)
        return self._model.compute_logits(hidden_states) if self._includes_logits else hidden_states


def _tensors(inputs: ModelInputs, metadata: AttentionMetadata) -> list[Tensor]:
    """Lists the tensors that change from one decode step to the next."""
    states = [] if metadata.state_indices is None else [metadata.state_indices]
    paging = [metadata.slot_mapping, metadata.key_ends, metadata.block_tables]
    return [*inputs.values(), *paging, *states]
