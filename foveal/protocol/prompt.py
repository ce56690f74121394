"""The engine's input: token ids, and the image tiles whose embeddings replace some of them."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foveal.config.cache import BLOCK_SIZE
from foveal.errors import RequestError
from foveal.protocol.lora import Lora

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Tile:
    """The unit of encoding, caching and hashing.

    The vision encoder takes a tile's pixels in one piece. A tile with `parts` has no pixels, and
    its embeddings are assembled from theirs.
    """

    inputs: Mapping[str, NDArray[Any]] = field(repr=False)
    num_embeddings: int
    num_pixels: int  # its cost, in the encoder's budget for a step
    key: bytes
    parts: tuple["Tile", ...] = ()

    @classmethod
    def of(
        cls,
        inputs: Mapping[str, ArrayLike],
        num_embeddings: int,
        parts: Sequence["Tile"] = (),
        num_pixels: int | None = None,
    ) -> "Tile":
        """Makes a tile whose key covers all that affects its embeddings, and not its source.

        A processor states `num_pixels`. If it does not know its inputs, as the generic one does
        not, the largest is taken for RGB pixels.
        """
        arrays = {name: np.ascontiguousarray(value) for name, value in inputs.items()}
        if num_pixels is None:
            num_pixels = 0 if parts else max(values.size for values in arrays.values()) // 3
        digest = hashlib.sha256(b"".join(part.key for part in parts))
        for name, values in arrays.items():
            digest.update(f"{name}{values.dtype}{values.shape}".encode())
            digest.update(values.data)
        return _shared(arrays, num_embeddings, num_pixels, digest.digest(), tuple(parts))

    def __reduce__(self) -> tuple[Callable[..., "Tile"], tuple[object, ...]]:
        return _shared, (self.inputs, self.num_embeddings, self.num_pixels, self.key, self.parts)

    @property
    def nbytes(self) -> int:
        input_bytes = sum(values.nbytes for values in self.inputs.values())
        return input_bytes + sum(part.nbytes for part in self.parts)


_tiles: WeakValueDictionary[tuple[bytes, int], Tile] = WeakValueDictionary()


def _shared(
    inputs: Mapping[str, NDArray[Any]],
    num_embeddings: int,
    num_pixels: int,
    key: bytes,
    parts: tuple[Tile, ...],
) -> Tile:
    """Returns this process's one copy of a tile, however many requests contain it."""
    tile = Tile(inputs, num_embeddings, num_pixels, key, parts)
    return _tiles.setdefault((key, num_embeddings), tile)


class ImageSize(NamedTuple):
    """In pixels, in the order of a tensor's sides."""

    height: int
    width: int


@dataclass(frozen=True, eq=False)
class PreparedImage:
    """An image, a page or a clip, as tiles and the text that holds their placeholders."""

    text: str  # what its placeholder expands to
    tiles: tuple[Tile, ...]
    # RoPE positions, [axes, embeddings], from the image's first token. None: they run on like text.
    positions: Indices | None = None
    is_bidirectional: bool = False  # each token attends to its whole tile, later tokens too
    size: ImageSize | None = None  # as the model sees it, if that is known

    @property
    def num_embeddings(self) -> int:
        return sum(tile.num_embeddings for tile in self.tiles)

    @property
    def nbytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles)


@dataclass(frozen=True, eq=False)
class PlacedTile:
    """A tile at its place in a prompt."""

    tile: Tile
    mm_positions: Indices  # sorted token indices, one for each embedding
    salt: bytes
    is_bidirectional: bool

    @property
    def key(self) -> bytes:
        return self.tile.key + self.salt

    @property
    def parts(self) -> list[tuple[bytes, Tile]]:
        return [(part.key + self.salt, part) for part in self.tile.parts]

    def rows(self, start: int, stop: int) -> slice:
        """Returns which of the tile's embeddings belong to tokens `start` to `stop - 1`."""
        return slice(*np.searchsorted(self.mm_positions, (start, stop)).tolist())


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt in which every image has as many placeholders as embeddings."""

    token_ids: tuple[int, ...]
    images: tuple[PreparedImage, ...] = ()
    mm_positions: tuple[Indices, ...] = ()  # for each image
    salt: bytes = b""  # prompts share cached work only under the same salt
    # RoPE positions, [axes, tokens], from a model that computes its own. None: from the images'.
    positions: Indices | None = None
    lora: Lora | None = None  # the adapter that is to compute it
    # How far an answer's positions, which are the same on every axis, are from its indices.
    position_shift: int = field(init=False)

    def __post_init__(self) -> None:
        pairs = zip(self.images, self.mm_positions, strict=True)
        for number, (image, mm_positions) in enumerate(pairs, 1):
            if len(mm_positions) != image.num_embeddings:
                raise RequestError(
                    f"image {number} has {len(mm_positions):,} placeholders but yields "
                    f"{image.num_embeddings:,} embeddings. Check that the checkpoint's processor "
                    "and model configs belong together.",
                    code="image_placeholder_mismatch",
                )
        # It is found here so that positions which do not fit fail their request, not the engine.
        shift = int(self._find_positions().max(initial=-1)) + 1 - len(self.token_ids)
        object.__setattr__(self, "position_shift", shift)

    def __getstate__(self) -> dict[str, Any]:
        # A copy, since one thread may fill a cached property while another pickles the prompt.
        return vars(self).copy()

    @cached_property
    def tiles(self) -> tuple[PlacedTile, ...]:
        salt = self.salt
        if self.lora and self.lora.adapts_encoder:  # other adapters share the base's embeddings
            salt = self._block_salt
        placed = []
        for image, mm_positions in zip(self.images, self.mm_positions, strict=True):
            ends = np.cumsum([tile.num_embeddings for tile in image.tiles])
            for tile, part in zip(image.tiles, np.split(mm_positions, ends[:-1]), strict=True):
                placed.append(PlacedTile(tile, part, salt, image.is_bidirectional))
        return tuple(placed)

    @cached_property
    def encoder_tile_offsets(self) -> tuple[int, ...]:
        """How many tiles go through the encoder before each of `tiles`, and then in all."""
        return (0, *accumulate(len(placed.tile.parts) or 1 for placed in self.tiles))

    @cached_property
    def num_encoder_tiles(self) -> int:
        return self.encoder_tile_offsets[-1]

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in self.images)

    @cached_property
    def block_hashes(self) -> tuple[bytes, ...]:
        """The hash of each full block, computed once for all of a request's choices."""
        hashes: list[bytes] = []
        self.extend_hashes(hashes, self.token_ids)
        return tuple(hashes)

    def extend_hashes(self, hashes: list[bytes], token_ids: Sequence[int]) -> None:
        """Appends the missing hashes of `token_ids`, which are this prompt and its answer."""
        for start in range(len(hashes) * BLOCK_SIZE, len(token_ids) - BLOCK_SIZE + 1, BLOCK_SIZE):
            stop = start + BLOCK_SIZE
            digest = hashlib.sha256(hashes[-1] if hashes else self._block_salt)
            digest.update(array("q", token_ids[start:stop]))
            # All images have the same token ids, so the hash covers the tiles as well.
            tiles = list(self.tiles_between(start, stop))
            for tile in tiles:
                digest.update(tile.key)
            # The same frames at another rate have other positions. Text's follow from theirs.
            if tiles:
                for axis in self.positions_between(start, stop):
                    digest.update(array("q", axis))
            hashes.append(digest.digest())

    def followed_by(self, token_ids: tuple[int, ...]) -> "Prompt":
        """Returns the prompt with the start of an answer."""
        if not token_ids:
            return self
        longer = self.token_ids + token_ids
        positions = self.positions
        if positions is not None:
            positions = np.array(self.positions_between(0, len(longer)), np.int64)
        return replace(self, token_ids=longer, positions=positions)

    def count_tiles_before(self, index: int) -> int:
        """Counts the tiles that end before token `index`."""
        return bisect_left(self.tiles, index, key=lambda tile: tile.mm_positions[-1])

    def tiles_between(self, start: int, stop: int) -> Iterator[PlacedTile]:
        """Yields the tiles that overlap tokens `start` to `stop - 1`."""
        if start < min(stop, len(self.token_ids)):
            for i in range(self.count_tiles_before(start), len(self.tiles)):
                if self.tiles[i].mm_positions[0] >= stop:
                    return
                yield self.tiles[i]

    def positions_between(self, start: int, stop: int) -> list[list[int]]:
        """Returns RoPE positions, [axes][tokens], for a range that may pass the prompt's end."""
        shift = self.position_shift
        beyond = range(max(start, len(self.token_ids)) + shift, stop + shift)
        return [[*axis, *beyond] for axis in self._positions[:, start:stop].tolist()]

    @property
    def _block_salt(self) -> bytes:
        return self.salt + self.lora.key if self.lora else self.salt

    @cached_property
    def _positions(self) -> Indices:
        return self._find_positions()

    def _find_positions(self) -> Indices:
        if self.positions is not None:
            return self.positions
        grids = [
            (image.positions, mm_positions)
            for image, mm_positions in zip(self.images, self.mm_positions, strict=True)
            if image.positions is not None
        ]
        # The text after an image continues from the image's largest position.
        jumps = np.zeros(len(self.token_ids) + 1, np.int64)
        for grid, mm_positions in grids:
            jumps[mm_positions[-1] + 1] = grid.max() + 1 - len(mm_positions)
        as_text = np.arange(len(self.token_ids)) + np.cumsum(jumps[:-1])
        num_axes = len(grids[0][0]) if grids else 1
        positions = np.tile(as_text, (num_axes, 1))
        for grid, mm_positions in grids:
            positions[:, mm_positions] = as_text[mm_positions[0]] + grid
        return positions
