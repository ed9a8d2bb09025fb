"""All that both ways of training need to know, worked out from the plan and the corpus's counts."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Config
from nce_lm.nn.device import Runtime
from nce_lm.nn.noise import NOISES, ContextFree, Statistics
from nce_lm.text.vocabulary import unigram_of
from nce_lm.vectors.subwords import Bags

# Makes a piece of text when it is called, and has a seed for that piece's noise.
Piece = tuple[Callable[[], NDArray[np.int32]], int]

BLOCK_WORDS = 32  # that share their noise

# A row that is seen this often in an epoch learns at the rate itself.
_PIVOT_COUNT = 500
_RATE_POWER, _MOST_RATE = 0.4, 3.0
# A row's changes in a batch are all made from where it stood, so a frequent one would overshoot.
# Its factor times its expected count in a batch is kept under this.
_MOST_PULL = 4.0


class Problem:
    """The odds that w is data rather than noise are exp(hidden · contexts[w] + offsets[w])."""

    def __init__(
        self,
        plan: Config,
        counts: NDArray[np.int64],
        marks: tuple[int, int],
        bags: Bags,
        runtime: Runtime,
    ) -> None:
        """`marks` are the ids of </s>, which ends a window, and of <unk>, which is passed over."""
        settings, counts = plan.vectors, counts.copy()
        assert plan.noise.samples and settings.draws and settings.subsample is not None
        self.is_cbow, self.window, self.bags = settings.arch == "cbow", settings.window, bags
        self.ratio = plan.noise.samples  # the noise words that each pair stands against
        self.draws = settings.draws  # for a block
        self.end_id = marks[0]
        counts[list(marks)] = 0
        self.keep = keep_probabilities(counts, settings.subsample)
        self.keep[list(marks)] = 1, 0
        # Of each row in an epoch, after subsampling.
        self.context_counts = kept = counts * self.keep
        self.input_counts = np.bincount(bags.rows, np.repeat(kept, np.diff(bags.starts)))
        unigram = unigram_of(kept)
        noise = NOISES[plan.noise.name](Statistics(unigram), plan.noise, runtime.device)
        assert isinstance(noise, ContextFree)
        self.noise, self.offsets = noise, np.zeros(len(counts), np.float32)
        if settings.objective == "binary":
            self.offsets[:] = np.log(unigram / self.ratio) - noise.log_probabilities

    def rates(self, batch_words: int) -> list[NDArray[np.float32]]:
        """Factors on the rate, for the input rows and for the context rows.

        A rare row has few steps to get there, and a frequent one has many to average over.
        """
        batches, factors = self.context_counts.sum() / batch_words, []
        for counts in (self.input_counts + 1, self.context_counts + 1):
            most = np.minimum(_MOST_RATE, _MOST_PULL * batches / counts)
            factors.append(np.minimum((_PIVOT_COUNT / counts) ** _RATE_POWER, most))
        return [factor.astype(np.float32) for factor in factors]


def keep_probabilities(counts: NDArray[np.int64], threshold: float) -> NDArray[np.float64]:
    """word2vec's subsampling. A threshold of 0 keeps every word."""
    if not threshold:
        return np.ones(len(counts))
    ratios: NDArray[np.float64] = threshold * counts.sum() / np.maximum(counts, 1)
    return (np.sqrt(ratios) + ratios).clip(max=1)
