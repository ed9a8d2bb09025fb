"""A language model as the training loop sees it, whether the core or torch takes its steps.

Both learners read the same batches, follow the same schedule and save the same checkpoints, so
either can resume a run that the other began.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Ids, Integers
from nce_lm.base.names import option, setting_name
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counting import MAX_COUNTED_TOKENS, CountedPositions
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.tensors import Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import EncodedText, TargetTokens
from nce_lm.training.batches import BatchPosition, iterate_batches
from nce_lm.training.learner import Learner

# With counts, a token's NCE loss has the weight m + (1 - m) · r. Here m is this number, and r is
# the fraction of the token's probability that came from the softmax. If m were 0, the counts, which
# are good from the start, would leave the softmax little to learn from.
_MIN_SOFTMAX_WEIGHT = 0.5
# A narrow network cannot learn everything, so it does better to leave more to the counts. This was
# chosen on `prose`, `sotu`, `japanese` and `ptb`. A lower one helps only the largest of those.
_NARROW_MIN_SOFTMAX_WEIGHT = 0.1

# A shorter corpus is read so quickly that a thread for reading it ahead would not repay its cost.
_MIN_READ_AHEAD_TOKENS = 100_000

# The learning rates rise linearly, hold, and then fall linearly to zero.
_WARM_UP_FRACTION = 0.02  # Of the budget.
_COOL_DOWN_FRACTION = 0.6  # Of the budget.
_FIRST_RATE_FACTOR = 0.05  # The fraction of the peak rates that the first step has.


class LanguageLearner(Learner):
    """A language model in training. Its `config` must have no setting left open."""

    def __init__(self, corpus: Corpus, config: Config, runtime: Runtime) -> None:
        self.corpus = corpus
        self.config = config
        self.runtime = runtime
        self.step_tokens = batch_tokens(config)
        self.position = BatchPosition()  # Where the next batch starts.
        self.counts: Trie | None = None  # If the model has any, set this before the first step.
        self.divergence_advice = (
            f"Lower {setting_name('train.learning_rate')} and "
            f"{setting_name('train.row_learning_rate')} with {option('--set')}, or try "
            f"{option('--precision', 'fp32')}."
        )

    def learn(self, spent: float) -> Any:
        batch, self.position = next(self._batches)
        return self.step(batch, rate_factor(spent))

    @abstractmethod
    def step(self, batch: Any, rate_factor: float) -> Any:
        """Learn from a batch that `prepare_batches` made, and return the objective's mean loss.

        Both learning rates are multiplied by `rate_factor`.
        """

    @abstractmethod
    def backend(self, model: LanguageModel, is_alone: bool = False) -> NetworkBackend:
        """Return a backend for the model, with the learner's present weights in place of its own.

        The ranks share the backend's work, unless this rank `is_alone` in using it.
        """

    @abstractmethod
    def correct_gate(self, correction: Arrays) -> None:
        """Replace the weights that hold the gate's correction. See `fitting/gate.py`."""

    def prepare_batches(
        self, batches: Iterator[tuple[TargetTokens, BatchPosition]]
    ) -> Iterator[tuple[Any, BatchPosition]]:
        """Turn batches of tokens into whatever `step` takes. By default it takes them unchanged."""
        return batches

    @property
    def noise_unigram(self) -> Doubles:
        """The word frequencies that the noise distribution is made from.

        A model that has another run's vocabulary expects other frequencies than the corpus has. The
        noise must push down the words that the corpus lacks, so it follows the mean of the two.
        Batch noise cannot, since it is the corpus itself.
        """
        if self.config.noise.name == "batch":
            return self.corpus.unigram
        return (self.corpus.vocabulary.unigram() + self.corpus.unigram) / 2

    @property
    def counted_corpus(self) -> "CountedCorpus":
        """The corpus as the core reads it. Ask for it only once `counts` has been set."""
        unigram = self.corpus.vocabulary.unigram()
        return counted_corpus(self.corpus.text, unigram, self.counts, self.config)

    @cached_property
    def _batches(self) -> Iterator[tuple[Any, BatchPosition]]:
        """This rank's batches. They start at the first step, once `position` has been restored."""
        train, ranks = self.config.train, self.runtime.ranks
        assert train.window and train.sequences
        is_long_corpus = len(self.corpus.text.ids) > _MIN_READ_AHEAD_TOKENS
        batches = iterate_batches(
            self.corpus.text,
            self.corpus.vocabulary.end_id,
            self.config.model.context,
            window=train.window,
            sequences=train.sequences // ranks.count,
            seed=train.seed,
            rank_and_count=(ranks.rank, ranks.count),
            position=self.position,
            reads_ahead=self.runtime.threads > 1 and is_long_corpus,
        )
        return self.prepare_batches(batches)


def rate_factor(spent: float) -> float:
    """Return the fraction of the peak learning rate, when that fraction of the budget is spent."""
    warming_up = _FIRST_RATE_FACTOR + spent / _WARM_UP_FRACTION
    cooling_down = (1 - spent) / _COOL_DOWN_FRACTION
    return max(0.0, min(warming_up, 1.0, cooling_down))


def min_softmax_weight(config: Config) -> float:
    """Return the least weight that a token's NCE loss can have, in a model with counts."""
    return _NARROW_MIN_SOFTMAX_WEIGHT if config.model.narrow else _MIN_SOFTMAX_WEIGHT


def batch_tokens(config: Config) -> int:
    """Return the number of tokens in one step, over all the ranks."""
    assert config.train.window and config.train.sequences
    return config.train.window * config.train.sequences


def noise_words_per_token(config: Config) -> int:
    """Return k, the number of noise words that each target is compared with."""
    assert config.train.window
    if config.noise.name == "batch":  # They are the targets of all the other sequences.
        return batch_tokens(config) - config.train.window
    return config.noise.samples or 0


def is_on_one_gpu(runtime: Runtime) -> bool:
    """Return whether the whole job runs on a single GPU, as CUDA graphs require."""
    return not runtime.is_cpu and runtime.ranks.count == 1


class CountedCorpus(NamedTuple):
    """What the core needs in order to leave a token out of the counts, which already include it.

    It reads the fields in this order, into the struct of this name in `core/lm/leave_one_out.h`.
    """

    trie: core.Trie | None  # None if the model has no counts.
    ids: Ids
    min_counts: Integers | tuple[()]
    # The corpus is cut into blocks, and only so many tokens of each may have been counted.
    block_length: int
    counted_per_block: int
    # The rest is for the history cache. A model without one has no `log_unigram`.
    log_unigram: Floats | tuple[()] = ()
    document_starts: Integers | tuple[()] = ()  # There are none if each line is a history.


def counted_corpus(
    text: EncodedText, unigram: Doubles, counts: Trie | None, config: Config
) -> CountedCorpus:
    """Return the corpus together with its counts, and with the positions that were counted."""
    ids = text.ids
    max_tokens = config.train.counted_tokens or MAX_COUNTED_TOKENS
    pattern = CountedPositions(len(ids), max_tokens).pattern()
    if not counts:
        return CountedCorpus(None, ids, (), *pattern)
    corpus = CountedCorpus(counts.core, ids, counts.min_counts, *pattern)
    if config.model.has_cache:
        corpus = corpus._replace(log_unigram=np.log(unigram).astype(np.float32))
    if config.model.context == "stream":
        corpus = corpus._replace(document_starts=text.document_starts)
    return corpus
