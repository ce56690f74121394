"""Chooses the kernels' block sizes, so that they fit a GPU's registers and shared memory."""

from dataclasses import dataclass

import torch
from triton import next_power_of_2

Options = dict[str, int]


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


def _matmul_options(rows: int, columns: int, depth: int, num_warps: int) -> Options:
    return {
        "ROWS": rows,
        "COLUMNS": columns,
        "DEPTH": depth,
        "num_warps": num_warps,
        "num_stages": 3,
    }


class Tiling:
    """The launch options of the kernels that multiply blocks.

    Triton uses no tensor cores for exact float32, or on a T4. A product then takes several times
    the registers, so its blocks are smaller. That also fits a T4's 64 KiB of shared memory.
    """

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.has_tensor_cores = gpu.capability >= (8, 0) and dtype != torch.float32
        self.delta_columns = 32 if self.has_tensor_cores else 16  # of a state, for one program
        self._enough_programs = 4 * gpu.num_multiprocessors

    def count_splits(self, num_programs: int, most: int) -> int:
        """Returns how many parts each program's keys need, for the GPU to be kept busy."""
        return min(most, -(-self._enough_programs // num_programs))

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

    def delta_chunks(self) -> Options:
        """Returns the options of the delta rule's prefill, whose chunks have 2**LEVELS tokens."""
        return {"LEVELS": 5 if self.has_tensor_cores else 4, "num_warps": 8, "num_stages": 1}

    def matmul(self, rows_per_expert: float, is_packed: bool) -> Options:
        """Returns a product's options. A few rows want long reads, and many want square blocks."""
        if not self.has_tensor_cores:
            return _matmul_options(rows=16, columns=64, depth=32, num_warps=4)
        if not is_packed:
            if rows_per_expert <= 16:
                return _matmul_options(rows=16, columns=64, depth=128, num_warps=4)
            return _matmul_options(rows=64, columns=128, depth=64, num_warps=4)
        if rows_per_expert <= 16:
            return _matmul_options(rows=16, columns=32, depth=256, num_warps=4)
        if rows_per_expert <= 64:
            return _matmul_options(rows=64, columns=128, depth=64, num_warps=8)
        return _matmul_options(rows=128, columns=128, depth=64, num_warps=8)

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
