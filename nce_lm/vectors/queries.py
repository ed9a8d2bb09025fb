"""Finds the words nearest to a *query*: a word, or a sum such as king - man + woman."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError, log
from nce_lm.text.tokenizers import PhraseTokenizer
from nce_lm.vectors.word_vectors import WordVectors, unit_rows

Query = list[tuple[int, str]]  # Each term's sign, 1 or -1, and its word.

_SIGNS = {"+": 1, "-": -1, "−": -1}  # The last is Unicode's minus sign.


def nearest(
    vectors: WordVectors, query: Sequence[tuple[int, str | Floats]], count: int
) -> list[tuple[str, float]]:
    """Return the `count` words nearest to a query, with their cosines, the nearest first.

    Each term is a word or a vector, and is scaled to a norm of 1 before it is added. The query's
    words are left out of the answer.
    """
    target, query_rows = _sum_terms(vectors, query)
    if not target.any() and not query_rows:
        return []  # Nothing is near to zero, which is the vector of a sentence of unknown words.
    cosines = vectors.matrix @ unit_rows(target)[0] / vectors.norms
    rows = _highest_rows(cosines, count + len(query_rows))
    neighbours = [row for row in rows if row not in query_rows][:count]
    return [(vectors.words[row], float(cosines[row])) for row in neighbours]


def parse_queries(arguments: Sequence[str], vectors: WordVectors) -> list[Query]:
    """Return the queries in a command's arguments.

    Words that no sign joins are separate queries. A sign at the very start is itself taken for a
    word, unless a word follows it.
    """
    tokens = _split_off_signs(_words_and_phrases(arguments, vectors), vectors)
    queries: list[Query] = []
    if len(tokens) > 1 and tokens[0] in _SIGNS and tokens[1] not in _SIGNS:
        queries.append([])  # The first sign adds its term to this.
    unread_tokens = iter(tokens)
    for token in unread_tokens:
        if token not in _SIGNS or not queries:
            queries.append([(1, token)])
            continue
        word = next(unread_tokens, None)
        if not word:
            raise ConfigError(f"{token} needs a word after it, as in: king - man + woman")
        queries[-1].append((_SIGNS[token], word))
    if not queries:
        raise ConfigError("the word is empty. Is a shell variable unset?")
    return queries


def describe_query(query: Query) -> str:
    """Return a query from `parse_queries` as text, such as "king - man + woman"."""
    terms = [f"{'+' if sign > 0 else '-'} {word}" for sign, word in query]
    return " ".join(terms).removeprefix("+ ")


def _sum_terms(
    vectors: WordVectors, query: Sequence[tuple[int, str | Floats]]
) -> tuple[Floats, list[int]]:
    """Return the signed sum of the terms' unit vectors, as (1, dim), and the known words' rows."""
    total = np.zeros((1, vectors.dim), np.float32)
    rows = []
    for sign, term in query:
        if not isinstance(term, str):
            total += sign * unit_rows(term[None])
            continue
        total += sign * unit_rows(vectors.vector(term)[None])
        row = vectors.find_row(term)
        if row is None:
            log.info(
                f"{term!r} is not in the vocabulary, so its vector is built from its character "
                "n-grams."
            )
        else:
            rows.append(row)
    return total, rows


def _highest_rows(cosines: Floats, count: int) -> list[int]:
    """Return the rows of the `count` highest cosines, in order. In a tie, the lower row wins."""
    count = min(count, len(cosines))
    threshold = np.partition(cosines, -count)[-count]
    candidates = np.flatnonzero(cosines >= threshold)
    order = np.argsort(-cosines[candidates], kind="stable")
    rows: list[int] = candidates[order][:count].tolist()
    return rows


def _words_and_phrases(arguments: Sequence[str], vectors: WordVectors) -> list[str]:
    """Split the arguments at spaces, unless they are known phrases.

    If training joined words into phrases, they are then joined here in the same way.
    """
    words = []
    for argument in arguments:
        if vectors.find_row(argument) is None:
            words += argument.split()
        else:
            words.append(argument.strip())
    if isinstance(vectors.tokenizer, PhraseTokenizer):
        return vectors.tokenizer.join_phrases(map(vectors.normalise, words))
    return words


def _split_off_signs(words: list[str], vectors: WordVectors) -> list[str]:
    """Split "king-man+woman" and "-man" into words and signs. A known word stays whole."""
    tokens: list[str] = []
    for word in words:
        if vectors.find_row(word) is None:
            word = unicodedata.normalize("NFC", word)
        # Hyphens with no plus are more likely part of a word, and so are the last pluses of "c++".
        has_plus = "+" in word.rstrip("+")
        is_subtracted = re.match("[-−][^-−]", word) is not None
        if (has_plus or is_subtracted) and vectors.find_row(word) is None:
            tokens += [piece for piece in re.split("([-−+])", word) if piece]
        else:
            tokens.append(word)
    return tokens
