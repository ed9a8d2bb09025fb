"""What an unknown word pays: it is `<unk>`, and then it is spelt, a byte at a time.

Its id carries that price. The id is the spelling's log-probability as a float32, whose bits make a
negative int32. So ids alone say all that a score depends on, however they are reordered or stored.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles, Floats, Ids
from nce_lm.io.clean import LINE_END

LONGEST_SPELT = 100  # bytes. A longer word is like no other, so all bytes are equally likely in it
PLAIN_BYTE = -math.log(256)

_LEARNT_WORDS = 20_000
_MOST_PAIRS = 1024  # of bytes, that have a row of their own
_PLAIN_SHARE = 0.02  # of every row, so that no byte costs over 14 bits
_END = ord(LINE_END)  # before a word, and after it


class Spelling(NamedTuple):
    """A Witten-Bell model of each byte after the two before it."""

    rows: Ids  # for each pair of bytes
    log_probs: Floats  # [rows, 256]

    @classmethod
    def learnt(cls, table: bytes) -> "Spelling":
        """From the last words of a vocabulary's table: the rarest are the most like new ones."""
        lines = table.rsplit(b"\n", _LEARNT_WORDS + 1)[-_LEARNT_WORDS - 1 : -1]
        pairs, following = _contexts([line.partition(b"\t")[0] for line in lines])
        times = np.bincount(pairs, minlength=1 << 16)
        own = np.argsort(-times, kind="stable")[: min(_MOST_PAIRS, np.count_nonzero(times))]
        rows = np.arange(1 << 16, dtype=np.int32) & 255
        rows[own] = 256 + np.arange(len(own))

        def smoothed(contexts: Ids, shorter: Doubles) -> Doubles:
            counts = np.bincount(contexts << 8 | following, minlength=shorter.size)
            counts = counts.reshape(shorter.shape)
            kinds = np.count_nonzero(counts, axis=1, keepdims=True).clip(min=1)
            return np.asarray((counts + kinds * shorter) / (counts.sum(1, keepdims=True) + kinds))

        alone = smoothed(pairs * 0, np.full((1, 256), 1 / 256))
        after_one = smoothed(pairs & 255, alone.repeat(256, 0))
        after_two = smoothed(rows[pairs], np.vstack([after_one, after_one[own & 255]]))[256:]
        chances = (1 - _PLAIN_SHARE) * np.vstack([after_one, after_two]) + _PLAIN_SHARE / 256
        return cls(rows, np.log(chances.astype(np.float32)))

    def ids_of(self, words: Sequence[bytes], sizes: Sequence[int]) -> Ids:
        """A word that is too long to be spelt needs only its size."""
        short = [word[:LONGEST_SPELT] for word in words]
        pairs, following = _contexts(short)
        each = self.log_probs[self.rows[pairs], following].astype(np.float64)
        totals = np.add.reduceat(each, np.cumsum([0, *(len(word) + 1 for word in short[:-1])]))
        lengths = np.array(sizes)
        totals = np.where(lengths > LONGEST_SPELT, PLAIN_BYTE * (lengths + 1), totals)
        return totals.astype(np.float32).view(np.int32)


def spelling_log_probs(ids: Ids) -> Doubles:
    """0 for a known word."""
    return np.minimum(ids, 0, dtype=np.int32).view(np.float32).astype(np.float64)


def _contexts(words: Sequence[bytes]) -> tuple[Ids, Ids]:
    """The two bytes before each byte and each word's end, as one number, and what follows them."""
    data = np.frombuffer(b"\n".join([b"", b"", *words, b""]), np.uint8).astype(np.int32)
    return np.where(data[1:-1] == _END, _END, data[:-2]) << 8 | data[1:-1], data[2:]
