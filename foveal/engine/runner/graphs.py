"""Captures decode steps as graphs and replays them, which skips the Python between kernels."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.config.cache import BLOCK_SIZE, count_blocks
from foveal.engine.runner.columns import COLUMNS, METADATA_COLUMNS, dummy_batch
from foveal.kernels.reference import AttentionMetadata, Kernels, Step
from foveal.kernels.segments import Segments
from foveal.models.interfaces import InputBatch, LanguageModel, LayerCache, ModelInputs, PagedModel

# Of a row's norm. Padding changes which product cuBLAS chooses, and so the rounding in every layer.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}


class DecodeGraphs:
    """Replays a decode step for any batch up to the largest captured size.

    A graph reads fixed buffers, so each batch is copied in and padded.
    """

    def __init__(
        self,
        model: PagedModel,
        caches: Sequence[LayerCache],
        kernels: Kernels,
        sizes: list[int],
        max_model_len: int,
        vocab_size: int,
        capture: Callable[[Step], Step],
    ) -> None:
        self._model = model
        self._caches = caches
        self._kernels = kernels
        self._sizes = sizes
        self._vocab_size = vocab_size
        batch = dummy_batch([1] * sizes[-1], count_blocks(max_model_len), kernels.device)
        self._inputs = model.prepare_inputs(batch)
        self._metadata = batch.metadata
        self._buffers = self._inputs | _columns_of(self._metadata)
        self._pad()
        self._shapes: dict[str, torch.Size] = {}
        self._targets: list[Tensor] = []
        self._first_rows = {n: self._take_rows(n) for n in sizes}  # graphs hold their addresses
        # The largest is captured first, so that the others fit in its memory.
        self._replays = {n: capture(partial(self._run, n)) for n in sizes[::-1]}

    def covers(self, batch: InputBatch) -> bool:
        queries = batch.metadata.queries
        is_decode = queries.max_length == 1 and batch.image_rows is None
        return is_decode and len(queries.lengths) <= self._sizes[-1]

    def replay(self, inputs: ModelInputs, metadata: AttentionMetadata) -> Tensor:
        """Returns the model's output for every row."""
        num_rows = len(metadata.queries.lengths)
        sources = inputs | _columns_of(metadata)
        shapes = {name: source.shape for name, source in sources.items()}
        if shapes != self._shapes:  # slicing takes longer than copying, so slices are kept
            self._shapes = shapes
            self._targets = [
                self._buffers[name][tuple(map(slice, shape))] for name, shape in shapes.items()
            ]
            self._pad()
        torch._foreach_copy_(self._targets, list(sources.values()))
        size = self._sizes[bisect_left(self._sizes, num_rows)]
        output = self._replays[size]()
        return output[:num_rows] if num_rows < size else output

    def find_difference(self) -> str | None:
        """Compares replays with eager steps on new tokens, which shows anything left uncaptured.

        It tries one row and two, since torch skips some copies for a single row, and then a batch
        that is padded. It always runs them all, so that tensor-parallel ranks stay in step.
        """
        padded = [n for n in range(1, min(self._sizes[-1], BLOCK_SIZE)) if n not in self._sizes]
        errors = {n: self._measure_error(n) for n in [*self._sizes[:2], *padded[:1]]}
        for n, error in errors.items():
            if not error <= _TOLERANCES[self._kernels.activation_dtype]:
                return f"a graph's output for a batch of {n} was {error:.1%} off an eager step's"
        return None

    def _measure_error(self, n: int) -> float:
        device = self._kernels.device
        indices = torch.arange(n, device=device)
        metadata = AttentionMetadata.causal([(i, 1) for i in range(n)], [[0]] * n, device)
        metadata = replace(
            metadata,
            state_indices=torch.stack([torch.full_like(indices, -1), indices], 1),
            window_slot_mapping=metadata.slot_mapping,
            window_block_tables=metadata.block_tables,
        )
        batch = replace(
            dummy_batch([1] * n, table_width=1, device=device),
            token_ids=indices + n + self._vocab_size // 3,
            token_indices=indices,
            positions=indices[None] + 1,
            max_position=n,
            metadata=metadata,
        )
        inputs = self._model.prepare_inputs(batch)
        replayed = self.replay(inputs, metadata).float()
        eager = self._model.forward(inputs, metadata, self._caches)
        return float(((replayed - eager).norm(dim=1) / eager.float().norm(dim=1)).max())

    def _pad(self) -> None:
        """Fills the buffers with padding, which uses no cache, key or adapter."""
        for buffer in self._inputs.values():
            buffer.zero_()
        for name, buffer in _columns_of(self._metadata).items():
            padding = COLUMNS[name].padding
            if padding is not None:
                buffer.fill_(padding)

    def _take_rows(self, n: int) -> AttentionMetadata:
        columns = {name: buffer[:n] for name, buffer in _columns_of(self._metadata).items()}
        queries = Segments([1] * n, self._metadata.queries.start_loc[: n + 1])
        return AttentionMetadata(queries=queries, **columns)

    def _run(self, n: int) -> Tensor:
        inputs = {name: buffer[:n] for name, buffer in self._inputs.items()}
        return self._model.forward(inputs, self._first_rows[n], self._caches)


class WithHead:
    """A PagedModel whose output is a model's logits, so that its graphs have the head too."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def prepare_inputs(self, batch: InputBatch) -> ModelInputs:
        return self._model.prepare_inputs(batch)

    def forward(
        self, inputs: ModelInputs, metadata: AttentionMetadata, caches: Sequence[LayerCache]
    ) -> Tensor:
        return self._model.compute_logits(self._model.forward(inputs, metadata, caches))


def run_forward(
    model: PagedModel, batch: InputBatch, caches: Sequence[LayerCache], graphs: DecodeGraphs | None
) -> Tensor:
    """Runs a model on a batch, through one of its graphs if any fits."""
    inputs = model.prepare_inputs(batch)
    if graphs and graphs.covers(batch):
        return graphs.replay(inputs, batch.metadata)
    return model.forward(inputs, batch.metadata, caches)


def _columns_of(metadata: AttentionMetadata) -> dict[str, Tensor]:
    columns = {name: getattr(metadata, name) for name in METADATA_COLUMNS}
    return {name: tensor for name, tensor in columns.items() if tensor is not None}
