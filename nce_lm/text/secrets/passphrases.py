"""Finds runs of words that seem to have been drawn at random from a dictionary."""

import numpy as np

from nce_lm.base.arrays import Booleans, Ids, Integers
from nce_lm.text.secrets.stretches import Found, Stretches, in_several_lines, lines_at, runs_of
from nce_lm.text.secrets.words import KnownWords, Words

_FEWEST_WORDS = 4
_JOINERS = np.frombuffer(b" -_.", np.uint8)
_LONGEST_PAIR_BYTES = 64
_FIRST_CJK_BYTE = 0xE2  # a character that starts with a byte from here on is no letter of a word

# These were tuned on English books, with passphrases drawn from their 2,000 commonest words. A
# word scores the bits that its frequency gives it, up to a limit and less an allowance.
_MOST_BITS = 11.5
_ALLOWANCE = 10.5
_KNOWN_PAIR_SCORE = -3.0
_GLUED_BYTES = 20  # a word of so many letters may be a passphrase that has no joiners
_GLUED_BYTE_SCORE = 0.2


class PassphraseFinder:
    """It is only read once it is made, so threads share it."""

    def __init__(self, known: KnownWords, sample: Words) -> None:
        self._known = known
        self._scores = np.minimum(-np.log2(known.shares), _MOST_BITS) - _ALLOWANCE
        is_known = sample.ids != known.unknown_id
        (firsts,) = np.nonzero(self._is_linked(sample)[:-1] & is_known[:-1] & is_known[1:])
        pairs, numbers = np.unique(_pairs_at(sample.ids, firsts), return_inverse=True)
        lines = lines_at(sample.text, sample.spans.starts[firsts])
        # The last entry is no pair. It keeps every search within the array.
        self._known_pairs = np.append(pairs[in_several_lines(numbers, lines)], 1 << 62)

    def find(self, words: Words) -> Found:
        """Return the runs of uncommon words, and the very long words, with their scores."""
        links = runs_of(self._is_linked(words))
        links = links.only(links.lengths >= _FEWEST_WORDS - 1)
        runs = Stretches(links.starts, links.ends + 1)
        pairs = _pairs_at(words.ids, links.offsets())
        is_known_pair = self._known_pairs[self._known_pairs.searchsorted(pairs)] == pairs
        scores = runs.totals(self._scores[words.ids[runs.offsets()]])
        scores += _KNOWN_PAIR_SCORE * links.totals(is_known_pair)
        spans = words.spans
        joined = Found(spans.starts[runs.starts], spans.ends[runs.ends - 1], scores)

        is_glued = (spans.lengths >= _GLUED_BYTES) & (words.ids == self._known.unknown_id)
        is_glued[runs.offsets()] = False
        glued = spans.only(is_glued)
        glued = glued.only(np.array([text.isalpha() for text in glued.texts(words.text)], bool))
        glued_scores = _GLUED_BYTE_SCORE * glued.lengths.astype(np.float64)
        return Found.joined([joined, Found(glued.starts, glued.ends, glued_scores)])

    def _is_linked(self, words: Words) -> Booleans:
        """For each word, return whether it and the next could be neighbours in a passphrase."""
        starts, ends = words.spans
        initials = words.data.take(starts)
        is_possible = self._known.is_uncommon.take(words.ids)
        is_possible &= (initials >= ord("a")) & (initials < _FIRST_CJK_BYTE)
        (firsts,) = np.nonzero(is_possible[:-1] & is_possible[1:])
        is_joined = starts[firsts + 1] == ends[firsts] + 1
        is_joined &= np.isin(words.data[ends[firsts]], _JOINERS)
        is_joined &= ends[firsts + 1] - starts[firsts] <= _LONGEST_PAIR_BYTES
        is_linked = np.zeros(len(starts), bool)
        is_linked[firsts[is_joined]] = True
        return is_linked


def _pairs_at(ids: Ids, firsts: Integers) -> Integers:
    """Return a number for the pair of words that starts at each of those places."""
    return (ids[firsts].astype(np.int64) << 32) | ids[firsts + 1]
