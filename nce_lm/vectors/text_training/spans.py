"""Learns from texts alone, by taking two random parts of one text for a pair.

A few of a text's tokens stand for a query, and more of them for the document that it should find.
The table starts as a stand-in for tf-idf, and learns which tokens come in the same texts.
"""

from collections.abc import Sequence

import numpy as np

from nce_lm.base.arrays import Floats, Integers
from nce_lm.embedding.bags import Bags
from nce_lm.vectors.subwords import hash_ngrams
from nce_lm.vectors.text_training.learner import BATCH_TEXTS, TableLearner
from nce_lm.vectors.word_vectors import row_norms, unit_rows

# These were tuned on half of the queries of `cranfield`, and on held-out texts of `banking77` and
# `stsb`.
RATE = 1.0
INERTIA = 10.0
_QUERY_TOKENS = 24  # or half of a shorter text
_DOCUMENT_TOKENS = 96
# A document has only this fraction of its query's tokens, so they must be matched by topic too.
_SHARED_FRACTION = 0.5
_RARITY_POWER = 1.25  # A row's length starts as its inverse document frequency, to this power.
_MEANING_WEIGHT = 0.5  # Against the direction that comes from a token's spelling.

_NGRAM_LENGTHS = range(4, 6)
_RANDOM_ROWS = 1 << 14
_TOKENS_AT_ONCE = 1 << 16


def initial_table(
    spellings: Sequence[str],
    num_texts_with_row: Integers,
    num_texts: int,
    dim: int,
    random: np.random.Generator,
    meanings: Floats | None = None,
) -> Floats:
    """Return a row for each token, which is longer the rarer the token is.

    Its direction is the sum of random ones for its character n-grams, so that tokens which are
    spelt alike start near each other. Any `meanings`, such as word vectors, are added to that.
    """
    random_rows = random.standard_normal((_RANDOM_ROWS, dim), np.float32)
    table = np.empty((len(spellings), dim), np.float32)
    for first in range(0, len(spellings), _TOKENS_AT_ONCE):
        block = slice(first, first + _TOKENS_AT_ONCE)
        table[block] = unit_rows(_hash_spellings(spellings[block]).sums(random_rows))
        if meanings is not None:
            table[block] = unit_rows(table[block] + _MEANING_WEIGHT * unit_rows(meanings[block]))
    inverse_frequencies = np.log((2 + num_texts) / (1 + num_texts_with_row))
    table *= (inverse_frequencies**_RARITY_POWER)[:, None]
    table /= row_norms(table).mean()
    return table


def _hash_spellings(spellings: Sequence[str]) -> Bags:
    """Return, for each spelling in lower case, the random rows of its n-grams."""
    # A single character is doubled, which makes it long enough to have an n-gram.
    words = [word.lower() if len(word) > 1 else 2 * word.lower() for word in spellings]
    word_ids, hashes = hash_ngrams(words, _NGRAM_LENGTHS)
    return Bags.from_pairs(word_ids, (hashes % _RANDOM_ROWS).astype(np.int32), len(words))


def learn_spans(
    learner: TableLearner, texts: Bags, rate: float, random: np.random.Generator
) -> float:
    """Take a step on a random batch of the texts, of which there must be two. Return its loss."""
    batch = texts.select(random.choice(len(texts.sizes), min(BATCH_TEXTS, len(texts.sizes)), False))
    text_sizes = batch.sizes.repeat(batch.sizes)  # of the text that each token is in
    query_draws, sharing_draws, document_draws = random.random((3, len(batch.rows)), np.float32)

    is_in_query = query_draws * text_sizes < np.minimum(_QUERY_TOKENS, text_sizes / 2)
    is_shared = sharing_draws < _SHARED_FRACTION
    is_in_document = (document_draws * text_sizes < _DOCUMENT_TOKENS) & (is_shared | ~is_in_query)
    return learner.learn_pairs(batch.keeping(is_in_query), batch.keeping(is_in_document), rate)
