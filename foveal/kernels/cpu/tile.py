"""The innermost loop of every matrix product: a few rows by 64 outputs, summed in registers.

A weight is stored in panels of sixteen outputs. A panel is a run of vectors, and each lane of one
is a 32-bit word of that output's row: one float32, two 16-bit numbers, or four or eight codes. The
rows' type chooses the arithmetic: float32, pairs of bfloat16, or fours of int8.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from foveal.kernels.cpu import compression, formats
from foveal.kernels.cpu.formats import BYTE, FLOATS, INT, INTS, LANES, SHORT, broadcast, format_of
from foveal.kernels.cpu.simd import address, emit_prefetch, vector
from foveal.kernels.cpu.target import has

PANELS = 4  # in a tile
WIDTH = PANELS * LANES
HEIGHT = 6  # of the tile that a large product is cut into
MAX_SUMS = 24 if has("avx512f") else 6  # vectors that the registers hold, beside the operands
_SUMS_LOST_TO_EXPANDING = 3 if has("avx512f") else 1  # for each compressed panel, as measured

_INPUTS_PER_WORD = {"float32": 1, "bfloat16": 2, "float16": 2, "fp8": 4, "int8": 4}
_INDEX = ir.IntType(64)

_PREFETCHED_VECTORS = 24
_PREFETCHED_SCALE_BYTES = 256


class Rows(NamedTuple):
    """The left of a product. Only rows of int8 have scales and sums."""

    values: Any  # [rows, inputs]
    scales: Any  # [rows, groups]
    sums: Any  # [rows, groups] of the rounded values, for the weight's zeros


class Panels(NamedTuple):
    """The right of a product: panels `first`, `first + gap` and so on of a weight."""

    words: Any  # [panels, words, 64 bytes]
    scales: Any  # [panels, groups, 16], unless the weight is dense
    zeros: Any  # [panels, groups, 16], in the integer formats
    high_bytes: Any  # that `compression.expand` reads, if the weight is compressed
    group_size: int
    first: int
    gap: int
    origin: int  # the input that the first word begins with


def _per_word(name: str) -> int:
    return _INPUTS_PER_WORD.get(name, 8)


class _Fields:
    """Reads a NamedTuple's fields while code is emitted."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self.types = dict(zip(kind.fields, kind.types, strict=True))
        self.values = dict(zip(kind.fields, cgutils.unpack_tuple(builder, value), strict=True))

    def row(self, name: str, index: Any) -> Any:
        """Returns the address of an array's row or panel."""
        builder = self._builder
        array = self._context.make_array(self.types[name])(
            self._context, builder, self.values[name]
        )
        stride = builder.extract_value(array.strides, 0)
        return builder.gep(
            builder.bitcast(array.data, cgutils.voidptr_t), [builder.mul(index, stride)]
        )

    def spread(self, name: str, row: Any, column: Any) -> Any:
        """Returns one float32 of a matrix in every lane."""
        at = _element(self._builder, self.row(name, row), column, 4)
        return broadcast(self._builder, formats.read_as(self._builder, at, FLOATS.element))


def _element(builder: Any, start: Any, index: Any, size: int) -> Any:
    return builder.gep(start, [builder.mul(index, _INDEX(size))])


class _WeightReader:
    """Emits the loops over a weight's groups and words, and turns each word into operands."""

    def __init__(self, builder: Any, weight: _Fields, panels: range) -> None:
        self._builder, self._weight = builder, weight
        self.format, own = format_of(weight.types["words"]), weight.values
        self._panels = [
            builder.add(own["first"], builder.mul(own["gap"], _INDEX(p))) for p in panels
        ]
        self.scales: list[Any] = []
        self.zeros: list[Any] = []

    @contextmanager
    def groups(self, start: Any, stop: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Yields a group's index, start and stop, having read its scales and zeros."""
        builder, size = self._builder, self._weight.values["group_size"]
        if self.format in ("float32", "bfloat16", "compressed", "float16"):
            yield None, start, stop
            return
        first = builder.udiv(start, size)
        with cgutils.for_range_slice(builder, start, stop, size) as (low, count):
            group, high = builder.add(first, count), builder.add(low, size)
            unit = FLOATS(formats.unit_of(self.format))
            self.scales = [builder.fmul(scale, unit) for scale in self._read("scales", group)]
            self.zeros = self._read("zeros", group) if self.format.startswith("int") else []
            yield group, low, builder.select(builder.icmp_signed("<", high, stop), high, stop)

    @contextmanager
    def words(self, start: Any, stop: Any, height: int) -> Iterator[tuple[Any, list[Any]]]:
        """Yields a word's index in the whole row, and its address in each panel.

        A tile of a large product, which is known by its `height`, finds them in the cache.
        """
        builder, step = self._builder, _INDEX(_per_word(self.format))
        low, high, origin = (
            builder.udiv(x, step) for x in (start, stop, self._weight.values["origin"])
        )
        panels = [self._weight.row("words", panel) for panel in self._panels]
        num_vectors = compression.NUM_VECTORS if self.format == "compressed" else 1
        with cgutils.for_range(builder, high, low) as loop:
            index = builder.sub(loop.index, origin)
            at = [_element(builder, panel, index, 4 * LANES * num_vectors) for panel in panels]
            for one, i in product(at if height != HEIGHT else (), range(num_vectors)):
                ahead = _element(builder, one, _INDEX(_PREFETCHED_VECTORS + i), 4 * LANES)
                emit_prefetch(builder, ahead, is_read_once=height <= 3)
            yield loop.index, at

    def operands(self, at: Any, panel: int, arithmetic: str) -> list[Any]:
        """Returns the vectors that a panel holds at an address, each for one word of the rows."""
        builder = self._builder
        if self.format != "compressed":
            words = formats.read_as(builder, at, INTS)
            return self._convert(words, self.format, panel, arithmetic)
        pairs = compression.expand(builder, at, self._weight.row("high_bytes", _INDEX(0)))
        return [v for own in pairs for v in self._convert(own, "bfloat16", panel, arithmetic)]

    def _convert(self, words: Any, name: str, panel: int, arithmetic: str) -> list[Any]:
        builder = self._builder
        if arithmetic == name:
            return [words]
        if arithmetic == "int8":  # the rows' inputs are in the same order: even ones, then odd
            return [builder.and_(builder.lshr(words, INTS(s)), INTS(0x0F0F0F0F)) for s in (0, 4)]
        values = formats.unpack(builder, words, name)
        if self.scales:
            scale, offset = self.scales[panel], FLOATS(-0.0)
            if self.zeros:
                offset = builder.fneg(builder.fmul(self.zeros[panel], scale))
            values = [_multiply_add(builder, value, scale, offset) for value in values]
        if arithmetic == "float32":
            return [builder.bitcast(value, INTS) for value in values]
        return [formats.pair_up(builder, *values[i : i + 2]) for i in range(0, len(values), 2)]

    def _read(self, name: str, group: Any) -> list[Any]:
        builder, kind = self._builder, self._weight.types[name]
        size = LANES * kind.dtype.bitwidth // 8
        at = [_element(builder, self._weight.row(name, p), group, size) for p in self._panels]
        for one in at if self.format.startswith("int") else ():  # the others wait for arithmetic
            emit_prefetch(builder, builder.gep(one, [_INDEX(_PREFETCHED_SCALE_BYTES)]))
        return [formats.read(builder, one, format_of(kind)) for one in at]


def _multiply_add(builder: Any, first: Any, second: Any, third: Any) -> Any:
    return formats.call(builder, f"fmuladd.v{LANES}f32", FLOATS, first, second, third)


def _accumulate(builder: Any, arithmetic: str, sums: Any, operand: Any, word: Any) -> Any:
    """Adds the products of the numbers in each lane's words."""
    if arithmetic == "float32":
        operand, word = (builder.bitcast(v, FLOATS) for v in (operand, word))
        return _multiply_add(builder, operand, word, sums)
    if arithmetic == "bfloat16":
        return formats.call(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, sums, operand, word)
    if has("avx512vnni"):
        return formats.call(builder, "x86.avx512.vpdpbusd.512", INTS, sums, operand, word)
    if has("avx512bw"):
        return _add_bytes(builder, sums, operand, word)
    if has("avx2"):
        halves = [
            _add_bytes(builder, *(formats.pick(builder, lanes, v) for v in (sums, operand, word)))
            for lanes in (range(LANES // 2), range(LANES // 2, LANES))
        ]
        return formats.pick(builder, range(LANES), *halves)
    for shift in (0, 8, 16, 24):
        code = builder.lshr(builder.shl(operand, INTS(shift)), INTS(24))
        value = builder.ashr(builder.shl(word, INTS(shift)), INTS(24))
        sums = builder.add(sums, builder.mul(code, value))
    return sums


def _add_bytes(builder: Any, sums: Any, codes: Any, values: Any) -> Any:
    """Does the 8-bit product on a whole vector or half of one, without AVX-512's VNNI."""
    count = sums.type.count
    if count == LANES:
        multiply_pairs, add_pairs = "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"
    elif has("avxvnni"):
        return formats.call(builder, "x86.avx512.vpdpbusd.256", sums.type, sums, codes, values)
    else:
        multiply_pairs, add_pairs = "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"
    shorts, octets = ir.VectorType(SHORT, 2 * count), ir.VectorType(BYTE, 4 * count)
    factors = (builder.bitcast(v, octets) for v in (codes, values))
    pairs = formats.call(builder, multiply_pairs, shorts, *factors)
    return builder.add(sums, formats.call(builder, add_pairs, sums.type, pairs, shorts(1)))


def largest_rounded_input(weight_format: str) -> int:
    """Returns 63 where two products with 8-bit codes would saturate AVX2's 16-bit sums."""
    saturates = has("avx2") and not (has("avx512vnni") or has("avxvnni"))
    return 63 if saturates and weight_format == "int8" else 127


@intrinsic(prefer_literal=True)
def multiply(
    _: Any, height: Any, totals: Any, adds: Any, x: Any, rows: Any, weight: Any, inputs: Any
) -> Any:
    """Sets the first `height` rows of `totals` [rows, 64] to a product, or adds it to them.

    `rows` and `inputs` are each a start and a stop, and rows past the stop repeat the last. Every
    output is summed in the same order at any height, so it does not depend on its batch.
    """
    if not isinstance(height, types.IntegerLiteral):
        return None
    count = height.literal_value
    is_compressed = format_of(weight.types[0]) == "compressed"
    per_panel = count + (_SUMS_LOST_TO_EXPANDING if is_compressed else 0)
    width = next(n for n in (4, 2, 1) if per_panel * n <= MAX_SUMS or n == 1)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left, right = (
            _Fields(context, builder, x, args[3]),
            _Fields(context, builder, weight, args[5]),
        )
        first, stop = cgutils.unpack_tuple(builder, args[4])
        wanted, last = (
            (builder.add(first, _INDEX(r)) for r in range(count)),
            builder.sub(stop, _INDEX(1)),
        )
        indices = [builder.select(builder.icmp_signed("<", r, last), r, last) for r in wanted]
        for panels in (range(p, p + width) for p in range(0, PANELS, width)):
            offsets = [[_INDEX(r * WIDTH + p * LANES) for p in panels] for r in range(count)]
            places = [
                [address(context, builder, totals, args[1], o) for o in row] for row in offsets
            ]
            reader = _WeightReader(builder, right, panels)
            span = cgutils.unpack_tuple(builder, args[6])
            _emit_pass(builder, left, indices, reader, span, places, args[2])

    span = types.UniTuple(types.intp, 2)
    return types.void(height, totals, types.boolean, x, span, weight, span), emit


def _emit_pass(
    builder: Any,
    x: _Fields,
    indices: list[Any],
    reader: _WeightReader,
    span: Any,
    places: list[list[Any]],
    adds: Any,
) -> None:
    """Emits the product of some rows with as many panels as the registers have room for."""
    kind = x.types["values"]
    arithmetic = "int8" if kind.dtype == types.int8 else format_of(kind)
    is_integer, starts = arithmetic == "int8", [x.row("values", index) for index in indices]
    cells = [(r, p) for r, row in enumerate(places) for p in range(len(row))]
    sums = {cell: cgutils.alloca_once(builder, INTS if is_integer else FLOATS) for cell in cells}

    def before(r: int, p: int) -> Any:
        return builder.select(adds, formats.read_as(builder, places[r][p], FLOATS), FLOATS(0))

    for r, p in cells:
        if is_integer:
            formats.write(builder, places[r][p], before(r, p))
        else:
            builder.store(before(r, p), sums[r, p])
    with reader.groups(*span) as (group, low, high):
        for cell in cells if is_integer else ():
            builder.store(INTS(0), sums[cell])
        with reader.words(low, high, len(indices)) as (index, addresses):
            operands = [reader.operands(at, p, arithmetic) for p, at in enumerate(addresses)]
            num_steps = len(operands[0])
            for step in range(num_steps):
                at = builder.add(builder.mul(index, _INDEX(num_steps)), _INDEX(step))
                for r, start in enumerate(starts):
                    word = formats.read_as(builder, _element(builder, start, at, 4), INT)
                    for p, own in enumerate(operands):
                        terms = builder.load(sums[r, p]), own[step], broadcast(builder, word)
                        builder.store(_accumulate(builder, arithmetic, *terms), sums[r, p])
        for r, p in cells if is_integer else ():
            scale, total = (x.spread(name, indices[r], group) for name in ("scales", "sums"))
            whole = builder.sitofp(builder.load(sums[r, p]), FLOATS)
            centred = _multiply_add(builder, builder.fneg(reader.zeros[p]), total, whole)
            so_far = formats.read_as(builder, places[r][p], FLOATS)
            scale = builder.fmul(scale, reader.scales[p])
            formats.write(builder, places[r][p], _multiply_add(builder, centred, scale, so_far))
    for r, p in () if is_integer else cells:
        formats.write(builder, places[r][p], builder.load(sums[r, p]))


@intrinsic
def widen(_: Any, block: Any, weight: Any, start: Any, stop: Any) -> Any:
    """Dequantises some inputs of four panels into `block`, once for all the rows that need them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = context.make_array(block)(context, builder, args[0])
        data, stride = (
            builder.bitcast(target.data, cgutils.voidptr_t),
            builder.extract_value(target.strides, 0),
        )
        reader = _WeightReader(builder, _Fields(context, builder, weight, args[1]), range(PANELS))
        first = builder.udiv(args[2], _INDEX(_per_word(reader.format)))
        with (
            reader.groups(*args[2:]) as (_, low, high),
            reader.words(low, high, 1) as (index, addresses),
        ):
            for p, own in enumerate(addresses):
                operands = reader.operands(own, p, format_of(block))
                panel = builder.gep(data, [builder.mul(stride, _INDEX(p))])
                at = _element(builder, panel, builder.sub(index, first), 4 * LANES * len(operands))
                for step, operand in enumerate(operands):
                    formats.write(builder, _element(builder, at, _INDEX(step), 4 * LANES), operand)

    return types.void(block, weight, types.intp, types.intp), emit


@intrinsic
def store_inputs(_: Any, block: Any, offset: Any, first: Any, second: Any) -> Any:
    """Writes two adjacent inputs' vectors into a panel of float32 or bfloat16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = address(context, builder, block, args[0], args[1])
        if format_of(block) == "bfloat16":
            formats.write(builder, at, formats.pair_up(builder, *args[2:]))
        else:
            formats.write(builder, at, formats.pick(builder, range(2 * LANES), *args[2:]))

    return types.void(block, types.intp, vector, vector), emit
