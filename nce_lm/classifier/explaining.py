"""Finds the words that did most to decide a text's label or its score.

A word's *weight* is how much the answer changes if the word is deleted wherever it comes. For a
label, that is the fall in its log-odds. For a score, it is the fall in the score, and is negative
for a word that lowers it. So this works for any model, whatever its features are.

Deleting each word of a long text would take quadratic time. So its words are first scored alone,
and only the most promising are deleted.
"""

from collections import defaultdict

import numpy as np
import regex

from nce_lm.base.arrays import Doubles
from nce_lm.classifier.features import pack_texts
from nce_lm.classifier.model import ClassifierModel

DEFAULT_COUNT = 5
_MIN_CANDIDATES = 40
_MAX_BYTES_AT_ONCE = 1 << 24

# As in `features.py`, an ideograph or a symbol is a word by itself.
_LETTERS = r"[[\p{L}\p{M}\p{N}\u200c\u200d]--[\p{Han}\p{Hiragana}]]+"
_WORD = regex.compile(rf"({_LETTERS}(?:['’]{_LETTERS})*|\S)", regex.V1)


def explain(
    model: ClassifierModel, text: str, label_id: int, count: int = DEFAULT_COUNT
) -> list[tuple[str, float]]:
    """Return up to `count` words with their weights, from the most important down.

    For a classifier they are the words that speak for the label. For a scorer they are those that
    move the score furthest, up or down.
    """
    with_words, without_words = model.figures(pack_texts([text.encode(), b""]), label_id)
    if with_words == without_words:  # The model knows too little of the text to go by its words.
        return []
    pieces = _WORD.split(text)  # Gaps alternate with words.
    places_by_word = defaultdict(list)
    for place in range(1, len(pieces), 2):
        places_by_word[pieces[place].lower()].append(place)
    candidates = _choose_candidates(model, pieces, list(places_by_word.values()), label_id, count)

    (whole,) = model.evidence(pack_texts([text.encode()]), label_id)
    weights: list[float] = []
    group_size = max(_MAX_BYTES_AT_ONCE // (len(text) + 1), 1)
    for first in range(0, len(candidates), group_size):
        texts = [_delete(pieces, places) for places in candidates[first : first + group_size]]
        weights += (whole - model.evidence(pack_texts(texts), label_id)).tolist()

    words = [
        (pieces[places[0]], weight)
        for places, weight in zip(candidates, weights, strict=True)
        if weight > 0 or (model.is_scorer and weight < 0)
    ]
    return sorted(words, key=lambda word: -abs(word[1]))[:count]


def _choose_candidates(
    model: ClassifierModel, pieces: list[str], words: list[list[int]], label_id: int, count: int
) -> list[list[int]]:
    """Return the words that are worth deleting. A word is given as its places among the pieces."""
    num_candidates = max(_MIN_CANDIDATES, 2 * count)
    if len(words) <= num_candidates:
        return words
    texts = pack_texts([pieces[places[0]].encode() for places in words])
    figures: Doubles = model.figures(texts, label_id).astype(np.float64)
    promise = figures - np.median(figures)
    if model.is_scorer:
        promise = np.abs(promise)
    promise *= np.sqrt(list(map(len, words)))
    return [words[index] for index in np.argsort(-promise, kind="stable")[:num_candidates]]


def _delete(pieces: list[str], places: list[int]) -> bytes:
    remaining = pieces.copy()
    for place in places:
        remaining[place] = " "
    return "".join(remaining).encode()
