"""Sixteen floats as one value in numba code, and the matrix product that is built on them.

LLVM turns each operation into the widest instructions that the processor has. A lane's result never
depends on the other lanes, and a row of a product never on the other rows. So a token's score is
the same, bit for bit, whatever is scored beside it.
"""

import math
import operator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from nce_lm.native.building import target
from nce_lm.native.layout import HASH_FACTORS, LANES, PANEL
from nce_lm.workers import inlined, intrinsic, outlined

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
_SUMS_IN_REGISTERS = 16 if "+avx512f" in target().features else 4
_DEPTH, _HEIGHT = 256, 192  # of the blocks of a product, which stay in the caches
_FUSED = ("contract",)
_ROUNDING = 1.5 * 2**23  # adding it leaves the nearest whole number in the lowest bits
_LARGEST_POWER = 60.0  # of two. A product of two results is still neither infinite nor denormal


def _polynomial(function: Any, degree: int, low: float, high: float) -> list[float]:
    """From the highest power down."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (low, high))
    return [float(x) for x in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


_EXP2 = [*_polynomial(lambda x: np.expm1(x * math.log(2)) / x, 4, -0.5, 0.501), 1.0]
_LOG1P = [*_polynomial(lambda x: np.log1p(x) / x, 8, 0.5**0.5 - 1, 2**0.5 - 1), 0.0]


def _pointer(builder: Any, cell: Any) -> Any:
    return builder.inttoptr(builder.shl(cell, _LONG(2)), _FLOAT.as_pointer())


def _rows(builder: Any, cell_and_stride: Any, count: int) -> list[Any]:
    cell, stride = cell_and_stride
    first = _pointer(builder, cell)
    return [builder.gep(first, [builder.mul(stride, _LONG(row))]) for row in range(count)]


def _load(builder: Any, pointer: Any, offset: int = 0) -> Any:
    return builder.load(_vector_at(builder, pointer, offset), align=4)


def _store(builder: Any, value: Any, pointer: Any, offset: int = 0) -> None:
    builder.store(value, _vector_at(builder, pointer, offset), align=4)


def _vector_at(builder: Any, pointer: Any, offset: int) -> Any:
    return builder.bitcast(builder.gep(pointer, [_LONG(offset)]), _FLOATS.as_pointer())


def _all(number: float) -> Any:
    return ir.Constant(_INTS if isinstance(number, int) else _FLOATS, [number] * LANES)


def _spread(builder: Any, number: Any) -> Any:
    empty = ir.Constant(ir.VectorType(number.type, LANES), None)
    return _pick(builder, builder.insert_element(empty, number, _INT(0)), empty, [0] * LANES)


def _pick(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    mask = ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, mask)


def _add_product(builder: Any, start: Any, left: Any, right: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(fused, [left, right, start])


def _horner(builder: Any, coefficients: list[float], x: Any) -> Any:
    result = _all(coefficients[0])
    for coefficient in coefficients[1:]:
        result = _add_product(builder, _all(coefficient), result, x)
    return result


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@extending.register_model(_Lanes)
class _LanesModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, _FLOATS)


_LANES = _Lanes()


def _define(function: Any, arity: int, generate: Any) -> Any:
    """Teaches numba a function of vectors. A number stands for itself in every lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            x if kind == _LANES else _spread(builder, context.cast(builder, x, kind, types.float32))
            for x, kind in zip(values, signature.args, strict=True)
        ]
        return generate(builder, *vectors)

    def typer(first: Any, second: Any = None, third: Any = None) -> Any:
        return _LANES if _LANES in (first, second, third) else None

    extending.type_callable(function)(lambda _: typer)
    for kinds in product((_Lanes, types.Number), repeat=arity):
        if _Lanes in kinds:
            extending.lower_builtin(function, *kinds)(lower)
    return function


def _on_lanes(generate: Any) -> Any:
    return _define(generate, generate.__code__.co_argcount - 1, generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _generate = partial(getattr(ir.IRBuilder, _instruction), flags=_FUSED)
        _define(getattr(operator, _prefix + _name), 2, _generate)


@_on_lanes
def at_least(builder: Any, x: Any, low: Any) -> Any:
    """NaN stays NaN, here and below, so that damaged weights cannot pass for sound ones."""
    return builder.select(builder.fcmp_ordered("<", x, low), low, x)


@_on_lanes
def if_positive(builder: Any, x: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<=", x, _all(0.0)), otherwise, then)


@_on_lanes
def exp(builder: Any, x: Any) -> Any:
    """Of x kept within about ±41."""
    power = builder.fmul(x, _all(1 / math.log(2)))
    for sign, bound in ((">", _all(_LARGEST_POWER)), ("<", _all(-_LARGEST_POWER))):
        power = builder.select(builder.fcmp_ordered(sign, power, bound), bound, power)
    rounded = builder.fadd(power, _all(_ROUNDING + 127))
    fraction = builder.fsub(power, builder.fsub(rounded, _all(_ROUNDING + 127)))
    whole = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _all(23)), _FLOATS)
    return builder.fmul(_horner(builder, _EXP2, fraction), whole)


@_on_lanes
def log(builder: Any, x: Any) -> Any:
    """Of a positive x."""
    bits = builder.bitcast(x, _INTS)
    least = _all(int(np.float32(0.5**0.5).view(np.int32)))
    power = builder.ashr(builder.sub(bits, least), _all(23))
    rest = builder.bitcast(builder.sub(bits, builder.shl(power, _all(23))), _FLOATS)
    result = _horner(builder, _LOG1P, builder.fsub(rest, _all(1.0)))
    result = _add_product(builder, result, builder.sitofp(power, _FLOATS), _all(math.log(2)))
    return _add_product(builder, result, x, _all(0.0))


@intrinsic
def spread(_: Any, number: Any) -> Any:
    return _LANES(types.float32), lambda _, builder, __, x: _spread(builder, x[0])


@intrinsic
def load(_: Any, cell: Any) -> Any:
    return _LANES(types.int64), lambda _, builder, __, x: _load(builder, _pointer(builder, x[0]))


@intrinsic
def store(_: Any, cell: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _store(builder, values[1], _pointer(builder, values[0]))

    return types.void(types.int64, _LANES), generate


@inlined
def copy(to: int, cell: int, count: int) -> None:
    for at in range(0, count, LANES):
        store(to + at, load(cell + at))


def _across(combine: Any) -> Any:
    def reduced(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            (vector,) = values
            while half := vector.type.count // 2:
                halves = (_pick(builder, vector, vector, range(at, at + half)) for at in (0, half))
                vector = combine(builder, *halves)
            return builder.extract_element(vector, _INT(0))

        return types.float32(_LANES), generate

    return intrinsic(reduced)


total, highest = _across(ir.IRBuilder.fadd), _across(at_least)


@intrinsic
def scattered(_: Any, first: Any) -> Any:
    """For each of the 16 whole numbers from that one on, a hash of it between 0 and 1."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = _spread(builder, builder.trunc(values[0], _INT))
        bits = builder.add(bits, ir.Constant(_INTS, list(range(LANES))))
        for factor in HASH_FACTORS:
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, _all(16))), _all(factor))
        return builder.fmul(builder.sitofp(builder.lshr(bits, _all(8)), _FLOATS), _all(2.0**-24))

    return _LANES(types.int64), generate


@intrinsic
def transpose(_: Any, panel: Any, rows: Any, stride: Any) -> Any:
    """Writes a square of 16 rows, which lie `stride` apart, as the columns of a panel."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        half, to = LANES // 2, _pointer(builder, values[0])
        square = [_load(builder, row) for row in _rows(builder, values[1:], LANES)]
        zips = [[at + i + j for i in range(half) for j in (0, LANES)] for at in (0, half)]
        for _ in range(half.bit_length()):
            pairs = zip(square[:half], square[half:], strict=True)
            square = [_pick(builder, *pair, lanes) for pair in pairs for lanes in zips]
        for index, column in enumerate(square):
            _store(builder, column, to, index * PANEL)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def matches(_: Any, address: Any, byte: Any) -> Any:
    """A bit for each of the 16 bytes there that is this one."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), LANES)
        data = builder.load(builder.inttoptr(values[0], kind.as_pointer()), align=1)
        equal = builder.icmp_unsigned("==", data, _spread(builder, values[1]))
        return builder.zext(builder.bitcast(equal, ir.IntType(LANES)), _LONG)

    return types.int64(types.int64, types.uint8), generate


def _typed(kind: Any, unit: int = 4) -> Any:
    def cast(_: Any, cell: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address = builder.mul(values[0], _LONG(unit))
            return builder.inttoptr(address, context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.int64), generate

    return intrinsic(cast)


# The numbers from a cell on, and the bytes from an address on, to be indexed.
floats, doubles, ints, longs = map(_typed, (types.float32, types.float64, types.int32, types.int64))
octets = _typed(types.uint8, 1)


@intrinsic
def array(_: Any, numbers: Any, shape: Any) -> Any:
    """Over those numbers. `numba.carray` cannot be called from code that counts no references."""
    kind = types.Array(numbers.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = context.make_array(kind)(context, builder)
        sizes, strides = cgutils.unpack_tuple(builder, values[1]), [_LONG(kind.dtype.bitwidth // 8)]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        populate_array(result, values[0], sizes, strides, strides[-1], None)
        return result._getvalue()

    return kind(numbers, types.UniTuple(types.int64, len(shape))), generate


def _tile(height: int, vectors: int) -> Any:
    """So many rows and vectors of a product, whose sums stay in registers. `steps` lead to the
    left's next column and to the right's next row.
    """

    def tile(_: Any, out: Any, start: Any, left: Any, right: Any, steps: Any, depth: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            outs, starts, lefts = (
                _rows(builder, cgutils.unpack_tuple(builder, x), height) for x in values[:3]
            )
            panel, places = _pointer(builder, values[3]), range(0, vectors * LANES, LANES)
            sums = {
                (row, at): cgutils.alloca_once_value(builder, _load(builder, starts[row], at))
                for row, at in product(range(height), places)
            }
            strides = cgutils.unpack_tuple(builder, values[4])
            with cgutils.for_range(builder, values[5]) as loop:
                across, down = (builder.mul(loop.index, stride) for stride in strides)
                line = builder.gep(panel, [down])
                rights = {at: _load(builder, line, at) for at in places}
                for row in range(height):
                    factor = _spread(builder, builder.load(builder.gep(lefts[row], [across])))
                    for at in places:
                        added = _add_product(
                            builder, builder.load(sums[row, at]), factor, rights[at]
                        )
                        builder.store(added, sums[row, at])
            for (row, at), result in sums.items():
                _store(builder, builder.load(result), outs[row], at)

        rows = types.UniTuple(types.int64, 2)
        return types.void(rows, rows, rows, types.int64, rows, types.int64), generate

    return intrinsic(tile)


def _strip(height: int) -> Any:
    """So many rows of a product with one panel."""
    most = min(_SUMS_IN_REGISTERS // height, PANEL // LANES)
    sizes = most, min(most, 2), 1
    wide, middling, narrow = (_tile(height, size) for size in sizes)

    @inlined
    def strip(out: Any, start: Any, left: Any, right: int, depth: int, width: int) -> None:
        at = 0
        while at < width:
            to, first = (out[0] + at, out[1]), (start[0] + at, start[1])
            arguments = to, first, left, right + at, (1, PANEL), depth
            if width - at > (sizes[0] - 1) * LANES:
                wide(*arguments)
                at += sizes[0] * LANES
            elif width - at > (sizes[1] - 1) * LANES:
                middling(*arguments)
                at += sizes[1] * LANES
            else:
                narrow(*arguments)
                at += LANES

    return strip


_four, _two, _one = _strip(4), _strip(2), _strip(1)
# One vector wide on every processor, so that none can write beyond a narrow matrix's rows.
_by_six, _by_four, _by_two, _by_one = (_tile(height, 1) for height in (6, 4, 2, 1))


@outlined("void(UniTuple(i8, 2), UniTuple(i8, 2), UniTuple(i8, 2), i8, i8, i8, i8)")
def multiply(
    out: Any, start: Any, left: Any, right: int, rows: int, depth: int, width: int
) -> None:
    """out = start + left · right. The first three are each a cell and the distance between rows,
    and `right` is in panels. The width is rounded up to whole vectors.
    """
    for at in range(0, width, PANEL):
        panel, columns, row = right + at * depth, min(width - at, PANEL), 0
        while row < rows:
            to = out[0] + row * out[1] + at, out[1]
            first = start[0] + row * start[1] + at, start[1]
            arguments = to, first, (left[0] + row * left[1], left[1]), panel, depth, columns
            if rows - row >= 4:
                _four(*arguments)
                row += 4
            elif rows - row >= 2:
                _two(*arguments)
                row += 2
            else:
                _one(*arguments)
                row += 1


@outlined()
def multiply_rows(
    out: Any, start: Any, left: Any, right: Any, rows: int, depth: int, width: int
) -> None:
    """The same for a right that lies in plain rows. The left has a third number, the distance
    between its columns, and so may be a transpose.
    """
    for done in range(0, depth, _DEPTH):
        steps, some, sums = (left[2], right[1]), min(depth - done, _DEPTH), out if done else start
        for top in range(0, rows, _HEIGHT):
            for at in range(0, width, LANES):
                row, end, line = top, min(top + _HEIGHT, rows), right[0] + done * right[1] + at
                while row < end:
                    to = out[0] + row * out[1] + at, out[1]
                    first = sums[0] + row * sums[1] + at, sums[1]
                    factors = left[0] + row * left[1] + done * left[2], left[1]
                    arguments = to, first, factors, line, steps, some
                    if end - row >= 6 and end - row != 8:  # two rows alone would wait on their sums
                        _by_six(*arguments)
                        row += 6
                    elif end - row >= 4:
                        _by_four(*arguments)
                        row += 4
                    elif end - row >= 2:
                        _by_two(*arguments)
                        row += 2
                    else:
                        _by_one(*arguments)
                        row += 1
