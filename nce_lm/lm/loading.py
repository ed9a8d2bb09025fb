"""Loads a language model or a mixture from a run folder or an exported file.

Whatever does not fit the model's settings is reported as damage to its file, before any memory is
allocated for it. The arrays are mapped, so loading copies little.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.config.kinds import MIXTURE
from nce_lm.lm.kenlm_file import load_kenlm
from nce_lm.lm.migrations import upgrade_counts
from nce_lm.lm.model import Calibration, KenlmModel, LanguageModel, Member, Mixture, ScoringModel
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.hash_index import LazyIndex, open_index
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.exported import ExportedFile, is_exported
from nce_lm.storage.layout import (
    BEST,
    CONFIG,
    COUNTS,
    LOG_Z_HEAD,
    NGRAM_INDEX,
    REPORT,
    SINGLE_LINE_NGRAMS,
)
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.storage.verification import expects_log_z_head

# The name under which the file of the ln Z head also holds the model's `word_frequencies`.
WORD_FREQUENCIES = "usage"

# The networks that see a fixed number of words, which `model.span` gives.
_NETWORKS_WITH_SPAN = ("transformer", "log-bilinear")
# A run's index is loaded once this many tokens have been scored for each of its n-grams. On Zen 5,
# loading it pays off at about one token for 30 n-grams. It is loaded ten times sooner than that,
# because a text that has come so far is usually long.
_TOKENS_BEFORE_INDEX_PER_NGRAM = 1 / 300
# No real calibration has a larger error, in nats, and exp() of a larger one would overflow.
_MAX_CALIBRATION_ERROR = 700


def load_model(stored: StoredModel) -> ScoringModel:
    """Load a language model or a mixture, whichever is stored."""
    if stored.kind is MIXTURE:
        return _load_mixture(stored)
    return load_language_model(stored)


def load_language_model(stored: StoredModel) -> LanguageModel:
    """Load a single model, with the weights that did best on its held-out text."""
    config = stored.config
    vocabulary = stored.vocabulary
    _check_sizes_are_set(stored)
    weights = _load_weights(stored)
    log_z_head = None
    word_frequencies = None
    if expects_log_z_head(stored):
        log_z_head, word_frequencies = _load_log_z_head(stored)
    return LanguageModel(
        source=stored,
        config=config,
        tokenizer=stored.tokenizer,
        vocabulary=vocabulary,
        weights=weights,
        counts=load_counts(stored),
        log_z_head=log_z_head,
        word_frequencies=word_frequencies,
        calibration=_load_calibration(stored),
    )


def load_counts(stored: StoredModel) -> Trie | None:
    """Return the model's n-gram counts, or None if it is a network alone."""
    order = stored.config.model.ngrams
    if not order:
        return None
    vocabulary = stored.vocabulary
    with stored.reading(COUNTS):
        arrays = stored.tensors(COUNTS).arrays
        counts = upgrade_counts(arrays, order, len(vocabulary), vocabulary.end_id)
        if (counts.order, counts.vocabulary_size) != (order, len(vocabulary)):
            raise ValueError(MISMATCH)
    if stored.has(NGRAM_INDEX):
        counts.index = _load_index_lazily(stored, counts.core, counts.num_ngrams)
    return counts


def _load_index_lazily(stored: StoredModel, trie: core.Trie, num_ngrams: int) -> LazyIndex:
    def load() -> core.HashIndex:
        with stored.reading(NGRAM_INDEX):
            arrays = stored.tensors(NGRAM_INDEX).arrays
            return open_index(arrays, trie, stored.config.model.ngrams or 0)

    if isinstance(stored, ExportedFile):  # All of that file has been read already.
        return LazyIndex(load)
    return LazyIndex(load, after_tokens=num_ngrams * _TOKENS_BEFORE_INDEX_PER_NGRAM)


def load_single_line_ngrams(stored: StoredModel) -> Ngrams:
    """Return the n-grams that the corpus has several times, but all within one line.

    An export drops whatever only one line has, and cannot tell these from their counts. A model
    that lists none gives an empty list.
    """
    order = stored.config.model.ngrams or 1
    if not stored.has(SINGLE_LINE_NGRAMS):
        return Ngrams(np.zeros((order, 0), np.int32), np.zeros(0, np.int64))
    with stored.reading(SINGLE_LINE_NGRAMS):
        ngrams = Ngrams(**stored.tensors(SINGLE_LINE_NGRAMS).arrays)
        words = ngrams.words
        are_ids = words.min(initial=0) >= NONE and words.max(initial=0) < len(stored.vocabulary)
        if words.shape != (order, *ngrams.counts.shape) or not are_ids:
            raise ValueError(MISMATCH)
    return ngrams


def _check_sizes_are_set(stored: StoredModel) -> None:
    """Refuse a config.yaml from which someone has deleted one of the network's sizes."""
    settings = stored.config.model
    sizes = ["dim", "layers"]
    if settings.arch in _NETWORKS_WITH_SPAN:
        sizes.append("span")
    for size in sizes:
        if getattr(settings, size) is None:
            raise stored.damage(CONFIG, f"it has no model.{size}")


def _load_weights(stored: StoredModel) -> Arrays:
    report = stored.report
    with stored.reading(BEST):
        weights, facts = stored.tensors(BEST)
        if weights["network.projection.bias"].shape != (stored.config.model.dim,):
            raise ValueError(MISMATCH)
        if facts["step"] != report.get("best_step", facts["step"]):
            raise ValueError("it is from another step than report.json names")
    return weights


def _load_log_z_head(stored: StoredModel) -> tuple[Arrays, NDArray[np.floating] | None]:
    """Return the ln Z head, and the word frequencies that may be stored with it."""
    with stored.reading(LOG_Z_HEAD):
        arrays = stored.tensors(LOG_Z_HEAD).arrays
        vectors = arrays["vectors"].astype(np.float32, copy=False)
        offsets = arrays["offsets"].astype(np.float32, copy=False)
        if offsets.ndim != 1 or len(offsets) == 0:
            raise ValueError(MISMATCH)
        if vectors.shape != (len(offsets), stored.config.model.dim):
            raise ValueError(MISMATCH)
        frequencies = arrays.get(WORD_FREQUENCIES)
        if frequencies is not None:
            has_every_word = frequencies.shape == (len(stored.vocabulary),)
            if not (has_every_word and frequencies.min() > 0):
                raise ValueError(MISMATCH)
    return {"vectors": vectors, "offsets": offsets}, frequencies


def _load_calibration(stored: StoredModel) -> Calibration | None:
    figures: dict[str, Any] | None = stored.report.get("calibration")
    if not figures:
        return None
    with stored.reading(REPORT):
        numbers = {key: value for key, value in figures.items() if value is not None}
        calibration = Calibration(**numbers)
        if not _is_possible(numbers):
            raise ValueError("its calibration is impossible")
    return calibration


def _is_possible(calibration: dict[str, Any]) -> bool:
    if not all(isinstance(value, int | float) for value in calibration.values()):
        return False
    shortlist_size = calibration["shortlist_size"]
    if not isinstance(shortlist_size, int) or shortlist_size < 1:
        return False
    errors = [value for key, value in calibration.items() if "error" in key]
    return all(abs(error) < _MAX_CALIBRATION_ERROR for error in errors)


def _load_mixture(stored: StoredModel) -> Mixture:
    members = [
        Member(_load_member(stored, entry["file"]), entry["weight"])
        for entry in stored.manifest["parts"]  # Users know the members as parts.
    ]
    return Mixture(stored, stored.config, stored.tokenizer, stored.vocabulary, members)


def _load_member(mixture: StoredModel, name: str) -> LanguageModel | KenlmModel:
    """Load a member: a file in the mixture's folder, or some tensors of its exported file."""
    if not isinstance(mixture, RunFolder):
        return load_language_model(ExportedFile(mixture.path, mixture.tensors(name).arrays))
    with mixture.using_checked(name) as path:
        if is_exported(path):
            return load_language_model(ExportedFile(path))
        return load_kenlm(path, str(mixture.path / path.name))
