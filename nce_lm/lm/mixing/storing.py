"""Writes a mixture as a run folder, which has a copy of each member and so can be moved alone.

The manifest lists the members under the key "parts". The report is written last, and marks the
folder as finished.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from nce_lm.base.errors import ConfigError, write_error
from nce_lm.base.names import option
from nce_lm.base.progress import progress_task
from nce_lm.config.kinds import MIXTURE
from nce_lm.io.atomic import lock_folder, remove_abandoned_drafts
from nce_lm.io.documents import CleanText
from nce_lm.io.files import Source
from nce_lm.io.permissions import InputOrigin, make_folder
from nce_lm.lm.model import LanguageModel, Mixture
from nce_lm.lm.saving import copy_as_one_file
from nce_lm.storage.layout import MANIFEST, NEXT
from nce_lm.storage.migrations import FORMAT_VERSION
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import FileContents, RunWriter
from nce_lm.storage.stored_model import tokenizer_files


def refuse_unsafe_target(
    out: Path, member_paths: Sequence[Path], valid: Sequence[Source], overwrite: bool
) -> None:
    """Raise ConfigError if writing a mixture to `out` would destroy something.

    It may replace an earlier mixture or, with `overwrite`, any run. It never replaces its inputs.
    """
    if _is_vacant(out):
        return
    flag = option("--out")
    earlier = RunFolder(out)
    refusal = f"{flag} {out} already exists, and is not a mixture. Name a new folder"
    if not earlier.has(MANIFEST):
        raise ConfigError(f"{refusal}.")
    if not overwrite and earlier.kind is not MIXTURE:
        raise ConfigError(f"{refusal}, or add {option('--overwrite')}.")
    text_paths = [source.path for source in valid if source.path]
    for path in [*member_paths, *text_paths]:
        if out.resolve() in (path.resolve(), path.resolve().parent):
            raise ConfigError(f"{flag} {out} would replace {path}. Name a new folder.")


def _is_vacant(folder: Path) -> bool:
    """Return whether the folder is absent, or holds at most what an interrupted attempt left."""
    if not folder.exists():
        return True
    return folder.is_dir() and all(entry.name == NEXT for entry in folder.iterdir())


@contextmanager
def writing_to(folder: RunFolder, made_from: Sequence[InputOrigin]) -> Iterator[RunWriter]:
    """Make and lock the folder, and yield the writer of the new mixture.

    `folder` must have been opened with `is_next=True`, so that the new files go into the subfolder
    `NEXT`. They replace any earlier run only when their report is saved. If the block fails before
    that, they are removed and the earlier run stays.
    """
    out = folder.path
    try:
        make_folder(out, made_from)
    except OSError as error:
        raise write_error(out, error) from None
    with lock_folder(out):  # Another process may be writing a mixture there.
        remove_abandoned_drafts(out)
        # An interrupted attempt may have left a finished run in `NEXT`. If so, move that up into
        # the folder, to free `NEXT`. Otherwise this does nothing.
        RunWriter(RunFolder(out)).move_into_place_if_finished()
        writer = RunWriter(folder)
        try:
            yield writer
        finally:
            writer.remove_if_useless()  # This does nothing once the report has been saved.


def write_mixture_files(
    writer: RunWriter,
    mixture: Mixture,
    member_paths: Sequence[Path],
    held_out: Mapping[str, CleanText],
    made_from: Sequence[InputOrigin],
) -> None:
    """Write all but the report. `member_paths` says where each member was loaded from."""
    files: dict[str, FileContents] = {**tokenizer_files(mixture.tokenizer, mixture.vocabulary)}
    entries = []
    for number, (path, member) in enumerate(zip(member_paths, mixture.members, strict=True), 1):
        if isinstance(member.model, LanguageModel):
            name = f"part-{number}.ncelm"
            architecture = str(member.model.config.model.arch)
            files[name] = partial(copy_as_one_file, member.model)
        else:
            name = f"part-{number}.kenlm"
            architecture = None
            files[name] = partial(shutil.copyfile, path)
        entries.append(
            {"file": name, "source": str(path), "arch": architecture, "weight": member.weight}
        )
    manifest = {
        "kind": MIXTURE.name,
        "folded": mixture.vocabulary.num_folded_words,
        "parts": entries,
        "sources": None,  # A mixture has no corpus of its own.
        "corpus_tokens": None,
    }
    with progress_task("Copying the parts"):
        writer.begin(manifest, mixture.config, files, held_out, made_from)


def finish_mixture(writer: RunWriter, mixture: Mixture, figures: dict[str, Any]) -> dict[str, Any]:
    """Write the report, with any figures from held-out text, and return it as it is stored."""
    report = {
        "format_version": FORMAT_VERSION,
        "run": str(writer.run.path),
        "vocabulary_size": len(mixture.vocabulary),
        "weights": [member.weight for member in mixture.members],
        "valid": None,
        "test": None,
    }
    return writer.save_report(report | figures)
