"""The backend for a CPU: it hands a model to the C++ core, and shares the work among threads.

`core/lm/scorer.h` describes what happens to the tokens there.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Ids, Integers
from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.properties import cached_property
from nce_lm.base.workers import map_with_thread_each
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import (
    FOREIGN_STATE,
    AdvanceFunction,
    Compute,
    LogZMethod,
    State,
    StepFunction,
    TokenScores,
)
from nce_lm.lm.backends.core_model import make_core_model
from nce_lm.lm.backends.core_threads import Span, count_threads, map_over_spans
from nce_lm.lm.backends.network import GateOutput, NetworkBackend, NetworkOutput
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.storage.quantisation import dequantise_weights
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText

Result = TypeVar("Result")

# A short text's log-probability, its numbers of tokens and of unknown words, and each token's
# log-probability as the bytes of a float64. It is a plain tuple, since that is quickest to make.
ShortTextScore = tuple[float, int, int, bytes]

# The networks that the core can run.
CORE_ARCHITECTURES = ("lstm", "log-bilinear")

# Rough costs for a token, in multiplications or in the time that so many would take. They decide
# only how work is shared among threads.
_MATRICES_PER_LSTM_LAYER = 10  # Each is dim by dim. The LSTM's gates alone have eight.
_COST_OF_COUNTS_AND_GATE = 10_000

# For work that needs no ln Z. A constant is the method that takes the least preparation.
_NO_LOG_Z = LogZMethod("mean")
# A state ends with this many bytes, which say what model it belongs to.
_MODEL_TAG_BYTES = 8

# An empty array tells the core that an argument is absent, or that a result is not wanted.
_NO_FLOATS = np.zeros(0, np.float32)
_NO_IDS = np.zeros(0, np.int32)
_NO_MATCHES = np.zeros(0, np.int64)


class _ScorerPool:
    """The core's scorers for one way of finding ln Z. Only one thread at a time may use each."""

    def __init__(self, normaliser: core.Normaliser) -> None:
        self.normaliser = normaliser
        self.idle: list[core.Scorer] = []  # Append a scorer to this when it is no longer needed.

    def take(self) -> core.Scorer:
        """Return an idle scorer, or a new one. It takes no lock, which a fork could leave held."""
        try:
            return self.idle.pop()
        except IndexError:
            return core.Scorer(self.normaliser)


class _TokenArrays(NamedTuple):
    """The last arguments of `core.Scorer.score`. Each has one row for each token, or is empty."""

    given_matches: Integers
    log_probs: Doubles
    log_zs: Floats
    softmax_posteriors: Floats = _NO_FLOATS
    longest_ngram_counts: Ids = _NO_IDS
    hidden: Floats = _NO_FLOATS


class CoreBackend(NetworkBackend):
    """Runs a model in the core, which reads the tables and the counts where they are mapped."""

    def __init__(self, model: LanguageModel, compute: Compute) -> None:
        """Raise ValueError or LookupError if the model's arrays do not fit each other."""
        self.model = model
        self.compute = compute
        self.max_history = model.config.model.span
        self._core_model = make_core_model(model)
        # Every state ends with this tag, a hash of the vocabulary and of a few trained weights.
        bias = model.weights["network.projection.bias"].astype(np.float32)
        self._model_tag = int(checksum_bytes([model.vocabulary.table, bias.data]), 16)
        self._pools: dict[LogZMethod, _ScorerPool] = {}

    def score_in_batches(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        matches: Matches | None = None,
    ) -> Iterator[TokenScores]:
        def score_span(scorers: list[core.Scorer], ids: Ids, span: Span) -> TokenScores:
            scores = TokenScores.allocate(span.positions)
            arrays = _TokenArrays(
                _rows_for_core(matches, span.positions) if matches else _NO_MATCHES,
                scores.log_probs,
                scores.log_zs,
                scores.softmax_posteriors,
                scores.longest_ngram_counts,
            )
            _score_together(scorers, ids, span, arrays)
            return scores

        return self._map_over_spans(score_span, text, method, context, self._pool(method))

    def run_network(
        self, text: EncodedText, method: LogZMethod, context: Context = "line"
    ) -> NetworkOutput:
        num_tokens = len(text.ids)
        output = NetworkOutput(
            hidden=np.empty((num_tokens, self.model.config.model.dim or 0), np.float32),
            log_probs=np.empty(num_tokens),
            log_zs=np.empty(num_tokens, np.float32),
        )

        def fill_span(scorers: list[core.Scorer], ids: Ids, span: Span) -> None:
            arrays = _TokenArrays(
                _NO_MATCHES,
                output.log_probs[span.positions],
                output.log_zs[span.positions],
                hidden=output.hidden[span.positions],
            )
            _score_together(scorers, ids, span, arrays)

        # This pool is not kept, since fitting the ln Z head uses each of many shortlists once.
        pool = _ScorerPool(self._make_normaliser(method))
        for _ in self._map_over_spans(fill_span, text, method, context, pool):
            pass
        return output

    def run_gate(self, hidden: Floats, matches: Matches) -> GateOutput:
        rows = _rows_for_core(matches, slice(None))
        logits, count_log_probs, num_known = self._core_model.compute_gate_logits(hidden, rows)
        one_row_each = (len(hidden), -1)
        return GateOutput(
            logits.reshape(one_row_each), count_log_probs.reshape(one_row_each), num_known
        )

    @cached_property
    def start_state(self) -> State:
        return self._make_stepper(_NO_LOG_Z).start_state()

    def step_function(self, method: LogZMethod) -> StepFunction:
        return self._make_stepper(method).step_by_id

    def advance_function(self, method: LogZMethod, fallback: AdvanceFunction) -> AdvanceFunction:
        """Return a function that scores a word of the vocabulary without running any Python.

        Any other word, and any state that is not this model's, is passed to `fallback`.
        """
        return partial(
            self._make_stepper(method).step_by_word, self.model.vocabulary.core_lexicon, fallback
        )

    def short_text_function(self, method: LogZMethod) -> Callable[[bytes | Ids], ShortTextScore]:
        """Return a function that scores whole lines by one call to the core, in one thread.

        It takes their ids, or else clean text whose words are the model's tokens.
        """
        pool = self._pool(method)
        lexicon = self.model.vocabulary.core_lexicon

        def score(text: bytes | Ids) -> ShortTextScore:
            scorer = pool.take()
            if isinstance(text, bytes):
                result = scorer.score_text(lexicon, text)
            else:
                result = scorer.score_ids(text)
            pool.idle.append(scorer)
            return result

        return score

    def next_log_probs(self, states: Sequence[State]) -> Floats:
        words_of_each, recurrent_state_of_each = zip(*map(self._unpack, states), strict=True)
        latest_words = np.array(words_of_each)
        hidden, _ = self.advance_network(latest_words, np.array(recurrent_state_of_each))
        return self.distributions(hidden, latest_words)

    def advance_network(self, latest_words: Ids, recurrent_states: Any) -> tuple[Floats, Any]:
        pool = self._pool(_NO_LOG_Z)
        scorer = pool.take()
        num_histories = len(latest_words)
        if recurrent_states is None:
            recurrent_states = np.zeros((num_histories, scorer.state_size), np.float32)
        words = latest_words[:, -scorer.context_size :].astype(np.int32)
        hidden = scorer.advance_network(words, recurrent_states, num_histories)
        pool.idle.append(scorer)
        return hidden.reshape(num_histories, -1), recurrent_states

    def distributions(self, hidden: Floats, latest_words: Ids) -> Floats:
        pool = self._pool(_NO_LOG_Z)
        scorer = pool.take()
        words = latest_words[:, -scorer.context_size :].astype(np.int32)
        log_probs = np.empty((len(hidden), len(self.model.vocabulary)), np.float32)
        scorer.compute_distributions(self._core_output_layer, hidden, words, log_probs)
        pool.idle.append(scorer)
        return log_probs

    def weight(self, name: str) -> Floats:
        return self._float_weights[name]

    def cost_per_token(self, method: LogZMethod) -> int:
        """Estimate the work of scoring one token, in multiplications."""
        settings = self.model.config.model
        log_z_head = self.model.log_z_head
        if method.log_z == "exact":
            terms_of_z = len(self.model.vocabulary)
        elif method.log_z == "learnt":
            terms_of_z = len(log_z_head["offsets"]) if log_z_head else 0
        else:
            terms_of_z = method.shortlist_size
        padded_dim = max(settings.dim or 0, core.CACHE_LINE_FLOATS)
        num_matrices = settings.span or _MATRICES_PER_LSTM_LAYER * (settings.layers or 1)
        return padded_dim * (num_matrices * padded_dim + terms_of_z) + _COST_OF_COUNTS_AND_GATE

    def _map_over_spans(
        self,
        function: Callable[[list[core.Scorer], Ids, Span], Result],
        text: EncodedText,
        method: LogZMethod,
        context: Context,
        pool: _ScorerPool,
    ) -> Iterator[Result]:
        """Cut the text into spans, and yield the result of `function` for each."""
        ids = np.ascontiguousarray(text.ids, np.int32)
        cost = self.cost_per_token(method)
        scorers = [pool.take() for _ in range(count_threads(len(ids), cost, self.compute.threads))]
        document_starts = text.document_starts.tolist() if context == "stream" else None
        yield from map_over_spans(function, scorers, ids, document_starts, cost)
        pool.idle.extend(scorers)

    def _unpack(self, state: State) -> tuple[Ids, Floats]:
        """Return the latest words and the recurrent state. `core/lm/stepper.h` has the layout."""
        start = self.start_state
        has_right_size = isinstance(state, bytes) and len(state) == len(start)
        if not (has_right_size and state[-_MODEL_TAG_BYTES:] == start[-_MODEL_TAG_BYTES:]):
            raise ValueError(FOREIGN_STATE)
        recurrent_size, num_words = self._state_sizes
        recurrent_state = np.frombuffer(state, np.float32, recurrent_size)
        latest_words = np.frombuffer(state, np.int32, num_words, offset=recurrent_state.nbytes)
        return latest_words, recurrent_state

    @cached_property
    def _state_sizes(self) -> tuple[int, int]:
        """The numbers of floats and of words at the start of a state."""
        scorer = core.Scorer(self._pool(_NO_LOG_Z).normaliser)
        return scorer.state_size, scorer.context_size

    @cached_property
    def _float_weights(self) -> Arrays:
        return dequantise_weights(self.model.weights, self.model.vocabulary.unigram())

    @cached_property
    def _core_output_layer(self) -> core.LinearLayer:
        return self._core_model.build_output_layer()

    def _make_stepper(self, method: LogZMethod) -> core.Stepper:
        return core.Stepper(self._pool(method).normaliser, self._model_tag)

    def _pool(self, method: LogZMethod) -> _ScorerPool:
        pool = self._pools.get(method)
        if pool is None:  # If two threads get here at once, both take the first pool that is made.
            pool = self._pools.setdefault(method, _ScorerPool(self._make_normaliser(method)))
        return pool

    def _make_normaliser(self, method: LogZMethod) -> core.Normaliser:
        """Tell the core how to find ln Z. With no head, shortlist or constant, it is exact."""
        head_vectors = head_offsets = shortlist = _NO_FLOATS
        constant = math.nan
        uses_int8 = False
        log_z_head = self.model.log_z_head
        if method.log_z == "learnt" and log_z_head:
            head_vectors = np.ascontiguousarray(log_z_head["vectors"])
            head_offsets = np.ascontiguousarray(log_z_head["offsets"])
            # The head of a tiny vocabulary is the output layer itself, and stays exact.
            is_estimate = len(head_offsets) < len(self.model.vocabulary)
            uses_int8 = self.compute.allows_int8 and is_estimate
        elif method.log_z == "shortlist":
            shortlist = self.shortlist(method)
        elif method.log_z == "mean":
            constant = method.constant
        return core.Normaliser(
            self._core_model,
            head_vectors,
            head_offsets,
            shortlist,
            constant,
            method.charges_spelling,
            uses_int8,
        )


def _rows_for_core(matches: Matches, positions: slice) -> Integers:
    """Return the matches of those tokens as the core takes them: [tokens, order - 1, fields]."""
    return np.array([field[:, positions] for field in matches]).T.copy()


def _score_together(scorers: list[core.Scorer], ids: Ids, span: Span, arrays: _TokenArrays) -> None:
    """Score a span of the ids into the arrays. Each scorer's thread takes an equal part."""
    num_tokens = span.stop - span.start

    def score_part(index: int) -> None:
        start = num_tokens * index // len(scorers)
        stop = num_tokens * (index + 1) // len(scorers)
        rows = (array[start:stop] for array in arrays)
        scorers[index].score(ids, span.start + start, span.history_start, span.continues, *rows)

    map_with_thread_each(score_part, range(len(scorers)))
