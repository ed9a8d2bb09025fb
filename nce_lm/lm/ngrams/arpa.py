"""Writes a back-off model as the text of an ARPA file.

After a header, the file has a section for each length of n-gram, with lines of

    log₁₀ p(w | h)    the n-gram's words    log₁₀ of its back-off weight, which may be left out

The model has one id for both <s> and </s>. The file has two words, so <s> is given the id V here.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles
from nce_lm.io.symbols import START
from nce_lm.lm.ngrams.backoff import BackoffModel
from nce_lm.lm.ngrams.indexing import NgramWords

# How ARPA files write the logarithm of zero, which is the probability of <s>.
_LOG_ZERO = -99.0
# The core writes no back-off weight where it is given this.
_OMITTED = np.nan


def format_arpa(model: BackoffModel, words: Sequence[str]) -> Iterator[bytes]:
    """Yield the file in chunks. `words` has the spelling of each id."""
    index = model.index
    formatter = _LineFormatter([*words, START])
    start_id = index.vocabulary_size
    end_id = index.end_id

    yield _format_header(model)
    for level in range(index.order):
        yield b"\n\\%d-grams:\n" % (level + 1)
        if level == 0:
            start_backoff = _log_backoff_weights(model, level, slice(end_id, end_id + 1))
            yield formatter.format(np.array([[start_id]]), np.array([_LOG_ZERO]), start_backoff)

        for ngrams in index.blocks(level):
            ngram_words = index.ngram_words(level, ngrams)
            log_probs = np.log10(model.probabilities[level][ngrams]).clip(_LOG_ZERO, 0)
            log_backoffs = _log_backoff_weights(model, level, ngrams)
            has_shared_id = ngram_words[0] == end_id
            if level == 0:
                # The shared id's back-off weight belongs to <s>, and its probability to </s>.
                log_backoffs[has_shared_id] *= 0  # so that an omitted weight stays omitted
            else:
                ngram_words[0, has_shared_id] = start_id
            yield formatter.format(ngram_words, log_probs, log_backoffs)
    yield b"\n\\end\\\n"


def _format_header(model: BackoffModel) -> bytes:
    level_sizes = model.index.level_sizes
    level_sizes[0] += 1  # for <s>
    lines = [b"ngram %d=%d\n" % (length, size) for length, size in enumerate(level_sizes, 1)]
    return b"\\data\\\n" + b"".join(lines)


def _log_backoff_weights(model: BackoffModel, level: int, ngrams: slice) -> Doubles:
    """Return the last column of the lines for those n-grams of a level.

    The longest n-grams have no back-off weights. Elsewhere a weight of 1 is omitted to save space,
    except for single words, because pyctcdecode passes over a word that has none.
    """
    if level == model.index.order - 1:
        return np.full(ngrams.stop - ngrams.start, _OMITTED)
    log_weights: Doubles = np.log10(model.backoff_weights[level][ngrams])
    if level > 0:
        log_weights[log_weights == 0] = _OMITTED
    return log_weights


class _LineFormatter:
    """Has the core format lines. It takes all the spellings as one string, each with a space."""

    def __init__(self, words: Sequence[str]) -> None:
        self._spellings = (" ".join(words) + " ").encode()
        spaces = np.flatnonzero(np.frombuffer(self._spellings, np.uint8) == ord(" "))
        self._offsets = np.append(0, spaces + 1)

    def format(self, ngram_words: NgramWords, log_probs: Doubles, log_backoffs: Doubles) -> bytes:
        ngrams = ngram_words.astype(np.int32, copy=False)
        text = core.format_arpa_rows(
            ngrams, log_probs, log_backoffs, self._spellings, self._offsets
        )
        return text.tobytes()
