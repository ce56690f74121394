"""Runs a model's drafter before a step, on the hidden states that the step before left."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.engine.runner.columns import dummy_batch
from foveal.engine.runner.graphs import DecodeGraphs, run_forward
from foveal.engine.runner.input_batch import pack_drafter_batch
from foveal.engine.runner.isolation import check_device
from foveal.engine.scheduling.outputs import Proposals, ScheduledRequest
from foveal.kernels.transfer import Timestamp, download, upload
from foveal.models.interfaces import Drafter, InputBatch, LayerCache

logger = logging.getLogger(__name__)


class _Rows(NamedTuple):
    """Where a sequence is among a step's hidden states."""

    first: int
    stops: range  # how many of its tokens are computed with each of its rows


class Proposer:
    """Turns each sequence's last token and hidden state into draft tokens, one after another."""

    def __init__(self, drafter: Drafter, device: torch.device) -> None:
        self.drafter = drafter
        self.graphs: DecodeGraphs | None = None
        self.eager_reason: str | None = None  # why it has none, though the decoder has
        self._device = device
        self._hidden_states = torch.empty(0)
        self._rows: dict[int, _Rows] = {}  # by the sequence's serial

    def keep(self, hidden_states: Tensor) -> None:
        """Keeps the result of a forward pass until the next, which may overwrite it."""
        self._hidden_states = hidden_states
        self._rows = {}

    def assign_rows(self, requests: list[ScheduledRequest]) -> None:
        """Notes whose hidden states the last forward pass computed."""
        first = 0
        for request in requests:
            stops = range(request.stop, request.stop + 1 + len(request.draft))
            self._rows[request.sequence.serial] = _Rows(first, stops)
            first += len(stops)

    @torch.inference_mode()
    def propose(self, requests: list[ScheduledRequest], caches: Sequence[LayerCache]) -> Proposals:
        """Drafts for the requests that want it and were in the last forward pass.

        No answer depends on a draft, so a drafter that fails only gives empty ones.
        """
        wanting = [r for r in requests if r.num_proposals and self._find_row(r) is not None]
        if not wanting:
            return {}
        wanting.sort(key=lambda request: -request.num_proposals)
        try:
            drafts = self._draft(wanting, caches)
        except Exception:
            check_device(self._device)
            logger.exception("The drafter failed, so this step has none of its drafts.")
            drafts = [()] * len(wanting)
        return {r.request_id: draft for r, draft in zip(wanting, drafts, strict=True)}

    @torch.inference_mode()
    def warm_up(self, caches: Sequence[LayerCache]) -> None:
        """Drafts one token, so that no request waits for a compiler or meets a broken drafter."""
        self._run(dummy_batch([1], 1, self._device), caches)

    def _find_row(self, request: ScheduledRequest) -> int | None:
        rows = self._rows.get(request.sequence.serial)
        if not rows or request.start not in rows.stops:
            return None
        return rows.first + rows.stops.index(request.start)

    def _draft(
        self, requests: list[ScheduledRequest], caches: Sequence[LayerCache]
    ) -> list[tuple[int, ...]]:
        """Drafts for requests that are sorted by their counts, so the batch only ever shrinks."""
        rows = np.array([self._find_row(request) for request in requests])
        last_ids = np.array([request.sequence.token_ids[-1] for request in requests])
        hidden_states = self._hidden_states[upload(rows, self._device)]
        token_ids = upload(last_ids, self._device)
        drafts = token_ids.new_zeros(len(requests), requests[0].num_proposals)
        for depth in range(drafts.shape[1]):
            count = sum(request.num_proposals > depth for request in requests)
            offset = depth if self.drafter.has_own_cache else 0
            batch = pack_drafter_batch(requests[:count], offset, self._device).unpack()
            batch = replace(batch, token_ids=token_ids[:count], hidden_states=hidden_states[:count])
            token_ids, hidden_states = self._run(batch, caches)
            drafts[:count, depth] = token_ids
        on_host = download(drafts)
        Timestamp(self._device).wait()
        pairs = zip(requests, on_host.tolist(), strict=True)
        return [tuple(draft[: request.num_proposals]) for request, draft in pairs]

    def _run(self, batch: InputBatch, caches: Sequence[LayerCache]) -> tuple[Tensor, Tensor]:
        return self.drafter.choose(run_forward(self.drafter, batch, caches, self.graphs))
