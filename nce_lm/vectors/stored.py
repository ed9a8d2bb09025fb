"""The vectors of a run of any kind, or of a file from elsewhere."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.kinds import WORD_VECTORS
from nce_lm.config.schema import ngram_lengths
from nce_lm.runs.checkpoints import Arrays, read_stored
from nce_lm.runs.locating import find_run
from nce_lm.runs.setup import Setup, read_setup
from nce_lm.vectors.reading import read_vectors
from nce_lm.vectors.subwords import Subwords
from nce_lm.vectors.word_vectors import Matrix, WordVectors


def open_vectors(path: Path | None) -> WordVectors:
    """By default, those of the latest run."""
    if path and not path.is_dir():
        return read_vectors(path)
    run = find_run(path, None)
    setup = read_setup(run)
    vocabulary = setup.vocabulary
    kept = np.delete(np.arange(len(vocabulary)), [vocabulary.end_id, vocabulary.unk_id])
    words = [vocabulary.words[row] for row in kept.tolist()]
    with run.reading(run.best):
        weights = read_stored(run, run.best).arrays
        if len(weights["words.weight"]) != len(vocabulary):
            raise ValueError("it does not match vocabulary.tsv")
        if run.read_manifest()["kind"] == WORD_VECTORS.name:
            return _composed(setup, weights, words, kept)
    return WordVectors(words, weights["words.weight"][kept], setup.tokenizer.fold_case)


def _composed(
    setup: Setup, weights: Arrays, words: list[str], kept: NDArray[np.intp]
) -> WordVectors:
    """Training gives every vector a large common part, which only blurs their cosines."""
    subwords = Subwords(ngram_lengths(setup.config.vectors.subwords), weights["ngrams.keys"])
    ngrams = weights["ngrams.weight"]
    table = np.concatenate([weights["words.weight"][kept], ngrams])
    matrix = subwords.bags(words, own_rows=True).means(table)
    matrix += (setup.config.vectors.context_weight or 0) * weights["contexts.weight"][kept]
    centre = matrix.mean(0, np.float64).astype(np.float32)
    matrix -= centre

    def guess(unseen: Sequence[str]) -> Matrix:
        means = subwords.bags(unseen, own_rows=False).means(ngrams)
        return np.where(means.any(1, keepdims=True), means - centre, means)

    return WordVectors(words, matrix, setup.tokenizer.fold_case, guess if len(ngrams) else None)
