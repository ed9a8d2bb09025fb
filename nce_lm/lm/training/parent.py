"""What a run takes from its *parent*, the model that `--init-from` names, and what it forgets.

`training/inheriting.py` decides on the settings. This module is about the model itself.
"""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm.base.arrays import Doubles, Ids
from nce_lm.base.errors import NceLmError, log
from nce_lm.base.progress import progress_task
from nce_lm.base.strings import pluralise
from nce_lm.config.kinds import LANGUAGE_MODEL
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.backends.base import Backend, LogZMethod
from nce_lm.lm.backends.choosing import make_backend
from nce_lm.lm.loading import load_counts, load_language_model
from nce_lm.lm.model import ScoringModel
from nce_lm.lm.scoring.evaluation import evaluate_scores
from nce_lm.lm.training.plan import Inheritance
from nce_lm.storage.finding import find_stored
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_sample
from nce_lm.text.vocabulary import Vocabulary
from nce_lm.training.job import PreparedJob

_SAMPLE_BYTES = 400_000  # Of the parent's held-out text, at most.
_MIN_INHERITED_TOKENS = 10**6  # The plan takes a parent's corpus to have had at least this many.


def find_parent(prepared: PreparedJob[Runtime]) -> StoredModel | None:
    """Return the run's parent, if it has one.

    Only a new run has `prepared.parent`. A resumed run looks for its parent where it used to be,
    and does without it if it has gone.
    """
    if prepared.resumed and (path := prepared.resumed.manifest["init_from"]):
        with suppress(NceLmError):
            return find_stored(Path(path), LANGUAGE_MODEL)
    return prepared.parent


def measure_inheritance(prepared: PreparedJob[Runtime], parent: StoredModel | None) -> Inheritance:
    """Return what the plan needs to know of the parent that `find_parent` gave."""
    # A resumed run has already merged its parent's counts into its own.
    counts = load_counts(parent) if parent and not prepared.resumed else None
    return Inheritance(
        trains_further=bool(prepared.job.init_from),
        ngrams=counts.num_ngrams if counts else 0,
        tokens=max(parent.manifest["corpus_tokens"], _MIN_INHERITED_TOKENS) if parent else 0,
    )


def inherited_weights(parent: StoredModel, vocabulary: Vocabulary) -> Arrays:
    """Return the parent's weights for that vocabulary. A new word starts as the parent's <unk>."""
    weights = parent.best_weights()
    num_added = len(vocabulary) - len(parent.vocabulary)
    if not num_added:
        return weights
    words = pluralise("word", num_added)
    log.info(f"Added {num_added:,} {words} to the vocabulary of {parent.path}")
    rows = _ids_in_parent(vocabulary, parent)
    tables = {name: array[rows] for name, array in weights.items() if name.endswith("words.weight")}
    return weights | tables | {"log_unigram": np.log(vocabulary.unigram()).astype(np.float32)}


def expected_word_frequencies(corpus: Corpus, parent: StoredModel | None) -> Doubles | None:
    """Return how often the model will meet each word, or None if its vocabulary's counts say so.

    An inherited vocabulary keeps the counts of the corpus that it was first made from. By those
    alone, a shortlist would pass over the new domain's commonest words, and ln Z would come out too
    low. So the result is the mean of the new corpus's frequencies and the old ones.

    The old ones are the vocabulary's. If the parent was itself trained further, they miss its
    corpus, so they are first averaged with what this function returned for the parent.
    """
    if corpus.has_fresh_vocabulary:
        return None
    old_frequencies = corpus.vocabulary.unigram()
    if parent:
        expected_by_parent = load_language_model(parent).word_frequencies
        if expected_by_parent is not None:
            parent_ids = _ids_in_parent(corpus.vocabulary, parent)
            old_frequencies = (old_frequencies + expected_by_parent[parent_ids]) / 2
    new_frequencies = corpus.unigram
    return np.asarray((new_frequencies + old_frequencies / old_frequencies.sum()) / 2)


def sample_held_out_text(parent: StoredModel, model: ScoringModel) -> EncodedText:
    """Return a sample of the parent's validation text, as the given model's tokens."""
    with parent.open_text("valid") as text:
        return encode_sample(text, _SAMPLE_BYTES / text.size, model.tokenizer, model.vocabulary)


def measure_forgetting(parent: StoredModel | None, backend: Backend) -> dict[str, Any] | None:
    """Return the figures on the parent's validation text, "before" and "after" further training.

    The backend is that of the new model. Return None if the parent or its text is not at hand.
    """
    if not parent or "valid" not in parent.splits():
        log.info(
            "The old model has no held-out text. To see what was forgotten, run `nce-lm eval` on "
            "text of the old domain."
        )
        return None
    parents_backend = make_backend(load_language_model(parent), backend.compute)
    method = LogZMethod("exact", backend.model.config.eval.oov_penalty)

    def evaluate(evaluated: Backend) -> dict[str, Any]:
        sample = sample_held_out_text(parent, evaluated.model)
        with progress_task("Evaluating the old held-out text", len(sample.ids)) as update:
            batches = evaluated.score_in_batches(sample, method, parent.config.model.context)
            return asdict(evaluate_scores(evaluated, sample, batches, update=update))

    return {"before": evaluate(parents_backend), "after": evaluate(backend)}


def _ids_in_parent(vocabulary: Vocabulary, parent: StoredModel) -> Ids:
    """Return the parent's id for each word of the vocabulary, which is its <unk> for a new word."""
    return parent.vocabulary.replace_oov(vocabulary.map_ids_to(parent.vocabulary))
