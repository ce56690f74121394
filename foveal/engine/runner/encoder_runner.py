"""Encodes a step's tiles into the encoder cache, a slice of time at once on a CPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from foveal.engine.runner.isolation import run_isolated
from foveal.engine.runner.time_slicing import TimeSlicer
from foveal.engine.scheduling.outputs import EncoderWork
from foveal.kernels.transfer import download
from foveal.models.interfaces import VisionEncoder
from foveal.protocol.lora import PlacedLora
from foveal.protocol.prompt import PlacedTile, Tile
from foveal.utils.lru import LruCache


@dataclass
class EncodedTiles:
    """What became of a step's tiles, by their keys."""

    errors: dict[bytes, Exception] = field(default_factory=dict)
    are_finite: dict[bytes, Tensor] = field(default_factory=dict)  # readable once the step is done


class EncoderRunner:
    """Runs the vision encoder. A tile that fails costs no other."""

    def __init__(
        self,
        encoder: VisionEncoder,
        cache: LruCache[Tensor],
        slicer: TimeSlicer[list[Tensor | Exception]],
        device: torch.device,
        require_lora: Callable[[PlacedLora], None],
    ) -> None:
        self._require_lora = require_lora
        self.encoder = encoder
        self.slicer = slicer
        self._cache = cache
        self._device = device

    def execute(self, work: EncoderWork) -> EncodedTiles:
        """Works on the step's tiles for one slice at most."""
        encoded = EncodedTiles()

        def store(keys: Iterable[bytes], results: list[Tensor | Exception]) -> None:
            for key, result in zip(keys, results, strict=True):
                if isinstance(result, Exception):
                    encoded.errors[key] = result
                else:
                    encoded.are_finite[key] = download(result.isfinite().all())
                    self._cache.put(key, result)

        # Only a CPU slices, and its steps have one tile each.
        self.slicer.keep_only({(key,) for key in work.paused_tiles})
        for placed_lora, tiles in _group_by_lora(work).items():
            encode = partial(self._encode, placed_lora)
            encode_all = partial(run_isolated, encode, list(tiles.values()), self._device)
            results = self.slicer.run(tuple(tiles), encode_all)
            if results:
                store(tiles, results)
        ready = [t for t in work.merges.values() if all(key in self._cache for key, _ in t.parts)]
        store([placed.key for placed in ready], run_isolated(self._merge, ready, self._device))
        return encoded

    def discard_not_finite(self, encoded: EncodedTiles) -> set[bytes]:
        """Takes a finished step's bad tiles out of the cache, and returns their keys."""
        keys = {key for key, is_finite in encoded.are_finite.items() if not is_finite}
        for key in keys:
            self._cache.discard(key)
        return keys

    def _encode(self, placed_lora: PlacedLora | None, tiles: list[Tile]) -> list[Tensor]:
        if not placed_lora:
            return self.encoder.encode(tiles)
        self._require_lora(placed_lora)
        return self.encoder.encode(tiles, placed_lora.slot)

    def _merge(self, tiles: list[PlacedTile]) -> list[Tensor]:
        return [
            self.encoder.merge(placed.tile, [self._cache[key] for key, _ in placed.parts])
            for placed in tiles
        ]


def _group_by_lora(work: EncoderWork) -> dict[PlacedLora | None, dict[bytes, Tile]]:
    """Divides a step's tiles by their adapter, since the encoder takes one at a time."""
    groups: dict[PlacedLora | None, dict[bytes, Tile]] = {}
    for key, tile in work.tiles.items():
        groups.setdefault(work.loras.get(key), {})[key] = tile
    return groups
