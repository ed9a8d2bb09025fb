"""The nearest words to a word, or to a sum such as king - man + woman."""

import difflib
import logging
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from nce_lm.errors import ConfigError, NceLmError
from nce_lm.vectors.word_vectors import WordVectors, norms, unit

Query = list[tuple[int, str]]  # signs and words

_SIGNS = {"+": 1, "-": -1, "−": -1}

log = logging.getLogger(__name__)


def parse_queries(arguments: Sequence[str], vectors: WordVectors) -> list[Query]:
    """Words that no sign joins are separate queries. A sign alone is a word like any other."""
    tokens: list[str] = []
    for token in " ".join(arguments).split():
        if vectors.find(token) is None:
            token = unicodedata.normalize("NFC", token)
        # A hyphen alone is more likely part of a word.
        is_sum = "+" in token.rstrip("+") or (tokens and token.startswith("-"))
        if is_sum and vectors.find(token) is None:
            tokens += filter(None, re.split("([-+])", token))
        else:
            tokens.append(token)
    queries: list[Query] = []
    rest = iter(tokens)
    for token in rest:
        if token not in _SIGNS or not queries:
            queries.append([(1, token)])
        elif word := next(rest, None):
            queries[-1].append((_SIGNS[token], word))
        else:
            raise ConfigError(f"{token} needs a word after it, as in: king - man + woman")
    if not queries:
        raise ConfigError("the word is empty. Is a shell variable unset?")
    return queries


def describe(query: Query) -> str:
    return " ".join(f"{'+' if sign > 0 else '-'} {word}" for sign, word in query)[2:]


def nearest(vectors: WordVectors, query: Query, count: int) -> list[tuple[str, float]]:
    """By cosine with the sum of the words' unit vectors. Those words are left out."""
    target = np.zeros((1, vectors.matrix.shape[1]), np.float32)
    given = []
    for sign, word in query:
        chosen, missing = vectors.chosen([word])
        if missing:
            raise NceLmError(f"{word!r} is not in the vocabulary. {_suggestion(word, vectors)}")
        if (row := vectors.find(word)) is None:
            log.info(f"{word!r} is not in the vocabulary, so its vector is from its spelling.")
        else:
            given.append(row)
        target += sign * unit(chosen.matrix)
    cosines = vectors.matrix @ unit(target)[0] / norms(vectors.matrix)
    rows = np.argsort(-cosines, kind="stable")[: count + len(given)].tolist()
    return [(vectors.words[row], float(cosines[row])) for row in rows if row not in given][:count]


def _suggestion(word: str, vectors: WordVectors) -> str:
    close = [other for other in vectors.words if other.lower() == word.lower()]
    rank = {other: row for row, other in enumerate(vectors.words, 1)}

    def unlikeliness(other: str) -> float:
        """A slip is more often of a frequent word."""
        return 0.04 * math.log(rank[other]) - difflib.SequenceMatcher(None, word, other).ratio()

    close += sorted(difflib.get_close_matches(word, vectors.words, 50, 0.7), key=unlikeliness)
    if close:
        return f"Did you mean {' or '.join(map(repr, list(dict.fromkeys(close))[:3]))}?"
    return "Vectors trained with --subwords 3-6, or a lower --min-count, know more words."
