"""Finds the best version of a single model that fits into a file of a given size.

Some of a file cannot shrink: the vocabulary, the network's matrices and the ln Z head. The *spare*
bytes beyond those are divided between the word vectors and the n-grams, by trying several divisions
on held-out text. Each trial is a *candidate*: the model with quantised weights and pruned counts.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nce_lm.base.errors import log
from nce_lm.base.progress import progress_task
from nce_lm.base.properties import cached_property
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.choosing import make_network_backend
from nce_lm.lm.export.ncelm.contents import PackedModel, refuse_impossible_size
from nce_lm.lm.export.ncelm.shrinking import CountPruner, VectorQuantiser
from nce_lm.lm.fitting.log_z_head import HeadPlan, fit_head, plan_head
from nce_lm.lm.fitting.quick_validation import QuickValidation, validate_quickly
from nce_lm.lm.loading import load_single_line_ngrams
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.hash_index import MIN_INDEXED_NGRAMS, build_index, count_index_bytes
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.lm.saving import log_z_head_file, text_files
from nce_lm.storage.exporting import compress_texts
from nce_lm.storage.layout import BEST, COUNTS, LOG_Z_HEAD, NGRAM_INDEX, REPORT, SINGLE_LINE_NGRAMS
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText

# Each trial gives the vectors this fraction of the bytes that they had in the one before.
_VECTOR_SHRINKAGE = 0.7
# Pruning is not exact. So when a file is too large, its n-grams lose a little more than the excess.
_EXCESS_FACTOR = 1.02
_EXCESS_MARGIN_BYTES = 200


@dataclass(frozen=True)
class PackingContext:
    """What is the same for all the models that go into one file."""

    compute: Compute
    scratch_folder: Path  # For temporary files.
    is_redacted: bool  # Whether the models have lost their single-line words and n-grams.


class Packer:
    """Packs one model. Trials and fitting use `text`, which is held-out text in the model's ids."""

    def __init__(self, model: LanguageModel, text: EncodedText, context: PackingContext) -> None:
        self._model = model
        self._text = text
        self._context = context
        self._quantiser = VectorQuantiser(model)
        self._pruner = CountPruner(model.counts, context.scratch_folder) if model.counts else None
        self._compressed_texts = compress_texts(text_files(model))

    def pack(self, max_bytes: float) -> PackedModel[LanguageModel]:
        """Return the best model that fits. Raise ConfigError if none does."""
        if self.size(self.largest) > max_bytes:
            candidate = self._refit_gate(self._shrink(max_bytes))
        elif self._context.is_redacted:
            candidate = self._refit_gate(self.largest)
        else:
            candidate = self.largest
        return _with_index(self.as_packed(self._ensure_log_z_head(candidate)), max_bytes)

    @cached_property
    def largest(self) -> LanguageModel:
        """The candidate in which every vector has 8 bits, and no n-gram is pruned."""
        return self._candidate(self._quantiser.quantise(math.inf), self._model.counts)

    @cached_property
    def smallest(self) -> LanguageModel:
        """The candidate in which every vector has 0 bits, and only single words are counted."""
        counts = self._pruner.prune(0) if self._pruner else None
        return self._candidate(self._quantiser.quantise(0), counts)

    def size(self, candidate: LanguageModel) -> int:
        """Return the bytes that the candidate's file would take."""
        return self.as_packed(candidate).estimate_size()

    def as_packed(self, candidate: LanguageModel) -> PackedModel[LanguageModel]:
        """Return the candidate with the contents of its file."""
        assert candidate.log_z_head
        tensor_files = {
            BEST: candidate.weights,
            LOG_Z_HEAD: log_z_head_file(candidate, candidate.log_z_head),
            COUNTS: candidate.counts.arrays if candidate.counts else {},
            SINGLE_LINE_NGRAMS: self._single_line_ngrams_file(candidate.counts),
        }
        return PackedModel(candidate, self._compressed_texts, tensor_files)

    def _candidate(self, weights: Arrays, counts: Trie | None) -> LanguageModel:
        head = self._model.log_z_head or self._placeholder_head
        return replace(self._model, weights=weights, counts=counts, log_z_head=head)

    def _single_line_ngrams_file(self, counts: Trie | None) -> Arrays:
        """Return the list of the single-line n-grams that remain, for a later export to drop.

        If there are none, the result has no arrays, and the list is left out of the file.
        """
        if self._context.is_redacted:
            return {}
        ngrams = load_single_line_ngrams(self._model.source)
        is_in_file = ngrams.lengths == 1
        if counts:
            _, counts_in_file = counts.find_ngrams(ngrams.words)
            is_in_file |= counts_in_file > 0
        arrays = ngrams.subset(is_in_file)._asdict()
        return {name: np.ascontiguousarray(array) for name, array in arrays.items() if array.size}

    # Dividing the bytes

    def _shrink(self, max_bytes: float) -> LanguageModel:
        """Return the best candidate within a size that the largest one exceeds."""
        smallest_bytes = self.size(self.smallest)
        refuse_impossible_size(max_bytes, smallest_bytes)
        spare_bytes = max_bytes - smallest_bytes
        with progress_task("Trying sizes"):
            if self._pruner:
                vector_bytes = self._find_best_vector_bytes(spare_bytes, self._pruner)
                counts = self._pruner.prune(spare_bytes - vector_bytes)
            else:
                vector_bytes = min(spare_bytes, self._quantiser.full_bytes)
                counts = None
            return self._trim(vector_bytes, counts, max_bytes)

    def _find_best_vector_bytes(self, spare_bytes: float, pruner: CountPruner) -> float:
        """Give the vectors ever fewer bytes and the n-grams the rest, while that helps."""
        best_bytes = min(spare_bytes, self._quantiser.full_bytes)
        best_perplexity = math.inf
        trial_bytes = min(best_bytes, _VECTOR_SHRINKAGE * spare_bytes)
        while True:
            weights = self._quantiser.quantise(trial_bytes)
            counts = pruner.prune(spare_bytes - trial_bytes)
            validation = self._validate(self._candidate(weights, counts))
            perplexity = validation.metrics["valid_perplexity"]
            log.debug(f"{trial_bytes / 1e6:.1f} MB of vectors: {perplexity:.2f}")
            is_better = perplexity < best_perplexity  # Never, if it is NaN.
            if not is_better:
                return best_bytes
            best_bytes = trial_bytes
            best_perplexity = perplexity
            trial_bytes *= _VECTOR_SHRINKAGE

    def _trim(self, vector_bytes: float, counts: Trie | None, max_bytes: float) -> LanguageModel:
        """Turn a division that roughly fits into a candidate that does. N-grams go first."""
        weights = self._quantiser.quantise(vector_bytes)
        while True:
            candidate = self._candidate(weights, counts)
            excess = self.size(candidate) - max_bytes
            if excess <= 0:
                return candidate
            if self._pruner and counts and counts.num_ngrams:
                target_bytes = self._pruner.ngram_bytes(counts) - _EXCESS_FACTOR * excess
                counts = self._pruner.prune(target_bytes - _EXCESS_MARGIN_BYTES)
            else:
                vector_bytes -= excess
                weights = self._quantiser.quantise(vector_bytes)

    # Fitting again

    def _validate(self, candidate: LanguageModel) -> QuickValidation:
        backend = make_network_backend(candidate, self._context.compute)
        return validate_quickly(backend, candidate.config, self._text)

    def _refit_gate(self, candidate: LanguageModel) -> LanguageModel:
        """Return the candidate with the gate's correction fitted to its remaining counts."""
        if not candidate.counts:
            return candidate
        with progress_task("Fitting the gate"):
            correction = self._validate(candidate).gate_correction
        return replace(candidate, weights=candidate.weights | correction)

    def _ensure_log_z_head(self, candidate: LanguageModel) -> LanguageModel:
        """Return the candidate with an ln Z head that suits its vectors.

        The model's own head has seen far more text, so it is kept if every vector has 8 bits.
        """
        num_8_bit_vectors = len(candidate.weights["words.weight/8/codes"])
        if self._model.log_z_head and num_8_bit_vectors == len(candidate.vocabulary):
            return candidate
        with progress_task("Fitting ln Z"):
            backend = make_network_backend(candidate, self._context.compute)
            head = fit_head(backend, [self._text.ids], self._head_plan)
        return replace(candidate, log_z_head=head)

    @cached_property
    def _head_plan(self) -> HeadPlan:
        """How to fit a new ln Z head. It is as large as the old one, so the file's size holds."""
        model = self._model
        with model.source.reading(REPORT):
            tokens_trained = model.source.report.get("tokens_trained") or len(self._text.ids)
            # If the model was trained further, its report counts only the latest run's tokens.
            tokens_trained = max(tokens_trained, int(model.vocabulary.counts.sum()))
            plan = plan_head(model.config.model.dim or 0, tokens_trained)
        if model.log_z_head:
            return plan._replace(words=len(model.log_z_head["offsets"]))
        return plan

    @cached_property
    def _placeholder_head(self) -> Arrays:
        """Zeros that take up the room of the ln Z head, which can only be fitted last."""
        num_vectors = min(self._head_plan.words, len(self._model.vocabulary))
        dim = self._model.config.model.dim or 0
        return {
            "vectors": np.zeros((num_vectors, dim), np.float32),
            "offsets": np.zeros(num_vectors, np.float32),
        }


def _with_index(packed: PackedModel[LanguageModel], max_bytes: float) -> PackedModel[LanguageModel]:
    """Add the index of the model's n-grams, if the file has room that nothing else needs."""
    counts = packed.model.counts
    if not counts or counts.num_ngrams < MIN_INDEXED_NGRAMS:
        return packed
    if packed.estimate_size() + count_index_bytes(counts.level_sizes) > max_bytes:
        return packed
    with progress_task("Indexing the counts"):
        index = build_index(counts.validated_core, counts.level_sizes)
    indexed = replace(packed, tensor_files=packed.tensor_files | {NGRAM_INDEX: index})
    return indexed if indexed.estimate_size() <= max_bytes else packed
