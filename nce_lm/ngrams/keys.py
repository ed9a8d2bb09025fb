"""An n-gram as one number: its length, a hash of its context, and its last word.

So sorted keys hold the words that follow a context side by side. Contexts whose hashes collide
share their counts, which still add up to a distribution.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Stored counts depend on all of these.
_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_LENGTH_SHIFT = 60


def word_mask(vocabulary_size: int) -> int:
    """The bits of a key that hold the word. No word has them all set."""
    return (1 << vocabulary_size.bit_length()) - 1


def words_before(
    ids: NDArray[np.int32], places: NDArray[np.intp], count: int, end_id: int
) -> NDArray[np.int32]:
    """[count, *places.shape], the latest first. What comes before the text is a line's end."""
    earlier = np.add.outer(-1 - np.arange(count), places)
    return np.where(earlier < 0, end_id, np.asarray(ids).take(earlier, mode="clip"))


def context_keys(before: Tensor, end_id: int, vocabulary_size: int) -> Tensor:
    """The lowest key of each context, from the shortest, given what `words_before` gives.

    No context reaches back beyond the start of its line.
    """
    keys = torch.empty(before.shape, dtype=torch.int64, device=before.device)
    hashed, in_line = torch.zeros_like(keys[0]), torch.ones_like(keys[0])
    hash_mask = (1 << _LENGTH_SHIFT) - 1 - word_mask(vocabulary_size)
    for index, words in enumerate(before):
        hashed.addcmul_(words + 1, in_line).mul_(_MULTIPLIER)
        hashed.bitwise_xor_(hashed >> 32).mul_(_MULTIPLIER)
        torch.bitwise_and(hashed, hash_mask, out=keys[index]).add_(index << _LENGTH_SHIFT)
        in_line.mul_(words != end_id)
    return keys
