"""Makes a model safe to hand on, by dropping the words and n-grams that only one line has.

Such single-line n-grams overlap, so the line could be rebuilt from them, with any secret in it.
Most have a count of 1. The others are repeated within their line, and training has listed them.

A dropped word becomes <unk>. Usually <unk> already stands for many more occurrences, and is left as
it is. Otherwise, as after training with a minimum count of 1, it is *rebuilt* from the dropped
words: it gets their summed count and their mean vector, and loses its own n-grams.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Booleans, Ids, Indices, Integers
from nce_lm.base.progress import progress_task
from nce_lm.lm.export.members import exportable_members
from nce_lm.lm.loading import load_single_line_ngrams
from nce_lm.lm.model import LanguageModel, Mixture, ScoringModel, joint_vocabulary
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.pruning import drop_single_line_ngrams
from nce_lm.storage.quantisation import dequantise_weights, is_word_table
from nce_lm.storage.tensors import Arrays
from nce_lm.text.vocabulary import Vocabulary


def redact(model: ScoringModel, scratch_folder: Path) -> ScoringModel:
    """Return the model without its single-line words and n-grams.

    The gate's correction no longer suits the counts, so the caller should fit it again. If <unk>
    was rebuilt, the result has no ln Z head. The new counts are in a temporary file in the folder.
    """
    with progress_task("Leaving out n-grams of single lines"):
        if isinstance(model, Mixture):
            return _redact_mixture(model, scratch_folder)
        return _redact_single_model(model, scratch_folder)


@dataclass(frozen=True)
class _VocabularyChange:
    """How the words of a redacted model follow from those of the original."""

    old: Vocabulary
    new: Vocabulary
    is_dropped: Booleans  # For each old id.
    old_ids: Indices  # For each new id.
    rebuilds_unk: bool


def _redact_mixture(mixture: Mixture, scratch_folder: Path) -> Mixture:
    members = [_redact_single_model(model, scratch_folder) for model in exportable_members(mixture)]
    vocabulary = joint_vocabulary(members, mixture.vocabulary.unk)
    vocabulary = replace(vocabulary, accepts_variants=mixture.vocabulary.accepts_variants)
    return replace(mixture.with_models(members), vocabulary=vocabulary)


def _redact_single_model(model: LanguageModel, scratch_folder: Path) -> LanguageModel:
    repeats = load_single_line_ngrams(model.source)
    change = _drop_words(model.vocabulary, _find_single_line_words(model, repeats))
    weights = _redact_weights(model.weights, change)
    counts = model.counts
    if counts:
        new_ids = _new_ids_in_ngrams(change)
        counts = drop_single_line_ngrams(counts, repeats, new_ids, len(change.new), scratch_folder)
    frequencies = model.word_frequencies
    if frequencies is not None:
        frequencies = _redact_frequencies(frequencies, change)
    return replace(
        model,
        vocabulary=change.new,
        weights=weights,
        counts=counts,
        log_z_head=None if change.rebuilds_unk else model.log_z_head,
        word_frequencies=frequencies,
    )


def _find_single_line_words(model: LanguageModel, repeats: Ngrams) -> Booleans:
    """Return whether each word must be dropped, given the n-grams that recur within one line."""
    vocabulary = model.vocabulary
    # Subwords give nothing away, and nor do the words of a list that the user gave.
    if not model.tokenizer.has_word_tokens or model.config.vocabulary.file:
        return np.zeros(len(vocabulary), bool)
    # A word is in only one line if that line accounts for its whole count.
    counts_in_one_line: Integers = np.ones(len(vocabulary), np.int64)
    repeated_words = repeats.subset(repeats.lengths == 1)
    np.maximum.at(counts_in_one_line, repeated_words.words[0], repeated_words.counts)
    is_single_line: Booleans = (vocabulary.counts > 0) & (vocabulary.counts <= counts_in_one_line)
    is_single_line[[vocabulary.end_id, vocabulary.unk_id]] = False
    return is_single_line


def _drop_words(old: Vocabulary, is_dropped: Booleans) -> _VocabularyChange:
    counts = old.counts.copy()
    old_ids = np.flatnonzero(~is_dropped)
    dropped_count = counts[is_dropped].sum()
    rebuilds_unk = bool(dropped_count > counts[old.unk_id])
    if rebuilds_unk:
        counts[old.unk_id] += dropped_count
        # A vocabulary has its commonest words first, so <unk> moves up.
        old_ids = old_ids[np.argsort(-counts[old_ids], kind="stable")]
    words = [old.words[old_id] for old_id in old_ids]
    new = Vocabulary.from_words(words, counts[old_ids], old.unk, old.num_folded_words)
    new = replace(new, accepts_variants=old.accepts_variants)
    return _VocabularyChange(old, new, is_dropped, old_ids, rebuilds_unk)


def _redact_weights(stored_weights: Arrays, change: _VocabularyChange) -> Arrays:
    """Return the weights, not quantised, with a row in each table for each word that stays."""
    weights = dequantise_weights(stored_weights, change.old.unigram())
    for name in filter(is_word_table, list(weights)):
        old_table = weights[name]
        weights[name] = old_table[change.old_ids]
        if change.rebuilds_unk:
            weights[name][change.new.unk_id] = np.average(
                old_table[change.is_dropped], axis=0, weights=change.old.counts[change.is_dropped]
            )
    weights["log_unigram"] = np.log(change.new.unigram()).astype(np.float32)
    return weights


def _new_ids_in_ngrams(change: _VocabularyChange) -> Ids:
    """Return each old word's new id, or NONE if the n-grams that have the word must go."""
    new_ids = np.full(len(change.old), NONE, np.int32)
    new_ids[change.old_ids] = np.arange(len(change.old_ids))
    if change.rebuilds_unk:
        new_ids[change.old.unk_id] = NONE
    return new_ids


def _redact_frequencies(
    old_frequencies: NDArray[np.floating], change: _VocabularyChange
) -> NDArray[np.floating]:
    frequencies = old_frequencies[change.old_ids]
    if change.rebuilds_unk:
        frequencies[change.new.unk_id] += old_frequencies[change.is_dropped].sum()
    return frequencies
