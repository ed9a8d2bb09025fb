"""What a classifier sees of a text.

A *term* is a word in lower case, the word as it was written if that differs, or a pair of words.
Each counts once in a text. A word may also have character n-grams. All are hashed into buckets, and
only those that the training text had get rows. Stored models depend on every detail of this, and
of `core/dictionary.cpp`.
"""

from functools import cache

import numpy as np
import regex

from nce_lm import core
from nce_lm.arrays import Flags, Ids
from nce_lm.config.schema import ClassifierConfig, ngram_lengths
from nce_lm.sources.normalising import APOSTROPHES

# In the core's order. Any other character is a word by itself, as an ideograph or a comma is.
_KINDS = {
    0: r"[\s\u200b\0]+",
    1: r"[[\p{L}\p{M}\p{N}\u200c\u200d]--[\p{Han}\p{Hiragana}\u02bc]]+",
    3: r"[\p{Cf}--[\u200b-\u200d]]+",
}


def dictionary_of(features: ClassifierConfig, kept: Ids | None = None) -> core.Dictionary:
    """Without the buckets that are `kept`, each bucket is its own row."""
    lengths = ngram_lengths(features.characters) or [0]
    sizes = core.BUCKETS, lengths[0], lengths[-1], 2 if features.pairs else 1
    return core.Dictionary(_characters(), b"", () if kept is None else kept, kept is None, *sizes)


def are_used(buckets: Ids, features: ClassifierConfig) -> Flags:
    kinds = [True, bool(features.pairs), *[bool(ngram_lengths(features.characters))] * 2]
    return np.array(kinds)[buckets // (core.BUCKETS // 4)]


@cache
def _characters() -> Ids:
    """For each code of the first two planes: its lower case, and above that its kind."""
    text = np.arange(0x20000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    lower = text.replace("İ", "i").lower().replace("ς", "σ").encode("utf-32-le", "surrogatepass")
    codes, kinds = np.frombuffer(lower, "<i4").copy(), np.full(len(text), 2, np.int32)
    codes[[*map(ord, APOSTROPHES)]] = ord("'")
    for kind, pattern in _KINDS.items():
        for match in regex.finditer(pattern, text, regex.V1):
            kinds[slice(*match.span())] = kind
    codes |= kinds << 24
    return codes
