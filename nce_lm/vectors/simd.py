"""A whole row of a table as one value in numba code, so that it can stay in vector registers.

numba's own loops over a row go through memory, and check for overlap each time. Here the width is
part of a table's type, so each operation is compiled to straight-line code for the CPU at hand.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model
from numpy.typing import NDArray

from nce_lm.workers import intrinsic

LANES = 16  # a cache line, so that no two rows share one

_FAST = ("fast",)
_INT = ir.IntType(32)
_LINE = ir.VectorType(ir.FloatType(), LANES)
_LINE_BYTES = 4 * LANES


def padded_zeros(rows: int, dim: int) -> NDArray[np.float32]:
    """A table whose rows start on cache lines, and are padded to fill them."""
    size = rows * -(-dim // LANES) * LANES
    memory = np.zeros(size + LANES, np.float32)
    start = -memory.ctypes.data // memory.itemsize % LANES
    return memory[start : start + size].reshape(rows, -1)


def as_rows(table: NDArray[np.float32]) -> NDArray[np.void]:
    """The view of a padded table that the functions below take."""
    return table.view([("row", np.float32, table.shape[1])])[:, 0]


class _Row(types.Type):
    """An array of short vectors: LLVM would break one long vector of an odd size into scalars."""

    def __init__(self, table: Any) -> None:
        self.lines = ir.ArrayType(_LINE, table.dtype.size // _LINE_BYTES)
        super().__init__(f"Row({self.lines.count})")


@register_model(_Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: _Row) -> None:
        super().__init__(manager, row, row.lines)


@intrinsic
def zeros(_: Any, table: Any) -> Any:
    row = _Row(table)
    return row(table), lambda *_: ir.Constant(row.lines, None)


@intrinsic
def load(_: Any, table: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = _addresses(context, builder, table, *values)
        return cgutils.pack_array(builder, [builder.load(at) for at in addresses])

    return _Row(table)(table, types.intp), generate


@intrinsic
def store(_: Any, table: Any, index: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for line, at in enumerate(_addresses(context, builder, table, *values[:2])):
            builder.store(builder.extract_value(values[2], line), at)

    return types.void(table, types.intp, row), generate


@intrinsic
def prefetch(_: Any, table: Any, index: Any) -> Any:
    """Starts to bring a row into the cache, to be written."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_LINE.as_pointer(), _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for at in _addresses(context, builder, table, *values):
            builder.call(hint, [at, _INT(1), _INT(3), _INT(1)])

    return types.void(table, types.intp), generate


@intrinsic
def add_scaled(_: Any, row: Any, factor: Any, other: Any) -> Any:
    """row + factor · other"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(ir.Constant(_LINE, None), values[1], _INT(0))
        factors = _pick(builder, first, [0] * LANES)
        pairs = _side_by_side(builder, values[0], values[2])
        return cgutils.pack_array(builder, [_add_product(builder, a, factors, b) for a, b in pairs])

    return row(row, types.float32, other), generate


@intrinsic
def dot(_: Any, row: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = ir.Constant(_LINE, None)
        for pair in _side_by_side(builder, *values):
            total = _add_product(builder, total, *pair)
        while half := total.type.count // 2:
            parts = (_pick(builder, total, range(start, start + half)) for start in (0, half))
            total = builder.fadd(*parts, flags=_FAST)
        return builder.extract_element(total, _INT(0))

    return types.float32(row, other), generate


def _addresses(context: Any, builder: Any, table: Any, array: Any, index: Any) -> list[Any]:
    row = builder.gep(context.make_array(table)(context, builder, array).data, [index])
    first = builder.bitcast(row, _LINE.as_pointer())
    return [builder.gep(first, [_INT(line)]) for line in range(_Row(table).lines.count)]


def _side_by_side(builder: Any, *rows: Any) -> list[Any]:
    return list(zip(*(cgutils.unpack_tuple(builder, row) for row in rows), strict=True))


def _add_product(builder: Any, total: Any, left: Any, right: Any) -> Any:
    return builder.fadd(total, builder.fmul(left, right, flags=_FAST), flags=_FAST)


def _pick(builder: Any, vector: Any, lanes: Any) -> Any:
    mask = ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes))
    return builder.shuffle_vector(vector, vector, mask)
