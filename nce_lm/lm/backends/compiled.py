"""The backend for a CPU: it hands a model to the C++ core, and shares the work among threads.

`core/lm/scorer.h` describes what happens to the tokens there.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Doubles, Floats, Ids
from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.properties import cached_property
from nce_lm.base.workers import map_with_thread_each
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import (
    FOREIGN_STATE,
    AdvanceFunction,
    Compute,
    LogZMethod,
    SetFunction,
    State,
    StepFunction,
    TokenScores,
)
from nce_lm.lm.backends.core_model import make_core_model
from nce_lm.lm.backends.core_threads import Span, count_threads, map_over_spans
from nce_lm.lm.backends.network import GateOutput, NetworkBackend, NetworkOutput
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counts import Matches, TokenCounts
from nce_lm.lm.ngrams.hash_index import LazyIndex
from nce_lm.storage.quantisation import dequantise_weights
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.tokenizers import WhitespaceTokenizer

Result = TypeVar("Result")
Worker = TypeVar("Worker")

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
_FIELD_BYTES = 4  # The rest of a state is floats and ids, which both have this size.

# An empty array tells the core that an argument is absent, or that a result is not wanted.
_NO_FLOATS = np.zeros(0, np.float32)
_NO_IDS = np.zeros(0, np.int32)


class _Pool(Generic[Worker]):
    """Objects of the core that have buffers, so that only one thread at a time may use each."""

    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self._make_worker = make_worker
        self.idle: list[Worker] = []  # Append a worker to this when it is no longer needed.

    def take(self) -> Worker:
        """Return an idle worker, or a new one. It takes no lock, which a fork could leave held."""
        try:
            return self.idle.pop()
        except IndexError:
            return self._make_worker()

    @contextmanager
    def borrowing(self) -> Iterator[Worker]:
        """Yield a worker, and take it back afterwards."""
        worker = self.take()
        yield worker
        self.idle.append(worker)


class _TokenArrays(NamedTuple):
    """The last arguments of `core.Scorer.score`. Each has one row for each token, or is empty."""

    log_probs: Doubles
    log_zs: Floats
    softmax_posteriors: Floats = _NO_FLOATS
    longest_ngram_counts: Ids = _NO_IDS
    hidden: Floats = _NO_FLOATS


class CoreBackend(NetworkBackend):
    """Runs a model in the core, which reads the tables and the counts where they are mapped."""

    def __init__(self, model: LanguageModel, compute: Compute, fills_cache: bool = True) -> None:
        """Raise ValueError or LookupError if the model's arrays do not fit each other."""
        self.model = model
        self.compute = compute
        self.fills_cache = fills_cache and model.config.model.fills_cache
        self.max_history = None if self.fills_cache else model.config.model.span
        self._core_model = make_core_model(model, self.fills_cache)
        # Every state ends with this tag, a hash of the vocabulary and of a few trained weights.
        bias = model.weights["network.projection.bias"].astype(np.float32)
        self._model_tag = int(checksum_bytes([model.vocabulary.table, bias.data]), 16)
        self._index = model.counts.index if model.counts else LazyIndex()
        self._normalisers: dict[LogZMethod, core.Normaliser] = {}
        self._scorer_pools: dict[tuple[LogZMethod, core.HashIndex | None], _Pool[core.Scorer]] = {}
        self._network_steppers = _Pool(partial(core.NetworkStepper, self._core_model))

    @cached_property
    def without_history_cache(self) -> "CoreBackend":
        if not self.fills_cache:
            return self
        return CoreBackend(self.model, self.compute, fills_cache=False)

    def score_in_batches(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        given_counts: TokenCounts | None = None,
    ) -> Iterator[TokenScores]:
        def score_span(scorers: list[core.Scorer], ids: Ids, span: Span) -> TokenScores:
            scores = TokenScores.allocate(span.positions)
            arrays = _TokenArrays(
                scores.log_probs,
                scores.log_zs,
                scores.softmax_posteriors,
                scores.longest_ngram_counts,
            )
            counts = given_counts.array if given_counts else _NO_FLOATS
            _score_together(scorers, ids, span, counts, arrays)
            return scores

        pool = self._scorers(method, self._index.for_scoring(len(text.ids)))
        return self._map_over_spans(score_span, text, method, context, pool)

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
                output.log_probs[span.positions],
                output.log_zs[span.positions],
                hidden=output.hidden[span.positions],
            )
            _score_together(scorers, ids, span, _NO_FLOATS, arrays)

        # This pool is not kept, since fitting the ln Z head uses each of many shortlists once.
        pool = _Pool(partial(core.Scorer, self._make_normaliser(method), None))
        for _ in self._map_over_spans(fill_span, text, method, context, pool):
            pass
        return output

    def run_gate(self, hidden: Floats, matches: Matches, cache: Floats | None) -> GateOutput:
        counts = matches.token_counts().array
        logits, observed_log_probs, num_known = self._core_model.compute_gate_logits(
            hidden, counts, _NO_FLOATS if cache is None else cache
        )
        one_row_each = (len(hidden), -1)
        return GateOutput(
            logits.reshape(one_row_each), observed_log_probs.reshape(one_row_each), num_known
        )

    @cached_property
    def start_state(self) -> State:
        return core.Stepper(self._normaliser(_NO_LOG_Z), None, self._model_tag).start_state()

    def step_function(self, method: LogZMethod) -> StepFunction:
        return self._make_stepper(method).step_by_id

    def make_word_stepper(
        self,
        method: LogZMethod,
        token_ids: Callable[[Any, bool], tuple[int, ...]],
        fallback: AdvanceFunction,
    ) -> core.WordStepper:
        """Return an object of the core that scores a whole word after a state.

        If words are split only at spaces, it looks up a known word without running any Python.
        Otherwise `token_ids(word, opens_line)` gives it the word's ids. A word without tokens, or
        a state that is not this model's, is passed to `fallback`.
        """
        splits_only_at_spaces = isinstance(self.model.tokenizer, WhitespaceTokenizer)
        lexicon = self.model.vocabulary.core_lexicon if splits_only_at_spaces else None
        return core.WordStepper(self._make_stepper(method), lexicon, token_ids, fallback)

    def short_text_function(self, method: LogZMethod) -> Callable[[bytes | Ids], ShortTextScore]:
        """Return a function that scores whole lines by one call to the core, in one thread.

        It takes their ids, or else clean text whose words are the model's tokens.
        """
        vocabulary = self.model.vocabulary  # Its lexicon is built only if a text needs it.
        find_index = self._index.for_scoring
        index = find_index(0)
        pool = self._scorers(method, index)

        def score(text: bytes | Ids) -> ShortTextScore:
            nonlocal index, pool
            scorer = pool.take()
            if isinstance(text, bytes):
                result = scorer.score_text(vocabulary.core_lexicon, text)
            else:
                result = scorer.score_ids(text)
            pool.idle.append(scorer)
            if index is None:  # It is loaded once these short texts have added up to enough.
                _, num_tokens, _, _ = result
                index = find_index(num_tokens)
                if index is not None:
                    pool = self._scorers(method, index)
            return result

        return score

    def next_log_probs(self, states: Sequence[State]) -> Floats:
        return self.distributions(*self._read_states(states))

    def next_set_function(self, is_member: Booleans) -> SetFunction:
        word_sets = _Pool(partial(core.WordSet, self._core_model, is_member.astype(np.uint8)))

        def set_log_probs(states: Sequence[State]) -> Doubles:
            hidden, latest_words = self._read_states(states)
            with self._predictors.borrowing() as predictor, word_sets.borrowing() as word_set:
                return predictor.compute_set_log_probs(hidden, latest_words, word_set)

        return set_log_probs

    def advance_network(self, latest_words: Ids, recurrent_states: Any) -> tuple[Floats, Any]:
        num_histories = len(latest_words)
        if recurrent_states is None:
            recurrent_states = np.zeros((num_histories, self._core_model.state_size), np.float32)
        context_words = latest_words[:, -self._core_model.context_size :].astype(np.int32)
        with self._network_steppers.borrowing() as stepper:
            hidden = stepper.advance(context_words, recurrent_states, num_histories)
        return hidden.reshape(num_histories, -1), recurrent_states

    def distributions(self, hidden: Floats, latest_words: Ids) -> Floats:
        log_probs = np.empty((len(hidden), len(self.model.vocabulary)), np.float32)
        with self._predictors.borrowing() as predictor:
            predictor.compute_distributions(
                hidden, np.ascontiguousarray(latest_words, np.int32), log_probs
            )
        return log_probs

    def sample_next_words(self, hidden: Floats, latest_words: Ids, uniforms: Doubles) -> Ids:
        """Draw a word from each of the `distributions`, without computing them in full.

        Each history has a number that is uniform in [0, 1). A word of -1 means that the model's
        scores are not finite.
        """
        with self._predictors.borrowing() as predictor:
            return predictor.sample(hidden, np.ascontiguousarray(latest_words, np.int32), uniforms)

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
        pool: _Pool[core.Scorer],
    ) -> Iterator[Result]:
        """Cut the text into spans, and yield the result of `function` for each."""
        ids = np.ascontiguousarray(text.ids, np.int32)
        cost = self.cost_per_token(method)
        scorers = [pool.take() for _ in range(count_threads(len(ids), cost, self.compute.threads))]
        document_starts = text.document_starts.tolist() if context == "stream" else None
        yield from map_over_spans(function, scorers, ids, document_starts, cost)
        pool.idle.extend(scorers)

    def _read_states(self, states: Sequence[State]) -> tuple[Floats, Ids]:
        """Return each state's hidden vector and latest words. See `core/lm/stepper.h`."""
        min_size = len(self.start_state)
        tag = self.start_state[-_MODEL_TAG_BYTES:]
        for state in states:
            if not (isinstance(state, bytes) and len(state) >= min_size and state.endswith(tag)):
                raise ValueError(FOREIGN_STATE)
        recurrent_bytes = _FIELD_BYTES * self._core_model.state_size
        recurrent_parts = bytearray().join([state[:recurrent_bytes] for state in states])
        recurrent_states = np.frombuffer(recurrent_parts, np.float32).reshape(len(states), -1)

        # A state that has fewer words than another gets line ends before them.
        max_size = max(map(len, states))
        line_ends = np.int32(self.model.vocabulary.end_id).tobytes() * (max_size // _FIELD_BYTES)
        word_parts = [
            line_ends[: max_size - len(state)] + state[recurrent_bytes:-_MODEL_TAG_BYTES]
            for state in states
        ]
        latest_words = np.frombuffer(b"".join(word_parts), np.int32).reshape(len(states), -1)
        hidden, _ = self.advance_network(latest_words, recurrent_states)
        return hidden, latest_words

    @cached_property
    def _float_weights(self) -> Arrays:
        return dequantise_weights(self.model.weights, self.model.vocabulary.unigram())

    @cached_property
    def _predictors(self) -> _Pool[core.NextWordPredictor]:
        output_layer = self._core_model.build_output_layer()
        return _Pool(partial(core.NextWordPredictor, self._core_model, output_layer))

    def _make_stepper(self, method: LogZMethod) -> core.Stepper:
        index = self._index.for_scoring(math.inf)  # A decoder may go on for any length of time.
        return core.Stepper(self._normaliser(method), index, self._model_tag)

    def _scorers(self, method: LogZMethod, index: core.HashIndex | None) -> _Pool[core.Scorer]:
        if (method, index) not in self._scorer_pools:
            pool = _Pool(partial(core.Scorer, self._normaliser(method), index))
            self._scorer_pools[method, index] = pool
        return self._scorer_pools[method, index]

    def _normaliser(self, method: LogZMethod) -> core.Normaliser:
        if method not in self._normalisers:
            self._normalisers[method] = self._make_normaliser(method)
        return self._normalisers[method]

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


def _score_together(
    scorers: list[core.Scorer], ids: Ids, span: Span, given_counts: Floats, arrays: _TokenArrays
) -> None:
    """Score a span of the ids into the arrays. Each scorer's thread takes an equal part."""
    num_tokens = span.stop - span.start

    def score_part(index: int) -> None:
        start = num_tokens * index // len(scorers)
        stop = num_tokens * (index + 1) // len(scorers)
        rows = (array[start:stop] for array in arrays)
        scorers[index].score(
            ids, span.start + start, span.history_start, span.continues, given_counts, *rows
        )

    map_with_thread_each(score_part, range(len(scorers)))
