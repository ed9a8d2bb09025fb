"""All that both ways of training need to know, worked out from the plan and the corpus's counts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Config
from nce_lm.corpus.vocabulary import unigram_of
from nce_lm.noise import NOISES, Statistics
from nce_lm.noise.base import ContextFree
from nce_lm.runtime.device import Runtime
from nce_lm.training.vectors.plan import keep_probabilities, rate_factors
from nce_lm.vectors.subwords import Bags

BLOCK_WORDS = 32  # that share their noise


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

    @property
    def rates(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Factors on the rate, for the input rows and for the context rows."""
        return rate_factors(self.input_counts), rate_factors(self.context_counts)
