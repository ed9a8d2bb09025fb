"""Loads a language model from a run folder or an exported file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nce_lm.config.loading import dump_settings
from nce_lm.lm.migrations import upgrade_counts
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.exported import ExportedFile, is_exported
from nce_lm.storage.exporting import assemble_export, compress_texts, manifest_and_report
from nce_lm.storage.layout import BEST, CONFIG, COUNTS, LOG_Z_HEAD, SINGLE_LINE_NGRAMS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel, tokenizer_files
from nce_lm.storage.tensors import MISMATCH, write_tensors


def load_counts(stored: StoredModel) -> Trie | None:
    """Return the model's n-gram counts, or None if it is a network alone."""
    order = stored.config.model.ngrams
    if not order:
        return None
    vocabulary = stored.vocabulary
    with stored.reading(COUNTS):
        arrays = stored.tensors(COUNTS).arrays
        counts = upgrade_counts(arrays, order, len(vocabulary), vocabulary.end_id)
        if (counts.order, counts.size) != (order, len(vocabulary)):
            raise ValueError(MISMATCH)
    return counts


def text_files(stored: StoredModel) -> dict[str, str]:
    files = {CONFIG: dump_settings(stored.config, stored.kind)}
    return files | tokenizer_files(stored.tokenizer, stored.vocabulary)


@contextmanager
def open_member(mixture: StoredModel, name: str) -> Iterator[StoredModel | Path]:
    """Yield a member of a mixture, to be loaded in the block: a model of ours, or a KenLM file."""
    if not isinstance(mixture, RunFolder):
        yield ExportedFile(mixture.path, mixture.tensors(name).arrays)
        return
    with mixture.using_checked(name) as path:
        yield ExportedFile(path) if is_exported(path) else path


def copy_as_one_file(stored: StoredModel, path: Path) -> None:
    """Write the model as an exported file, with nothing quantised or pruned that was not before."""
    names = filter(stored.has, (BEST, LOG_Z_HEAD, SINGLE_LINE_NGRAMS))
    tensors = {name: stored.tensors(name).arrays for name in names}
    if counts := load_counts(stored):
        tensors[COUNTS] = counts.arrays
    texts = text_files(stored) | manifest_and_report(stored, {})
    write_tensors(path, assemble_export(compress_texts(texts), tensors))
