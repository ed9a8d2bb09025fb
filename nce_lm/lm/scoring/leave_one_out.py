"""Scores the lines that a model was trained on as it would if they were new.

Such a line gains in three ways: the counts have its n-grams, the vocabulary has its rarest words,
and the network knows it a little by heart. The first two are taken away. The last is measured once,
as the run's `memorisation`, and charged for.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nce_lm.base.arrays import Doubles, Ids, Indices
from nce_lm.base.errors import log
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import Backend, LogZMethod, in_order
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.lm.ngrams.leave_out import copies_in, familiar_lines, without_records
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.vocabulary import Vocabulary

# From ids, where their records end and where their documents start, to log-probabilities.
AsNew = Callable[[Ids, Indices, Indices], Doubles]

_STRETCH = 1 << 16  # tokens, each of which takes about a kilobyte while it is left out
_LEAD = 1024  # tokens that the network reads again, where a stretch begins inside a history
_SAMPLES, _SAMPLE_TOKENS = 200, 200
_DISCOUNT = 0.8
_FEWEST_TOKENS = 100


@dataclass
class LeavingOut:
    backend: Backend
    counts: Trie
    vocabulary: Vocabulary
    method: LogZMethod
    context: Context
    is_corpus: bool  # whether the user says that the text is the model's own
    min_count: int  # that a word needed to be in the vocabulary, or 0 if that is no test
    memorisation: float
    has_met_pruning: bool = False

    def __call__(self, ids: Ids, record_ends: Indices, documents: Indices) -> Doubles:
        """Only the records that need it are scored twice, so new text is as quick as ever."""
        if self.is_corpus:
            return self._in_stretches(ids, record_ends, documents)
        answers = self.backend.answers(EncodedText(ids, documents, 0), self.method, self.context)
        _, log_probs, _, _, longest = in_order(self.backend, answers, len(ids))
        line_ends = np.flatnonzero(ids == self.vocabulary.end_id) + 1
        if not len(lines := np.flatnonzero(familiar_lines(longest, longest > 0, line_ends))):
            return log_probs
        if self.context == "stream":
            return self._in_stretches(ids, record_ends, documents)
        records = np.unique(record_ends.searchsorted(line_ends[lines]))
        ends = (sizes := np.diff(record_ends, prepend=0)[records]).cumsum()
        places = (record_ends[records] - ends).repeat(sizes) + np.arange(ends[-1])
        log_probs[places] = self._in_stretches(ids[places], ends, documents[:1])
        return log_probs

    def measure_memorisation(self, corpus: Ids, held_out: Ids) -> float:
        """How much more a token would cost in new text than in the corpus, as a share.

        The two texts may differ in difficulty. So each is measured against what the counts alone
        make of it, which know nothing by heart once they are left out.
        """
        ratios = []
        for ids in (self._sample_of(corpus), self._sample_of(held_out)):
            ends = np.flatnonzero(ids == self.vocabulary.end_id) + 1
            log_probs, found = self._scored(ids, ends, np.zeros(1, np.intp))
            chances = self.vocabulary.unigram()[self.vocabulary.known(ids)]
            for times, total, kinds, pruned in zip(*found[:4], strict=True):
                kept = (times - _DISCOUNT).clip(0) + (_DISCOUNT * kinds + pruned) * chances
                chances = np.where(kinds > 0, kept / (total + pruned).clip(1), chances)
            if (is_new := found.times[-1] == 0).sum() < _FEWEST_TOKENS:
                return 0.0
            ratios.append(log_probs[is_new].sum() / np.log(chances[is_new]).sum())
        return float(np.clip(ratios[1] / ratios[0] - 1, 0, 10))

    def _in_stretches(self, ids: Ids, record_ends: Indices, documents: Indices) -> Doubles:
        line_ends = np.flatnonzero(ids == self.vocabulary.end_id) + 1
        histories = documents if self.context == "stream" else np.append(0, line_ends)
        log_probs = np.empty(len(ids))
        for start, stop in _stretches(record_ends, line_ends):
            first = max(histories[histories.searchsorted(start, "right") - 1], start - _LEAD)
            ends = np.append(_within(record_ends, first, stop), stop - first)
            starts = np.append(0, _within(documents, first, stop))
            log_probs[start:stop] = self._scored(ids[first:stop], ends, starts)[0][start - first :]
        return log_probs

    def _scored(
        self, ids: Ids, record_ends: Indices, documents: Indices
    ) -> tuple[Doubles, Matches]:
        vocabulary, text = self.vocabulary, EncodedText(ids, documents, 0)
        line_ends = np.append(np.flatnonzero(ids[:-1] == vocabulary.end_id) + 1, len(ids))
        found = self.counts.look_up(vocabulary.known(ids))
        if self.is_corpus and not self.has_met_pruning and found.pruned.any():
            self.has_met_pruning = True
            log.warning(
                "the model's counts are pruned, so --leave-out cannot tell which lines were "
                "counted, and is too harsh on the others. Use it only on the model's own corpus."
            )
        found, is_own = without_records(found, line_ends, record_ends, self.is_corpus)
        answers = self.backend.answers(text, self.method, self.context, found)
        log_probs = in_order(self.backend, answers, len(ids)).log_probs
        # What the rest of the corpus has too was no feat of memory.
        is_recalled = is_own & (found.times[-1] == 0)
        log_probs += self.memorisation * is_recalled * (log_probs - self.method.spelling(ids))
        if self.min_count:
            (places,) = np.nonzero(is_recalled & (ids >= 0) & (ids != vocabulary.unk_id))
            copies = copies_in(record_ends.searchsorted(places, "right"), ids[places])
            if len(rare := places[vocabulary.counts[ids[places]] - copies < self.min_count]):
                words = [vocabulary.words[index].encode() for index in ids[rare]]
                spelt = self.method.spelling(vocabulary.spelling.ids_of(words, [*map(len, words)]))
                unknown = np.log(vocabulary.unigram()[vocabulary.unk_id]) + spelt
                log_probs[rare] = np.minimum(log_probs[rare], unknown)
        return log_probs, found

    def _sample_of(self, ids: Ids) -> Ids:
        """Lines from all over it, whole unless they are very long."""
        end_id, parts = self.vocabulary.end_id, []
        for start in range(0, len(ids), step := max(len(ids) // _SAMPLES, _SAMPLE_TOKENS)):
            part = ids[start : start + min(step, 5 * _SAMPLE_TOKENS)]
            if len(ends := np.flatnonzero(part == end_id) + 1) > 1:
                last = ends[min(ends.searchsorted(ends[0] + _SAMPLE_TOKENS), len(ends) - 1)]
                parts.append(part[ends[0] : last])
            else:
                parts.append(np.append(part[:_SAMPLE_TOKENS], np.int32(end_id)))
        return np.concatenate(parts)


def _stretches(record_ends: Indices, line_ends: Indices) -> Iterator[tuple[int, int]]:
    """Of whole records or, where one is too long, of whole lines, or else of any tokens."""
    start = 0
    while start < record_ends[-1]:
        fitting = (_within(ends, start, start + _STRETCH) for ends in (record_ends, line_ends))
        length = next((int(ends[-1]) for ends in fitting if len(ends)), _STRETCH)
        yield start, (start := min(start + length, record_ends[-1]))


def _within(places: Indices, start: int, stop: int) -> Indices:
    """Those strictly between, counted from the start."""
    return places[places.searchsorted(start, "right") : places.searchsorted(stop)] - start
