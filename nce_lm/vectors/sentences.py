"""Embeds sentences by Arora et al.'s smooth inverse frequency.

A sentence's vector is the mean of its words' vectors, each times a / (a + the word's frequency),
less its component along a direction that all sentences have in common. The paper finds that
direction from a batch of sentences. Here it is the direction of the training text's mean sentence,
so that no sentence's vector depends on the others.
"""

from collections.abc import Sequence
from itertools import chain, compress

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.vectors.bags import NO_ROW, Bags
from nce_lm.vectors.word_vectors import WordVectors, unit_rows

_SMOOTHING = 1e-3  # The paper's a: the frequency at which a word has half its weight.


class SentenceEmbedder:
    """Holds the words' weights and the common direction, which take a pass over the matrix."""

    def __init__(self, vectors: WordVectors) -> None:
        self._vectors = vectors
        frequencies = vectors.counts / max(vectors.counts.sum(), 1)
        self._word_weights = np.asarray(_SMOOTHING / (_SMOOTHING + frequencies), np.float32)
        weighted_counts = (vectors.counts * self._word_weights).astype(np.float32)
        self._common_direction = np.asarray(unit_rows(weighted_counts[None] @ vectors.matrix)[0])

    def embed(self, sentences: Sequence[list[str]]) -> Floats:
        """Return (sentences, dim) vectors. Tokens that have no vector are passed over."""
        tokens = list(chain.from_iterable(sentences))
        sentence_ids = np.arange(len(sentences)).repeat(list(map(len, sentences)))

        # The batch gets a small table, with a row for each of its distinct tokens.
        token_ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
        table = self._weighted_vectors(list(token_ids))
        has_vector = table.any(1)
        row_by_token_id = np.where(has_vector, np.arange(len(table)), NO_ROW)
        rows = row_by_token_id[[token_ids[token] for token in tokens]]

        means = Bags.from_pairs(sentence_ids, rows, len(sentences)).means(table)
        means -= np.outer(means @ self._common_direction, self._common_direction)
        return means

    def _weighted_vectors(self, tokens: list[str]) -> Floats:
        """Return each token's vector times its weight. A guessed vector has the full weight, 1."""
        rows = np.array([self._find_row(token) for token in tokens], np.intp)
        table: Floats = self._vectors.matrix[rows] * self._word_weights[rows, None]
        is_unseen = rows == NO_ROW  # As an index, that gave them the last word's vector.
        table[is_unseen] = self._vectors.guess_vectors(list(compress(tokens, is_unseen)))
        return table

    def _find_row(self, token: str) -> int:
        vectors = self._vectors
        row = vectors.row_by_word.get(token)
        if row is None:
            row = vectors.find_row(token)
        if row is None and not vectors.tokenizer:
            # A file does not say whether its training text was in lower case.
            row = vectors.row_by_word.get(token.lower())
        return NO_ROW if row is None else row
