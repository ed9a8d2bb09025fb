"""What a classifier sees of a text.

Compatibility characters, such as full-width letters, are first replaced by the usual ones. A *term*
is then a word in lower case, the word as it was written if that differs, or a pair of words. A word
may also have character n-grams. All these *features* are hashed into *buckets*, and only the
buckets that the training text had get rows in the model's table.

The core does this work, in `core/classifier/terms.cpp` and `dictionary.cpp`. This module sets it up
with what Unicode says of each character. Stored models depend on every detail of all three files.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import regex

from nce_lm import core
from nce_lm.base.arrays import Array, Booleans, Ids
from nce_lm.config.schema import ClassifierConfig
from nce_lm.config.values import parse_ngram_lengths
from nce_lm.io.normalising import APOSTROPHES

# A character's properties are one integer, which `core/classifier/terms.h` reads. The code point of
# its lower case is in the lowest bits. Above that come two flags, and then its kind.
_IS_LETTER = 1 << 21
_HAS_REPLACEMENT = 1 << 22
_KIND_SHIFT = 24
_SPACE, _IN_WORD, _SINGLE_WORD, _IGNORED = range(4)

# Any other character is a _SINGLE_WORD, as an ideograph or a comma is.
_KIND_PATTERNS = {
    _SPACE: r"[\s\u200b\0]+",
    _IN_WORD: r"[[\p{L}\p{M}\p{N}\u200c\u200d]--[\p{Han}\p{Hiragana}\u02bc]]+",
    _IGNORED: r"[\p{Cf}--[\u200b-\u200d]]+",
}
_NUM_CODE_POINTS = 0x20000  # These are Unicode's first two planes.
_KATAKANA = range(0x30A1, 0x30FF)

# Each kind of feature has a range of buckets to itself. Those of words come first.
_FIRST_PAIR_BUCKET = core.NUM_BUCKETS // 4
FIRST_NGRAM_BUCKET = core.NUM_BUCKETS // 2


def pack_texts(texts: Sequence[bytes]) -> core.Texts:
    """Return UTF-8 texts in the form that the core takes: end to end, with their offsets."""
    offsets = np.fromiter(accumulate(map(len, texts), initial=0), np.int64)
    return core.Texts(b"".join(texts), offsets)


def build_dictionary(
    features: ClassifierConfig, reference_length: int, kept_buckets: Ids | None = None
) -> core.Dictionary:
    """Return the core's map from texts to weighted rows.

    In a text of N words, a term that comes n times has the weight min(1, n · reference_length / N).
    So each term counts once in a short text, and by its frequency in a long one.

    The `kept_buckets` are those that have rows, in rising order. If none are given, every bucket is
    its own row.
    """
    lengths = parse_ngram_lengths(features.characters) or [0]
    return core.Dictionary(
        alphabet=alphabet(),
        fasttext_words=b"",
        fasttext_labels=b"",
        kept_buckets=() if kept_buckets is None else kept_buckets,
        keeps_all=kept_buckets is None,
        num_buckets=core.NUM_BUCKETS,
        min_ngram=lengths[0],
        max_ngram=lengths[-1],
        word_ngrams=2 if features.pairs else 1,
        reference_length=reference_length,
    )


def are_enabled(buckets: Ids, features: ClassifierConfig) -> Booleans:
    """Return which of the buckets belong to a kind of feature that these settings switch on."""
    is_word = buckets < _FIRST_PAIR_BUCKET
    is_ngram = buckets >= FIRST_NGRAM_BUCKET
    is_enabled: Booleans = is_word.copy()
    if features.pairs:
        is_enabled |= ~is_word & ~is_ngram
    if parse_ngram_lengths(features.characters):
        is_enabled |= is_ngram
    return is_enabled


@cache
def alphabet() -> core.Alphabet:
    """Return the core's table of what each character is, and of what replaces it."""
    code_points = np.arange(_NUM_CODE_POINTS, dtype="<u4")
    characters = code_points.tobytes().decode("utf-32-le", "surrogatepass")

    properties = _lower_case_code_points(characters)
    properties |= _kinds(characters) << _KIND_SHIFT
    for match in regex.finditer(r"\p{L}+", characters):
        properties[match.start() : match.end()] |= _IS_LETTER

    replacements = _replacements(characters)
    replaced = np.array(list(replacements), np.int32)
    properties[replaced] |= _HAS_REPLACEMENT
    offsets = np.cumsum([0, *map(len, replacements.values())])
    return core.Alphabet(properties, replaced, b"".join(replacements.values()), offsets)


def _lower_case_code_points(characters: str) -> Array:
    """Return the code point of each character's lower case. Every apostrophe becomes ASCII."""
    # The lower case of İ would be two characters, and that of Σ would depend on its neighbours.
    lower_case = characters.replace("İ", "i").lower().replace("ς", "σ")
    code_points = np.frombuffer(lower_case.encode("utf-32-le", "surrogatepass"), "<i4").copy()
    code_points[[ord(apostrophe) for apostrophe in APOSTROPHES]] = ord("'")
    return code_points


def _kinds(characters: str) -> Array:
    kinds = np.full(len(characters), _SINGLE_WORD, np.int32)
    for kind, pattern in _KIND_PATTERNS.items():
        for match in regex.finditer(pattern, characters, regex.V1):
            kinds[match.start() : match.end()] = kind
    return kinds


def _replacements(characters: str) -> dict[int, bytes]:
    """Return the NFKC form of each code point that has another, in UTF-8 and in rising order.

    Half-width katakana write a voiced syllable as two characters. The core replaces one character
    at a time, so it cannot join those. The ordinary voiced syllables are split instead.
    """
    candidates = [*regex.findall(r"\p{NFKC_QC=N}", characters), *map(chr, _KATAKANA)]
    split_katakana = {code: unicodedata.normalize("NFD", chr(code)) for code in _KATAKANA}
    replacements = {}
    for character in sorted(candidates):
        usual_form = unicodedata.normalize("NFKC", character).translate(split_katakana)
        if usual_form != character:
            replacements[ord(character)] = usual_form.encode()
    return replacements
