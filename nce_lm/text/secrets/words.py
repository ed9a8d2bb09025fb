"""Splits a text into words, and knows which words several lines of a corpus have."""

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.text.secrets.characters import ASCII_SEPARATORS
from nce_lm.text.secrets.spans import find_line_starts, find_runs, occurs_in_several_lines

# A word with a higher relative frequency is a function word, or a fixed part of some format.
_COMMON_FREQUENCY = 1 / 500
# The relative frequency that an unknown word is taken to have.
_UNKNOWN_FREQUENCY = 1e-9

_SEPARATORS_TO_SPACES = bytes.maketrans(ASCII_SEPARATORS, b" " * len(ASCII_SEPARATORS))


class SplitText:
    """A text, split into words at its ASCII separators. It must end with a separator.

    `ids` and `spans` have an entry for each word of the text. `data` is the text as an array.
    """

    def __init__(self, text: bytes, known_words: bytes = b"") -> None:
        """Number the space-separated `known_words` from 0, and then the text's other words."""
        spaced = text.translate(_SEPARATORS_TO_SPACES)
        self.text = text
        self.data = np.frombuffer(text, np.uint8)
        self.table = core.WordTable()
        self.table.find_or_add_all(known_words)
        self.ids: Ids = self.table.find_or_add_all(spaced)
        self.spans = find_runs(np.frombuffer(spaced, np.uint8) != ord(" "))


class KnownWords:
    """The words that several lines of a sample have. All other words share the next id."""

    def __init__(self, sample: bytes) -> None:
        words = SplitText(sample)
        is_known = occurs_in_several_lines(words.ids, find_line_starts(sample, words.spans.starts))
        spellings = words.table.spellings_from(0).tobytes().split(b" ")
        self.spellings = [spellings[word_id] for word_id in np.flatnonzero(is_known).tolist()]
        self.unknown_id = len(self.spellings)
        self._joined_spellings = b" ".join(self.spellings)
        known_frequencies = np.bincount(words.ids)[is_known] / max(len(words.ids), 1)
        # Both of these have an entry for each id, including `unknown_id`.
        self.frequencies = np.append(known_frequencies, _UNKNOWN_FREQUENCY)
        self.is_uncommon = self.frequencies < _COMMON_FREQUENCY

    def split(self, text: bytes) -> SplitText:
        """Split a text into words, each with its id among the known words or with `unknown_id`."""
        words = SplitText(text, self._joined_spellings)
        words.ids = np.minimum(words.ids, self.unknown_id)
        return words
