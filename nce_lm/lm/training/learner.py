"""A language model as the loop sees it, whether the core or torch takes its steps."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from nce_lm.base.arrays import Doubles, Ids
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counting import MAX_COUNTED_TOKENS, CountedPositions
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.tensors import Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import TargetTokens
from nce_lm.training.batches import BatchPosition, iterate_batches
from nce_lm.training.learner import Learner

# The softmax learns from each token as far as the mixture relies on it there, and at least this
# much. Otherwise the counts, which are good from the start, would leave it little to learn from.
MIN_SOFTMAX_WEIGHT = 0.5
# Shares of the budget, over which the rates rise and fall.
_WARM_UP, _COOL_DOWN = 0.02, 0.6


class LanguageLearner(Learner):
    """Both kinds save the same checkpoint."""

    divergence_advice = (
        "Lower train.learning_rate and train.row_learning_rate with --set, or try --precision fp32."
    )

    def __init__(self, corpus: Corpus, plan: Config, runtime: Runtime) -> None:
        self.corpus, self.plan, self.runtime = corpus, plan, runtime
        self.step_tokens, self.position = batch_tokens(plan), BatchPosition()
        self.counts: Trie | None = None  # to be given before the first step

    @abstractmethod
    def step(self, batch: Any, rate_factor: float) -> Any:
        """Learns from one of `prepared`, and returns the objective's mean loss."""

    @abstractmethod
    def network(self, parts: LanguageModel, is_alone: bool = False) -> NetworkBackend:
        """With the weights as they are now. Unless it `is_alone`, the ranks share its work."""

    @abstractmethod
    def correct_gate(self, corrections: Arrays) -> None: ...

    def prepared(
        self, data: Iterator[tuple[TargetTokens, BatchPosition]]
    ) -> Iterator[tuple[Any, BatchPosition]]:
        return data

    def learn(self, spent: float) -> Any:
        batch, self.position = next(self._batches)
        return self.step(batch, rate_factor(spent))

    @property
    def noise_unigram(self) -> Doubles:
        """With another run's vocabulary, the model expects other frequencies than the text has.
        Batch noise is the text itself. Any other must also push down the words that it lacks.
        """
        own = self.corpus.unigram
        return (
            own if self.plan.noise.name == "batch" else (self.corpus.vocabulary.unigram() + own) / 2
        )

    @cached_property
    def _batches(self) -> Iterator[tuple[Any, BatchPosition]]:
        train, context, ranks = self.plan.train, self.plan.model.context, self.runtime.ranks
        assert train.window and train.sequences
        text, end_id = self.corpus.text, self.corpus.vocabulary.end_id
        shape, share = (train.window, train.sequences // ranks.count), (ranks.rank, ranks.count)
        return self.prepared(
            iterate_batches(text, end_id, context, *shape, train.seed, share, self.position)
        )


def batch_tokens(plan: Config) -> int:
    assert plan.train.window and plan.train.sequences
    return plan.train.window * plan.train.sequences


def rate_factor(progress: float) -> float:
    """The share of the peak rate when `progress` of the budget, from 0 to 1, is spent."""
    return max(0.0, min(0.05 + progress / _WARM_UP, 1.0, (1 - progress) / _COOL_DOWN))


def counted_corpus(corpus: Ids, counts: Trie | None, plan: Config) -> tuple[object, ...]:
    """`CountedCorpus` in `core/lm/leave_one_out.h`."""
    pattern = CountedPositions(
        len(corpus), plan.train.counted_tokens or MAX_COUNTED_TOKENS
    ).pattern()
    return counts and counts.core, corpus, counts.min_counts if counts else (), *pattern
