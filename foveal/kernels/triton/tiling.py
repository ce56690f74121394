"""Chooses the kernels' block sizes, so that they fit a GPU's registers and shared memory."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

Options = dict[str, int]

_MAX_SPARE_PARTS = 128
_MAX_SPLITS = 16
_MIN_BLOCKS_IN_A_SPLIT = 2
_GOOD_FILL = 0.9


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    num_multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":  # Triton's interpreter
            return cls((8, 0), 4)
        properties = torch.cuda.get_device_properties(device)
        return cls((properties.major, properties.minor), properties.multi_processor_count)


def padded(dim: int) -> int:
    """Returns the size of a block that holds `dim` values and can be multiplied."""
    return int(max(16, next_power_of_2(dim)))


class ProductTile(NamedTuple):
    """The part of a product's result that one program computes."""

    rows: int
    columns: int
    num_warps: int
    per_multiprocessor: int  # programs that keep one busy

    @property
    def options(self) -> Options:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns}
        return sizes | {"num_warps": self.num_warps, "num_stages": 3}


_TILES = (
    ProductTile(rows=16, columns=64, num_warps=4, per_multiprocessor=4),
    ProductTile(rows=32, columns=64, num_warps=4, per_multiprocessor=4),
    ProductTile(rows=64, columns=128, num_warps=8, per_multiprocessor=2),
    ProductTile(rows=128, columns=128, num_warps=8, per_multiprocessor=1),
)
_TILES_WITHOUT_TENSOR_CORES = (ProductTile(rows=16, columns=32, num_warps=4, per_multiprocessor=4),)


class Tiling:
    """The launch options of the kernels that multiply blocks.

    Triton uses no tensor cores for exact float32, or on a T4. A product then takes several times
    the registers, so its blocks are smaller. That also fits a T4's 64 KiB of shared memory.
    """

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.has_tensor_cores = gpu.capability >= (8, 0) and dtype != torch.float32
        self.delta_columns = 32 if self.has_tensor_cores else 16  # of a state, for one program
        self.has_fp8 = gpu.capability >= (8, 9)
        self.block_depth = 128 if self.has_tensor_cores else 64  # inputs in a step of a product
        self.lora_columns = 256 if self.has_tensor_cores else 64  # of B, for one program
        self.product_tiles = _TILES if self.has_tensor_cores else _TILES_WITHOUT_TENSOR_CORES
        self.max_packed_rows = 2 * self.product_tiles[-1].rows  # more go to cuBLAS
        self._num_multiprocessors = gpu.num_multiprocessors

    def for_loads(self, values: Tensor) -> Tensor:
        """Returns fp8, or its bytes, in the type that this GPU's kernels load it as."""
        if values.itemsize > 1:
            return values
        return values.view(torch.float8_e4m3fn if self.has_fp8 else torch.uint8)

    def pad_depth(self, depth: int) -> int:
        return int(cdiv(depth, self.block_depth)) * self.block_depth

    def choose_product_tile(self, rows_per_expert: float) -> ProductTile:
        fitting = (tile for tile in self.product_tiles if rows_per_expert <= tile.rows)
        return next(fitting, self.product_tiles[-1])

    def count_product_splits(self, tile: ProductTile, num_outputs: int, depth: int) -> int:
        """Returns how many parts a product's inputs need, for every multiprocessor to have work.

        Programs run in waves, and the last is seldom full. Each split costs a pass over the result,
        so it takes the fewest that fill their waves well.
        """
        wave = tile.per_multiprocessor * self._num_multiprocessors
        num_tiles = -(-num_outputs // tile.columns)
        most = min(_MAX_SPLITS, depth // self.block_depth // _MIN_BLOCKS_IN_A_SPLIT)

        def fill(num_splits: int) -> float:
            num_waves = num_tiles * num_splits / wave
            return min(_GOOD_FILL, num_waves / ceil(num_waves))

        return max(range(1, most + 1), key=fill, default=1)

    def count_spare_parts(self, num_kv_heads: int) -> int:
        """Returns how many parts a decode step's keys may have, beyond one for each sequence."""
        return min(_MAX_SPARE_PARTS, -(-4 * self._num_multiprocessors // num_kv_heads))

    def decode_attention(self, head_dim: int, group: int) -> Options:
        return self._attention(head_dim) | {"ROWS": padded(group)}

    def prefill_attention(
        self, head_dim: int, max_rows: int = 128, is_fp8: bool = False
    ) -> Options:
        size = 16384 if self.has_tensor_cores else 2048
        rows = max(16, min(max_rows, size // padded(head_dim)))
        is_narrow = self.has_tensor_cores and rows * padded(head_dim) < size
        options = self._attention(head_dim) | {"ROWS": rows, "num_warps": 4 if is_narrow else 8}
        if is_fp8:  # keys and values are widened in registers
            options["KEYS"] = max(16, options["KEYS"] // 4)
        return options

    def encoder_attention(self, head_dim: int, max_rows: int) -> Options:
        """Cuts a head such as 72 or 80 into 64 and a tail of 16, which saves padding it to 128."""
        front = padded(head_dim + 1) // 2
        tail = padded(head_dim - front)
        if front < 16 or front == head_dim or tail == front:
            front = padded(head_dim)
            tail = 0
        options = self.prefill_attention(padded(head_dim) if tail else head_dim, max_rows)
        return options | {"DIM": head_dim, "PADDED_DIM": front, "TAIL": tail}

    def delta_chunks(self) -> Options:
        """Returns the options of the delta rule's prefill, whose chunks have 2**LEVELS tokens."""
        return {"LEVELS": 5 if self.has_tensor_cores else 4, "num_warps": 8, "num_stages": 1}

    def _attention(self, head_dim: int) -> Options:
        size = 8192 if self.has_tensor_cores else 1024
        if head_dim % 16:  # its masks take registers too
            size //= 2
        return {
            "DIM": head_dim,
            "PADDED_DIM": padded(head_dim),
            "KEYS": max(16, min(64, size // padded(head_dim))),
            "num_stages": 2,
            "num_warps": 4 if self.has_tensor_cores else 8,
        }
