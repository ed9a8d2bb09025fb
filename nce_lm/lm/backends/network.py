"""What the backends of a single model offer beyond scores: the network's own outputs.

Fitting, sampling and distillation need those. A mixture has no one network, so it lacks them.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Ids, Indices
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import Backend, LogZMethod
from nce_lm.lm.model import Calibration, LanguageModel
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.nce.shortlist import shortlist_weights
from nce_lm.text.encoded_text import EncodedText

_CACHE_EVIDENCE_ROWS = 5


class NetworkOutput(NamedTuple):
    """What the network alone, without the counts, makes of each token of a text."""

    hidden: Floats  # [tokens, dim]
    log_probs: Doubles  # Under the softmax.
    log_zs: Floats


class GateOutput(NamedTuple):
    """What the gate makes of some tokens, before the correction that `fitting/gate.py` fits.

    `nn/gate.py` explains the components and their masks.
    """

    logits: Floats  # [tokens, components], with -inf for a masked component
    observed_log_probs: Floats  # [tokens, components - 1]: under each component but the softmax
    num_known_contexts: Ids  # [tokens]: how many of the token's contexts the corpus has


class NetworkBackend(Backend):
    """The backend of a single model: one network, with or without counts."""

    model: LanguageModel
    fills_cache: bool  # It is false if the model has no history cache, or that is to stay empty.
    # Filled in by `get_calibration`, for a model that was stored without a calibration.
    measured_calibration: Calibration | None = None

    @property
    @abstractmethod
    def without_history_cache(self) -> "NetworkBackend":
        """The backend of the same network, in which the history cache always stays empty."""

    @abstractmethod
    def weight(self, name: str) -> Floats:
        """Return one of the model's weights as it is now, and not quantised."""

    @abstractmethod
    def run_network(
        self, text: EncodedText, method: LogZMethod, context: Context = "line"
    ) -> NetworkOutput:
        """Return the network's output for the whole text, on every rank."""

    @abstractmethod
    def run_gate(self, hidden: Floats, matches: Matches, cache: Floats | None) -> GateOutput:
        """Return the gate's output, from some tokens' vectors, matches and `cache_evidence`."""

    @abstractmethod
    def advance_network(self, latest_words: Ids, recurrent_states: Any) -> tuple[Floats, Any]:
        """Read one more word of each of several histories.

        `latest_words` is [histories, words], and the last column is read. `recurrent_states` is
        None at first, and then what the last call returned. Return [histories, dim] hidden vectors
        and the new recurrent states.
        """

    @abstractmethod
    def distributions(self, hidden: Floats, latest_words: Ids) -> Floats:
        """Return the exact log-probability of every token after each history.

        The result is [histories, vocabulary]. The arguments are as for `advance_network`.
        """

    def cache_evidence(
        self, text: EncodedText, context: Context, positions: Indices | None = None
    ) -> Floats | None:
        """Return what the history cache says of a text's tokens, or None if the model has none.

        The result is [5, tokens], for the tokens at those positions or else for all.
        """
        if not self.model.config.model.has_cache:
            return None
        if positions is None:
            positions = np.arange(len(text.ids))
        document_starts = text.document_starts if context == "stream" else np.zeros(0, np.int64)
        order = positions.argsort()  # The core reads neighbouring tokens together.
        rows = self._history_cache.compute_evidence(text.ids, document_starts, positions[order])
        evidence = np.empty((_CACHE_EVIDENCE_ROWS, len(positions)), np.float32)
        evidence[:, order] = rows.reshape(evidence.shape)
        return evidence

    def output_layer(self, words: slice | Indices = slice(None)) -> tuple[Floats, Floats]:
        """Return the words' vectors and offsets, so that score = hidden · vector + offset.

        `nn/model.py` has the formula that the offsets come from.
        """
        table = "words.weight" if self.model.config.model.tied else "untied_words.weight"
        offsets = self.weight("log_unigram")[words] - self.weight("gamma")
        return self.weight(table)[words], offsets

    def line_start_words(self, num_histories: int) -> Ids:
        """Return the `latest_words` of that many histories, each at the start of a line."""
        cached_words = core.HISTORY_CACHE_SIZE if self.fills_cache else 0
        num_words = max(self.model.order, self.model.config.model.span or 1, cached_words)
        return np.full((num_histories, num_words), self.model.vocabulary.end_id, np.int32)

    def shortlist(self, method: LogZMethod) -> Floats:
        """Return each word's weight in the sum that estimates Z, which is 0 if it is not listed."""
        size = method.shortlist_size
        phase = method.shortlist_phase
        frequencies = self.model.word_frequencies
        if frequencies is None:
            return shortlist_weights(self.model.vocabulary.unigram(), size, phase)
        # `shortlist_weights` needs the commonest words first, as a vocabulary has them.
        by_frequency = np.argsort(-frequencies, kind="stable")
        sorted_weights = shortlist_weights(frequencies[by_frequency].astype(float), size, phase)
        return sorted_weights[by_frequency.argsort()]

    @cached_property
    def _history_cache(self) -> core.HistoryCache:
        vocabulary = self.model.vocabulary
        log_unigram = np.log(vocabulary.unigram()).astype(np.float32)
        return core.HistoryCache(
            log_unigram, vocabulary.end_id, vocabulary.unk_id, self.fills_cache
        )
