"""A back-off model as the text of an ARPA file."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nce_lm.arpa.backoff import Backoff, Floats
from nce_lm.ngrams.evidence import Numbers
from nce_lm.text.clean import START
from nce_lm.text.vocabulary import Vocabulary
from nce_lm.workers import compiled, inlined

_UNK = "<unk>"
_NEVER = -99.0  # the logarithm of <s>
_ROWS_AT_ONCE = 1 << 17
_PLACES = 6
_NUMBER_BYTES = _PLACES + 6  # with a tab

Bytes = NDArray[np.uint8]


def arpa_text(model: Backoff, vocabulary: Vocabulary) -> Iterator[bytes]:
    """Every unigram gets a back-off weight, since pyctcdecode passes over one that has none."""
    listing, words = model.listing, [*vocabulary.words, START]
    if _UNK not in vocabulary:
        words[vocabulary.unk_id] = _UNK
    spellings = np.frombuffer(" ".join([*words, ""]).encode(), np.uint8)
    starts = np.append(0, np.flatnonzero(spellings == ord(" ")) + 1)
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
            yield _rows(start, np.array([[_NEVER], [weight]]), spellings, starts).tobytes()
            figures[1, listing.end_id] *= 0
        for first in range(0, len(keys), _ROWS_AT_ONCE):
            places = np.arange(first, min(first + _ROWS_AT_ONCE, len(keys)))
            rows = listing.rows(level, places)
            rows[0, (rows[0] == listing.end_id) & (level > 0)] = listing.size
            yield _rows(rows, figures.take(places, 1), spellings, starts).tobytes()
    yield b"\n\\end\\\n"


@compiled
def _rows(rows: NDArray[np.int32], figures: Floats, spellings: Bytes, starts: Numbers) -> Bytes:
    """A weight of NaN is left out."""
    size = 2 * _NUMBER_BYTES * rows.shape[1]
    for word in rows.flat:
        size += starts[word + 1] - starts[word]
    text, at = np.empty(size, np.uint8), 0
    for index in range(rows.shape[1]):
        at = _write_number(text, at, figures[0, index])
        for word in rows[:, index]:
            for place in range(starts[word], starts[word + 1]):
                text[at] = spellings[place]
                at += 1
        if not np.isnan(figures[1, index]):
            text[at - 1] = ord("\t")
            at = _write_number(text, at, figures[1, index])
        text[at - 1] = ord("\n")
    return text[:at]


@inlined
def _write_number(text: Bytes, at: int, number: float) -> int:
    """And a tab. It must be under 100 either way."""
    digits = int(abs(number) * 10**_PLACES + 0.5)
    text[at] = ord("-")
    at += (number < 0) & (digits > 0)
    end = at + _PLACES + 2 + (digits >= 10 ** (_PLACES + 1)) if digits else at + 1
    for place in range(end - 1, at - 1, -1):
        if place == end - 1 - _PLACES:
            text[place] = ord(".")
        else:
            text[place], digits = ord("0") + digits % 10, digits // 10
    text[end] = ord("\t")
    return end + 1
