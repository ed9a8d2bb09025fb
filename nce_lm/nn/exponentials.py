"""Σ exp(score) over a table, at nearly the speed of its matrix products alone, on a CPU.

torch's own passes over the scores take half as long as the products. Here each thread multiplies
a block that stays in its cache, and one compiled pass does the rest.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.workers import compiled

Floats = NDArray[np.float32]

_TOKENS, _WORDS = 1024, 512
_STRIPES = 32  # at least, for the threads to share. A fixed number, so that the sums are too
_LARGEST_POWER = np.float32(120)
_BIAS, _EXPONENT_ONE = np.float32(127), np.float32(1 << 23)  # of a float's bits
# 2^x for x from 0 to 1, to within two parts in ten million, from the highest power down.
_POLYNOMIAL = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, (0, 1))
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
    .astype(np.float32)
)


def quick_log_partition(
    hidden: Tensor, vectors: Tensor, offsets: Tensor, threads: int
) -> Tensor | None:
    """As `log_partition`, in fp32. None if a score is too far from zero, or is not a number."""
    hidden, offsets = hidden.float() / math.log(2), offsets / math.log(2)
    stripe = -(-len(vectors) // (_STRIPES * _WORDS)) * _WORDS

    def sums_from(first: int) -> NDArray[np.float64]:
        sums, parts = np.zeros(len(hidden)), hidden.split(_TOKENS)
        for start in range(first, min(first + stripe, len(vectors)), _WORDS):
            columns, more = vectors[start : start + _WORDS].T, offsets[start : start + _WORDS]
            for index, part in enumerate(parts):
                _add_powers((part @ columns).numpy(), more.numpy(), sums[index * _TOKENS :])
        return sums

    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            sums = np.sum(list(pool.map(sums_from, range(0, len(vectors), stripe))), 0)
    finally:
        torch.set_num_threads(before)
    is_safe = ((sums > 2.0**-60) & (sums < 2.0**100)).all()
    return torch.from_numpy(np.log(sums)).float() if is_safe else None


@compiled(fastmath={"contract", "reassoc", "nsz"})
def _add_powers(products: Floats, offsets: Floats, sums: NDArray[np.float64]) -> None:
    """Adds Σ 2^(product + offset) to each row's sum."""
    for row in range(len(products)):
        total = np.float32(0)
        for column in range(len(offsets)):
            power = products[row, column] + offsets[column]
            power = -_LARGEST_POWER if power < -_LARGEST_POWER else power
            power = power if power < _LARGEST_POWER else _LARGEST_POWER
            whole = np.floor(power)
            fraction, rest = power - whole, _POLYNOMIAL[0]
            for coefficient in _POLYNOMIAL[1:]:
                rest = rest * fraction + coefficient
            total += rest * np.int32((whole + _BIAS) * _EXPONENT_ONE).view(np.float32)
        sums[row] += total
