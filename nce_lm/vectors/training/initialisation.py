"""The weights that training starts from.

They are random, unless the run *grows* from the vectors that --init-from names. Those are a run's,
or another tool's file, and get new rows for the corpus's new words. The result is named as in
`vectors/weights.py`.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError, log
from nce_lm.base.names import option
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config
from nce_lm.io.normalising import normalise_spelling
from nce_lm.io.symbols import END, START
from nce_lm.storage.layout import BEST
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays
from nce_lm.text.definitions import find_definition
from nce_lm.text.factory import make_tokenizer
from nce_lm.text.vocabulary import OUT_OF_VOCABULARY, Vocabulary
from nce_lm.vectors.loading import open_vectors
from nce_lm.vectors.weights import (
    CENTRE,
    CONTEXT_TABLE,
    EVIDENCE,
    NGRAM_KEYS,
    NGRAM_TABLE,
    SCALE,
    WORD_TABLE,
    finish_vectors,
    stored_ngrams,
)
from nce_lm.vectors.word_vectors import row_norms, without_separators

_INITIAL_NORM = 0.6  # Of a random row. word2vec starts at a tenth of this, which delays learning.
_TRAINED_NORM = 2.0  # The usual norm of our trained vectors, which the learning rates suit.

# A file has no context rows. Each is guessed as this fraction of the word's vector, and is trusted
# as if it had been learnt from this fraction of the word's count, so it is free to move.
_GUESSED_CONTEXT_SCALE = 0.3
_GUESSED_CONTEXT_EVIDENCE = 1e-4


class FileOrigin:
    """Another tool's file of vectors, made to look like a run, so that a new run can grow from it.

    Like a run, it has a config, a tokenizer, a vocabulary and weights. The file does not say how
    its text was read, so the new run's settings are used for that.
    """

    def __init__(self, path: Path, config: Config) -> None:
        if config.text.tokenizer == "bpe":
            raise ConfigError(
                f"{option('--tokenizer', 'bpe')} would learn other tokens than those of {path}.",
                setting="text.tokenizer",
            )
        if config.text.tokenizer == "auto":
            config = with_settings(config, {"text.tokenizer": "unicode"})
        vectors = open_vectors(path)
        self.path = path
        self.config = with_settings(
            config,
            {"model.dim": vectors.dim, "vectors.subwords": None, "vectors.context_weight": 0},
        )
        definition = find_definition(config.text, config.vocabulary)
        self.tokenizer = make_tokenizer(replace(config.text, phrases=False), definition)

        unk = self.tokenizer.unk
        row_by_token = _rows_by_token(vectors.words, unk)
        rows = list(row_by_token.values())
        self._matrix = vectors.matrix[rows]
        # </s> and <unk> come last, with counts of 0.
        counts = [*vectors.counts[rows].tolist(), 0, 0]
        vocabulary = Vocabulary.from_words([*row_by_token, END, unk], counts, unk, 0)
        self.vocabulary = replace(vocabulary, accepts_variants=config.text.normalise)

    def weights(self) -> Arrays:
        """Return weights whose finished vectors are the file's.

        The rows are centred and scaled to suit training, and `CENTRE` and `SCALE` undo that.
        """
        mean = self._matrix.mean(0, np.float64).astype(np.float32)
        scale = row_norms(self._matrix - mean).mean() / np.float32(_TRAINED_NORM)
        # </s> and <unk> get rows of zeros.
        word_table = np.pad((self._matrix - mean) / scale, ((0, 2), (0, 0)))
        return {
            WORD_TABLE: word_table,
            CONTEXT_TABLE: word_table * _GUESSED_CONTEXT_SCALE,
            NGRAM_TABLE: word_table[:0],
            NGRAM_KEYS: np.zeros(0, np.uint64),
            CENTRE: -mean / scale,
            SCALE: np.array(scale),
            EVIDENCE: np.outer([1, _GUESSED_CONTEXT_EVIDENCE], self.vocabulary.counts),
        }


def random_rows(num_rows: int, dim: int, seed: int) -> Floats:
    """Return uniformly random rows whose norms are about `_INITIAL_NORM`."""
    rows = np.random.default_rng(seed).random((num_rows, dim), np.float32)
    rows -= 0.5
    rows *= 2 * _INITIAL_NORM * (3 / dim) ** 0.5  # Uniform on [-a, a] has the variance a² / 3.
    return rows


def grow_weights(origin: StoredModel | FileOrigin, vocabulary: Vocabulary, plan: Config) -> Arrays:
    """Return the origin's weights for a new vocabulary, with rows for new words and their n-grams.

    A new word's input row is random. All other new rows are zeros.
    """
    if isinstance(origin, FileOrigin):
        old_weights = origin.weights()
    else:
        old_weights = _weights_of_run(origin, plan)
    old_ids = vocabulary.map_ids_to(origin.vocabulary)
    is_old = old_ids != OUT_OF_VOCABULARY
    new_words = [vocabulary.words[word_id] for word_id in np.flatnonzero(~is_old)]
    noun = "word" if len(new_words) == 1 else "words"
    log.info(f"Adding {len(new_words):,} {noun} to {origin.path}")

    dim = old_weights[WORD_TABLE].shape[1]
    word_table = random_rows(len(vocabulary), dim, plan.train.seed)
    word_table += old_weights[WORD_TABLE].mean(0)  # The part that all trained words have in common.
    word_table[is_old] = old_weights[WORD_TABLE][old_ids[is_old]]
    context_table = np.zeros_like(word_table)
    context_table[is_old] = old_weights[CONTEXT_TABLE][old_ids[is_old]]

    ngram_keys = stored_ngrams(old_weights, plan.vectors).with_words(new_words).keys
    ngram_table = np.zeros((len(ngram_keys), dim), np.float32)
    ngram_table[ngram_keys.searchsorted(old_weights[NGRAM_KEYS])] = old_weights[NGRAM_TABLE]
    return old_weights | {
        WORD_TABLE: word_table,
        CONTEXT_TABLE: context_table,
        NGRAM_TABLE: ngram_table,
        NGRAM_KEYS: ngram_keys,
        EVIDENCE: np.where(is_old, old_weights[EVIDENCE][:, old_ids], 0.0),
    }


def _weights_of_run(run: StoredModel, plan: Config) -> Arrays:
    """Return a run's weights, with its centre fixed, and its word counts as the evidence."""
    with run.reading(BEST):
        weights = run.best_weights()
        counts = run.vocabulary.counts
        return weights | {
            CENTRE: finish_vectors(weights, run.vocabulary, plan.vectors)[CENTRE],
            EVIDENCE: np.array([counts, counts], np.float64),
        }


def _rows_by_token(words: list[str], unk: str) -> dict[str, int]:
    """Spell a file's words as a vocabulary must, and map each to the first row that has it."""
    rows: dict[str, int] = {}
    for row, word in enumerate(words):
        rows.setdefault(without_separators(normalise_spelling(word) or word), row)
    for special in (START, END, unk, ""):
        rows.pop(special, None)
    return rows
