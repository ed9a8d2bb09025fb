"""Finds the input files of a command with `--out DIR`, and gives each one's output a name."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nce_lm.base.compression import COMPRESSED_SUFFIXES
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.io.files import Source, find_sources
from nce_lm.pipelines.output.receipts import STATE_FOLDER

# A user who gives `--out` a name with one of these endings probably expects a file.
_FILE_SUFFIXES = (*COMPRESSED_SUFFIXES, ".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet")


class _InputFile(NamedTuple):
    source: Source
    short_name: Path  # Its own name, or its path inside the folder that the user named.
    absolute_path: Path  # Symbolic links are not followed, so it has the names that the user sees.


def find_shards(paths: Sequence[str], outputs: Iterable[Path]) -> dict[Path, Source]:
    """Return the files at those paths, each under the relative path that its output is to have.

    That is the file's own name, or its path inside the folder that was given. If two files would
    then have one name, they all get their paths from the deepest folder that holds them all.
    `outputs` are the folders that will be written to, with that of `--out` first.
    """
    output_folders = [folder.resolve() for folder in outputs]
    files: list[_InputFile] = []
    for path in paths or ["-"]:
        files += _find_input_files(path, output_folders)
    for folder in output_folders:
        _refuse_if_meant_as_file(folder, len(files))
    if not files:
        raise NceLmError(f"{paths[0]} has no files to read, other than earlier outputs.")

    short_names = {file.short_name for file in files}
    absolute_paths = {file.absolute_path for file in files}
    if len(short_names) == len(absolute_paths):
        return {file.short_name: file.source for file in files}
    common_folder = os.path.commonpath([path.parent for path in absolute_paths])
    return {file.absolute_path.relative_to(common_folder): file.source for file in files}


def _find_input_files(path: str, output_folders: list[Path]) -> Iterator[_InputFile]:
    """Yield the file at that path, or those in the folder, except for earlier outputs."""
    root = Path(path).resolve()
    nested_output_folders = [folder for folder in output_folders if root in folder.parents]
    for source in find_sources([path]):
        if not (source.path and source.is_file):
            raise ConfigError(
                f"--out writes a file for each input file, and {source.name} is not a file. Save "
                "it to one, or leave out --out."
            )
        name = source.path.relative_to(path) if root.is_dir() else Path(source.path.name)
        is_among_outputs = any(folder in (root / name).parents for folder in nested_output_folders)
        if not is_among_outputs:
            yield _InputFile(source, name, Path(os.path.abspath(source.path)))  # noqa: PTH100
        elif not (output_folders[0] / STATE_FOLDER).is_dir():  # No command has written there yet.
            raise ConfigError(
                f"{source.name} is an input, but is inside an output folder. Name another output "
                "folder."
            )


def _refuse_if_meant_as_file(folder: Path, num_inputs: int) -> None:
    looks_like_file = num_inputs == 1 and folder.suffix in _FILE_SUFFIXES and not folder.is_dir()
    if looks_like_file or folder.name == "-":
        raise ConfigError(
            f"--out and its --rejected name folders, and {folder.name} looks like a file. "
            "For one file, leave out --out and use >. For a folder of that name, make it first."
        )
