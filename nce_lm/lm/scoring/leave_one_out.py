"""Scores the lines that a model was trained on as it would if they were new.

Such a line gains in three ways, and each is undone:

1. The counts have its n-grams. Those are subtracted, by `ngrams/leave_out.py`.
2. The network knows it a little by heart. That is measured once, by `memorisation.py`, and its
   tokens' costs are raised by that much.
3. The vocabulary has its rarest words. Those cost what unknown words do.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Ids, Indices
from nce_lm.base.errors import ConfigError, log
from nce_lm.base.names import option
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import Backend, LogZMethod
from nce_lm.lm.backends.mixture import MemberBackend, MixtureBackend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counts import TokenCounts
from nce_lm.lm.ngrams.leave_out import leave_out_records
from nce_lm.lm.scoring.plain import TokenScorer
from nce_lm.storage.layout import REPORT
from nce_lm.text.encoded_text import EncodedText

# The most tokens that are left out at once. Each takes some 100 bytes meanwhile.
_BATCH_TOKENS = 1 << 16
# Where a batch begins inside a history, the network first reads this many earlier tokens.
_WARM_UP_TOKENS = 1024


def make_leave_one_out_scorer(
    backend: Backend, method: LogZMethod, context: Context, is_corpus: bool
) -> TokenScorer | None:
    """Return a scorer that leaves each record out, or None for a model that has no counts.

    `is_corpus` means that the user says the text is the model's corpus. Otherwise the counts show
    which lines are.
    """
    if isinstance(backend, MixtureBackend):
        if is_corpus:
            raise ConfigError(
                f"{backend.model.source.path} is a mixture, so {option('--leave-out')} has no "
                "single corpus to leave out. Without it, `nce-lm filter` detects each part's "
                "training lines."
            )
        return _MixtureLeaveOneOut(backend, method, context)
    assert isinstance(backend, NetworkBackend)
    model = backend.model
    if not model.counts:
        return None
    with model.source.reading(REPORT):
        memorisation = float(model.source.report.get("memorisation") or 0)
    return LeaveOneOut(backend, method, context, is_corpus, _min_count(model), memorisation)


class LeftOut(NamedTuple):
    """The result of leaving out each record of a batch."""

    log_probs: Doubles
    counts: TokenCounts  # What the counts say of each token, with its record subtracted.


@dataclass
class LeaveOneOut:
    """A `TokenScorer` for a single model that has counts."""

    backend: NetworkBackend
    method: LogZMethod
    context: Context
    is_corpus: bool = False  # Whether the user has said that the text is the model's corpus.
    min_count: int = 0  # The count that put a word in the vocabulary, or 0 if none did.
    memorisation: float = 0.0  # A token that the network has seen costs 1 + this times as much.
    _has_warned_of_pruning: bool = False

    def __call__(self, ids: Ids, record_ends: Indices, document_starts: Indices) -> Doubles:
        if self._may_cut_history(ids) and not self.is_corpus and self._is_new(ids, record_ends):
            # There is nothing to leave out, so the text is scored whole. In batches, the network
            # would read only the last `_WARM_UP_TOKENS` of a long history.
            text = EncodedText(ids, document_starts, 0)
            return self.backend.score(text, self.method, self.context).log_probs
        return self._leave_out_all(ids, record_ends, document_starts)

    def leave_out_batch(self, ids: Ids, record_ends: Indices, document_starts: Indices) -> LeftOut:
        """Score a batch, leaving each of its records out in turn. The last line may be unfinished.

        The three steps are those at the top of this module.
        """
        # 1. Score with counts from which each token's record has been subtracted.
        counts, was_counted = self._subtract_records(ids, record_ends)
        self._warn_if_pruned(counts)
        text = EncodedText(ids, document_starts, 0)
        log_probs = self.backend.score(text, self.method, self.context, counts).log_probs
        if not was_counted.any():
            return LeftOut(log_probs, counts)

        # 2. Charge for memorisation, but not for an n-gram that the rest of the corpus has too.
        is_only_here = was_counted & (counts.ngram_count[-1] == 0)
        without_spelling = log_probs - self.method.spelling_log_probs(ids)
        log_probs += self.memorisation * is_only_here * without_spelling

        # 3. Charge for the words that would be unknown without their record.
        if self.min_count:
            rare = self._find_rare_words(ids, record_ends, is_only_here)
            if len(rare):
                log_probs[rare] = np.minimum(log_probs[rare], self._log_probs_if_unknown(ids[rare]))
        return LeftOut(log_probs, counts)

    def _subtract_records(self, ids: Ids, record_ends: Indices) -> tuple[TokenCounts, Booleans]:
        model = self.backend.model
        assert model.counts
        known_ids = model.vocabulary.replace_oov(ids)
        threads = self.backend.compute.threads
        return leave_out_records(model.counts, known_ids, record_ends, self.is_corpus, threads)

    def _may_cut_history(self, ids: Ids) -> bool:
        """Return whether a batch of this text could begin in the middle of a history."""
        if self.context == "stream":
            return True
        line_lengths = np.diff(self._line_ends(ids), prepend=0)
        return bool(line_lengths.max(initial=0) > _BATCH_TOKENS)

    def _is_new(self, ids: Ids, record_ends: Indices) -> bool:
        """Return whether the model has counted none of the text's lines."""
        for start, stop in _cut_into_batches(record_ends, self._line_ends(ids)):
            _, was_counted = self._subtract_records(ids[start:stop], np.array([stop - start]))
            if was_counted.any():
                return False
        return True

    def _leave_out_all(self, ids: Ids, record_ends: Indices, document_starts: Indices) -> Doubles:
        line_ends = self._line_ends(ids)
        history_starts = document_starts if self.context == "stream" else np.append(0, line_ends)
        log_probs = np.empty(len(ids))
        for start, stop in _cut_into_batches(record_ends, line_ends):
            history_start = history_starts[history_starts.searchsorted(start, "right") - 1]
            read_from = max(history_start, start - _WARM_UP_TOKENS)
            batch = self.leave_out_batch(
                ids[read_from:stop],
                record_ends=np.append(_between(record_ends, read_from, stop), stop - read_from),
                document_starts=np.append(0, _between(document_starts, read_from, stop)),
            )
            log_probs[start:stop] = batch.log_probs[start - read_from :]
        return log_probs

    def _find_rare_words(self, ids: Ids, record_ends: Indices, is_candidate: Booleans) -> Indices:
        """Return the positions of words that are in the vocabulary only thanks to their record."""
        vocabulary = self.backend.model.vocabulary
        positions = np.flatnonzero(is_candidate & (ids >= 0) & (ids != vocabulary.unk_id))
        words = ids[positions]
        # Only the few words that would be unknown without the whole batch need a closer look.
        may_be_rare = vocabulary.counts[words] - np.bincount(words)[words] < self.min_count
        positions = positions[may_be_rare]
        words = words[may_be_rare]
        keys = record_ends.searchsorted(positions, "right") * len(vocabulary) + words
        _, key_numbers, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
        counts_elsewhere = vocabulary.counts[words] - key_counts[key_numbers]
        return positions[counts_elsewhere < self.min_count]

    def _log_probs_if_unknown(self, ids: Ids) -> Doubles:
        """Return what words would cost as unknown words: the frequency of <unk>, and a spelling."""
        vocabulary = self.backend.model.vocabulary
        words = [vocabulary.words[word_id].encode() for word_id in ids]
        unknown_ids = vocabulary.spelling_model.encode(words, list(map(len, words)))
        unk_log_prob: float = np.log(vocabulary.unigram()[vocabulary.unk_id])
        return unk_log_prob + self.method.spelling_log_probs(unknown_ids)

    def _line_ends(self, ids: Ids) -> Indices:
        return np.flatnonzero(ids == self.backend.model.vocabulary.end_id) + 1

    def _warn_if_pruned(self, counts: TokenCounts) -> None:
        if self.is_corpus and not self._has_warned_of_pruning and counts.pruned_total.any():
            self._has_warned_of_pruning = True
            log.warning(
                f"the model's counts are pruned, so {option('--leave-out')} cannot tell which "
                "lines were counted, and scores new lines too low. Use it only on the model's own "
                "corpus."
            )


class _MixtureLeaveOneOut:
    """A `TokenScorer` for a mixture. Each member leaves out the lines that it has counted."""

    def __init__(self, backend: MixtureBackend, method: LogZMethod, context: Context) -> None:
        self._backend = backend
        self._method = method
        self._context = context
        self._member_scorers = [self._make_member_scorer(member) for member in backend.members]

    def __call__(self, ids: Ids, record_ends: Indices, document_starts: Indices) -> Doubles:
        known_ids = self._backend.model.vocabulary.replace_oov(ids)
        log_probs_of_each = []
        for member, scorer in zip(self._backend.members, self._member_scorers, strict=True):
            if scorer:
                log_probs = scorer(member.member_ids[known_ids], record_ends, document_starts)
                log_probs = log_probs + member.log_fractions[known_ids]
            else:
                text = EncodedText(known_ids, document_starts, 0)
                log_probs = member.score(text, self._method, self._context).log_probs
            log_probs_of_each.append(log_probs)
        return self._backend.mix(log_probs_of_each) + self._method.spelling_log_probs(ids)

    def _make_member_scorer(self, member: MemberBackend) -> TokenScorer | None:
        if not isinstance(member.backend, NetworkBackend):  # KenLM's file has no counts.
            return None
        method = member.member_method(self._method)
        return make_leave_one_out_scorer(member.backend, method, self._context, is_corpus=False)


def _min_count(model: LanguageModel) -> int:
    """Return the count that a word needed to be in the vocabulary, or 0 if that did not decide."""
    settings = model.config.vocabulary
    was_given_its_words = settings.file or model.source.manifest.get("init_from")
    if was_given_its_words or not model.tokenizer.has_word_tokens:
        return 0
    return settings.min_count


def _cut_into_batches(record_ends: Indices, line_ends: Indices) -> Iterator[tuple[int, int]]:
    """Yield each batch's start and stop. It stops after a record, or a line, wherever one fits."""
    num_tokens = int(record_ends[-1])
    start = 0
    while start < num_tokens:
        fitting_ends = _between(record_ends, start, start + _BATCH_TOKENS)
        if len(fitting_ends) == 0:
            fitting_ends = _between(line_ends, start, start + _BATCH_TOKENS)
        length = int(fitting_ends[-1]) if len(fitting_ends) else _BATCH_TOKENS
        stop = min(start + length, num_tokens)
        yield start, stop
        start = stop


def _between(positions: Indices, start: int, stop: int) -> Indices:
    """Return the sorted positions that lie strictly between two others, counted from `start`."""
    first = positions.searchsorted(start, "right")
    return positions[first : positions.searchsorted(stop)] - start
