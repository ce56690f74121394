"""Encodes a step's tiles into the encoder cache, taking turns with the decoder on a CPU."""

import time
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from foveal.engine.runner.isolation import run_isolated
from foveal.engine.runner.time_slicing import TimeSlicer
from foveal.engine.scheduling.outputs import SchedulerOutput
from foveal.models.interfaces import VisionEncoder
from foveal.protocol.prompt import PlacedTile
from foveal.utils.lru import LruCache


class EncoderRunner:
    def __init__(
        self,
        encoder: VisionEncoder,
        cache: LruCache[Tensor],
        slicer: TimeSlicer[list[Tensor | Exception]],
        device: torch.device,
    ) -> None:
        self.encoder, self.slicer = encoder, slicer
        self._cache, self._device = cache, device
        self._decoder_turn_seconds = 0.0  # what is left of the turn that follows a slice

    def execute(self, step: SchedulerOutput) -> dict[bytes, Exception]:
        """Works on the step's tiles for one slice at most. Returns the errors, by tile key."""
        errors: dict[bytes, Exception] = {}

        def store(keys: Iterable[bytes], results: list[Tensor | Exception]) -> None:
            for key, result in zip(keys, results, strict=True):
                if isinstance(result, Exception):
                    errors[key] = result
                else:
                    self._cache.put(key, result)

        can_decode = not all(request.awaited_tiles for request in step.requests)
        if step.tiles and not (can_decode and self._decoder_turn_seconds > 0):
            started, tiles = time.perf_counter(), list(step.tiles.values())
            encode = partial(run_isolated, self.encoder.encode, tiles, self._device)
            if results := self.slicer.run(tuple(step.tiles), encode):
                store(step.tiles, results)
            self._decoder_turn_seconds = 0 if results else time.perf_counter() - started
        elif not step.requests:
            self.slicer.abandon()
        ready = [t for t in step.merges.values() if all(key in self._cache for key, _ in t.parts)]
        store([placed.key for placed in ready], run_isolated(self._merge, ready, self._device))
        return errors

    def count_decoder_time(self, seconds: float) -> None:
        """After each slice, the encoder waits until the decoder has had as much time."""
        self._decoder_turn_seconds -= seconds

    def _merge(self, tiles: list[PlacedTile]) -> list[Tensor]:
        return [
            self.encoder.merge(placed.tile, [self._cache[key] for key, _ in placed.parts])
            for placed in tiles
        ]
