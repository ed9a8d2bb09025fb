"""Cuts a text into words, and knows which words several lines of a corpus have."""

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.text.secrets.characters import ASCII_SEPARATORS
from nce_lm.text.secrets.stretches import in_several_lines, lines_at, runs_of

# Of a sample's words. One that is commoner is a function word, or a fixed part of some format.
_COMMON_SHARE = 1 / 500

_SEPARATORS_TO_SPACES = bytes.maketrans(ASCII_SEPARATORS, b" " * len(ASCII_SEPARATORS))


class Words:
    """A text, cut at its ASCII separators. It must end with one."""

    def __init__(self, text: bytes, first_words: bytes = b"") -> None:
        """Words are numbered as they first appear, after the `first_words`."""
        spaced = text.translate(_SEPARATORS_TO_SPACES)
        self.text = text
        self.data = np.frombuffer(text, np.uint8)
        self.table = core.WordTable()
        self.table.intern(first_words)
        self.ids: Ids = self.table.intern(spaced)
        self.spans = runs_of(np.frombuffer(spaced, np.uint8) != ord(" "))


class KnownWords:
    """The words that several lines of a sample have. All other words share the next id."""

    def __init__(self, sample: bytes) -> None:
        words = Words(sample)
        is_known = in_several_lines(words.ids, lines_at(sample, words.spans.starts))
        spellings = words.table.words_from(0).tobytes().split(b" ")
        self.spellings = [spellings[number] for number in np.flatnonzero(is_known).tolist()]
        self.unknown_id = len(self.spellings)
        self._joined = b" ".join(self.spellings)
        # Both of these have an entry for each id. An unknown word is taken to be very rare.
        self.shares = np.append(np.bincount(words.ids)[is_known] / max(len(words.ids), 1), 1e-9)
        self.is_uncommon = self.shares < _COMMON_SHARE

    def cut(self, text: bytes) -> Words:
        """Return the text's words, with these ids."""
        words = Words(text, self._joined)
        words.ids = np.minimum(words.ids, self.unknown_id)
        return words
