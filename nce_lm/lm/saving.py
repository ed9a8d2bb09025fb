"""Turns a loaded model back into the contents of its files. `loading` is the inverse."""

from pathlib import Path

import numpy as np

from nce_lm.config.loading import dump_settings
from nce_lm.lm.loading import WORD_FREQUENCIES
from nce_lm.lm.model import LanguageModel, ScoringModel
from nce_lm.storage.exporting import assemble_export, compress_texts, manifest_and_report
from nce_lm.storage.layout import BEST, CONFIG, COUNTS, LOG_Z_HEAD, SINGLE_LINE_NGRAMS
from nce_lm.storage.stored_model import tokenizer_files
from nce_lm.storage.tensors import Arrays, write_tensors


def text_files(model: ScoringModel) -> dict[str, str]:
    """Return the name and the contents of the files of its settings, tokenizer and vocabulary."""
    files = {CONFIG: dump_settings(model.config, model.source.kind)}
    return files | tokenizer_files(model.tokenizer, model.vocabulary)


def log_z_head_file(model: LanguageModel, log_z_head: Arrays) -> Arrays:
    """Return the tensors of the file that stores this ln Z head for the model."""
    if model.word_frequencies is None:
        return log_z_head
    return log_z_head | {WORD_FREQUENCIES: model.word_frequencies.astype(np.float32)}


def copy_as_one_file(model: LanguageModel, path: Path) -> None:
    """Write the model as an exported file, with nothing quantised or pruned that was not before."""
    source = model.source
    tensor_files = {BEST: model.weights}
    if model.log_z_head:
        tensor_files[LOG_Z_HEAD] = log_z_head_file(model, model.log_z_head)
    if source.has(SINGLE_LINE_NGRAMS):
        tensor_files[SINGLE_LINE_NGRAMS] = source.tensors(SINGLE_LINE_NGRAMS).arrays
    if model.counts:
        tensor_files[COUNTS] = model.counts.arrays
    texts = text_files(model) | manifest_and_report(source, report_changes={})
    write_tensors(path, assemble_export(compress_texts(texts), tensor_files))
