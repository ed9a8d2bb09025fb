"""Columns of whole numbers below 2³², in as few bits as still let any one be read at once.

A column is cut into blocks of 64 numbers. Each block has a head, which holds its least number and
where its bits start, and keeps only the differences from that number. So a block of width w takes
w words of 64 bits, and its width is the distance to the next block's start.

Compiled code reaches a column by its address, so that a whole trie is one small argument.
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from nce_lm.workers import compiled, inlined, intrinsic

BLOCK = 64


@intrinsic
def eight_bytes(_: Any, address: Any) -> Any:
    """As one number, whether the address is aligned or not."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], ir.IntType(64).as_pointer()), align=1)

    return types.int64(types.int64), generate


def prefetcher(writes: bool) -> Any:
    """Starts to bring an address into the cache and, if it `writes`, out of other cores'."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        number, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(
            hint, [builder.inttoptr(values[0], pointer), *map(number, (int(writes), 3, 1))]
        )

    return intrinsic(lambda _, address: (types.void(types.int64), generate))


_prefetch = prefetcher(writes=False)


@intrinsic
def bit_length(_: Any, number: Any) -> Any:
    """Of one that is not negative."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sub(ir.IntType(64)(64), builder.ctlz(values[0], cgutils.false_bit))

    return types.int64(types.int64), generate


@intrinsic
def sign_mask(_: Any, number: Any) -> Any:
    """All ones if it is negative, or else zero. An empty piece of assembly hides that from LLVM,
    which would turn what is done with it into a branch that cannot be predicted.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.IntType(64)
        mask = builder.ashr(values[0], kind(63))
        return builder.asm(ir.FunctionType(kind, [kind]), "", "=r,0", [mask], side_effect=False)

    return types.int64(types.int64), generate


@inlined
def read_fixed(bits: int, width: int, index: int) -> int:
    """From a column whose numbers all have that width, and which so needs no heads."""
    at = index * width
    number: int = eight_bytes(bits + (at >> 3)) >> (at & 7) & ((1 << width) - 1)
    return number


@inlined
def read(heads: int, bits: int, index: int) -> int:
    at = heads + 8 * (index >> 6)
    head, following = eight_bytes(at), eight_bytes(at + 8)
    start = head & 0xFFFFFFFF
    width = (following & 0xFFFFFFFF) - start
    number: int = (head >> 32 & 0xFFFFFFFF) + read_fixed(bits + 8 * start, width, index & 63)
    return number


@inlined
def read_step(heads: int, bits: int, index: int) -> tuple[int, int]:
    """A number, and how much more the next one is."""
    if index & 63 == 63:
        number = read(heads, bits, index)
        return number, read(heads, bits, index + 1) - number
    at = heads + 8 * (index >> 6)
    head, following = eight_bytes(at), eight_bytes(at + 8)
    start = head & 0xFFFFFFFF
    block, width = bits + 8 * start, (following & 0xFFFFFFFF) - start
    number = read_fixed(block, width, index & 63)
    return (head >> 32 & 0xFFFFFFFF) + number, read_fixed(block, width, (index & 63) + 1) - number


@inlined
def prefetch_fixed(bits: int, width: int, index: int) -> None:
    """Starts to bring a number into the cache."""
    _prefetch(bits + (index * width >> 3))


@inlined
def prefetch_head(heads: int, index: int) -> None:
    _prefetch(heads + 8 * (index >> 6))


@inlined
def prefetch(heads: int, bits: int, index: int) -> None:
    at = heads + 8 * (index >> 6)
    start = eight_bytes(at) & 0xFFFFFFFF
    prefetch_fixed(bits + 8 * start, (eight_bytes(at + 8) & 0xFFFFFFFF) - start, index & 63)


class Packer:
    """Writes a column to files with no name, which vanish however the process ends."""

    def __init__(self, stack: ExitStack, folder: Path | None, width: int = 0) -> None:
        """With a width, the column is fixed."""
        self._files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2)]  # noqa: SIM115
        self._width, self._start, self._rest = width, 0, np.zeros(0, np.int64)

    def add(self, numbers: NDArray[np.int64]) -> None:
        numbers = np.concatenate([self._rest, numbers])
        whole = len(numbers) // BLOCK * BLOCK
        heads, bits = _pack(numbers[:whole].reshape(-1, BLOCK), self._width, self._start)
        self._start, self._rest = self._start + len(bits), numbers[whole:].copy()
        self._files[0].write(b"" if self._width else heads.data)
        self._files[1].write(bits.data)

    def finish(self) -> list[NDArray[np.int64]]:
        """The heads and the bits, mapped. Each has a word to spare for the last read."""
        self.add(self._rest[-1:].repeat(BLOCK - len(self._rest)))
        for file in self._files:
            file.write(np.int64(self._start).tobytes())
            file.flush()
        return [np.memmap(file, np.int64, "r") for file in self._files]


@compiled
def _pack(
    blocks: NDArray[np.int64], fixed: int, start: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    heads, bits = np.empty(len(blocks), np.int64), np.empty(32 * len(blocks), np.int64)
    used = 0
    for index in range(len(blocks)):
        block, least, width = blocks[index], 0, fixed
        if not fixed:
            least = most = block[0]
            for number in block:
                least, most = min(least, number), max(most, number)
            while (most - least) >> width:
                width += 1
        heads[index] = least << 32 | (start + used)
        word = filled = 0
        for number in block:
            word |= (number - least) << filled
            filled += width
            if filled >= 64:
                bits[used], used, filled = word, used + 1, filled - 64
                word = (number - least) >> (width - filled)
    return heads, bits[:used]
