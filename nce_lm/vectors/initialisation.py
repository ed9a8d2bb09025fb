"""The weights that vectors start from: random ones, or a run's or a file's with more words."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError, log
from nce_lm.config.schema import Config, ngram_lengths, updated
from nce_lm.io.normalising import plain_spelling
from nce_lm.io.symbols import END, START
from nce_lm.storage.layout import BEST
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays
from nce_lm.text.definitions import find_definition, make_tokenizer
from nce_lm.text.vocabulary import OUT_OF_VOCABULARY, Vocabulary
from nce_lm.vectors.composing import CENTRE, EVIDENCE, SCALE, composed
from nce_lm.vectors.readers import open_vectors
from nce_lm.vectors.space import norms
from nce_lm.vectors.subwords import Subwords
from nce_lm.vectors.writers import as_token

_INITIAL_NORM = 0.6  # word2vec's tenth of this only delays learning
_USUAL_NORM = 2.0  # of trained vectors. The rates suit it
_LIKENESS, _SURENESS = 0.3, 1e-4  # a guessed context row has these shares of a word's row and count


class FileOrigin:
    """A file of vectors, as if it were a run with the new run's way of reading text."""

    def __init__(self, path: Path, config: Config) -> None:
        if config.text.tokenizer == "bpe":
            raise ConfigError(f"--tokenizer bpe would learn other tokens than those of {path}.")
        if config.text.tokenizer == "auto":
            config = updated(config, {"text.tokenizer": "unicode"})
        vectors = open_vectors(path)
        shape = {"model.dim": vectors.matrix.shape[1], "vectors.subwords": None}
        self.path, self.config = path, updated(config, shape | {"vectors.context_weight": 0})
        definition = find_definition(config.text, config.vocabulary)
        self.tokenizer = make_tokenizer(replace(config.text, phrases=False), definition)
        rows: dict[str, int] = {}
        for row, word in enumerate(vectors.words):
            rows.setdefault(as_token(plain_spelling(word) or word), row)
        for mark in (START, END, self.tokenizer.unk, ""):
            rows.pop(mark, None)
        words, counts = [*rows, END, self.tokenizer.unk], vectors.counts[[*rows.values()]]
        vocabulary = Vocabulary.of(words, [*counts.tolist(), 0, 0], self.tokenizer.unk, 0)
        self.vocabulary = replace(vocabulary, takes_respellings=config.text.normalise)
        self._matrix = vectors.matrix[[*rows.values()]]

    def weights(self) -> Arrays:
        """A file has no context rows, so they are guessed, and are free to move."""
        mean = self._matrix.mean(0, np.float64).astype(np.float32)
        scale = norms(self._matrix - mean).mean() / np.float32(_USUAL_NORM)
        rows = np.pad((self._matrix - mean) / scale, ((0, 2), (0, 0)))
        weights = {
            "words.weight": rows,
            "contexts.weight": rows * _LIKENESS,
            "ngrams.weight": rows[:0],
        }
        weights |= {"ngrams.keys": np.zeros(0, np.uint64), CENTRE: -mean / scale}
        return weights | {
            SCALE: np.array(scale),
            EVIDENCE: np.outer([1, _SURENESS], self.vocabulary.counts),
        }


def random_rows(count: int, dim: int, seed: int) -> Floats:
    rows = np.random.default_rng(seed).random((count, dim), np.float32)
    rows -= 0.5
    rows *= 2 * _INITIAL_NORM * (3 / dim) ** 0.5
    return rows


def grown(parent: StoredModel | FileOrigin, vocabulary: Vocabulary, plan: Config) -> Arrays:
    """The parent's weights, with rows for the new words and for their n-grams."""
    if isinstance(parent, FileOrigin):
        old = parent.weights()
    else:
        with parent.reading(BEST):
            old = parent.best_weights()
            centre = composed(old, parent.vocabulary, replace(parent.config, vectors=plan.vectors))
            old = old | {
                CENTRE: centre[CENTRE],
                EVIDENCE: np.outer([1, 1.0], parent.vocabulary.counts),
            }
    places = vocabulary.places_in(parent.vocabulary)
    is_old = places != OUT_OF_VOCABULARY
    new_words = [vocabulary.words[row] for row in np.flatnonzero(~is_old)]
    log.info(f"Adding {len(new_words):,} word{'s' * (len(new_words) != 1)} to {parent.path}")
    subwords = Subwords(ngram_lengths(plan.vectors.subwords), old["ngrams.keys"])
    keys, dim = subwords.with_ngrams_of(new_words).keys, old["words.weight"].shape[1]
    words = random_rows(len(vocabulary), dim, plan.train.seed)
    contexts, ngrams = np.zeros_like(words), np.zeros((len(keys), dim), np.float32)
    words += old["words.weight"].mean(0)  # the part that all words have in common
    words[is_old] = old["words.weight"][places[is_old]]
    contexts[is_old] = old["contexts.weight"][places[is_old]]
    ngrams[keys.searchsorted(subwords.keys)] = old["ngrams.weight"]
    tables = {"words.weight": words, "contexts.weight": contexts, "ngrams.weight": ngrams}
    return old | tables | {"ngrams.keys": keys, EVIDENCE: old[EVIDENCE][:, places] * is_old}
