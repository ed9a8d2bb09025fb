"""From a run's weights to the vectors that it gives."""

import numpy as np

from nce_lm.base.errors import NceLmError
from nce_lm.config.kinds import CLASSIFIER, MIXTURE, WORD_VECTORS
from nce_lm.config.schema import Config, ngram_lengths
from nce_lm.storage.layout import BEST, VECTORS
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.text.vocabulary import Vocabulary
from nce_lm.vectors.space import Spelling, WordVectors
from nce_lm.vectors.subwords import Subwords

# Weights that only a run with --init-from has. With the first two, its vectors stay comparable.
CENTRE, SCALE, EVIDENCE = "centre", "scale", "evidence"


def vectors_of(run: StoredModel) -> WordVectors:
    """A language model's are its table of input words."""
    if run.kind is MIXTURE:
        raise NceLmError(f"{run.path} is a mixture, and has no one table. Name one of its parts.")
    if run.kind is CLASSIFIER:
        raise NceLmError(f"{run.path} is a classifier, and has no words. Name another run.")
    vocabulary, spelling = run.vocabulary, None
    kept, lengths = _real_words(vocabulary), ngram_lengths(run.config.vectors.subwords)
    with run.reading(BEST):
        if lengths or not run.has(VECTORS):
            weights = run.best_weights()
            if len(weights["words.weight"]) != len(vocabulary):
                raise ValueError(MISMATCH)
        if run.kind is not WORD_VECTORS:
            made = {"matrix": weights["words.weight"][kept]}
        elif run.has(VECTORS):
            made = run.tensors(VECTORS).arrays
        else:  # it is unfinished, or from an earlier release
            made = composed(weights, vocabulary, run.config)
        if lengths:
            subwords, scale = Subwords(lengths, weights["ngrams.keys"]), weights.get(SCALE, 1)
            spelling = Spelling(subwords, weights["ngrams.weight"], made[CENTRE], float(scale))
    words = [vocabulary.words[row] for row in kept]
    return WordVectors(words, made["matrix"], vocabulary.counts[kept], run.tokenizer, spelling)


def composed(weights: Arrays, vocabulary: Vocabulary, config: Config) -> Arrays:
    """Training gives every vector a large common part, which only blurs their cosines."""
    subwords = Subwords(ngram_lengths(config.vectors.subwords), weights["ngrams.keys"])
    kept = _real_words(vocabulary)
    matrix = weights["words.weight"][kept]
    if len(subwords.keys):
        bags = subwords.bags([vocabulary.words[row] for row in kept], own_rows=False)
        sums, sizes = bags.sums(weights["ngrams.weight"])
        matrix = (matrix + sums) / (sizes + 1)
    if config.vectors.context_weight:
        matrix += config.vectors.context_weight * weights["contexts.weight"][kept]
    centre = weights[CENTRE] if CENTRE in weights else matrix.mean(0, np.float64).astype(np.float32)
    return {"matrix": (matrix - centre) * weights.get(SCALE, 1), CENTRE: centre}


def _real_words(vocabulary: Vocabulary) -> list[int]:
    marks = vocabulary.end_id, vocabulary.unk_id
    return [row for row in range(len(vocabulary)) if row not in marks]
