"""A quick first look at a large corpus, which picks the few words that are worth a closer one."""

import string

import numpy as np

from nce_lm.base.arrays import Indices
from nce_lm.text.secrets.spans import Excerpt, Spans, find_runs

_SLOT_BITS = 20
_HASH_FACTOR = np.uint32(0x9E3779B1)
_GRAM_BYTES = 4
_STEP = 2  # bytes between the 4-grams that are looked at
_HIDING_DIGITS = bytes.maketrans(string.digits.encode(), b"\xff" * len(string.digits))


class Screen:
    """Picks out the words whose 4-grams of bytes are unfamiliar, in text that is mostly ASCII.

    A 4-gram is familiar if the sample has it at least twice.
    """

    def __init__(self, sample: bytes) -> None:
        # No 4-gram with a digit is familiar, since any long number may be a secret. So the
        # sample's digits are changed to a byte that UTF-8 never has.
        slots = _hash_to_slots(sample.translate(_HIDING_DIGITS), step=1)
        self._is_unfamiliar = np.bincount(slots, minlength=1 << _SLOT_BITS) < 2

    def select_odd_words(self, text: bytes) -> Excerpt:
        """Return the words around each two unfamiliar 4-grams in a row. The text ends a line."""
        data = np.frombuffer(text, np.uint8)
        is_unfamiliar = self._is_unfamiliar.take(_hash_to_slots(text, _STEP))
        odd = find_runs(is_unfamiliar[:-1] & is_unfamiliar[1:])

        # A word's index is that of the blank that ends it. Take the words from the second byte of
        # each odd run to its last byte but one.
        (blanks,) = np.nonzero(data <= ord(" "))
        first_words = blanks.searchsorted(_STEP * odd.starts + 1)
        last_words = blanks.searchsorted(_STEP * odd.ends + _GRAM_BYTES - 2)
        is_chosen = np.zeros(len(blanks), bool)
        is_chosen[Spans(first_words, last_words + 1).offsets()] = True
        chosen = find_runs(is_chosen)
        starts = np.where(chosen.starts > 0, blanks[chosen.starts - 1] + 1, 0)
        return Excerpt(data, Spans(starts, blanks[chosen.ends - 1]))


def _hash_to_slots(text: bytes, step: int) -> Indices:
    """Return the table slot of the 4-gram at every `step`th byte."""
    count = max((len(text) - _GRAM_BYTES) // step + 1, 0)
    # This views the text as overlapping 32-bit integers, without copying it.
    grams = np.ndarray(count, np.uint32, text, strides=step)
    return np.asarray((grams * _HASH_FACTOR) >> (32 - _SLOT_BITS), np.intp)
