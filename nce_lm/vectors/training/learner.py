"""Word vectors as the shared training loop sees them: something that takes steps and has weights.

The learner decides what text each step reads, at what rate, and when weight decay is due. A backend
does the arithmetic.
"""

from typing import Any

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.names import option
from nce_lm.config.schema import Config
from nce_lm.config.values import parse_ngram_lengths
from nce_lm.devices.runtime import Runtime
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.training.batches import BLOCK_TOKENS, TokenStream
from nce_lm.training.learner import Learner
from nce_lm.vectors.subwords import NgramVocabulary
from nce_lm.vectors.training.backend import Backend, TrainingSetup
from nce_lm.vectors.training.core_backend import CoreBackend
from nce_lm.vectors.training.initialisation import random_rows
from nce_lm.vectors.training.sampling import Chunk, Sampler
from nce_lm.vectors.weights import (
    CENTRE,
    CONTEXT_TABLE,
    EVIDENCE,
    NGRAM_KEYS,
    NGRAM_TABLE,
    SCALE,
    WORD_TABLE,
    stored_ngrams,
)

# Weight decay takes a pass over both tables, so it is applied only this often, and not every step.
_DECAYS_PER_EPOCH = 8
_BYTES_PER_PARAMETER = 2 * 4  # A float32, and its copy while the tables are saved.


class VectorLearner(Learner):
    """Trains by SGD, with a learning rate that falls linearly to zero."""

    needs_free_cores = False  # Its threads wait for each other only at the end of a step.

    def __init__(
        self, plan: Config, corpus: Corpus, runtime: Runtime, initial_weights: Arrays
    ) -> None:
        """If `initial_weights` is empty, training starts from random weights."""
        dim = plan.model.dim
        assert dim and plan.vectors.step_tokens and plan.train.row_learning_rate
        self.divergence_advice = f"Lower train.row_learning_rate with {option('--set')}."
        self.step_tokens = plan.vectors.step_tokens
        self._initial_rate = plan.train.row_learning_rate
        self._weight_decay = plan.vectors.weight_decay or 0.0
        self._seed = plan.train.seed
        self._stream = TokenStream(len(corpus.text.ids), self._seed)

        words = corpus.vocabulary.words
        if initial_weights:
            ngrams = stored_ngrams(initial_weights, plan.vectors)
        else:
            ngrams = NgramVocabulary.from_words(words, parse_ngram_lengths(plan.vectors.subwords))
        self._num_words = len(words)
        self._fixed_weights = {
            name: initial_weights[name]
            for name in (CENTRE, EVIDENCE, SCALE)
            if name in initial_weights
        }
        self._fixed_weights[NGRAM_KEYS] = ngrams.keys

        num_input_rows = len(words) + len(ngrams.keys)
        num_rows = num_input_rows + len(words)
        self.parameters = num_rows * dim
        _refuse_if_too_large(num_rows, dim, runtime)
        setup = _make_setup(plan, corpus, ngrams, initial_weights.get(EVIDENCE))
        self._backend = _choose_backend(setup, dim, runtime)
        if initial_weights:
            self.load_weights(initial_weights)
        else:
            inputs = random_rows(num_input_rows, dim, self._seed)
            self._backend.load_tables(inputs, np.zeros((len(words), dim), np.float32))

    def learn(self, spent: float) -> Any:
        """Take one step, when the fraction `spent` of the budget has gone. Return the mean loss.

        Weight decay comes first, if this step's text crosses a point at which it is due. Over an
        epoch, its amounts add up to weight_decay · rate.
        """
        rate = self._initial_rate * (1 - spent)
        decays_before = self._decays_so_far()
        chunks = self._take_chunks()
        decays_due = self._decays_so_far() - decays_before
        decay = self._weight_decay * decays_due / _DECAYS_PER_EPOCH
        if decay:
            self._backend.decay(decay * rate)
        return self._backend.learn(chunks, rate)

    def weights(self) -> Arrays:
        inputs, contexts = self._backend.tables()
        return {
            WORD_TABLE: inputs[: self._num_words],
            NGRAM_TABLE: inputs[self._num_words :],
            CONTEXT_TABLE: contexts,
            **self._fixed_weights,
        }

    def load_weights(self, weights: Arrays) -> None:
        if any(weights[name].shape != table.shape for name, table in self.weights().items()):
            raise ValueError(MISMATCH)
        inputs = np.concatenate([weights[WORD_TABLE], weights[NGRAM_TABLE]])
        self._backend.load_tables(inputs, weights[CONTEXT_TABLE])

    def state(self) -> Arrays:
        return {"position": np.array(self._stream.taken)} | self._backend.state()

    def load_state(self, state: Arrays, is_same_arithmetic: bool) -> None:
        self._stream.taken = int(state["position"])
        for name, array in self._backend.state().items():
            array[:] = state.get(name, 0)  # A checkpoint may lack them, as one from a GPU does.

    def _take_chunks(self) -> list[Chunk]:
        """Take the next `step_tokens` tokens of the corpus, in nearly equal chunks."""
        # The seeds depend only on the position in the corpus, so no random state needs saving.
        random = np.random.default_rng([self._seed, self._stream.taken])
        num_chunks = max(min(self._backend.chunks_per_step, self.step_tokens // BLOCK_TOKENS), 1)
        sizes = np.diff(np.linspace(0, self.step_tokens, num_chunks + 1).round()).astype(int)
        return [
            Chunk(self._stream.take(size), seed=int(random.integers(2**63)))
            for size in sizes.tolist()
        ]

    def _decays_so_far(self) -> int:
        """Return how many times weight decay has come due in the text that has been taken."""
        return self._stream.taken * _DECAYS_PER_EPOCH // self._stream.corpus_tokens


def _refuse_if_too_large(num_rows: int, dim: int, runtime: Runtime) -> None:
    runtime.refuse_if_over_memory(
        _BYTES_PER_PARAMETER * num_rows * dim,
        f"{num_rows:,} rows of {dim:,} dimensions",
        f"{option('--dim')} or {option('--max-vocab')}",
    )


def _make_setup(
    plan: Config, corpus: Corpus, ngrams: NgramVocabulary, evidence: Doubles | None
) -> TrainingSetup:
    vocabulary = corpus.vocabulary
    corpus_ids = np.asarray(corpus.text.ids)
    sampler = Sampler(plan, corpus_ids, corpus.counts, vocabulary.end_id, vocabulary.unk_id)
    return TrainingSetup.from_plan(plan, sampler, ngrams.input_bags(vocabulary.words), evidence)


def _choose_backend(setup: TrainingSetup, dim: int, runtime: Any) -> Backend:
    """Return the backend for a runtime, which is a `TorchRuntime` unless it is a CPU's."""
    if runtime.is_cpu:
        return CoreBackend(setup, dim, runtime.threads)
    from nce_lm.vectors.training.torch_backend import TorchBackend  # Only a GPU needs torch.

    return TorchBackend(setup, dim, runtime)
