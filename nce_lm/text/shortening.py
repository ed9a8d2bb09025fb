"""Cuts a corpus down to what there is time to prepare, so that a short `--time` still holds."""

import math
import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from nce_lm.io.documents import CleanText, Span

# The whole text is used if preparing it should take at most this fraction of the time left.
_MAX_TIME_FRACTION = 0.65
# A text that must be cut anyway is cut further, which leaves more time for counting and training.
_SHORTENED_TIME_FRACTION = 0.45
_MIN_BYTES = 4_000_000  # Preparing less than this would hardly be quicker.

# The time to prepare a text, as measured on a Zen 5.
_FIXED_SECONDS = 0.35
_SERIAL_SECONDS_PER_BYTE = 8e-9
_PARALLEL_SECONDS_PER_BYTE = 24e-9
_NON_ASCII_COST = 2.7  # against a byte of ASCII, mostly for the search for secrets

_STRETCH_BYTES = 1 << 18
_PROBE_BYTES = 1 << 18
_PROBE_STRETCHES = 64


def choose_prepared_bytes(text: CleanText, seconds_left: float, threads: int) -> int | None:
    """Return how much of the text to prepare with that much time left, or None for all of it."""
    if text.size <= _MIN_BYTES:
        return None
    seconds_per_byte = _estimate_seconds_per_byte(text, threads)
    if _FIXED_SECONDS + seconds_per_byte * text.size <= _MAX_TIME_FRACTION * seconds_left:
        return None
    seconds = _SHORTENED_TIME_FRACTION * seconds_left - _FIXED_SECONDS
    return max(int(seconds / seconds_per_byte), _MIN_BYTES)


def _estimate_seconds_per_byte(text: CleanText, threads: int) -> float:
    probe = b"".join(text.sample(_PROBE_BYTES, _PROBE_STRETCHES).blocks())
    non_ascii_fraction = float(np.mean(np.frombuffer(probe, np.uint8) >= 0x80))
    cost = 1 + (_NON_ASCII_COST - 1) * non_ascii_fraction
    return cost * (_SERIAL_SECONDS_PER_BYTE + _PARALLEL_SECONDS_PER_BYTE / threads)


@contextmanager
def shorten(text: CleanText, max_bytes: int, folder: Path | None) -> Iterator[CleanText]:
    """Yield about that much of a text, in stretches from all over it, in a temporary file.

    The same text always gives the same result, so a resumed run finds the corpus that it had. The
    text's documents must follow one another without gaps.
    """
    stretches = text.sample(max_bytes, math.ceil(max_bytes / _STRETCH_BYTES))
    document_starts = [span.start for span in text.spans]
    spans = []
    for start, end in stretches.spans:
        # A stretch is cut where a document starts, so that no history runs into the next.
        first = bisect_right(document_starts, start)
        last = bisect_right(document_starts, end - 1)
        cuts = [start, *document_starts[first:last], end]
        spans += [Span(*bounds) for bounds in pairwise(cuts)]

    with tempfile.TemporaryFile(dir=folder) as file:
        documents = CleanText(text.file, spans).documents()
        lengths = [sum(map(file.write, document)) for document in documents]
        boundaries = accumulate(lengths, initial=0)
        yield CleanText(file, [Span(*bounds) for bounds in pairwise(boundaries)])
