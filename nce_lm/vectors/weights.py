"""The weights that a run of word vectors stores, and the finished vectors that are made from them.

Training learns an input table and a context table. The input table is stored as two: the words'
rows and the n-grams' rows. None of these is the vectors that a user gets. `finish_vectors` combines
them, and a finished run stores the result in vectors.safetensors.
"""

import numpy as np

from nce_lm.config.schema import VectorsConfig
from nce_lm.config.values import parse_ngram_lengths
from nce_lm.storage.tensors import Arrays
from nce_lm.text.vocabulary import Vocabulary
from nce_lm.vectors.subwords import NgramVocabulary

# The names of the stored weights.
WORD_TABLE = "words.weight"  # (vocabulary, dim): each word's input row.
NGRAM_TABLE = "ngrams.weight"  # (n-grams, dim): each character n-gram's input row.
NGRAM_KEYS = "ngrams.keys"  # (n-grams,): see `NgramVocabulary`.
CONTEXT_TABLE = "contexts.weight"  # (vocabulary, dim): each word's row as a target of prediction.

# Only a run with --init-from has these weights, and training does not change them. The first two
# keep its finished vectors comparable with those that it started from.
CENTRE = "centre"  # (dim,)
SCALE = "scale"  # A scalar. Only vectors that began in another tool's file have it.
# (2, vocabulary): the count of each word that its input rows, and its context row, have already
# learnt from. The higher it is, the less a row moves.
EVIDENCE = "evidence"

MATRIX = "matrix"  # (real words, dim): the finished vectors.
TEXT_MATRIX = "text_matrix"  # Likewise: what each word adds to a text. Earlier formats lack it.


def finish_vectors(weights: Arrays, vocabulary: Vocabulary, settings: VectorsConfig) -> Arrays:
    """Return the `MATRIX` of finished vectors, and the `CENTRE` that was subtracted from them.

        vector = (input vector + context_weight · context row - centre) · scale

    Unless the weights have a centre, it is the mean over all words. Training gives every vector
    that large common part, which only blurs their cosines.
    """
    word_ids = real_word_ids(vocabulary)
    matrix = weights[WORD_TABLE][word_ids]
    ngrams = stored_ngrams(weights, settings)
    if len(ngrams.keys):
        words = [vocabulary.words[word_id] for word_id in word_ids]
        matrix = ngrams.average_with_ngrams(words, matrix, weights[NGRAM_TABLE])
    if settings.context_weight:
        matrix += settings.context_weight * weights[CONTEXT_TABLE][word_ids]
    centre = weights[CENTRE] if CENTRE in weights else matrix.mean(0, np.float64).astype(np.float32)
    return {MATRIX: (matrix - centre) * weights.get(SCALE, 1), CENTRE: centre}


def stored_ngrams(weights: Arrays, settings: VectorsConfig) -> NgramVocabulary:
    """Return the n-grams that have rows in these weights."""
    return NgramVocabulary(parse_ngram_lengths(settings.subwords), weights[NGRAM_KEYS])


def real_word_ids(vocabulary: Vocabulary) -> list[int]:
    """Return the ids of all words but </s> and <unk>, which get no finished vectors."""
    special_ids = (vocabulary.end_id, vocabulary.unk_id)
    return [word_id for word_id in range(len(vocabulary)) if word_id not in special_ids]
