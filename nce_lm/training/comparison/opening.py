"""Opens runs and exported files for their settings and reports, without reading their weights."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import command
from nce_lm.storage import layout
from nce_lm.storage.exported import ExportedFile, is_exported
from nce_lm.storage.finding import find_stored
from nce_lm.storage.stored_model import PARSING_ERRORS, StoredModel
from nce_lm.storage.tensors import Arrays, read_unchecked_bytes

_TEXT_FILES = (
    layout.MANIFEST,
    layout.CONFIG,
    layout.REPORT,
    layout.VOCABULARY,
    layout.TOKENIZER,
    layout.LABELS,
)


def open_runs(paths: Sequence[Path], command_name: str) -> list[StoredModel]:
    """Open each run or exported file once, in the order given. Messages name that command.

    A run may well be named twice, as in `runs/baseline runs/*`, so that is no error.
    """
    runs: list[StoredModel] = []
    for path in paths:
        run = _open_run(path, command_name)
        if any(path.samefile(earlier.path) for earlier in runs):
            log.info(f"{path} is named twice, and is shown once.")
        else:
            runs.append(run)
    return runs


def _open_run(path: Path, command_name: str) -> StoredModel:
    if not path.is_file():
        return find_stored(path, flag=command_name, needs_weights=False)
    if not is_exported(path):
        raise NceLmError(
            f"{path} has no record of a training by nce-lm. Give {command(command_name)} a run's "
            "folder."
        )
    return ExportedFile(path, _read_text_files(path))


def _read_text_files(path: Path) -> Arrays | None:
    """Return an export's compressed text files, which zlib checks when they are unpacked.

    Return None if the file is damaged, so that `ExportedFile` reads it all and says what is wrong.
    """
    arrays = {}
    try:
        for name in _TEXT_FILES:
            with suppress(KeyError):  # No kind of model has them all.
                arrays[name] = np.frombuffer(read_unchecked_bytes(path, name), np.uint8)
    except (OSError, *PARSING_ERRORS):
        return None
    return arrays
