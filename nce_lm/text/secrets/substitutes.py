"""Makes up text to stand in for secrets. It always has as many bytes as what it replaces.

The random numbers have a fixed seed, so a corpus is always prepared alike. That is safe because a
substitute is not a function of its secret's characters: it depends on the secret's length, its
separators and how many characters of each class it has, and on statistics of the whole corpus.

A *class* is a kind of character, such as digits or capitals: see `characters.py`. An *alphabet* is
the characters of one class that have the same length in UTF-8.
"""

from collections import defaultdict

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Ids, Integers
from nce_lm.text.secrets import characters
from nce_lm.text.secrets.characters import NUM_CLASSES, SEPARATOR
from nce_lm.text.secrets.spans import Spans, find_runs
from nce_lm.text.secrets.words import KnownWords

# Each class of characters has this many made-up occurrences, in case the corpus has few or none.
_PRIOR_CHARACTERS = 50
# A string whose class changes this often, as a key's does, must not keep the order of its classes.
_MIXED_CHANGES = 3
# An alphabet's id is `class * _UTF8_LENGTHS + length`, for lengths of up to 4 bytes.
_UTF8_LENGTHS = 5


class Substitutes:
    """Overwrites spans of a corpus in place. Each method's `data` is the corpus's bytes."""

    def __init__(self, ordinary_text: bytes, known_words: KnownWords) -> None:
        """Characters are drawn as often as `ordinary_text` has them, and words from `known_words`.

        A word that only one line has is never drawn, since two lines would then have it.
        """
        self._random = np.random.default_rng(0)

        code_points = np.arange(characters.NUM_CODE_POINTS, dtype=np.int32)
        alphabets = _find_alphabets(code_points)
        ordinary_characters = characters.decode_code_points(ordinary_text).clip(
            max=characters.NUM_CODE_POINTS - 1
        )
        weights = np.bincount(ordinary_characters, minlength=characters.NUM_CODE_POINTS).astype(
            np.float64
        )
        weights += _PRIOR_CHARACTERS / np.bincount(alphabets)[alphabets]
        # Each alphabet has one span of this cumulative distribution.
        self._characters = np.argsort(alphabets.astype(np.uint8), kind="stable").astype(np.int32)
        self._cumulative = weights[self._characters].cumsum()
        self._alphabet_weights = np.bincount(alphabets, weights, NUM_CLASSES * _UTF8_LENGTHS)

        self._words_by_length: dict[int, dict[bytes, float]] = defaultdict(dict)
        for word_id, word in enumerate(known_words.spellings):
            text = word.decode()
            if known_words.is_uncommon[word_id] and text.isalpha() and text == text.lower():
                self._words_by_length[len(word)][word] = known_words.frequencies[word_id]

    def replace_strings(self, data: Array, strings: Spans) -> None:
        """Replace each character but the separators with a random one of as many bytes.

        It is usually from the same alphabet, so abc123 might become zwh336. But in a string like
        aB3dE5, the order of the classes is part of the secret, and is drawn afresh too.
        """
        offsets = strings.offsets()
        old_bytes = data[offsets]
        code_points = characters.decode_code_points(old_bytes.tobytes()).copy()
        string_by_byte = np.arange(len(strings.starts)).repeat(strings.lengths)
        string_by_character = string_by_byte[characters.starts_character(old_bytes)]

        is_replaced = characters.classify(code_points) != SEPARATOR
        alphabets = _find_alphabets(code_points[is_replaced])
        self._redraw_mixed_alphabets(alphabets, string_by_character[is_replaced])
        code_points[is_replaced] = self._draw_characters(alphabets)
        data[offsets] = np.frombuffer(characters.join_code_points(code_points).encode(), np.uint8)

    def replace_by_column(self, data: Array, strings: Spans, formats: Integers) -> None:
        """Replace each byte with one that a string of the same format has in the same column.

        So a timestamp's minutes stay under 60, and a UUID stays hexadecimal. `formats` has a small
        id for each string's format.
        """
        offsets = strings.offsets()
        columns = offsets - strings.starts.repeat(strings.lengths)
        groups = formats.repeat(strings.lengths) * (columns.max(initial=0) + 1) + columns
        data[offsets] = self._resample(data[offsets], groups)

    def replace_passphrases(self, data: Array, passphrases: Spans) -> None:
        """Replace each word with one that several lines have, or else with random letters."""
        offsets = passphrases.offsets()
        is_in_word = ~np.isin(data[offsets], np.frombuffer(characters.ASCII_SEPARATORS, np.uint8))
        # A gap is put between passphrases, so that no word runs from one into the next.
        is_in_word = np.insert(is_in_word, passphrases.lengths.cumsum(), False)
        offsets = np.insert(offsets, passphrases.lengths.cumsum(), 0)
        runs = find_runs(is_in_word)
        words = Spans(offsets[runs.starts], offsets[runs.starts] + runs.lengths)

        has_substitute: Booleans = np.isin(words.lengths, list(self._words_by_length))
        for length in np.unique(words.lengths[has_substitute]).tolist():
            choices = self._words_by_length[length]
            spellings = np.frombuffer(b"".join(choices), np.uint8).reshape(-1, length)
            probabilities = np.array(list(choices.values())) / sum(choices.values())
            same_length = words.select(words.lengths == length)
            drawn = self._random.choice(
                len(probabilities), len(same_length.starts), p=probabilities
            )
            data[same_length.offsets()] = spellings[drawn].ravel()
        self.replace_strings(data, words.select(~has_substitute))

    def _redraw_mixed_alphabets(self, alphabets: Ids, string_indices: Integers) -> None:
        """Hide the order of the alphabets, in place, in each string that often changes alphabet.

        Both arrays have an entry for each character. Each character of such a string takes the
        alphabet of a random one of that string's characters that has as many bytes.
        """
        continues_string = string_indices[1:] == string_indices[:-1]
        is_change = continues_string & (alphabets[1:] != alphabets[:-1])
        num_strings = string_indices.max(initial=-1) + 1
        num_changes = np.bincount(string_indices[1:][is_change], minlength=num_strings)
        is_mixed = num_changes[string_indices] >= _MIXED_CHANGES
        utf8_lengths = alphabets % _UTF8_LENGTHS
        groups = string_indices * _UTF8_LENGTHS + utf8_lengths  # one for each string and length
        alphabets[is_mixed] = self._resample(alphabets[is_mixed], groups[is_mixed])

    def _draw_characters(self, alphabets: Ids) -> Ids:
        """Draw one code point from each of those alphabets."""
        ends = self._alphabet_weights.cumsum()[alphabets]
        # The margin keeps rounding from reaching the next alphabet.
        fractions = self._random.uniform(1e-6, 1 - 1e-6, len(alphabets))
        points = ends - fractions * self._alphabet_weights[alphabets]
        return np.asarray(self._characters[self._cumulative.searchsorted(points)])

    def _resample(self, values: Array, groups: Integers) -> Array:
        """For each value, which is under 256, draw one from its group.

        The groups are sorted first, so the result does not depend on the order of their values.
        """
        ordered = np.sort(groups * 256 + values)
        group_starts = ordered.searchsorted(groups * 256)
        sizes = ordered.searchsorted((groups + 1) * 256) - group_starts
        drawn = (self._random.random(len(values)) * sizes).astype(np.int64)
        return np.asarray(ordered[group_starts + drawn] % 256)


def _find_alphabets(code_points: Ids) -> Ids:
    """Return each one's alphabet: the characters of its class that take as many bytes."""
    return characters.classify(code_points) * _UTF8_LENGTHS + characters.utf8_lengths(code_points)
