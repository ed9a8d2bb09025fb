"""The random part of training: dropping some occurrences of frequent words, and drawing noise.

The words that are kept learn in *blocks* of `core.BLOCK_WORDS`, and a block's words all use the
same noise words.
"""

from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Ids, Integers
from nce_lm.config.schema import Config
from nce_lm.nce.alias import alias_table
from nce_lm.nce.distributions import DISTRIBUTIONS
from nce_lm.text.vocabulary import smoothed_unigram

_PROBABILITY_ONE = 2**30  # The core takes the probabilities of keeping as fixed-point numbers.


class Chunk(NamedTuple):
    """A part of one step's text, which is sampled and learnt from as a unit."""

    spans: Integers  # (spans, 2): start and end positions in the corpus.
    seed: int


class Sampler:
    """Turns a chunk of the corpus into words to learn from, and their noise words."""

    def __init__(
        self, plan: Config, corpus_ids: Ids, counts: Integers, end_id: int, unk_id: int
    ) -> None:
        """`counts` has the number of times that each word occurs in `corpus_ids`."""
        assert plan.vectors.draws and plan.vectors.subsample is not None
        self.draws_per_block = plan.vectors.draws
        self.end_id = end_id
        self._corpus_ids = corpus_ids

        # Neither </s> nor <unk> is ever learnt or predicted.
        self.word_counts = counts.copy()
        self.word_counts[[end_id, unk_id]] = 0
        keep_probs = keep_probabilities(self.word_counts, plan.vectors.subsample)
        keep_probs[end_id] = 1  # It must stay, to end the windows.
        keep_probs[unk_id] = 0  # So windows reach past unknown words.
        self._keep_probs = (keep_probs * _PROBABILITY_ONE).astype(np.int32)

        # Each word's expected count in an epoch, and its frequency, after subsampling.
        self.kept_counts: Doubles = self.word_counts * keep_probs
        self.unigram = smoothed_unigram(self.kept_counts)

        self.noise_probs = DISTRIBUTIONS[plan.noise.name](self.unigram, plan.noise.power)
        cell_probs, aliases = alias_table(self.noise_probs)
        # The core draws by the alias method (`nce/alias.py`). A uniform point in [i, i + 1) gives
        # the word i if it is below threshold i, and otherwise that word's alias.
        self._alias_thresholds = cell_probs + np.arange(len(cell_probs))
        self._aliases = aliases.astype(np.int32)

    def sample(self, chunk: Chunk) -> tuple[Ids, Ids]:
        """Return the words that subsampling keeps, and (blocks, draws_per_block) noise words.

        A line end is added after each span.
        """
        words, noise = core.sample_words_and_noise(
            self._corpus_ids,
            np.ascontiguousarray(chunk.spans),
            chunk.seed,
            self.end_id,
            self.draws_per_block,
            self._keep_probs,
            self._alias_thresholds,
            self._aliases,
        )
        return words, noise.reshape(-1, self.draws_per_block)


def keep_probabilities(counts: Integers, threshold: float) -> Doubles:
    """Return the probability that word2vec's subsampling keeps each word.

    For a frequency f and a threshold t, it is √(t/f) + t/f, or 1 if that is more. A threshold of 0
    keeps every word.
    """
    if not threshold:
        return np.ones(len(counts))
    ratios: Doubles = threshold * counts.sum() / np.maximum(counts, 1)
    return (np.sqrt(ratios) + ratios).clip(max=1)
