"""Makes a model safe to hand on: drops the words and n-grams that only one line of text has."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nce_lm.base.arrays import Booleans, Integers
from nce_lm.lm.export.members import exportable_members
from nce_lm.lm.loading import load_single_line_ngrams
from nce_lm.lm.model import LanguageModel, ScoringModel, joint_vocabulary
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.pruning import drop_single_line_ngrams
from nce_lm.storage.quantisation import dequantise_weights
from nce_lm.text.vocabulary import Vocabulary


def redacted(model: ScoringModel, folder: Path) -> ScoringModel:
    """Its gate has yet to be fitted again, and so has its head if it now has none."""
    if isinstance(model, LanguageModel):
        return _redacted_single(model, folder)
    members = [_redacted_single(member, folder) for member in exportable_members(model)]
    joint = joint_vocabulary(members, model.vocabulary.unk)
    joint = replace(joint, accepts_variants=model.vocabulary.accepts_variants)
    return replace(model.with_models(members), vocabulary=joint)


def _redacted_single(model: LanguageModel, folder: Path) -> LanguageModel:
    old, repeated = model.vocabulary, load_single_line_ngrams(model.source)
    weights, counts = dequantise_weights(model.weights, old.unigram()), model.counts
    is_lone, totals = _lone_words(model, repeated), old.counts.copy()
    # `<unk>` keeps what it has learnt, unless it now stands mostly for the words that are dropped.
    if is_remade := totals[is_lone].sum() > totals[old.unk_id]:
        totals[old.unk_id] += totals[is_lone].sum()
    (kept,) = np.nonzero(~is_lone)
    kept = kept[np.argsort(-totals[kept], kind="stable")] if is_remade else kept
    new = Vocabulary.from_words(
        [old.words[x] for x in kept], totals[kept], old.unk, old.num_folded_words
    )
    for name in [name for name in weights if name.endswith("words.weight")]:
        table, weights[name] = weights[name], weights[name][kept]
        if is_remade:
            weights[name][new.unk_id] = np.average(table[is_lone], 0, totals[is_lone])
    weights["log_unigram"] = np.log(new.unigram()).astype(np.float32)
    if counts:
        places = np.full(len(old), NONE, np.int32)
        places[kept] = np.arange(len(kept))
        places[old.unk_id] = NONE if is_remade else new.unk_id
        counts = drop_single_line_ngrams(counts, repeated, places, len(new), folder)
    head = None if is_remade else model.log_z_head
    if (usage := model.word_frequencies) is not None:
        usage, dropped = usage[kept], usage[is_lone].sum()
        usage[new.unk_id] += dropped * is_remade
    new = replace(new, accepts_variants=old.accepts_variants)
    return replace(
        model,
        vocabulary=new,
        weights=weights,
        counts=counts,
        log_z_head=head,
        word_frequencies=usage,
    )


def _lone_words(model: LanguageModel, repeated: Ngrams) -> Booleans:
    """Subwords give nothing away, and nor do the words of a list that the user gave."""
    vocabulary = model.vocabulary
    most: Integers = np.ones(len(vocabulary), np.int64)
    is_word = (repeated.words[1:] == NONE).all(0)
    np.maximum.at(most, repeated.words[0, is_word], repeated.counts[is_word])
    is_lone: Booleans = (vocabulary.counts > 0) & (vocabulary.counts <= most)
    is_lone[[vocabulary.end_id, vocabulary.unk_id]] = False
    return is_lone & (model.tokenizer.has_word_tokens and not model.config.vocabulary.file)
