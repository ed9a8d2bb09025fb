"""The rules for which files a command with `--out DIR` may replace.

An input or a model's file is never replaced. Any other file is replaced without `--overwrite` only
if nothing is lost by that: it must be an unedited output of the same command and the same input.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.io.file_identity import file_id, file_stamp, is_truncated_copy
from nce_lm.io.files import Source
from nce_lm.pipelines.output.receipts import Receipt
from nce_lm.pipelines.output.shard import Shard

_ADVICE = "Choose another --out, or add --overwrite."


def refuse_to_replace_inputs(
    shards: Iterable[Shard], sources: Iterable[Source], model_files: Iterable[Path]
) -> None:
    """Raise ConfigError if an output is one of those files, even under another name."""
    protected = {file_id(source.path): source.name for source in sources if source.path}
    protected |= {file_id(path): str(path) for path in model_files if path.is_file()}

    new_outputs: list[Path] = []
    old_outputs: list[Path] = []  # These are removed even if no new output takes their place.
    for shard in shards:
        new_outputs += shard.outputs
        if receipt := shard.read_receipt():
            old_outputs += receipt.outputs_inside(shard.out)
    for output in new_outputs + old_outputs:
        if name := protected.get(file_id(output)):
            raise ConfigError(f"{name} would be replaced by its output. Choose another --out.")


def refuse_colliding_outputs(shards: Iterable[Shard]) -> None:
    """Raise ConfigError if two outputs would be the same file."""
    real_paths: list[str] = []
    for shard in shards:
        real_paths += map(os.path.realpath, shard.outputs)
    if len(set(real_paths)) < len(real_paths):
        raise ConfigError("--out and --rejected would write to the same files. Name two folders.")


def refuse_foreign_outputs(shard: Shard) -> None:
    """Raise NceLmError if any of the shard's outputs exists, but another command made it."""
    # The files are looked for before the receipt is read. Another process writes them in the
    # opposite order, so a file that it has just finished is never seen without its receipt.
    occupied = [folder for folder in shard.folders if os.path.lexists(folder / shard.name)]
    receipt = shard.read_receipt()
    our_folders = receipt.provenance.folders if receipt else []
    for folder in occupied:
        if os.path.relpath(folder, shard.out) not in our_folders:
            raise NceLmError(
                f"{folder / shard.name} exists, and is not from this command. {_ADVICE}"
            )
    if receipt:
        _refuse_other_provenance(shard, receipt)


def _refuse_other_provenance(shard: Shard, receipt: Receipt) -> None:
    """Raise NceLmError if an output remains that was made with other settings or another input."""
    old_outputs = [path for path in receipt.outputs_inside(shard.out) if path.exists()]
    if not old_outputs:
        return
    for name, value in shard.settings.items():
        if value != receipt.provenance.settings.get(name):
            raise NceLmError(f"{old_outputs[0]} was made before {name} changed. {_ADVICE}")
    # An input that was edited still has its path, and one that was moved still has its stamp.
    has_same_path = receipt.source == shard.real_input_path
    has_same_stamp = receipt.provenance.input == file_stamp(shard.input_path)
    if not (has_same_path or has_same_stamp):
        raise NceLmError(f"{old_outputs[0]} was made from {receipt.source}. {_ADVICE}")


def remove_old_outputs(
    shard: Shard, receipt: Receipt | None, drafts: Mapping[Path, Path], overwrite: bool
) -> None:
    """Remove a shard's earlier outputs, including those in buckets that there no longer are.

    `receipt` is theirs, and `drafts` has the finished draft of each new output. Without
    `overwrite`, raise NceLmError and remove nothing if one of them has been edited.
    """
    paths = set(shard.outputs)
    if receipt:
        paths.update(receipt.outputs_inside(shard.out))
    old_outputs = [path for path in paths if path.exists()]
    for path in old_outputs:
        if overwrite or (receipt and receipt.matches_file(path)):
            continue
        # An output that was only cut short has nothing that the new one lacks.
        was_cut_short = path in drafts and is_truncated_copy(path, drafts[path])
        if not was_cut_short:
            raise NceLmError(f"{path} has changed since it was written. {_ADVICE}")
    for path in old_outputs:
        path.unlink()
