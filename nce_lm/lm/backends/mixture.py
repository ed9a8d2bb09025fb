"""The backend of a mixture of whole models, whose vocabularies may differ.

    p(w | h) = Σ_i weight_i · p_i(w | h)

The mixture's vocabulary has the words of all its members. A member's <unk> stands for the words
that it lacks and for those that all lack, and its probability is divided among them by their
frequencies. So every member sums to one over the same words, and so does the mixture.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import (
    FOREIGN_STATE,
    Backend,
    Compute,
    LogZMethod,
    State,
    StepFunction,
    TokenScores,
)
from nce_lm.lm.backends.kenlm import KenlmBackend
from nce_lm.lm.backends.log_z import choose_log_z, default_log_z
from nce_lm.lm.model import Mixture
from nce_lm.lm.ngrams.counts import TokenCounts
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.vocabulary import Vocabulary

# The members score about this many tokens at a time, so that memory stays flat.
_BATCH_TOKENS = 1 << 15


class MemberBackend:
    """A member's backend, extended to the mixture's vocabulary. It is given no unknown word."""

    def __init__(self, backend: Backend | KenlmBackend, joint_vocabulary: Vocabulary) -> None:
        self.backend = backend
        vocabulary = backend.model.vocabulary
        # For each word of the mixture: the member's id for it, or for <unk> if it lacks the word.
        self.member_ids = vocabulary.replace_oov(joint_vocabulary.map_ids_to(vocabulary))
        # Each word gets a fraction of that id's probability, which is 1 if the member has the word.
        is_unknown = self.member_ids == vocabulary.unk_id
        unknown_frequencies = np.where(is_unknown, joint_vocabulary.unigram(), 0)
        fractions = unknown_frequencies / unknown_frequencies.sum()
        self.log_fractions = np.log(np.where(unknown_frequencies > 0, fractions, 1))
        self._methods: dict[LogZMethod, LogZMethod] = {}

    def score(self, text: EncodedText, method: LogZMethod, context: Context) -> TokenScores:
        member_text = EncodedText(self.member_ids[text.ids], text.document_starts, text.byte_count)
        scores = self.backend.score(member_text, self.member_method(method), context)
        return scores._replace(log_probs=scores.log_probs + self.log_fractions[text.ids])

    def step_function(self, method: LogZMethod) -> StepFunction:
        member_step = self.backend.step_function(self.member_method(method))
        member_ids = self.member_ids
        log_fractions = self.log_fractions

        def step(state: State, word: int) -> tuple[float, State, int]:
            log_prob, next_state, ngram_length = member_step(state, member_ids.item(word))
            return log_prob + log_fractions.item(word), next_state, ngram_length

        return step

    def next_log_probs(self, states: Sequence[State]) -> Doubles:
        log_probs = self.backend.next_log_probs(states)
        return np.asarray(log_probs[:, self.member_ids] + self.log_fractions)

    def member_method(self, method: LogZMethod) -> LogZMethod:
        """Return how the member finds ln Z when the mixture is asked for that method.

        "learnt" means each member's own default, since not all may have a good ln Z head. Spelling
        is never charged here, because the mixture charges for it once.
        """
        backend = self.backend
        if isinstance(backend, KenlmBackend):
            return method
        if method not in self._methods:  # Choosing may log a warning, which should come only once.
            name = default_log_z(backend.model) if method.log_z == "learnt" else method.log_z
            self._methods[method] = choose_log_z(backend, name, oov_penalty=False)
        return self._methods[method]


class MixtureBackend(Backend):
    """Mixes the probabilities of its members' backends. A state is a tuple of their states."""

    model: Mixture

    def __init__(
        self, model: Mixture, compute: Compute, backends: Sequence[Backend | KenlmBackend]
    ) -> None:
        """`backends` has one for each member of the model."""
        self.model = model
        self.compute = compute
        self.members = [MemberBackend(backend, model.vocabulary) for backend in backends]
        with np.errstate(divide="ignore"):  # A weight may be 0.
            self._log_weights = np.log([member.weight for member in model.members])
        self.start_state = tuple(backend.start_state for backend in backends)
        limits = [backend.max_history for backend in backends]
        self.max_history = None if None in limits else max(filter(None, limits))

    @cached_property
    def for_single_tokens(self) -> Backend:
        if self.compute.runtime is None:  # Then no member runs in torch.
            return self
        backends = [member.backend for member in self.members]
        quickest = [
            backend.for_single_tokens if isinstance(backend, Backend) else backend
            for backend in backends
        ]
        return MixtureBackend(self.model, self.compute, quickest)

    @cached_property
    def without_history_cache(self) -> Backend:
        backends = [
            member.backend.without_history_cache
            if isinstance(member.backend, Backend)
            else member.backend
            for member in self.members
        ]
        return MixtureBackend(self.model, self.compute, backends)

    def score_in_batches(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        given_counts: TokenCounts | None = None,
    ) -> Iterator[TokenScores]:
        return map(self.mix_scores, self.score_members(text, method, context))

    def score_members(
        self, text: EncodedText, method: LogZMethod, context: Context = "line"
    ) -> Iterator[list[TokenScores]]:
        """For some whole histories at a time, yield a list of each member's scores."""
        one_document = np.zeros(1, np.int64)
        for start, stop in pairwise(self._batch_boundaries(text, context)):
            ids = text.ids[start:stop]
            batch = EncodedText(self.model.vocabulary.replace_oov(ids), one_document, 0)
            spelling = method.spelling_log_probs(ids)
            scores_of_each = []
            for member in self.members:
                scores = member.score(batch, method, context)
                log_probs = scores.log_probs + spelling
                scores = scores._replace(positions=slice(start, stop), log_probs=log_probs)
                scores_of_each.append(scores)
            yield scores_of_each

    def mix_scores(self, scores_of_each: list[TokenScores]) -> TokenScores:
        """Mix the members' scores of the same tokens.

        Only probabilities can be mixed. The other figures come from the member that finds these
        tokens likeliest.
        """
        log_probs = self.mix([scores.log_probs for scores in scores_of_each])
        best = max(scores_of_each, key=lambda scores: scores.log_probs.sum())
        return best._replace(log_probs=log_probs)

    def step_function(self, method: LogZMethod) -> StepFunction:
        member_steps = [member.step_function(method) for member in self.members]
        unk_id = self.model.vocabulary.unk_id

        def step(state: State, word: int) -> tuple[float, State, int]:
            if not (isinstance(state, tuple) and len(state) == len(member_steps)):
                raise ValueError(FOREIGN_STATE)
            known_word = unk_id if word < 0 else word
            results = [
                member_step(member_state, known_word)
                for member_step, member_state in zip(member_steps, state, strict=True)
            ]
            log_probs, next_states, ngram_lengths = zip(*results, strict=True)
            spelling = method.spelling_log_probs(np.array(word, np.int32))
            return float(self.mix(log_probs) + spelling), next_states, max(ngram_lengths)

        return step

    def next_log_probs(self, states: Sequence[State]) -> Doubles:
        states_of_each = zip(*states, strict=True)
        log_probs_of_each = [
            member.next_log_probs(member_states)
            for member, member_states in zip(self.members, states_of_each, strict=True)
        ]
        return self.mix(log_probs_of_each)

    def mix(self, log_probs_of_each: Sequence[Any]) -> Doubles:
        """Return ln Σ_i weight_i · p_i, given each member's ln p_i as a number or an array."""
        members_last = np.transpose(log_probs_of_each)
        mixed: Doubles = np.logaddexp.reduce(members_last + self._log_weights, axis=-1)
        return mixed.T

    def _batch_boundaries(self, text: EncodedText, context: Context) -> list[int]:
        """Return where to cut the text: at each document, or at a line's end now and then."""
        if context == "stream":
            return [*text.document_starts.tolist(), len(text.ids)]
        line_ends = np.flatnonzero(text.ids == self.model.vocabulary.end_id) + 1
        batch_numbers = line_ends // _BATCH_TOKENS
        # No batch has the number -1, so the text's last line also ends a batch.
        is_last_of_batch = np.diff(batch_numbers, append=-1) != 0
        return [0, *line_ends[is_last_of_batch].tolist()]
