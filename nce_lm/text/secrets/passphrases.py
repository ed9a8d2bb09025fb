"""Finds runs of words that seem to have been drawn at random from a dictionary."""

import numpy as np

from nce_lm.base.arrays import Booleans, Ids, Integers
from nce_lm.text.secrets.spans import (
    ScoredSpans,
    Spans,
    find_line_starts,
    find_runs,
    occurs_in_several_lines,
)
from nce_lm.text.secrets.words import KnownWords, SplitText

_MIN_WORDS = 4
_JOINERS = np.frombuffer(b" -_.", np.uint8)  # one of these stands between a passphrase's words
_MAX_PAIR_BYTES = 64
_FIRST_CJK_BYTE = 0xE2  # a character that starts with a byte from here on is no letter of a word

# These were tuned on English books, with passphrases drawn from their 2,000 commonest words. A
# word scores the bits that its frequency gives it, up to a limit, less those of a neutral word.
# About 9 in 10 passphrases of four such words are found, in English prose of 0.8 MB or more.
_MAX_WORD_BITS = 11.5
_NEUTRAL_WORD_BITS = 10.5
_KNOWN_PAIR_SCORE = -3.0
_GLUED_BYTES = 20  # a word of so many letters may be a passphrase that has no joiners
_GLUED_BYTE_SCORE = 0.2


class PassphraseFinder:
    """Finds runs of uncommon lower-case words, and scores how likely each is to be a passphrase.

    Two neighbouring words are *linked* if they could be neighbours in a passphrase. Rare words
    raise a run's score, and pairs that several lines of the sample have lower it. Threads may share
    one instance, since it never changes.
    """

    def __init__(self, known_words: KnownWords, sample: SplitText) -> None:
        self._known_words = known_words
        self._word_scores = (
            np.minimum(-np.log2(known_words.frequencies), _MAX_WORD_BITS) - _NEUTRAL_WORD_BITS
        )
        is_known = sample.ids != known_words.unknown_id
        (pair_starts,) = np.nonzero(self._is_linked(sample)[:-1] & is_known[:-1] & is_known[1:])
        pairs, pair_ids = np.unique(_pack_pairs(sample.ids, pair_starts), return_inverse=True)
        line_starts = find_line_starts(sample.text, sample.spans.starts[pair_starts])
        # The last entry is no pair. It keeps every search within the array.
        self._known_pairs = np.append(
            pairs[occurs_in_several_lines(pair_ids, line_starts)], 1 << 62
        )

    def find(self, words: SplitText) -> ScoredSpans:
        """Return the runs of uncommon words, and the very long words, with their scores."""
        # A run of n links covers n + 1 words. Both of these are spans of word positions.
        links = find_runs(self._is_linked(words))
        links = links.select(links.lengths >= _MIN_WORDS - 1)
        runs = Spans(links.starts, links.ends + 1)
        pairs = _pack_pairs(words.ids, links.offsets())
        is_known_pair = self._known_pairs[self._known_pairs.searchsorted(pairs)] == pairs
        scores = runs.totals(self._word_scores[words.ids[runs.offsets()]])
        scores += _KNOWN_PAIR_SCORE * links.totals(is_known_pair)
        spans = words.spans
        with_joiners = ScoredSpans(spans.starts[runs.starts], spans.ends[runs.ends - 1], scores)

        # A passphrase may also be glued together into one long word, which is then unknown.
        is_glued = (spans.lengths >= _GLUED_BYTES) & (words.ids == self._known_words.unknown_id)
        is_glued[runs.offsets()] = False
        glued = spans.select(is_glued)
        glued = glued.select(np.array([text.isalpha() for text in glued.texts(words.text)], bool))
        glued_scores = _GLUED_BYTE_SCORE * glued.lengths.astype(np.float64)
        return ScoredSpans.concatenate(
            [with_joiners, ScoredSpans(glued.starts, glued.ends, glued_scores)]
        )

    def _is_linked(self, words: SplitText) -> Booleans:
        """For each word, return whether it and the next could be neighbours in a passphrase."""
        starts, ends = words.spans
        initials = words.data.take(starts)
        is_possible = self._known_words.is_uncommon.take(words.ids)
        is_possible &= (initials >= ord("a")) & (initials < _FIRST_CJK_BYTE)
        (pair_starts,) = np.nonzero(is_possible[:-1] & is_possible[1:])
        is_joined = starts[pair_starts + 1] == ends[pair_starts] + 1
        is_joined &= np.isin(words.data[ends[pair_starts]], _JOINERS)
        is_joined &= ends[pair_starts + 1] - starts[pair_starts] <= _MAX_PAIR_BYTES
        is_linked = np.zeros(len(starts), bool)
        is_linked[pair_starts[is_joined]] = True
        return is_linked


def _pack_pairs(ids: Ids, pair_starts: Integers) -> Integers:
    """Return a number for the pair of words that starts at each of those positions."""
    return (ids[pair_starts].astype(np.int64) << 32) | ids[pair_starts + 1]
