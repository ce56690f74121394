"""The innermost loop of every matrix product: a few rows by 64 outputs, summed in registers.

A weight is stored in panels of sixteen outputs. A panel is a run of vectors, and each lane of one
is a 32-bit word of that output's row: one float32, two 16-bit numbers, or four or eight codes. The
rows' type chooses the arithmetic: float32, pairs of bfloat16, or fours of int8.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from foveal.kernels.cpu import compression, formats
from foveal.kernels.cpu.formats import (
    BYTE,
    BYTE_POINTER,
    FLOATS,
    INT,
    INTS,
    LANES,
    SHORT,
    broadcast,
    format_of,
    multiply_add,
)
from foveal.kernels.cpu.numba_internals import (
    Context,
    Signature,
    TypingContext,
    alloca_once,
    array_fields,
    for_range,
    for_range_slice,
    unpack_tuple,
)
from foveal.kernels.cpu.simd import Array, Intrinsic, address, emit_prefetch, helper, vector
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

    values: Array  # [rows, inputs]
    scales: Array  # [rows, groups]
    sums: Array  # [rows, groups] of the rounded values, for the weight's zeros


class Panels(NamedTuple):
    """The right of a product: panels `first`, `first + gap` and so on of a weight."""

    words: Array  # [panels, words, 64 bytes]
    scales: Array  # [panels, groups, 16], unless the weight is dense
    zeros: Array  # [panels, groups, 16], in the integer formats
    high_bytes: Array  # that `compression.expand` reads, if the weight is compressed
    group_size: int
    first: int
    gap: int
    origin: int  # the input that the first word begins with


@helper
def dense_panels(words: Array, origin: int) -> Panels:
    """Returns four adjacent panels of float32 or bfloat16, which begin at the input `origin`."""
    unused = words
    return Panels(
        words=words,
        scales=unused,
        zeros=unused,
        high_bytes=unused,
        group_size=0,
        first=0,
        gap=1,
        origin=origin,
    )


def _per_word(name: str) -> int:
    return _INPUTS_PER_WORD.get(name, 8)


class _Fields:
    """Reads a NamedTuple's fields while code is emitted."""

    def __init__(
        self, context: Context, builder: ir.IRBuilder, kind: types.Type, value: ir.Value
    ) -> None:
        self._context = context
        self._builder = builder
        self.types = dict(zip(kind.fields, kind.types, strict=True))
        self.values = dict(zip(kind.fields, unpack_tuple(builder, value), strict=True))

    def row(self, name: str, index: ir.Value) -> ir.Value:
        """Returns the address of an array's row or panel."""
        builder = self._builder
        array = array_fields(self._context, builder, self.types[name], self.values[name])
        stride = builder.extract_value(array.strides, 0)
        data = builder.bitcast(array.data, BYTE_POINTER)
        return builder.gep(data, [builder.mul(index, stride)])

    def spread(self, name: str, row: ir.Value, column: ir.Value) -> ir.Value:
        """Returns one float32 of a matrix in every lane."""
        at = _element(self._builder, self.row(name, row), column, 4)
        return broadcast(self._builder, formats.read_as(self._builder, at, FLOATS.element))


def _element(builder: ir.IRBuilder, start: ir.Value, index: ir.Value, size: int) -> ir.Value:
    """Returns the address of an element of `size` bytes."""
    return builder.gep(start, [builder.mul(index, _INDEX(size))])


class _WeightReader:
    """Emits the loops over a weight's groups and words, and turns each word into operands."""

    def __init__(self, builder: ir.IRBuilder, weight: _Fields, panels: range) -> None:
        self._builder = builder
        self._weight = weight
        self.format = format_of(weight.types["words"])
        first = weight.values["first"]
        gap = weight.values["gap"]
        self._panels = [builder.add(first, builder.mul(gap, _INDEX(p))) for p in panels]
        self.scales: list[ir.Value] = []
        self.zeros: list[ir.Value] = []

    @contextmanager
    def groups(
        self, start: ir.Value, stop: ir.Value
    ) -> Iterator[tuple[ir.Value, ir.Value, ir.Value]]:
        """Yields a group's index, start and stop, having read its scales and zeros."""
        builder = self._builder
        size = self._weight.values["group_size"]
        if self.format in ("float32", "bfloat16", "compressed", "float16"):
            yield None, start, stop
            return
        first = builder.udiv(start, size)
        with for_range_slice(builder, start, stop, size) as (low, count):
            group = builder.add(first, count)
            high = builder.add(low, size)
            unit = FLOATS(formats.unit_of(self.format))
            self.scales = [builder.fmul(scale, unit) for scale in self._read("scales", group)]
            self.zeros = self._read("zeros", group) if self.format.startswith("int") else []
            yield group, low, builder.select(builder.icmp_signed("<", high, stop), high, stop)

    @contextmanager
    def words(
        self, start: ir.Value, stop: ir.Value, height: int
    ) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        """Yields a word's index in the whole row, and its address in each panel.

        A tile of a large product, which is known by its `height`, finds them in the cache.
        """
        builder = self._builder
        step = _INDEX(_per_word(self.format))
        low = builder.udiv(start, step)
        high = builder.udiv(stop, step)
        origin = builder.udiv(self._weight.values["origin"], step)
        panels = [self._weight.row("words", panel) for panel in self._panels]
        num_vectors = compression.NUM_VECTORS if self.format == "compressed" else 1
        with for_range(builder, high, low) as loop:
            index = builder.sub(loop.index, origin)
            at = [_element(builder, panel, index, 4 * LANES * num_vectors) for panel in panels]
            if height != HEIGHT:
                for word, i in product(at, range(num_vectors)):
                    ahead = _element(builder, word, _INDEX(_PREFETCHED_VECTORS + i), 4 * LANES)
                    emit_prefetch(builder, ahead, is_read_once=height <= 2)
            yield loop.index, at

    def operands(self, at: ir.Value, panel: int, arithmetic: str) -> list[ir.Value]:
        """Returns the vectors that a panel holds at an address, each for one word of the rows."""
        builder = self._builder
        if self.format != "compressed":
            words = formats.read_as(builder, at, INTS)
            return self._convert(words, self.format, panel, arithmetic)
        pairs = compression.expand(builder, at, self._weight.row("high_bytes", _INDEX(0)))
        return [v for pair in pairs for v in self._convert(pair, "bfloat16", panel, arithmetic)]

    def _convert(self, words: ir.Value, name: str, panel: int, arithmetic: str) -> list[ir.Value]:
        """Turns a vector of words in the format `name` into the arithmetic's operands."""
        builder = self._builder
        if arithmetic == name:
            return [words]
        if arithmetic == "int8":  # the rows' inputs are in the same order: even ones, then odd
            return [builder.and_(builder.lshr(words, INTS(s)), INTS(0x0F0F0F0F)) for s in (0, 4)]
        values = formats.unpack(builder, words, name)
        if self.scales:
            scale = self.scales[panel]
            offset = FLOATS(-0.0)
            if self.zeros:
                offset = builder.fneg(builder.fmul(self.zeros[panel], scale))
            values = [multiply_add(builder, value, scale, offset) for value in values]
        if arithmetic == "float32":
            return [builder.bitcast(value, INTS) for value in values]
        return [
            formats.pair_up(builder, values[i], values[i + 1]) for i in range(0, len(values), 2)
        ]

    def _read(self, name: str, group: ir.Value) -> list[ir.Value]:
        """Returns a group's scales or zeros: a vector for each panel."""
        builder = self._builder
        kind = self._weight.types[name]
        size = LANES * kind.dtype.bitwidth // 8
        at = [_element(builder, self._weight.row(name, p), group, size) for p in self._panels]
        if self.format.startswith("int"):  # the others wait for arithmetic
            for place in at:
                emit_prefetch(builder, builder.gep(place, [_INDEX(_PREFETCHED_SCALE_BYTES)]))
        return [formats.read(builder, place, format_of(kind)) for place in at]


def _accumulate(
    builder: ir.IRBuilder, arithmetic: str, sums: ir.Value, operand: ir.Value, word: ir.Value
) -> ir.Value:
    """Adds the products of the numbers in each lane's words."""
    if arithmetic == "float32":
        operand = builder.bitcast(operand, FLOATS)
        word = builder.bitcast(word, FLOATS)
        return multiply_add(builder, operand, word, sums)
    if arithmetic == "bfloat16":
        return _add_pairs(builder, sums, operand, word)
    if has("avx512vnni"):
        return formats.call(builder, "x86.avx512.vpdpbusd.512", INTS, sums, operand, word)
    if has("avx512bw"):
        return _add_bytes(builder, sums, operand, word)
    if has("avx2"):
        halves = []
        for lanes in (range(LANES // 2), range(LANES // 2, LANES)):
            half_sums = formats.pick(builder, lanes, sums)
            codes = formats.pick(builder, lanes, operand)
            values = formats.pick(builder, lanes, word)
            halves.append(_add_bytes(builder, half_sums, codes, values))
        return formats.pick(builder, range(LANES), *halves)
    for shift in (0, 8, 16, 24):
        code = builder.lshr(builder.shl(operand, INTS(shift)), INTS(24))
        value = builder.ashr(builder.shl(word, INTS(shift)), INTS(24))
        sums = builder.add(sums, builder.mul(code, value))
    return sums


def _add_pairs(
    builder: ir.IRBuilder, sums: ir.Value, operand: ir.Value, word: ir.Value
) -> ir.Value:
    """Adds the products of each lane's two bfloat16, in one instruction where the CPU has it."""
    if has("avx512bf16"):
        return formats.call(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, sums, operand, word)
    weights = formats.unpack(builder, operand, "bfloat16")
    values = formats.unpack(builder, word, "bfloat16")
    for weight, value in zip(weights, values, strict=True):
        sums = multiply_add(builder, weight, value, sums)
    return sums


def _add_bytes(
    builder: ir.IRBuilder, sums: ir.Value, codes: ir.Value, values: ir.Value
) -> ir.Value:
    """Does the 8-bit product on a whole vector or half of one, without AVX-512's VNNI."""
    count = sums.type.count
    if count == LANES:
        multiply_pairs = "x86.avx512.pmaddubs.w.512"
        add_pairs = "x86.avx512.pmaddw.d.512"
    elif has("avxvnni"):
        return formats.call(builder, "x86.avx512.vpdpbusd.256", sums.type, sums, codes, values)
    else:
        multiply_pairs = "x86.avx2.pmadd.ub.sw"
        add_pairs = "x86.avx2.pmadd.wd"
    shorts = ir.VectorType(SHORT, 2 * count)
    octets = ir.VectorType(BYTE, 4 * count)
    codes = builder.bitcast(codes, octets)
    values = builder.bitcast(values, octets)
    pairs = formats.call(builder, multiply_pairs, shorts, codes, values)
    return builder.add(sums, formats.call(builder, add_pairs, sums.type, pairs, shorts(1)))


def largest_rounded_input(weight_format: str) -> int:
    """Returns the largest value of a row that is rounded to int8.

    It is 63 where two products with 8-bit codes would saturate AVX2's 16-bit sums.
    """
    saturates = has("avx2") and not (has("avx512vnni") or has("avxvnni"))
    return 63 if saturates and weight_format == "int8" else 127


@intrinsic(prefer_literal=True)
def multiply(
    _: TypingContext,
    height: types.Type,
    totals: types.Type,
    adds: types.Type,
    x: types.Type,
    rows: types.Type,
    weight: types.Type,
    inputs: types.Type,
) -> Intrinsic | None:
    """Sets the first `height` rows of `totals` [rows, 64] to a product, or adds it to them.

    `rows` and `inputs` are each a start and a stop, and rows past the stop repeat the last. Every
    output is summed in the same order at any height, so it does not depend on its batch.
    """
    if not isinstance(height, types.IntegerLiteral):
        return None
    num_rows = height.literal_value
    sums_per_panel = num_rows
    if format_of(weight.types[0]) == "compressed":
        sums_per_panel += _SUMS_LOST_TO_EXPANDING
    panels_per_pass = next((n for n in (4, 2) if sums_per_panel * n <= MAX_SUMS), 1)

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        _, totals_value, adds_value, x_value, rows_value, weight_value, inputs_value = args
        left = _Fields(context, builder, x, x_value)
        right = _Fields(context, builder, weight, weight_value)
        first, stop = unpack_tuple(builder, rows_value)
        last = builder.sub(stop, _INDEX(1))
        indices = []
        for r in range(num_rows):
            row = builder.add(first, _INDEX(r))
            indices.append(builder.select(builder.icmp_signed("<", row, last), row, last))

        def place(r: int, p: int) -> ir.Value:
            return address(context, builder, totals, totals_value, _INDEX(r * WIDTH + p * LANES))

        for first_panel in range(0, PANELS, panels_per_pass):
            panels = range(first_panel, first_panel + panels_per_pass)
            places = {
                (r, p): place(r, panel) for r in range(num_rows) for p, panel in enumerate(panels)
            }
            one_pass = _Pass(builder, left, indices, _WeightReader(builder, right, panels), places)
            start, stop = unpack_tuple(builder, inputs_value)
            one_pass.emit(start, stop, adds_value)

    span = types.UniTuple(types.intp, 2)
    return types.void(height, totals, types.boolean, x, span, weight, span), emit


class _Pass:
    """Emits the product of some rows with as many panels as the registers have room for.

    `places` has the address of the totals for each row and panel, and each has a sum in a register.
    """

    def __init__(
        self,
        builder: ir.IRBuilder,
        x: _Fields,
        indices: list[ir.Value],
        reader: _WeightReader,
        places: dict[tuple[int, int], ir.Value],
    ) -> None:
        self._builder = builder
        self._x = x
        self._indices = indices
        self._reader = reader
        self._places = places
        kind = x.types["values"]
        self._arithmetic = "int8" if kind.dtype == types.int8 else format_of(kind)
        self._rows = [x.row("values", index) for index in indices]
        sum_type = INTS if self._arithmetic == "int8" else FLOATS
        self._sums = {cell: alloca_once(builder, sum_type) for cell in places}

    def emit(self, start: ir.Value, stop: ir.Value, adds: ir.Value) -> None:
        """Emits the loop over the inputs `start` to `stop`."""
        if self._arithmetic == "int8":
            self._emit_in_integers(start, stop, adds)
        else:
            self._emit_in_floats(start, stop, adds)

    def _emit_in_floats(self, start: ir.Value, stop: ir.Value, adds: ir.Value) -> None:
        """Keeps the sums in registers through all the groups, as the operands come scaled."""
        builder = self._builder
        for cell, place in self._places.items():
            builder.store(self._initial_total(place, adds), self._sums[cell])
        with self._reader.groups(start, stop) as (_, low, high):
            self._add_products(low, high)
        for cell, place in self._places.items():
            formats.write(builder, place, builder.load(self._sums[cell]))

    def _emit_in_integers(self, start: ir.Value, stop: ir.Value, adds: ir.Value) -> None:
        """Sums each group in int32, and then scales it and adds it to the totals."""
        builder = self._builder
        reader = self._reader
        for place in self._places.values():
            formats.write(builder, place, self._initial_total(place, adds))
        with reader.groups(start, stop) as (group, low, high):
            for register in self._sums.values():
                builder.store(INTS(0), register)
            self._add_products(low, high)
            for (r, p), place in self._places.items():
                row_scale = self._x.spread("scales", self._indices[r], group)
                row_sum = self._x.spread("sums", self._indices[r], group)
                whole = builder.sitofp(builder.load(self._sums[r, p]), FLOATS)
                centred = multiply_add(builder, builder.fneg(reader.zeros[p]), row_sum, whole)
                so_far = formats.read_as(builder, place, FLOATS)
                scale = builder.fmul(row_scale, reader.scales[p])
                formats.write(builder, place, multiply_add(builder, centred, scale, so_far))

    def _initial_total(self, place: ir.Value, adds: ir.Value) -> ir.Value:
        builder = self._builder
        return builder.select(adds, formats.read_as(builder, place, FLOATS), FLOATS(0))

    def _add_products(self, start: ir.Value, stop: ir.Value) -> None:
        """Emits the innermost loop: each row's word, in every lane, times each panel's vector."""
        builder = self._builder
        reader = self._reader
        arithmetic = self._arithmetic
        with reader.words(start, stop, height=len(self._rows)) as (index, addresses):
            operands = [reader.operands(at, p, arithmetic) for p, at in enumerate(addresses)]
            num_steps = len(operands[0])
            for step in range(num_steps):
                at = builder.add(builder.mul(index, _INDEX(num_steps)), _INDEX(step))
                for r, row in enumerate(self._rows):
                    word = formats.read_as(builder, _element(builder, row, at, 4), INT)
                    for p, vectors in enumerate(operands):
                        before = builder.load(self._sums[r, p])
                        factor = broadcast(builder, word)
                        after = _accumulate(builder, arithmetic, before, vectors[step], factor)
                        builder.store(after, self._sums[r, p])


@intrinsic
def widen(
    _: TypingContext, block: types.Type, weight: types.Type, start: types.Type, stop: types.Type
) -> Intrinsic:
    """Dequantises some inputs of four panels into `block`, once for all the rows that need them.

    `block` is [panels, words, lanes], or for oneDNN [words, the lanes of all four panels].
    """

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        target = array_fields(context, builder, block, args[0])
        data = builder.bitcast(target.data, BYTE_POINTER)
        panel_stride = builder.extract_value(target.strides, 0)
        word_bytes = 4 * LANES
        if block.ndim == 2:
            panel_stride = _INDEX(4 * LANES)
            word_bytes = 4 * WIDTH
        reader = _WeightReader(builder, _Fields(context, builder, weight, args[1]), range(PANELS))
        first = builder.udiv(args[2], _INDEX(_per_word(reader.format)))
        with (
            reader.groups(args[2], args[3]) as (_, low, high),
            reader.words(low, high, height=1) as (index, addresses),
        ):
            for p, word in enumerate(addresses):
                operands = reader.operands(word, p, format_of(block))
                panel = builder.gep(data, [builder.mul(panel_stride, _INDEX(p))])
                at = _element(builder, panel, builder.sub(index, first), word_bytes * len(operands))
                for step, operand in enumerate(operands):
                    formats.write(builder, _element(builder, at, _INDEX(step), word_bytes), operand)

    return types.void(block, weight, types.intp, types.intp), emit


@intrinsic
def store_inputs(
    _: TypingContext, block: types.Type, offset: types.Type, first: types.Type, second: types.Type
) -> Intrinsic:
    """Writes two adjacent inputs' vectors into a panel of float32 or bfloat16."""

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        at = address(context, builder, block, args[0], args[1])
        if format_of(block) == "bfloat16":
            formats.write(builder, at, formats.pair_up(builder, args[2], args[3]))
        else:
            formats.write(builder, at, formats.pick(builder, range(2 * LANES), args[2], args[3]))

    return types.void(block, types.intp, vector, vector), emit
