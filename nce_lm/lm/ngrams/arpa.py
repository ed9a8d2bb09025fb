"""A back-off model as the text of an ARPA file."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Doubles
from nce_lm.io.clean import START
from nce_lm.lm.ngrams.backoff import Backoff

_NEVER = -99.0  # the logarithm of <s>
_ROWS_AT_ONCE = 1 << 17


def arpa_text(model: Backoff, words: Sequence[str]) -> Iterator[bytes]:
    """Every unigram gets a back-off weight, since pyctcdecode passes over one that has none."""
    listing, words = model.listing, [*words, START]
    spellings = " ".join([*words, ""]).encode()
    starts = np.append(0, np.flatnonzero(np.frombuffer(spellings, np.uint8) == ord(" ")) + 1)

    def lines(rows: NDArray[np.integer], figures: Doubles) -> bytes:
        log_probs, weights = figures
        return core.arpa_rows(
            rows.astype(np.int32), log_probs, weights, spellings, starts
        ).tobytes()

    sizes = [len(keys) + (not level) for level, keys in enumerate(listing.keys)]
    yield b"\\data\\\n" + b"".join(b"ngram %d=%d\n" % x for x in enumerate(sizes, 1))
    for level, keys in enumerate(listing.keys):
        yield b"\n\\%d-grams:\n" % (level + 1)
        weights = np.full(len(keys), np.nan)
        if level + 1 < listing.order:
            weights = np.log10(model.weights[level])
            weights[(weights == 0) & (level > 0)] = np.nan
        figures = np.array([np.log10(model.chances[level]).clip(_NEVER, 0), weights])
        if not level:  # the weight is that of <s>, and the probability that of </s>
            start, weight = np.full((1, 1), listing.size, np.int32), figures[1, listing.end_id]
            yield lines(start, np.array([[_NEVER], [weight]]))
            figures[1, listing.end_id] *= 0
        for first in range(0, len(keys), _ROWS_AT_ONCE):
            places = np.arange(first, min(first + _ROWS_AT_ONCE, len(keys)))
            rows = listing.rows(level, places)
            rows[0, (rows[0] == listing.end_id) & (level > 0)] = listing.size
            yield lines(rows, figures.take(places, 1))
    yield b"\n\\end\\\n"
