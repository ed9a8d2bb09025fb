"""A quick first look at a large corpus, which picks the few words that are worth a closer one."""

import string

import numpy as np

from nce_lm.base.arrays import Indices
from nce_lm.text.secrets.stretches import Excerpt, Stretches, runs_of

_SLOT_BITS = 20
_HASH_FACTOR = np.uint32(0x9E3779B1)
_GRAM_BYTES = 4
_STEP = 2  # bytes between the 4-grams that are looked at
_HIDING_DIGITS = bytes.maketrans(string.digits.encode(), b"\xff" * len(string.digits))


class Screen:
    """Knows the runs of four bytes that a sample has twice, which suits mostly ASCII text."""

    def __init__(self, sample: bytes) -> None:
        # No 4-gram with a digit is familiar, since any long number may be a secret.
        slots = _slots_of(sample.translate(_HIDING_DIGITS), step=1)
        self._is_unfamiliar = np.bincount(slots, minlength=1 << _SLOT_BITS) < 2

    def odd_words(self, text: bytes) -> Excerpt:
        """Return the words around each two unfamiliar 4-grams in a row. The text ends a line."""
        data = np.frombuffer(text, np.uint8)
        is_unfamiliar = self._is_unfamiliar.take(_slots_of(text, _STEP))
        odd = runs_of(is_unfamiliar[:-1] & is_unfamiliar[1:])

        # Words are numbered by the blank that ends them.
        (blanks,) = np.nonzero(data <= ord(" "))
        firsts = blanks.searchsorted(_STEP * odd.starts + 1)
        lasts = blanks.searchsorted(_STEP * odd.ends + _GRAM_BYTES - 2)
        is_chosen = np.zeros(len(blanks), bool)
        is_chosen[Stretches(firsts, lasts + 1).offsets()] = True
        chosen = runs_of(is_chosen)
        starts = np.where(chosen.starts > 0, blanks[chosen.starts - 1] + 1, 0)
        return Excerpt(data, Stretches(starts, blanks[chosen.ends - 1]))


def _slots_of(text: bytes, step: int) -> Indices:
    """Return the table slot of the 4-gram at every `step`th byte."""
    count = max((len(text) - _GRAM_BYTES) // step + 1, 0)
    grams = np.ndarray(count, np.uint32, text, strides=step)
    return np.asarray((grams * _HASH_FACTOR) >> (32 - _SLOT_BITS), np.intp)
