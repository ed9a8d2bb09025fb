"""Makes up text to stand in for secrets. It always has as many bytes as what it replaces.

The random numbers have a fixed seed, so a corpus is always prepared alike. That is safe because a
substitute is not a function of its secret's characters: it depends on the secret's length, its
separators and how many characters of each class it has, and on statistics of the whole corpus.
"""

from collections import defaultdict

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Ids, Integers
from nce_lm.text.secrets import characters
from nce_lm.text.secrets.characters import CLASS_COUNT, SEPARATOR
from nce_lm.text.secrets.stretches import Stretches, runs_of
from nce_lm.text.secrets.words import KnownWords

# Each class of characters has this many made-up occurrences, in case the corpus has few or none.
_PRIOR_CHARACTERS = 50
# A string whose class changes this often, as a key's does, must not keep the order of its classes.
_MIXED_CHANGES = 3
_UTF8_LENGTHS = 5  # counting from 0


class Substitutes:
    def __init__(self, plain_text: bytes, known: KnownWords) -> None:
        """Characters are drawn as often as `plain_text` has them, and words from the `known` ones.

        A word that only one line has is never drawn, since two lines would then have it.
        """
        self._random = np.random.default_rng(0)

        code_points = np.arange(characters.CODE_POINTS, dtype=np.int32)
        alphabets = _alphabets_of(code_points)
        seen = characters.code_points_of(plain_text).clip(max=characters.CODE_POINTS - 1)
        weights = np.bincount(seen, minlength=characters.CODE_POINTS).astype(np.float64)
        weights += _PRIOR_CHARACTERS / np.bincount(alphabets)[alphabets]
        # Each alphabet has one stretch of this cumulative distribution.
        self._characters = np.argsort(alphabets.astype(np.uint8), kind="stable").astype(np.int32)
        self._cumulative = weights[self._characters].cumsum()
        self._alphabet_weights = np.bincount(alphabets, weights, CLASS_COUNT * _UTF8_LENGTHS)

        self._words_by_length: dict[int, dict[bytes, float]] = defaultdict(dict)
        for number, word in enumerate(known.spellings):
            text = word.decode()
            if known.is_uncommon[number] and text.isalpha() and text == text.lower():
                self._words_by_length[len(word)][word] = known.shares[number]

    def replace_strings(self, data: Array, strings: Stretches) -> None:
        """Replace each character with one of the same class, and leave the separators."""
        offsets = strings.offsets()
        old = data[offsets]
        code_points = characters.code_points_of(old.tobytes()).copy()
        owners = np.arange(len(strings.starts)).repeat(strings.lengths)
        owners = owners[characters.starts_character(old)]
        (places,) = np.nonzero(characters.classes_of(code_points) != SEPARATOR)
        alphabets, owners = _alphabets_of(code_points[places]), owners[places]

        changes = (alphabets[1:] != alphabets[:-1]) & (owners[1:] == owners[:-1])
        is_mixed = np.bincount(owners[1:][changes], minlength=len(strings.starts)) >= _MIXED_CHANGES
        chosen = is_mixed[owners]
        same_length = owners * _UTF8_LENGTHS + alphabets % _UTF8_LENGTHS
        alphabets[chosen] = self._resampled(alphabets[chosen], same_length[chosen])

        code_points[places] = self._characters_from(alphabets)
        data[offsets] = np.frombuffer(characters.text_of(code_points).encode(), np.uint8)

    def replace_fields(self, data: Array, fields: Stretches, formats: Integers) -> None:
        """Replace each byte with one that a field of the same format has in the same column.

        So a timestamp's minutes stay under 60, and a UUID stays hexadecimal.
        """
        offsets = fields.offsets()
        columns = offsets - fields.starts.repeat(fields.lengths)
        groups = formats.repeat(fields.lengths) * (columns.max(initial=0) + 1) + columns
        data[offsets] = self._resampled(data[offsets], groups)

    def replace_passphrases(self, data: Array, phrases: Stretches) -> None:
        """Replace each word with one that several lines have, or else with random letters."""
        offsets = phrases.offsets()
        is_in_word = ~np.isin(data[offsets], np.frombuffer(characters.ASCII_SEPARATORS, np.uint8))
        # A gap is put between phrases, so that no word runs from one into the next.
        is_in_word = np.insert(is_in_word, phrases.lengths.cumsum(), False)
        offsets = np.insert(offsets, phrases.lengths.cumsum(), 0)
        runs = runs_of(is_in_word)
        words = Stretches(offsets[runs.starts], offsets[runs.starts] + runs.lengths)

        has_substitute: Booleans = np.isin(words.lengths, list(self._words_by_length))
        for length in np.unique(words.lengths[has_substitute]).tolist():
            choices = self._words_by_length[length]
            spellings = np.frombuffer(b"".join(choices), np.uint8).reshape(-1, length)
            shares = np.array(list(choices.values())) / sum(choices.values())
            alike = words.only(words.lengths == length)
            drawn = self._random.choice(len(shares), len(alike.starts), p=shares)
            data[alike.offsets()] = spellings[drawn].ravel()
        self.replace_strings(data, words.only(~has_substitute))

    def _characters_from(self, alphabets: Ids) -> Ids:
        ends = self._alphabet_weights.cumsum()[alphabets]
        # The margin keeps rounding from reaching the next alphabet.
        shares = self._random.uniform(1e-6, 1 - 1e-6, len(alphabets))
        points = ends - shares * self._alphabet_weights[alphabets]
        return np.asarray(self._characters[self._cumulative.searchsorted(points)])

    def _resampled(self, values: Array, groups: Integers) -> Array:
        """For each value, which is under 256, draw one from its group.

        The groups are sorted first, so the result does not depend on the order of their values.
        """
        ordered = np.sort(groups * 256 + values)
        firsts = ordered.searchsorted(groups * 256)
        sizes = ordered.searchsorted((groups + 1) * 256) - firsts
        return ordered[firsts + (self._random.random(len(values)) * sizes).astype(np.int64)] % 256


def _alphabets_of(code_points: Ids) -> Ids:
    """An alphabet is the characters of one class that take the same number of bytes."""
    return characters.classes_of(code_points) * _UTF8_LENGTHS + characters.utf8_lengths(code_points)
