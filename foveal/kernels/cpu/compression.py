"""Stores bfloat16 weights in 12 bits with no loss, since decoding waits for their bytes.

A number's high byte is its sign and most of its exponent, and nearly all of a matrix's are among
sixteen values. So a block of 16 outputs by 8 inputs is three vectors: 4-bit codes for its high
bytes, and then its low bytes. A block that has any other high byte, about one in forty, escapes:
its codes are replaced by a marker and the index of its high bytes in an array of their own.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from torch import Tensor

from foveal.kernels.cpu import formats
from foveal.kernels.cpu.formats import BYTE, INT, INTS, LANES
from foveal.kernels.cpu.simd import Array, emit_prefetch, kernel, span
from foveal.kernels.cpu.target import has

NUM_INPUTS = 8  # of a block
NUM_VECTORS = 3  # of a block
BYTES_PER_WEIGHT = 1.55  # with the usual escapes

_VECTOR = 4 * LANES  # bytes
_BYTES = ir.VectorType(BYTE, _VECTOR)
_NUM_CODES = 16  # which is also the entry for a byte that has no code
_MARKER = -1  # in a block's first 32 bits, where the next 32 are the index
_SAMPLED_WEIGHTS = 2**18
_WEIGHTS_AT_ONCE = 2**24


def is_supported() -> bool:
    """Says whether the CPU can look a vector of bytes up in a table."""
    return has("avx2")


def compress(
    matrices: Sequence[Tensor], num_panels: int, run: Callable[..., None]
) -> tuple[Array, Array]:
    """Returns the blocks, as [matrices, panels, blocks, 192 bytes], and the high bytes.

    The first row of those is the table, repeated, and each other row is an escaped block's.
    """
    table = _choose_table(matrices)
    num_outputs, num_inputs = matrices[0].shape
    codes = np.full(256, _NUM_CODES, np.uint8)
    codes[table] = range(_NUM_CODES)
    num_blocks = -(-num_inputs // NUM_INPUTS)
    shape = (len(matrices), num_panels, num_blocks, NUM_VECTORS * _VECTOR)
    blocks = torch.empty(shape, dtype=torch.uint8).numpy()  # torch's memory starts at a cache line
    high_bytes = [np.tile(table, (1, 2 * _VECTOR // _NUM_CODES))]
    count = 1
    step = max(1, _WEIGHTS_AT_ONCE // (LANES * num_inputs))
    for matrix, panels in zip(matrices, blocks, strict=True):
        for first in range(0, num_panels, step):
            out = panels[first : first + step]
            rows = matrix[first * LANES : min((first + step) * LANES, num_outputs)].bfloat16()
            pairs = _as_pairs(rows, len(out) * LANES, num_blocks * NUM_INPUTS)
            run(_encode, pairs, codes, out.view(np.uint16), num_rows=len(pairs))
            high_bytes.append(_set_aside(pairs, out.view(np.int32), count))
            count += len(high_bytes[-1])
    joined = torch.cat(list(map(torch.from_numpy, high_bytes)))
    return blocks.view(np.int64), joined.numpy()


def _choose_table(matrices: Sequence[Tensor]) -> Array:
    """Returns the commonest high bytes of some rows from all over the matrices."""
    stride = max(1, len(matrices) * matrices[0].numel() // _SAMPLED_WEIGHTS)
    sample = torch.cat([matrix[::stride].bfloat16().flatten() for matrix in matrices])
    counts = np.bincount(sample.view(torch.uint8).numpy()[1::2], minlength=256)
    return np.argsort(-counts, kind="stable")[:_NUM_CODES].astype(np.uint8)


def _as_pairs(rows: Tensor, height: int, width: int) -> Array:
    """Pads bfloat16 rows to [height, width], and views each pair of inputs as one word."""
    if rows.shape != (height, width) or rows.storage_offset() % 2:
        rows = F.pad(rows, (0, width - rows.shape[1], 0, height - len(rows))).clone()
    return rows.contiguous().view(torch.uint32).numpy()


@kernel()
def _encode(pairs: Array, codes: Array, out: Array, task_id: int, num_tasks: int) -> None:
    """Writes each pair of inputs' two low bytes and two codes, or marks its block as escaped."""
    for panel in range(*span(len(out), task_id, num_tasks)):
        for block in range(out.shape[1]):
            seen = np.int64(0)
            for lane in range(LANES):
                row = panel * LANES + lane
                for i in range(2):
                    at = lane // 4 * 8 + i * 4 + lane % 4  # where `_interleave` takes it from
                    both = np.int64(0)
                    for half in range(2):
                        pair = np.int64(pairs[row, 4 * block + 2 * half + i])
                        out[panel, block, 32 + 32 * half + at] = pair & 0xFF | pair >> 8 & 0xFF00
                        two = np.int64(codes[pair >> 8 & 0xFF]) | np.int64(codes[pair >> 24]) << 8
                        seen |= two
                        both |= two << 4 * half
                    out[panel, block, at] = both
            if seen & _NUM_CODES * 0x101:
                out[panel, block, 0] = out[panel, block, 1] = _MARKER


def _set_aside(pairs: Array, blocks: Array, first_index: int) -> Array:
    """Numbers the escaped blocks, and returns their high bytes in the order of their codes.

    Codes that happen to spell the marker escape too.
    """
    panels, columns = np.nonzero(blocks[..., 0] == _MARKER)
    blocks[panels, columns, 1] = np.arange(len(panels)) + first_index
    numbers = pairs.view(np.uint8).reshape(len(blocks), LANES, -1, NUM_INPUTS, 2)
    chosen = numbers[panels, :, columns, :, 1].reshape(-1, 4, 4, 2, 2, 2)
    return chosen.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 2 * _VECTOR)


def expand(builder: ir.IRBuilder, block: ir.Value, high_bytes: ir.Value) -> list[ir.Value]:
    """Emits the reading of a block, and returns its four vectors of bfloat16 pairs."""

    def at(start: ir.Value, offset: int) -> ir.Value:
        return builder.gep(start, [INT(offset)])

    def read_vector(start: ir.Value, index: int) -> ir.Value:
        return formats.read_as(builder, at(start, index * _VECTOR), _BYTES)

    codes = read_vector(block, 0)
    lows = [read_vector(block, 1), read_vector(block, 2)]
    table = formats.read_as(builder, high_bytes, _BYTES)
    words = builder.bitcast(codes, INTS)
    from_table = []
    for shift in (0, 4):
        nibbles = builder.and_(builder.lshr(words, INTS(shift)), INTS(0x0F0F0F0F))
        from_table.append(_look_up(builder, table, builder.bitcast(nibbles, _BYTES)))

    table_branch = builder.block
    has_escaped = builder.icmp_signed("==", formats.read_as(builder, block, INT), INT(_MARKER))
    with builder.if_then(has_escaped, likely=False):
        index = builder.zext(formats.read_as(builder, at(block, 4), INT), ir.IntType(64))
        row = builder.gep(high_bytes, [builder.mul(index, index.type(2 * _VECTOR))])
        from_escape = [read_vector(row, 0), read_vector(row, 1)]
        for i in (2, 3):  # the panel's next escape
            emit_prefetch(builder, at(row, i * _VECTOR))
        escape_branch = builder.block
    highs = [builder.phi(_BYTES) for _ in lows]
    for high, looked_up, stored in zip(highs, from_table, from_escape, strict=True):
        high.add_incoming(looked_up, table_branch)
        high.add_incoming(stored, escape_branch)
    return _interleave(builder, lows[0], highs[0]) + _interleave(builder, lows[1], highs[1])


def _look_up(builder: ir.IRBuilder, table: ir.Value, codes: ir.Value) -> ir.Value:
    """Replaces each byte of `codes` by its entry in a table of sixteen."""
    if has("avx512bw"):
        return formats.call(builder, "x86.avx512.pshuf.b.512", _BYTES, table, codes)
    table = formats.pick(builder, range(_VECTOR // 2), table)
    size = _VECTOR // 2
    halves = (formats.pick(builder, range(i, i + size), codes) for i in (0, size))
    found = (formats.call(builder, "x86.avx2.pshuf.b", table.type, table, half) for half in halves)
    return formats.pick(builder, range(_VECTOR), *found)


def _interleave(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> list[ir.Value]:
    """Joins the first eight of every sixteen bytes, and then the others, as one instruction can."""
    orders = (
        [i + side for i in range(_VECTOR) if i // 8 % 2 == half for side in (0, _VECTOR)]
        for half in (0, 1)
    )
    return [builder.bitcast(formats.pick(builder, order, low, high), INTS) for order in orders]
