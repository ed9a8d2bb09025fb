"""The probability of an unknown word's spelling.

An unknown word is scored as `<unk>`, and then pays for being spelt, a byte at a time.

Its id carries that price. The id is the spelling's log-probability as a float32, whose bits make a
negative int32. So ids alone say all that a score depends on, however they are reordered or stored.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles, Floats, Ids
from nce_lm.io.symbols import LINE_END

# A longer word is like no known word, so all bytes are taken to be equally likely in it.
MAX_SPELT_BYTES = 100
UNIFORM_BYTE_LOG_PROB = -math.log(256)

# The model is fitted whenever a vocabulary is loaded, so these two limits keep it quick and small.
_MAX_TRAINING_WORDS = 20_000
_MAX_TWO_BYTE_CONTEXTS = 1024
# The weight of the uniform distribution in every row, so that no byte costs over 14 bits.
_UNIFORM_WEIGHT = 0.02

_NUM_BYTE_PAIRS = 1 << 16
_WORD_BOUNDARY = ord(LINE_END)  # the byte that comes before a word, and after it


class SpellingModel(NamedTuple):
    """A trigram model of the bytes of words, with Witten-Bell smoothing.

    A context is the two previous bytes, packed as `first << 8 | second`. The first 256 rows of
    `log_probs` depend only on the second byte, and serve every context that is rare. Each common
    context has a row of its own after those.
    """

    context_rows: Ids  # [65536]: each context's row in `log_probs`
    log_probs: Floats  # [rows, 256]: of the next byte

    @classmethod
    def uniform(cls) -> "SpellingModel":
        """Return the model under which all bytes are equally likely."""
        log_probs = np.full((1, 256), UNIFORM_BYTE_LOG_PROB, np.float32)
        return cls(np.zeros(_NUM_BYTE_PAIRS, np.int32), log_probs)

    @classmethod
    def fit(cls, vocabulary_table: bytes) -> "SpellingModel":
        """Fit the model to a vocabulary's rarest words, which are the most like unknown ones."""
        lines = vocabulary_table.rsplit(b"\n", _MAX_TRAINING_WORDS + 1)
        last_lines = lines[-_MAX_TRAINING_WORDS - 1 : -1]
        contexts, next_bytes = _byte_trigrams([line.partition(b"\t")[0] for line in last_lines])

        context_counts = np.bincount(contexts, minlength=_NUM_BYTE_PAIRS)
        seen_contexts = np.flatnonzero(context_counts)
        commonest_first = np.argsort(-context_counts[seen_contexts], kind="stable")
        common_contexts = seen_contexts[commonest_first[:_MAX_TWO_BYTE_CONTEXTS]]
        context_rows = np.arange(_NUM_BYTE_PAIRS, dtype=np.int32) & 255
        context_rows[common_contexts] = 256 + np.arange(len(common_contexts))

        uniform = np.full((1, 256), 1 / 256)
        unigram = _witten_bell(np.zeros_like(contexts), next_bytes, uniform)
        bigram = _witten_bell(contexts & 255, next_bytes, unigram.repeat(256, axis=0))
        rows = context_rows[contexts]
        is_common = rows >= 256
        backoff = bigram[common_contexts & 255]
        trigram = _witten_bell(rows[is_common] - 256, next_bytes[is_common], backoff)

        # These steps work in place, since a new table takes longer to allocate than to compute.
        log_probs = np.empty((len(bigram) + len(trigram), 256), np.float32)
        for probabilities, out in ((bigram, log_probs[:256]), (trigram, log_probs[256:])):
            probabilities *= 1 - _UNIFORM_WEIGHT
            probabilities += _UNIFORM_WEIGHT / 256
            out[:] = probabilities
        return cls(context_rows, np.log(log_probs, out=log_probs))

    def encode(self, words: Sequence[bytes], sizes: Sequence[int]) -> Ids:
        """Return the negative id of each unknown word, which holds its spelling's log-probability.

        `sizes` are the words' lengths in bytes. If a word is too long to be spelt, only its size is
        used, so the caller need not have kept all of it.
        """
        truncated = [word[:MAX_SPELT_BYTES] for word in words]
        contexts, next_bytes = _byte_trigrams(truncated)
        byte_log_probs = self.log_probs[self.context_rows[contexts], next_bytes].astype(np.float64)
        # Each word also predicts its end, which adds one to its length.
        word_starts = np.cumsum([0, *(len(word) + 1 for word in truncated[:-1])])
        log_probs = np.add.reduceat(byte_log_probs, word_starts)
        lengths = np.array(sizes)
        uniform_log_probs = UNIFORM_BYTE_LOG_PROB * (lengths + 1)
        log_probs = np.where(lengths > MAX_SPELT_BYTES, uniform_log_probs, log_probs)
        return log_probs.astype(np.float32).view(np.int32)


def spelling_log_probs(ids: Ids) -> Doubles:
    """Return the log-probability that each unknown word's id holds, and 0 for each known word."""
    return np.minimum(ids, 0, dtype=np.int32).view(np.float32).astype(np.float64)


def _byte_trigrams(words: Sequence[bytes]) -> tuple[Ids, Ids]:
    """Return the context and the value of each byte of the words, and of each word's end.

    The context of a word's first byte is two boundaries, so no context reaches into another word.
    """
    data = np.frombuffer(b"\n".join([b"", b"", *words, b""]), np.uint8).astype(np.int32)
    previous = data[1:-1]
    before_previous = np.where(previous == _WORD_BOUNDARY, _WORD_BOUNDARY, data[:-2])
    return (before_previous << 8) | previous, data[2:]


def _witten_bell(rows: Ids, next_bytes: Ids, backoff: Doubles) -> Doubles:
    """Return the smoothed distribution of the next byte for each row: [rows, 256].

    Byte `next_bytes[i]` was seen in the context of row `rows[i]`. `backoff` is each row's
    distribution by the order below. It weighs as much as the row has distinct successors. Its
    memory is reused for the result.
    """
    counts = np.bincount((rows << 8) | next_bytes, minlength=backoff.size).reshape(backoff.shape)
    totals = counts.sum(axis=1, keepdims=True)
    num_successors = np.count_nonzero(counts, axis=1, keepdims=True).clip(min=1)
    probabilities = backoff
    probabilities *= num_successors
    probabilities += counts
    probabilities /= totals + num_successors
    return probabilities
