"""Fingerprints by which a model recognises its training files, without holding any of their text.

A fingerprint is one bit of the hash of each of 64 lines, which are evenly spaced over the start of
a file. Half of all possible lines have any given bit, so a fingerprint cannot confirm a line, even
to someone who knows the other 63. A checksum of the file could.

The bits come from clean text. So a file is recognised whatever its name, compression, encoding or
format, and also in the middle of a stream of other text.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import InputConfig
from nce_lm.io.files import Source
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.io.records import RecordReader

_SAMPLED_LINES = 64
# Up to 1,024 lines are spanned, so that a licence at the top of two files does not make them alike.
_MAX_STRIDE = 16
_ENOUGH_BYTES = 1 << 18  # With long lines, less is spanned, so that a file is recognised early.
_MIN_DISTINCT_LINES = 32  # Other repetitive text could match a sample with fewer by chance.
_MAX_FILES = 1000  # This bounds the time taken and the size of what a model stores.


class Fingerprint(NamedTuple):
    """The hash bits of the lines 0, stride, 2 * stride and so on, of one file."""

    stride: int
    bits: int  # The lowest bit is the first line's.


def make_fingerprints(
    sources: Sequence[Source], config: InputConfig, remove_invisibles: Callable[[bytes], bytes]
) -> list[Fingerprint]:
    """Return the fingerprints of those sources that are files, reading only the start of each.

    A file that is too short for one is joined to the files that follow it. `remove_invisibles` is
    the tokenizer's method of that name, which turns clean text into what the model scores.
    """
    fingerprints: list[Fingerprint] = []
    lines: list[bytes] = []  # These are carried from one short file to the next.
    files = (source for source in sources if source.is_file)
    for source in islice(files, _MAX_FILES):
        try:
            file_lines = _read_first_lines(source, config, remove_invisibles)
        except NceLmError:  # Training takes lines of any length, but `filter` could not read it.
            file_lines = []
        lines = file_lines if len(file_lines) >= _SAMPLED_LINES else lines + file_lines
        if len(lines) < _SAMPLED_LINES:
            continue
        stride = len(lines) // _SAMPLED_LINES
        sample = lines[::stride][:_SAMPLED_LINES]
        if len(set(sample)) >= _MIN_DISTINCT_LINES:
            (bits,) = _sliding_fingerprints(_hash_bits(sample), stride=1)
            fingerprints.append(Fingerprint(stride, int(bits)))
        lines = []
    return fingerprints


class FingerprintMatcher:
    """Looks for fingerprints in a text that arrives in batches.

    It keeps the hash bits of the latest lines, so that a fingerprint may span several batches.
    """

    def __init__(self, fingerprints: Iterable[Fingerprint]) -> None:
        self._wanted_by_stride: dict[int, list[int]] = {}
        for stride, bits in fingerprints:
            if not (1 <= stride <= _MAX_STRIDE and 0 <= bits < 2**_SAMPLED_LINES):
                raise ValueError("a fingerprint is out of range")
            self._wanted_by_stride.setdefault(stride, []).append(bits)
        self._recent_bits = np.zeros(0, np.uint64)

    def finds_file_in(self, text: bytes) -> bool:
        """Take the next lines of clean text, and return whether they complete a fingerprint."""
        bits = np.append(self._recent_bits, _hash_bits(_split_lines(text)))
        self._recent_bits = bits[-_SAMPLED_LINES * _MAX_STRIDE :]
        if len(bits) < _SAMPLED_LINES:
            return False
        return any(
            np.isin(_sliding_fingerprints(bits, stride), np.array(wanted, np.uint64)).any()
            for stride, wanted in self._wanted_by_stride.items()
        )


def _read_first_lines(
    source: Source, config: InputConfig, remove_invisibles: Callable[[bytes], bytes]
) -> list[bytes]:
    """Return as many of a file's first lines as a fingerprint may span."""
    lines: list[bytes] = []
    size = 0
    for batch in RecordReader(source, config, warn_of_columns=False).batches():
        for text in filter(None, batch.clean_texts(config, ErrorCounts())):
            for line in _split_lines(remove_invisibles(text)):
                lines.append(line)
                size += len(line)
                is_large = len(lines) >= _SAMPLED_LINES and size >= _ENOUGH_BYTES
                if is_large or len(lines) == _SAMPLED_LINES * _MAX_STRIDE:
                    return lines
    return lines


def _split_lines(text: bytes) -> list[bytes]:
    """Return the lines of clean text that are not blank."""
    return list(filter(None, text.split(b"\n")))


def _hash_bits(lines: list[bytes]) -> NDArray[np.uint64]:
    """Return the lowest bit of each line's hash."""
    hashes = np.fromiter(map(xxh3_64_intdigest, lines), np.uint64, len(lines))
    return hashes & np.uint64(1)


def _sliding_fingerprints(bits: NDArray[np.uint64], stride: int) -> NDArray[np.uint64]:
    """Return the fingerprint of the sample that starts at each line, given each line's hash bit.

    Bit k of result[i] is bits[i + k * stride]. The last lines start no complete sample, and so the
    result is shorter than `bits`.
    """
    windows = bits
    width = 1  # How many bits each window has so far.
    while width < _SAMPLED_LINES:  # Each round joins two windows into one of twice the width.
        offset = width * stride
        windows = windows[:-offset] | (windows[offset:] << np.uint64(width))
        width *= 2
    return windows
