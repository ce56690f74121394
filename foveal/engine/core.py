"""The engine: a synchronous `step` that schedules, encodes, decodes and samples."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from foveal.engine.messages import (
    Capacity,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    Token,
)
from foveal.engine.runner.graphs import DecodeGraphs
from foveal.engine.runner.input_batch import pack
from foveal.engine.runner.sampler import sample
from foveal.engine.scheduling.scheduler import ScheduledRequest, Scheduler, SchedulerOutput
from foveal.engine.structured_output import StructuredOutputManager
from foveal.errors import brief
from foveal.models.decoder import Decoder, DeepFeatures
from foveal.models.vision.encoder import Tower
from foveal.protocol.prompt import PlacedTile
from foveal.utils.lru import LruCache

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


class EngineCore:
    def __init__(
        self,
        decoder: Decoder,
        tower: Tower | None,
        capacity: Capacity,
        encoder_cache_bytes: int,
        graphs: DecodeGraphs | None,
        structured_outputs: StructuredOutputManager,
    ) -> None:
        self.decoder, self.tower, self.graphs, self.structured_outputs = (
            decoder,
            tower,
            graphs,
            structured_outputs,
        )
        self.embeddings: LruCache[Tensor] = LruCache(encoder_cache_bytes)
        self.scheduler = Scheduler(capacity, self.embeddings)
        self._owed_seconds = 0.0  # to the other sequences, for the tower's last slice

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: EngineCoreRequest) -> None:
        grammar = self.structured_outputs.begin(request.grammar) if request.grammar else None
        self.scheduler.add(request, grammar)

    @torch.inference_mode()
    def step(self) -> EngineCoreOutputs:
        plan = self.scheduler.schedule()
        if self.scheduler.waiting and not self.scheduler.running:
            time.sleep(0.002)  # for a grammar to compile
        started = time.perf_counter()
        faults = self._encode(plan)
        encoded = time.perf_counter()

        def advance(chunk: ScheduledRequest, token: Token | None) -> EngineCoreOutput:
            share = len(plan.tiles.keys() & chunk.awaited) / max(1, len(plan.tiles))
            return self._advance(chunk, token, share * (encoded - started))

        deltas, ready = [], []
        for chunk in plan.chunks:
            if fault := next((faults[key] for key in chunk.awaited if key in faults), None):
                deltas.append(self._fail(chunk, f"An image could not be encoded ({brief(fault)})."))
            elif chunk.stop > chunk.start and all(key in self.embeddings for key in chunk.awaited):
                ready.append(chunk)
            else:  # it will be planned again
                deltas.append(advance(replace(chunk, stop=chunk.start, states=None), None))
        for chunk, token in zip(ready, self._isolating(self._decode, ready), strict=True):
            if isinstance(token, Exception):
                deltas.append(self._fail(chunk, f"The model failed ({brief(token)})."))
            elif chunk.samples and token is None:
                deltas.append(self._fail(chunk, "The model's logits were not finite."))
            else:
                deltas.append(advance(chunk, token))
        self._owed_seconds -= time.perf_counter() - encoded

        if self.embeddings.nbytes > self.embeddings.max_bytes:
            self.embeddings.trim(keep=self.scheduler.tiles_in_use())
        pool, running, waiting = self.scheduler.pool, self.scheduler.running, self.scheduler.waiting
        usage = 1 - pool.num_free / pool.num_blocks
        return EngineCoreOutputs(deltas, plan.counts, len(running), len(waiting), usage)

    def _encode(self, plan: SchedulerOutput) -> dict[bytes, Exception]:
        """Get on with the plan's tiles, and return the faults of any that cannot be made."""
        faults: dict[bytes, Exception] = {}
        if not (tower := self.tower):
            return faults

        def keep(keys: Iterable[bytes], results: list[Tensor | Exception]) -> None:
            for key, result in zip(keys, results, strict=True):
                if isinstance(result, Exception):
                    faults[key] = result
                else:
                    self.embeddings.put(key, result)

        def merge(wholes: list[PlacedTile]) -> list[Tensor]:
            return [tower.merge(w.tile, [self.embeddings[k] for k, _ in w.parts]) for w in wholes]

        is_others_turn = self._owed_seconds > 0 and not all(chunk.awaited for chunk in plan.chunks)
        if plan.tiles and not is_others_turn:
            started = time.perf_counter()
            work = partial(self._isolating, tower.encode, list(plan.tiles.values()))
            if results := tower.slices.run(tuple(plan.tiles), work):
                keep(plan.tiles, results)
            self._owed_seconds = 0 if results else time.perf_counter() - started
        elif not self.scheduler.running:
            tower.slices.drop()
        whole = [w for w in plan.merges.values() if all(k in self.embeddings for k, _ in w.parts)]
        keep([placed.key for placed in whole], self._isolating(merge, whole))
        return faults

    def _decode(self, chunks: list[ScheduledRequest]) -> list[Token | None]:
        batch = pack(chunks, self.decoder.kernels.device)
        stream = self.decoder.embed(batch.token_ids)
        deep, views = self._merge_images(stream, chunks), self.decoder.views(stream, batch)
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        if self.graphs and self.graphs.covers(batch.metadata) and not deep:
            logits = self.graphs(stream, views)
            logits = logits if len(sampling) == len(logits) else logits[batch.last_rows]
        else:
            hidden = self.decoder(stream, views, deep)[batch.last_rows]
            logits = self.decoder.head(hidden) if sampling else hidden
        tokens = sample(logits, sampling) if sampling else []
        return [tokens.pop(0) if chunk.samples else None for chunk in chunks]

    def _merge_images(self, stream: Tensor, chunks: list[ScheduledRequest]) -> DeepFeatures | None:
        """Fill the slots, and return whatever the images have for the layers beyond."""
        first_row, targets, embeddings = 0, [], []
        for chunk in chunks:
            for tile in chunk.tiles:
                share = tile.rows(chunk.start, chunk.stop)
                targets.append(torch.from_numpy(tile.mm_positions[share] - chunk.start + first_row))
                embeddings.append(self.embeddings[tile.key][share])
            first_row += chunk.stop - chunk.start
        if not targets:
            return None
        rows, levels = torch.cat(targets).to(stream.device), torch.cat(embeddings)
        stream[rows] = levels[:, 0]
        return DeepFeatures(rows, levels[:, 1:]) if levels.shape[1] > 1 else None

    def _isolating(
        self, work: Callable[[list[Item]], list[Result]], items: list[Item]
    ) -> list[Result | Exception]:
        """Do the items together. If that fails do each alone, so that a fault stays its owner's."""
        try:
            return list(work(items)) if items else []
        except Exception as error:
            if self.decoder.kernels.device.type == "cuda":
                torch.cuda.synchronize()  # raises if the context is lost, which ends the process
            if len(items) == 1:
                logger.exception("A request failed in the engine.")
                return [error]
        return [self._isolating(work, [item])[0] for item in items]

    def _advance(
        self, chunk: ScheduledRequest, token: Token | None, encoder_seconds: float
    ) -> EngineCoreOutput:
        sequence = chunk.sequence
        reason = self.scheduler.advance(chunk, token.id if token else None)
        num_tiles = sequence.prompt.num_encoder_tiles
        return EngineCoreOutput(
            sequence.request.id,
            token,
            finish_reason=reason,
            num_cached_tokens=sequence.num_cached or 0,
            num_tiles_done=num_tiles if token else self.scheduler.count_tiles_done(sequence),
            encoder_seconds=encoder_seconds,
        )

    def _fail(self, chunk: ScheduledRequest, error: str) -> EngineCoreOutput:
        self.scheduler.fail(chunk.sequence)
        return EngineCoreOutput(chunk.sequence.request.id, error=error)
