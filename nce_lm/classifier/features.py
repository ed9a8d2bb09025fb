"""What a classifier sees of a text.

Compatibility characters, such as full-width letters, are first replaced by the usual ones. A *term*
is then a word in lower case, the word as it was written if that differs, or a pair of words. A word
may also have character n-grams. All these features are hashed into buckets, and only the buckets
that the training text had get rows. Stored models depend on every detail of this module, and of
`core/terms.cpp` and `core/dictionary.cpp`.
"""

import unicodedata
from functools import cache

import numpy as np
import regex

from nce_lm import core
from nce_lm.base.arrays import Booleans, Ids
from nce_lm.config.schema import ClassifierConfig, ngram_lengths
from nce_lm.io.normalising import APOSTROPHES

# The layout of a character's properties, as `core/terms.h` reads them. Its lower case is lowest.
_IS_LETTER = 1 << 21
_HAS_REPLACEMENT = 1 << 22
_KIND_SHIFT = 24
_SPACE, _IN_WORD, _SINGLE_WORD, _IGNORED = range(4)

# Any other character is a word by itself, as an ideograph or a comma is.
_PATTERN_OF_KIND = {
    _SPACE: r"[\s\u200b\0]+",
    _IN_WORD: r"[[\p{L}\p{M}\p{N}\u200c\u200d]--[\p{Han}\p{Hiragana}\u02bc]]+",
    _IGNORED: r"[\p{Cf}--[\u200b-\u200d]]+",
}
_NUM_CODE_POINTS = 0x20000  # the first two planes
_KATAKANA = range(0x30A1, 0x30FF)


def dictionary_of(
    features: ClassifierConfig, reference_length: int, kept_buckets: Ids | None = None
) -> core.Dictionary:
    """Return the core's map from texts to rows.

    `core/dictionary.h` explains the reference length. If no `kept_buckets` are given, every bucket
    is its own row.
    """
    lengths = ngram_lengths(features.characters) or [0]
    return core.Dictionary(
        alphabet=alphabet(),
        fasttext_words=b"",
        kept_buckets=() if kept_buckets is None else kept_buckets,
        keeps_all=kept_buckets is None,
        num_buckets=core.BUCKETS,
        min_ngram=lengths[0],
        max_ngram=lengths[-1],
        word_ngrams=2 if features.pairs else 1,
        reference_length=reference_length,
    )


def are_used(buckets: Ids, features: ClassifierConfig) -> Booleans:
    """Return which of the buckets belong to a kind of feature that these settings switch on."""
    has_ngrams = bool(ngram_lengths(features.characters))
    is_quarter_used = np.array([True, bool(features.pairs), has_ngrams, has_ngrams])
    return is_quarter_used[buckets // (core.BUCKETS // 4)]


@cache
def alphabet() -> core.Alphabet:
    """Return the core's table of what each character is, and of what replaces it."""
    codes = np.arange(_NUM_CODE_POINTS, dtype="<u4")
    characters = codes.tobytes().decode("utf-32-le", "surrogatepass")

    # The lower case of İ would be two characters, and that of Σ would depend on its neighbours.
    lower_case = characters.replace("İ", "i").lower().replace("ς", "σ")
    properties = np.frombuffer(lower_case.encode("utf-32-le", "surrogatepass"), "<i4").copy()
    properties[[ord(apostrophe) for apostrophe in APOSTROPHES]] = ord("'")

    kinds = np.full(_NUM_CODE_POINTS, _SINGLE_WORD, np.int32)
    for kind, pattern in _PATTERN_OF_KIND.items():
        for match in regex.finditer(pattern, characters, regex.V1):
            kinds[match.start() : match.end()] = kind
    properties |= kinds << _KIND_SHIFT
    for match in regex.finditer(r"\p{L}+", characters):
        properties[match.start() : match.end()] |= _IS_LETTER

    replacements = _replacements(characters)
    replaced = np.array(list(replacements), np.int32)
    properties[replaced] |= _HAS_REPLACEMENT
    edges = np.cumsum([0, *map(len, replacements.values())])
    return core.Alphabet(properties, replaced, b"".join(replacements.values()), edges)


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
