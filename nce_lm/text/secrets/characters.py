"""Classes of characters, and a model that tells random strings from the corpus's own spelling."""

from functools import cache
from typing import NamedTuple

import numpy as np
import regex

from nce_lm.base.arrays import Array, Booleans, Floats, Ids, Integers

# Separators give a string its form, as in 555-0100 or key=value. They are never replaced.
ASCII_SEPARATORS = b" \n-.,:/_='\"()"

SEPARATOR, DIGIT, LOWER_CASE, UPPER_CASE, SYMBOL = range(5)
# A character is in the first class that matches it, and is a separator if none does.
_PATTERNS = [
    f"[{regex.escape(ASCII_SEPARATORS.decode())}]",
    r"\p{Nd}",
    r"[a-z]",
    r"[A-Z]",
    r"[!-~]",
    r"\p{Ll}",
    r"\p{Lu}",
    r"\p{Hangul}",
    r"\p{M}",
    r"\p{So}",
    r"[^\P{L}\p{Han}\p{Hiragana}\p{Katakana}ー\p{LB=SA}]",  # any other letter
    r"\p{Han}",
    r"\p{Hiragana}",
    r"[\p{Katakana}ー]",
    r"\p{LB=SA}",  # Thai, Lao, Khmer and Burmese
]
CLASS_COUNT = len(_PATTERNS)
FIRST_UNSPACED_CLASS = CLASS_COUNT - 4  # these scripts have no spaces between their words
# Unicode's first three planes have every script in common use.
CODE_POINTS = 0x30000

_MOST_SLOT_BITS = 20  # a table of n-grams has about eight slots for each character, up to this
_HASH_FACTOR = np.int32(0x61C88647)
_SPACE = ord(" ")
_LINE_END = ord("\n")

# These were tuned on English books and Japanese Wikipedia, with planted secrets. An allowance is
# the bits that a character may cost before it is evidence of randomness. It is usually what a
# random character of the same class would cost.
_LEAST_ALLOWANCE = 4.5
# Any long number or run of symbols may be a secret, however well the corpus predicts such things.
_DIGIT_ALLOWANCE = 1.25
# In a corpus that is mostly in another script, the model knows too little of Latin words to tell.
_RARE_LATIN_SHARE = 0.1
_RARE_LATIN_ALLOWANCE = 3.0
_UNSPACED_ADJUSTMENTS = [-0.5, 0.5, -0.5, 0.0]  # to the allowances of the last four classes
# A character's evidence is limited, so that one odd character does not make a word look random.
_MOST_EVIDENCE = 4.0
_MOST_UNSPACED_EVIDENCE = 2.25
_SEPARATOR_EVIDENCE = -1.0
_LINE_END_EVIDENCE = -1e6  # no stretch goes past it


@cache
def class_table() -> Ids:
    """Return the class of each code point."""
    characters = text_of(np.arange(CODE_POINTS, dtype=np.int32))
    table = np.full(CODE_POINTS, SEPARATOR, np.int32)
    for number, pattern in reversed(list(enumerate(_PATTERNS))):
        for match in regex.finditer(f"{pattern}+", characters):
            table[match.start() : match.end()] = number
    return table


def code_points_of(text: bytes) -> Ids:
    """Decode UTF-8 to an array."""
    return np.frombuffer(text.decode().encode("utf-32-le"), np.int32)


def text_of(code_points: Ids) -> str:
    return code_points.astype(np.int32).tobytes().decode("utf-32-le", "surrogatepass")


def starts_character(data: Array) -> Booleans:
    """Return whether each byte of UTF-8 is the first of a character."""
    return np.asarray((data & 0xC0) != 0x80)


def classes_of(code_points: Ids) -> Ids:
    return class_table().take(code_points, mode="clip")


def utf8_lengths(code_points: Ids) -> Ids:
    lengths = np.ones(len(code_points), np.int32)
    for first_longer in (0x80, 0x800, 0x10000):
        lengths += code_points >= first_longer
    return lengths


class CharacterModel:
    """A trigram model of the spelling of words, with absolute discounting.

    Each n-gram's occurrences in one of its lines are left out of its count. So a string that only
    one line has cannot make itself look familiar, however often that line repeats it.
    """

    def __init__(self, code_points: Ids, lines: Integers) -> None:
        """Learn from a text of distinct words, given the line that each character came from."""
        self._slot_bits = min(len(code_points).bit_length() + 3, _MOST_SLOT_BITS)
        slots = 1 << self._slot_bits
        symbols, bigrams, trigrams = _ngrams_of(code_points, self._slot_bits)
        is_counted = _is_counted(symbols, lines, CODE_POINTS)
        counts = np.bincount(symbols[is_counted], minlength=CODE_POINTS)
        left_over = len(symbols) + 1 - counts.sum()
        self._unigram = ((counts + left_over / CODE_POINTS) / (len(symbols) + 1)).astype(np.float32)
        self._bigrams = _Order(bigrams, _shifted(symbols), lines, slots, CODE_POINTS)
        self._trigrams = _Order(trigrams, _shifted(bigrams.slots), lines, slots, slots)

        classes = class_table()
        alphabet_sizes = np.bincount(classes[counts > 0], minlength=CLASS_COUNT)
        allowances = np.log2(alphabet_sizes.clip(min=1)).clip(min=_LEAST_ALLOWANCE)
        if self._unigram[np.isin(classes, (LOWER_CASE, UPPER_CASE))].sum() < _RARE_LATIN_SHARE:
            allowances[[LOWER_CASE, UPPER_CASE]] = _RARE_LATIN_ALLOWANCE
        allowances[[DIGIT, SYMBOL]] = _DIGIT_ALLOWANCE
        allowances[FIRST_UNSPACED_CLASS:] += _UNSPACED_ADJUSTMENTS
        self._allowances = allowances.astype(np.float32).take(classes)
        is_unspaced = classes >= FIRST_UNSPACED_CLASS
        self._ceilings = np.where(is_unspaced, _MOST_UNSPACED_EVIDENCE, _MOST_EVIDENCE).astype("f")

    def evidence(self, code_points: Ids, extra_allowance: float = 0.0) -> Floats:
        """For each character, return how many bits it costs beyond a random one of its class.

        Over a string, the sum is about the log-likelihood ratio of "it is random" to "it is spelt
        as the corpus's words are".
        """
        symbols, bigrams, trigrams = _ngrams_of(code_points, self._slot_bits)
        symbols = symbols.astype(np.intp)  # once, and not in each look-up
        probabilities = self._unigram.take(symbols)
        probabilities = self._bigrams.interpolate(bigrams, _shifted(symbols), probabilities)
        probabilities = self._trigrams.interpolate(trigrams, _shifted(bigrams.slots), probabilities)
        evidence: Floats = -np.log2(probabilities) - self._allowances.take(symbols)
        evidence -= extra_allowance
        np.minimum(evidence, self._ceilings.take(symbols), out=evidence)
        np.putmask(evidence, symbols == _SPACE, _SEPARATOR_EVIDENCE)
        evidence[code_points == _LINE_END] = _LINE_END_EVIDENCE
        return evidence


@cache
def _model_symbols() -> Ids:
    """Return what the model sees of each code point: all separators are spaces to it."""
    return np.where(class_table() == SEPARATOR, _SPACE, np.arange(CODE_POINTS, dtype=np.int32))


class _Ngrams(NamedTuple):
    """The n-gram that ends at each character."""

    hashes: Ids
    slots: Ids  # in a table, where the hash tells whether the slot is this n-gram's


class _Order:
    """The n-grams of one length. Of those that share a slot, one is kept: mostly the commonest."""

    def __init__(
        self, ngrams: _Ngrams, contexts: Ids, lines: Integers, slots: int, context_slots: int
    ) -> None:
        # One look-up gives both the hash and the probability, since each misses the cache.
        self._table = np.zeros(slots, [("hash", np.int32), ("probability", np.float32)])
        self._table["hash"][ngrams.slots] = ngrams.hashes
        is_kept = self._table.take(ngrams.slots)["hash"] == ngrams.hashes
        is_counted = is_kept & _is_counted(ngrams.slots, lines, slots)
        totals = np.bincount(contexts, minlength=context_slots).astype(np.float32) + 1
        contexts = contexts[is_counted]
        weights = 1 / totals.take(contexts)
        np.add.at(self._table["probability"], ngrams.slots[is_counted], weights)
        self._backoffs = np.ones(context_slots, np.float32)
        np.subtract.at(self._backoffs, contexts, weights)
        np.maximum(self._backoffs, 1 / totals, out=self._backoffs)  # against rounding

    def interpolate(self, ngrams: _Ngrams, contexts: Ids, shorter: Floats) -> Floats:
        """Return each n-gram's probability, given that of its last character by the order below."""
        entries = self._table.take(ngrams.slots)
        discounted = entries["probability"] * (entries["hash"] == ngrams.hashes)
        return np.asarray(discounted + self._backoffs.take(contexts) * shorter)


def _ngrams_of(code_points: Ids, slot_bits: int) -> tuple[Ids, _Ngrams, _Ngrams]:
    """Return the model's symbol for each character, and the bigrams and trigrams of those."""
    symbols = _model_symbols().take(code_points, mode="clip")
    bigrams = _extended(symbols * _HASH_FACTOR, symbols, slot_bits)
    return symbols, bigrams, _extended(bigrams.hashes, symbols, slot_bits)


def _extended(hashes: Ids, symbols: Ids, slot_bits: int) -> _Ngrams:
    """Return the n-grams that are one symbol longer than those of these hashes."""
    hashes = _shifted(hashes)
    hashes = ((hashes ^ (hashes >> 15)) + symbols) * _HASH_FACTOR
    return _Ngrams(hashes, (hashes.view(np.uint32) >> (32 - slot_bits)).view(np.int32))


def _shifted(values: Ids) -> Ids:
    """Return the value before each. A text ends with a separator, which so comes first too."""
    return np.roll(values, 1)


def _is_counted(slots: Ids, lines: Integers, size: int) -> Booleans:
    """Choose one line for each slot, and return which occurrences are outside that line."""
    left_out_lines = np.zeros(size, np.int32)
    left_out_lines[slots] = lines
    return np.not_equal(lines, left_out_lines.take(slots))
