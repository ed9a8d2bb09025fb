"""Makes a model safe to hand on: drops the words and n-grams that only one line of text has."""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from nce_lm.base.arrays import Booleans, Integers
from nce_lm.lm.backends.mixture import MixedEngine, joint_vocabulary
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.pruning import without_lone
from nce_lm.lm.scoring.scorer import Engine
from nce_lm.storage.layout import SINGLE_LINE_NGRAMS
from nce_lm.storage.quantisation import dequantise_weights
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import MISMATCH
from nce_lm.text.vocabulary import Vocabulary

Own = TypeVar("Own", bound=Engine)


def redacted(engine: Engine, folder: Path) -> Engine:
    """Its gate has yet to be fitted again, and so has its head if it now has none."""
    if isinstance(engine, MixedEngine):
        members = [redacted(member, folder) for member in engine.own_members()]
        joint = joint_vocabulary(members, engine.run.vocabulary.unk)
        return _with_vocabulary(engine, joint).with_members(members)
    old, repeated = engine.run.vocabulary, repeated_in(engine.run)
    weights, counts = dequantise_weights(engine.parts.weights, old.unigram()), engine.parts.counts
    is_lone, totals = _lone_words(engine.run, repeated), old.counts.copy()
    # `<unk>` keeps what it has learnt, unless it now stands mostly for the words that are dropped.
    if is_remade := totals[is_lone].sum() > totals[old.unk_id]:
        totals[old.unk_id] += totals[is_lone].sum()
    (kept,) = np.nonzero(~is_lone)
    kept = kept[np.argsort(-totals[kept], kind="stable")] if is_remade else kept
    new = Vocabulary.of([old.words[x] for x in kept], totals[kept], old.unk, old.folded)
    for name in [name for name in weights if name.endswith("words.weight")]:
        table, weights[name] = weights[name], weights[name][kept]
        if is_remade:
            weights[name][new.unk_id] = np.average(table[is_lone], 0, totals[is_lone])
    weights["log_unigram"] = np.log(new.unigram()).astype(np.float32)
    if counts:
        places = np.full(len(old), NONE, np.int32)
        places[kept] = np.arange(len(kept))
        places[old.unk_id] = NONE if is_remade else new.unk_id
        counts = without_lone(counts, repeated, places, len(new), folder)
    engine = _with_vocabulary(engine, new)
    head = None if is_remade else engine.parts.head
    if (usage := engine.parts.usage) is not None:
        usage, dropped = usage[kept], usage[is_lone].sum()
        usage[new.unk_id] += dropped * is_remade
    parts = engine.parts._replace(weights=weights, counts=counts, head=head, usage=usage)
    return replace(engine, parts=parts)


def repeated_in(run: StoredModel) -> Ngrams:
    """Older runs have no such list, and nor have files that have lost what it lists."""
    order = run.config.model.ngrams or 1
    if not run.has(SINGLE_LINE_NGRAMS):
        return Ngrams(np.zeros((order, 0), np.int32), np.zeros(0, np.int64))
    with run.reading(SINGLE_LINE_NGRAMS):
        words, counts = ngrams = Ngrams(**run.tensors(SINGLE_LINE_NGRAMS).arrays)
        is_known = words.min(initial=0) >= NONE and words.max(initial=0) < len(run.vocabulary)
        if words.shape != (order, *counts.shape) or not is_known:
            raise ValueError(MISMATCH)
    return ngrams


def _lone_words(run: StoredModel, repeated: Ngrams) -> Booleans:
    """Subwords give nothing away, and nor do the words of a list that the user gave."""
    vocabulary = run.vocabulary
    most: Integers = np.ones(len(vocabulary), np.int64)
    is_word = (repeated.words[1:] == NONE).all(0)
    np.maximum.at(most, repeated.words[0, is_word], repeated.counts[is_word])
    is_lone: Booleans = (vocabulary.counts > 0) & (vocabulary.counts <= most)
    is_lone[[vocabulary.end_id, vocabulary.unk_id]] = False
    return is_lone & (run.tokenizer.gives_words and not run.config.vocabulary.file)


def _with_vocabulary(engine: Own, vocabulary: Vocabulary) -> Own:
    run = copy(engine.run)
    run.vocabulary = replace(vocabulary, takes_respellings=run.vocabulary.takes_respellings)
    return replace(engine, run=run, parts=engine.parts._replace(vocabulary=run.vocabulary))
