"""Decides which entries of a folder are data, when a user gives a folder as input."""

import os
import re
from contextlib import suppress
from pathlib import Path

from nce_lm.base.paths import cache_folder

# The relative paths of possible companions: the files that tools store beside a data set.
_COMPANION = re.compile(
    r"""(?:^|/)(?:
        (?P<tool_folder>_[^/]*/)                      # _temporary/part-0
        | (?P<dataset_info>dataset_infos?\.json$)
        | (?:README|LICEN[CS]E|_SUCCESS)(?:\.\w+)?$
        | (?P<underscore_file>_)                      # _metadata, but perhaps a user's _notes
    )""",
    re.VERBOSE,
)
_RECORD_FILE_NAME = re.compile(r"(?i)\.(parquet|jsonl?|ndjson|[ct]sv)\b|^part-\d")
_MANIFEST_HEAD_BYTES = 4096  # A run's manifest gives its format version within this many bytes.


def list_entries(folder: Path) -> list[Path]:
    """Return a folder's files and subfolders in byte order, except hidden ones and nce-lm's own."""
    entries = sorted(folder.iterdir(), key=os.fsencode)
    return [path for path in entries if not (path.name.startswith(".") or _is_run_or_cache(path))]


def find_companions(paths: list[Path]) -> list[Path]:
    """Return those of a folder's files that accompany the data, given their relative paths.

    These are the files that pyarrow and `datasets` pass over, such as _SUCCESS and a data set's
    card. A file that could be data is kept: README.md is no companion of other Markdown files, and
    a leading underscore means something only beside files of records, such as Parquet.
    """
    data_paths = [path for path in paths if not _COMPANION.search(path.as_posix())]
    if not data_paths:
        return []
    data_suffixes = {suffix for path in data_paths for suffix in path.suffixes}
    data_is_records = all(_RECORD_FILE_NAME.search(path.name) for path in data_paths)

    def is_companion(path: Path) -> bool:
        match = _COMPANION.search(path.as_posix())
        if not match:
            return False
        if match["tool_folder"] or match["dataset_info"]:
            return data_is_records
        if match["underscore_file"] and not data_is_records:
            return False
        return data_suffixes.isdisjoint(path.suffixes)

    return [path for path in paths if is_companion(path)]


def _is_run_or_cache(path: Path) -> bool:
    """Return whether it is a run folder or the corpus cache, which may lie inside their corpus."""
    if path.is_dir() and path.resolve() == cache_folder().resolve():
        return True
    with suppress(OSError), (path / "run.json").open("rb") as manifest:
        return b'"format_version"' in manifest.read(_MANIFEST_HEAD_BYTES)
    return False
