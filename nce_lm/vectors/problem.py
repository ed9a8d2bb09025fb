"""All that both ways of training need to know, worked out from the plan and the corpus's counts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Ids, Integers
from nce_lm.config.schema import Config
from nce_lm.nce.alias import alias_table
from nce_lm.nce.distributions import DISTRIBUTIONS
from nce_lm.storage.tensors import Arrays
from nce_lm.text.vocabulary import unigram_of
from nce_lm.vectors.subwords import Bags

Spans = tuple[Integers, int]  # starts and ends in the corpus, and a seed for them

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
        corpus: Ids,
        counts: Integers,
        marks: tuple[int, int],
        bags: Bags,
        evidence: Doubles | None = None,
    ) -> None:
        """`marks` are the ids of </s>, which ends a window, and of <unk>, which is passed over.
        `evidence` is how often the input rows' and the context rows' words were seen before.
        """
        settings, counts = plan.vectors, counts.copy()
        assert plan.noise.samples and settings.draws and settings.subsample is not None
        self.is_cbow, self.window, self.bags = settings.arch == "cbow", settings.window, bags
        self.ratio = plan.noise.samples  # the noise words that each pair stands against
        self.draws = settings.draws  # for a block
        self.end_id = marks[0]
        counts[list(marks)] = 0
        keep = keep_probabilities(counts, settings.subsample)
        keep[list(marks)] = 1, 0
        # Of each row in an epoch, after subsampling.
        self.context_counts = kept = counts * keep
        self.input_counts = bags.totals(kept)
        self._freedom: Sequence[Any] = 1, 1
        if evidence is not None:  # a row moves as far as the new text is a part of all that it saw
            passes = max(plan.train.epochs or 1, 1)  # which must not count as more text
            sides = (bags.totals(counts), bags.totals(evidence[0])), (counts, evidence[1])
            self._freedom = [(new + 1e-9) / (new + 1e-9 + passes * old) for new, old in sides]
        unigram = unigram_of(kept)
        noise = DISTRIBUTIONS[plan.noise.name](unigram, plan.noise.power)
        self.offsets = np.zeros(len(counts), np.float32)
        if settings.objective == "binary":
            self.offsets[:] = np.log(unigram / self.ratio / noise)
        own, aliases = alias_table(noise)
        self._corpus = np.asarray(corpus)
        kept_to = own + np.arange(len(own))
        self._chances = (keep * 2**30).astype(np.int32), kept_to, aliases.astype(np.int32)

    def sample(self, spans: Integers, seed: int) -> tuple[Ids, Ids]:
        """The words of those spans that subsampling keeps, and a row of noise for each block."""
        words, noise = core.subsample(
            self._corpus, np.ascontiguousarray(spans), seed, self.end_id, self.draws, *self._chances
        )
        return words, noise.reshape(-1, self.draws)

    def rates(self, batch_words: int) -> list[Floats]:
        """Factors on the rate, for the input rows and for the context rows.

        A rare row has few steps to get there, and a frequent one has many to average over.
        """
        batches, factors = self.context_counts.sum() / batch_words, []
        for counts in (self.input_counts + 1, self.context_counts + 1):
            most = np.minimum(_MOST_RATE, _MOST_PULL * batches / counts)
            factors.append(np.minimum((_PIVOT_COUNT / counts) ** _RATE_POWER, most))
        return [(x * y).astype(np.float32) for x, y in zip(factors, self._freedom, strict=True)]


class Solver(ABC):
    """Holds the two tables, and learns from text."""

    pieces: int  # that a step's text should come in

    @abstractmethod
    def __call__(self, pieces: Sequence[Spans], rate: float) -> Any:
        """Returns the mean loss, which may stay on a device."""

    @abstractmethod
    def shrink(self, amount: float) -> None:
        """Weight decay: multiplies each row by exp(-amount · its factor on the rate)."""

    @abstractmethod
    def tables(self) -> tuple[Floats, Floats]:
        """The inputs and the contexts."""

    @abstractmethod
    def load(self, inputs: Floats, contexts: Floats) -> None: ...

    def state(self) -> Arrays:
        """Its own arrays, so that writing to them restores them."""
        return {}


def keep_probabilities(counts: Integers, threshold: float) -> Doubles:
    """word2vec's subsampling. A threshold of 0 keeps every word."""
    if not threshold:
        return np.ones(len(counts))
    ratios: Doubles = threshold * counts.sum() / np.maximum(counts, 1)
    return (np.sqrt(ratios) + ratios).clip(max=1)
