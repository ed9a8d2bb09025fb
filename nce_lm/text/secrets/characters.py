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
NUM_CLASSES = len(_PATTERNS)
FIRST_UNSPACED_CLASS = NUM_CLASSES - 4  # these scripts have no spaces between their words
# Unicode's first three planes have every script in common use.
NUM_CODE_POINTS = 0x30000

_MAX_SLOT_BITS = 20  # a table of n-grams has about eight slots for each character, up to this
_HASH_FACTOR = np.int32(0x61C88647)
_SPACE = ord(" ")
_LINE_END = ord("\n")

# These were tuned on English books and Japanese Wikipedia, with planted secrets. An allowance is
# the bits that a character may cost before it is evidence of randomness. It is usually what a
# random character of the same class would cost.
_MIN_ALLOWANCE = 4.5
# Any long number or run of symbols may be a secret, however well the corpus predicts such things.
_DIGIT_ALLOWANCE = 1.25
# In a corpus that is mostly in another script, the model knows too little of Latin words to tell.
_RARE_LATIN_FRACTION = 0.1
_RARE_LATIN_ALLOWANCE = 3.0
_UNSPACED_ADJUSTMENTS = [-0.5, 0.5, -0.5, 0.0]  # to the allowances of the last four classes
# A character's evidence is limited, so that one odd character does not make a word look random.
_MAX_EVIDENCE = 4.0
_MAX_UNSPACED_EVIDENCE = 2.25
_SEPARATOR_EVIDENCE = -1.0
_LINE_END_EVIDENCE = -1e6  # no span goes past it


@cache
def class_table() -> Ids:
    """Return the table of classes, which is indexed by code point."""
    characters = join_code_points(np.arange(NUM_CODE_POINTS, dtype=np.int32))
    table = np.full(NUM_CODE_POINTS, SEPARATOR, np.int32)
    for class_id, pattern in reversed(list(enumerate(_PATTERNS))):
        for match in regex.finditer(f"{pattern}+", characters):
            table[match.start() : match.end()] = class_id
    return table


def decode_code_points(text: bytes) -> Ids:
    """Decode UTF-8 to an array."""
    return np.frombuffer(text.decode().encode("utf-32-le"), np.int32)


def join_code_points(code_points: Ids) -> str:
    return code_points.astype(np.int32).tobytes().decode("utf-32-le", "surrogatepass")


def starts_character(data: Array) -> Booleans:
    """Return whether each byte of UTF-8 is the first of a character."""
    return np.asarray((data & 0xC0) != 0x80)


def classify(code_points: Ids) -> Ids:
    """Return the class of each code point."""
    return class_table().take(code_points, mode="clip")


def utf8_lengths(code_points: Ids) -> Ids:
    """Return the number of bytes that each code point takes in UTF-8."""
    lengths = np.ones(len(code_points), np.int32)
    for first_longer in (0x80, 0x800, 0x10000):
        lengths += code_points >= first_longer
    return lengths


class CharacterModel:
    """A trigram model of the spelling of words, with a kind of absolute discounting.

    The discount is not a constant: each n-gram's occurrences in one of its lines are left out of
    its count. So a string that only one line has cannot make itself look familiar, however often
    that line repeats it.
    """

    def __init__(self, code_points: Ids, line_starts: Integers) -> None:
        """Learn from a text of distinct words, given where each character's line started."""
        self._slot_bits = min(len(code_points).bit_length() + 3, _MAX_SLOT_BITS)
        num_slots = 1 << self._slot_bits
        codes, bigrams, trigrams = _hash_ngrams(code_points, self._slot_bits)
        is_counted = _is_counted(codes, line_starts, NUM_CODE_POINTS)
        counts = np.bincount(codes[is_counted], minlength=NUM_CODE_POINTS)
        # The occurrences that were left out, and one more, are spread evenly over all characters.
        left_over = len(codes) + 1 - counts.sum()
        self._unigram = ((counts + left_over / NUM_CODE_POINTS) / (len(codes) + 1)).astype(
            np.float32
        )
        self._bigrams = _NgramTable(
            bigrams, _previous(codes), line_starts, num_slots, NUM_CODE_POINTS
        )
        self._trigrams = _NgramTable(
            trigrams, _previous(bigrams.slots), line_starts, num_slots, num_slots
        )

        self._set_evidence_limits(is_seen=counts > 0)

    def _set_evidence_limits(self, is_seen: Booleans) -> None:
        """Set each code point's allowance, and the most evidence that it can give."""
        classes = class_table()
        alphabet_sizes = np.bincount(classes[is_seen], minlength=NUM_CLASSES)
        allowances = np.log2(alphabet_sizes.clip(min=1)).clip(min=_MIN_ALLOWANCE)
        if self._unigram[np.isin(classes, (LOWER_CASE, UPPER_CASE))].sum() < _RARE_LATIN_FRACTION:
            allowances[[LOWER_CASE, UPPER_CASE]] = _RARE_LATIN_ALLOWANCE
        allowances[[DIGIT, SYMBOL]] = _DIGIT_ALLOWANCE
        allowances[FIRST_UNSPACED_CLASS:] += _UNSPACED_ADJUSTMENTS
        self._allowances = allowances.astype(np.float32).take(classes)
        is_unspaced = classes >= FIRST_UNSPACED_CLASS
        ceilings = np.where(is_unspaced, _MAX_UNSPACED_EVIDENCE, _MAX_EVIDENCE)
        self._ceilings = ceilings.astype(np.float32)

    def evidence(self, code_points: Ids, extra_allowance: float = 0.0) -> Floats:
        """For each character, return how many bits it costs beyond a random one of its class.

        Over a string, the sum is about the log-likelihood ratio of "it is random" to "it is spelt
        as the corpus's words are".
        """
        codes, bigrams, trigrams = _hash_ngrams(code_points, self._slot_bits)
        codes = codes.astype(np.intp)  # once, and not in each look-up
        probabilities = self._unigram.take(codes)
        probabilities = self._bigrams.interpolate(bigrams, _previous(codes), probabilities)
        probabilities = self._trigrams.interpolate(
            trigrams, _previous(bigrams.slots), probabilities
        )
        evidence: Floats = -np.log2(probabilities) - self._allowances.take(codes)
        evidence -= extra_allowance
        np.minimum(evidence, self._ceilings.take(codes), out=evidence)
        np.putmask(evidence, codes == _SPACE, _SEPARATOR_EVIDENCE)
        evidence[code_points == _LINE_END] = _LINE_END_EVIDENCE
        return evidence


@cache
def _model_codes() -> Ids:
    """Return the model's *code* for each code point: itself, or a space for any separator."""
    return np.where(class_table() == SEPARATOR, _SPACE, np.arange(NUM_CODE_POINTS, dtype=np.int32))


class _Ngrams(NamedTuple):
    """The n-gram that ends at each character."""

    hashes: Ids
    slots: Ids  # its index in a table, where the stored hash tells whether the slot holds it


class _NgramTable:
    """A hash table of the n-grams of one length, with their discounted probabilities.

    Of the n-grams that share a slot, one is kept, which is mostly the commonest. The occurrences
    that are not counted make up the back-off weight of their context.
    """

    def __init__(
        self,
        ngrams: _Ngrams,
        contexts: Ids,
        line_starts: Integers,
        num_slots: int,
        num_contexts: int,
    ) -> None:
        """Count the n-grams. The arrays give each one's context id, and its line's start."""
        # One look-up gives both the hash and the probability, since each misses the CPU's cache.
        self._table = np.zeros(num_slots, [("hash", np.int32), ("probability", np.float32)])
        self._table["hash"][ngrams.slots] = ngrams.hashes
        is_kept = self._table.take(ngrams.slots)["hash"] == ngrams.hashes
        is_counted = is_kept & _is_counted(ngrams.slots, line_starts, num_slots)
        totals = np.bincount(contexts, minlength=num_contexts).astype(np.float32) + 1
        contexts = contexts[is_counted]
        weights = 1 / totals.take(contexts)
        np.add.at(self._table["probability"], ngrams.slots[is_counted], weights)
        self._backoffs = np.ones(num_contexts, np.float32)
        np.subtract.at(self._backoffs, contexts, weights)
        np.maximum(self._backoffs, 1 / totals, out=self._backoffs)  # against rounding

    def interpolate(self, ngrams: _Ngrams, contexts: Ids, lower_order: Floats) -> Floats:
        """Return each n-gram's probability, given that of its last character by the order below."""
        entries = self._table.take(ngrams.slots)
        discounted = entries["probability"] * (entries["hash"] == ngrams.hashes)
        return np.asarray(discounted + self._backoffs.take(contexts) * lower_order)


def _hash_ngrams(code_points: Ids, slot_bits: int) -> tuple[Ids, _Ngrams, _Ngrams]:
    """Return the model's code for each character, and the bigrams and trigrams of those."""
    codes = _model_codes().take(code_points, mode="clip")
    bigrams = _extend_ngrams(codes * _HASH_FACTOR, codes, slot_bits)
    return codes, bigrams, _extend_ngrams(bigrams.hashes, codes, slot_bits)


def _extend_ngrams(hashes: Ids, codes: Ids, slot_bits: int) -> _Ngrams:
    """Return the n-grams that are one character longer than those of these hashes."""
    hashes = _previous(hashes)
    hashes = ((hashes ^ (hashes >> 15)) + codes) * _HASH_FACTOR
    return _Ngrams(hashes, (hashes.view(np.uint32) >> (32 - slot_bits)).view(np.int32))


def _previous(values: Ids) -> Ids:
    """Return the value before each. The first gets the last, which is always a separator's."""
    return np.roll(values, 1)


def _is_counted(slots: Ids, line_starts: Integers, size: int) -> Booleans:
    """Choose one line for each slot, and return which occurrences are outside that line."""
    left_out_line_starts = np.zeros(size, np.int32)
    left_out_line_starts[slots] = line_starts
    return np.not_equal(line_starts, left_out_line_starts.take(slots))
