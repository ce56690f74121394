"""What the engine is given: token ids, and the image tiles that fill some of their slots."""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.errors import RequestError

BLOCK_SIZE = 16  # tokens in a KV block, and lanes in the CPU kernels' vector

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Tile:
    """The unit of encoding, caching and hashing: what the tower takes in one piece."""

    inputs: Mapping[str, NDArray[Any]] = field(repr=False)
    num_embeddings: int
    key: bytes

    @classmethod
    def of(cls, inputs: Mapping[str, Any], num_embeddings: int) -> "Tile":
        """The key covers everything that shapes the embeddings, and never where it came from."""
        arrays = {name: np.ascontiguousarray(value) for name, value in inputs.items()}
        digest = hashlib.sha256()
        for name, array in arrays.items():
            digest.update(f"{name}{array.dtype}{array.shape}".encode())
            digest.update(array.data)
        return cls(arrays, num_embeddings, digest.digest())


@dataclass(frozen=True, eq=False)
class PreparedImage:
    text: str  # what its placeholder expands to
    tiles: tuple[Tile, ...]

    @property
    def num_embeddings(self) -> int:
        return sum(tile.num_embeddings for tile in self.tiles)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for tile in self.tiles for array in tile.inputs.values())


@dataclass(frozen=True, eq=False)
class PlacedTile:
    tile: Tile
    slots: Indices  # sorted token indices, one for each embedding
    key: bytes  # the tile's key, salted

    def rows(self, start: int, stop: int) -> slice:
        """Which of the tile's embeddings belong to tokens `start` to `stop - 1`."""
        return slice(*np.searchsorted(self.slots, (start, stop)).tolist())


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt whose slots and embeddings are known to match."""

    token_ids: tuple[int, ...]
    images: tuple[PreparedImage, ...] = ()
    slots: tuple[Indices, ...] = ()  # for each image
    salt: bytes = b""  # prompts share cached work only under the same salt

    def __post_init__(self) -> None:
        for number, (image, slots) in enumerate(zip(self.images, self.slots, strict=True), 1):
            if len(slots) != image.num_embeddings:
                raise RequestError(
                    f"Image {number} has {len(slots):,} slots in the prompt but yields "
                    f"{image.num_embeddings:,} embeddings. Check that the checkpoint's processor "
                    "and model configs belong together.",
                    code="image_placeholder_mismatch",
                )

    @cached_property
    def tiles(self) -> tuple[PlacedTile, ...]:
        placed = []
        for image, slots in zip(self.images, self.slots, strict=True):
            ends = np.cumsum([tile.num_embeddings for tile in image.tiles])
            for tile, share in zip(image.tiles, np.split(slots, ends[:-1]), strict=True):
                placed.append(PlacedTile(tile, share, tile.key + self.salt))
        return tuple(placed)

    def tiles_between(self, start: int, stop: int) -> Iterator[PlacedTile]:
        """The tiles that reach into tokens `start` to `stop - 1`."""
        if start < len(self.token_ids):
            yield from (t for t in self.tiles if t.slots[0] < stop and t.slots[-1] >= start)

    def count_tiles_before(self, stop: int) -> int:
        return bisect_left(self.tiles, stop, key=lambda tile: tile.slots[-1])
