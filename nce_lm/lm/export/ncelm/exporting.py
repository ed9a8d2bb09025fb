"""`nce-lm export` in its default format: redacts a model, packs it, evaluates it and writes it."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nce_lm.io.documents import CleanText
from nce_lm.io.outputs import OutputFile
from nce_lm.lm.backends.base import Backend, Compute
from nce_lm.lm.backends.choosing import make_backend
from nce_lm.lm.export.judging import MAX_SAMPLE_BYTES, open_judging_text, sample_for
from nce_lm.lm.export.ncelm.contents import PackedModel
from nce_lm.lm.export.ncelm.mixture import pack_mixture
from nce_lm.lm.export.ncelm.packer import Packer, PackingContext
from nce_lm.lm.export.options import ExportOptions
from nce_lm.lm.export.redaction import redact
from nce_lm.lm.model import LanguageModel, Mixture, ScoringModel, language_models_in
from nce_lm.lm.scoring.evaluation import evaluate_encoded
from nce_lm.storage.tensors import write_tensors

# An exact evaluation costs the bytes of its text times the words of the vocabulary. This much work
# takes about a second.
_QUICK_CHECK_WORK = 5 * 10**9
_MIN_QUICK_CHECK_BYTES = 20_000


def export_ncelm(backend: Backend, target: OutputFile, options: ExportOptions) -> dict[str, Any]:
    """Export the backend's model, and return the facts that `nce-lm export --json` prints."""
    original = backend.model
    judging_text = open_judging_text(original.source, options.valid, options.input_config)
    with target.writing() as draft, judging_text as (text, text_name):
        packed = _redact_and_pack(original, backend.compute, text, options, draft.parent)

        num_bytes = _bytes_to_evaluate(original, options)
        before, _ = evaluate_encoded(backend, sample_for(original, text, num_bytes), text_name)
        after, calibration = evaluate_encoded(
            make_backend(packed.model, backend.compute),
            sample_for(packed.model, text, num_bytes),
            text_name,
            calibrates=isinstance(packed.model, LanguageModel),
        )
        backend.refuse_non_finite(after.perplexity)

        figures = {
            "valid": asdict(after),
            "test": None,
            "calibration": asdict(calibration) if calibration else None,
        }
        write_tensors(draft, packed.file_contents(figures))
        file_size = draft.stat().st_size
    return {
        "path": str(target.path),
        "ngrams": _count_ngrams(packed.model),
        "ngrams_before": _count_ngrams(original),
        "bytes": file_size,
        "before": asdict(before),
        "after": asdict(after),
    }


def _redact_and_pack(
    model: ScoringModel,
    compute: Compute,
    text: CleanText,
    options: ExportOptions,
    scratch_folder: Path,
) -> PackedModel[ScoringModel]:
    if not options.keep_rare:
        model = redact(model, scratch_folder)
    context = PackingContext(compute, scratch_folder, is_redacted=not options.keep_rare)
    sample = sample_for(model, text)
    max_bytes = options.max_bytes or math.inf
    if isinstance(model, Mixture):
        return pack_mixture(model, sample, context, max_bytes)
    return Packer(model, sample, context).pack(max_bytes)


def _bytes_to_evaluate(model: ScoringModel, options: ExportOptions) -> int:
    """Return how much text to measure the perplexity on, before the export and after it.

    A plain export of a model that already has an ln Z head needs only a quick check.
    """
    has_head = isinstance(model, LanguageModel) and model.log_z_head
    if not has_head or options.max_bytes or options.valid:
        return MAX_SAMPLE_BYTES
    affordable_bytes = _QUICK_CHECK_WORK // len(model.vocabulary)
    return min(max(affordable_bytes, _MIN_QUICK_CHECK_BYTES), MAX_SAMPLE_BYTES)


def _count_ngrams(model: ScoringModel) -> int:
    return sum(member.counts.num_ngrams for member in language_models_in(model) if member.counts)
