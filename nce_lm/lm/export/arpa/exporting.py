"""`nce-lm export --format arpa`: redacts a model, converts it, and writes the back-off model."""

import os
from pathlib import Path
from typing import Any

from nce_lm.base.arrays import Ids
from nce_lm.base.compression import open_compressed
from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.base.progress import progress_task
from nce_lm.io.outputs import OutputFile
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.export.arpa.conversion import Converter, text_ngrams
from nce_lm.lm.export.arpa.limits import choose_order, refuse_if_too_large, refuse_reversed_model
from nce_lm.lm.export.arpa.nemo import nemo_spellings
from nce_lm.lm.export.arpa.writing import ArpaWriter
from nce_lm.lm.export.judging import open_judging_text, sample_for
from nce_lm.lm.export.options import ExportOptions
from nce_lm.lm.export.redaction import redact
from nce_lm.lm.model import ScoringModel
from nce_lm.lm.ngrams.backoff import BackoffModel


def export_arpa(
    original: ScoringModel,
    compute: Compute,
    target: OutputFile,
    options: ExportOptions,
    *,
    order: int | None,
    for_nemo: bool,
) -> dict[str, Any]:
    """Export the model, and return the facts that `nce-lm export --json` prints."""
    refuse_reversed_model(original)
    order = choose_order(original, order)
    spellings = nemo_spellings(original) if for_nemo else {}
    suffix = target.path.suffix
    open_compressed(Path(os.devnull), suffix).close()  # This refuses a bad suffix before the work.

    with target.writing() as draft:
        model = original if options.keep_rare else redact(original, draft.parent)
        refuse_if_too_large(model, order)
        held_out = _read_held_out_ids(model, options)
        converter = Converter(compute, draft.parent)
        ranked, kneser_ney_perplexity = converter.convert(model, original, order, held_out)
        with progress_task("Writing"):
            words = [spellings.get(word, word) for word in model.vocabulary.words]
            written = ArpaWriter(ranked, words, draft, suffix).write(options.max_bytes)

    if not (model.tokenizer.has_word_tokens or for_nemo):
        log.info(
            "The file's words are the model's subwords, so any text that it scores must be split "
            "into the same subwords."
        )
    facts = _describe_file(target.path, written, order, held_out)
    return facts | {"perplexity_kneser_ney": kneser_ney_perplexity}


def _read_held_out_ids(model: ScoringModel, options: ExportOptions) -> Ids | None:
    """Return a sample of the judging text, if there is one, with <unk> for each unknown word."""
    stored = model.source
    if not (options.valid or stored.splits()):
        log.info(
            f"{stored.path} has no held-out text, so the file uses only n-gram counts. Add "
            f"{option('--valid')} to let the network improve it."
        )
        return None
    with open_judging_text(stored, options.valid, options.input_config) as (text, _):
        return model.vocabulary.replace_oov(sample_for(model, text).ids)


def _describe_file(
    path: Path, written: BackoffModel, order: int, held_out: Ids | None
) -> dict[str, Any]:
    ngrams_by_order = written.index.level_sizes
    ngrams_by_order[0] += 1  # The file lists both <s> and </s>, which here have one id.
    perplexity = None
    if held_out is not None:
        perplexity = written.perplexity(text_ngrams(held_out, order, written.index.end_id))
    return {
        "path": str(path),
        "bytes": path.stat().st_size,
        "order": order,
        "ngrams": sum(ngrams_by_order),
        "ngrams_by_order": ngrams_by_order,
        "perplexity": perplexity,
    }
