"""What several test files of word vectors use."""

from itertools import product

import numpy as np
from gensim.models import KeyedVectors
from helpers import run_cli

SUBWORDS = ("--subwords", "3-5")


def run_vectors(*arguments):
    return run_cli("vectors", *arguments)


def nearest(model, *arguments):
    """Run `vectors nearest`, and map each neighbour to its cosine, the nearest first."""
    neighbours = run_vectors("nearest", *arguments, "-m", model, "--json").json()["nearest"]
    return {neighbour["word"]: neighbour["cosine"] for neighbour in neighbours}


def topics_of(words):
    """Return the topics of some words of `topic_text`, which are their first five letters."""
    return {word[:5] for word in words}


def vocabulary_words(run):
    return (run / "vocabulary.tsv").read_text().split()[::2]


def grid_vectors():
    """Return gensim vectors near the points of a grid, so that analogies often hold.

    A word such as "wé3_5" names its row and its column. Some words differ only in case.
    """
    random = np.random.default_rng(0)
    row_vectors, column_vectors = random.normal(size=(2, 12, 16))
    cells = list(product("wW", range(12), range(12)))
    cells = [cells[index] for index in random.permutation(len(cells))[:200]]
    words = [f"{letter}é{row}_{column}" for letter, row, column in cells]
    matrix = np.array([row_vectors[row] + column_vectors[column] for _, row, column in cells])
    vectors = KeyedVectors(16)
    vectors.add_vectors(words, matrix + random.normal(0, 0.6, matrix.shape))
    return vectors
