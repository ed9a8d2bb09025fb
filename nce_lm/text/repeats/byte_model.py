"""A bigram model of a corpus's bytes, which estimates how much information a line holds.

A threshold in bits suits any script, and logs as well as prose. One in bytes would not.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles, Ids
from nce_lm.io.documents import CleanText

# Text with no more information than this could have been written twice independently, so it is
# not taken for a copy. It is about 28 letters of English.
MAX_COINCIDENCE_BITS = 96

_SAMPLE_BYTES = 1 << 21
_SAMPLE_BLOCKS = 64
_SMOOTHING = 0.01  # added to the count of every pair of bytes


class ByteModel(NamedTuple):
    bits: Doubles  # [65536]: the cost of a byte after another, at `previous << 8 | byte`
    mean_bits_per_byte: float

    @classmethod
    def fit(cls, text: CleanText) -> "ByteModel":
        """Fit the model to the distinct lines of a sample, so that copies do not make it cheap."""
        sample = b"".join(text.sample(_SAMPLE_BYTES, _SAMPLE_BLOCKS).blocks())
        distinct_lines = set(sample.splitlines(keepends=True))
        counts = np.bincount(_byte_pairs(b"".join(distinct_lines)), minlength=256 * 256)
        smoothed = counts.reshape(256, 256) + _SMOOTHING
        bits = np.log2(smoothed.sum(axis=1, keepdims=True) / smoothed).ravel()
        return cls(bits, float(bits @ counts / counts.sum()))

    def measure_lines(self, lines: list[bytes]) -> Doubles:
        """Return the cost in bits of each line, with a line break added to its end."""
        running_totals = self.bits[_byte_pairs(b"\n".join([*lines, b""]))].cumsum()
        line_ends = np.cumsum([len(line) + 1 for line in lines], dtype=np.int64)
        return np.diff(running_totals[line_ends - 1], prepend=0)


def _byte_pairs(text: bytes) -> Ids:
    """Return `previous << 8 | byte` for each byte. The first one follows a line break."""
    data = np.frombuffer(b"\n" + text, np.uint8).astype(np.int32)
    return (data[:-1] << 8) | data[1:]
