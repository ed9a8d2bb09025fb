"""All that both ways of training need to know, worked out from the plan and the corpus's counts."""

from collections.abc import Callable
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Problem:
    """The odds that w is data rather than noise are exp(hidden · contexts[w] + offsets[w])."""

    is_cbow: bool
    window: int
    ratio: int  # the noise words that each pair stands against
    draws: int  # for a block
    end_id: int
    keep: NDArray[np.float64]  # each word's chance of being trained on
    noise: ContextFree
    offsets: NDArray[np.float32]
    bags: Bags
    input_counts: NDArray[np.float64]  # of each row in an epoch, after subsampling
    context_counts: NDArray[np.float64]

    @classmethod
    def of(
        cls,
        plan: Config,
        counts: NDArray[np.int64],
        marks: tuple[int, int],
        bags: Bags,
        runtime: Runtime,
    ) -> "Problem":
        """`marks` are the ids of </s>, which ends a window, and of <unk>, which is passed over."""
        settings, ratio = plan.vectors, plan.noise.samples
        assert ratio and settings.draws and settings.subsample is not None
        counts = counts.copy()
        counts[list(marks)] = 0
        keep = keep_probabilities(counts, settings.subsample)
        keep[list(marks)] = 1, 0
        kept = counts * keep
        unigram = unigram_of(kept)
        noise = NOISES[plan.noise.name](Statistics(unigram), plan.noise, runtime.device)
        assert isinstance(noise, ContextFree)
        offsets = np.zeros(len(counts), np.float32)
        if settings.objective == "binary":
            offsets[:] = np.log(unigram / ratio) - noise.log_probabilities
        input_counts = np.bincount(bags.rows, np.repeat(kept, np.diff(bags.starts)))
        return cls(
            settings.arch == "cbow",
            settings.window,
            ratio,
            settings.draws,
            marks[0],
            keep,
            noise,
            offsets,
            bags,
            input_counts.astype(np.float64),
            kept,
        )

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
