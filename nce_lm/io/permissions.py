"""Makes an output no easier to read than the inputs that it is made from.

A model can give away its training text, so whoever cannot read a corpus must not be able to read
what is made from it. Permissions are only ever taken away, so the user's umask still applies.
"""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nce_lm.io.file_identity import file_id

# Something that an output is made from: a file's path or descriptor. None stands for text from a
# pipe or a program, which could be anybody's secret.
InputOrigin = Path | int | None

# An output that is made from this can be read only by its owner.
PRIVATE: Sequence[InputOrigin] = (None,)

_OWNER = stat.S_IRWXU
_OWNER_AND_GROUP = stat.S_IRWXU | stat.S_IRWXG
_EVERYONE = stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO


class _Access(NamedTuple):
    """Who may read one file, or pass through one folder, besides its owner."""

    group_id: int
    group_may: bool
    others_may: bool


def make_folder(path: Path, made_from: Sequence[InputOrigin]) -> None:
    """Create a folder that is as private as those inputs. One that exists stays as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_dir():
        path.mkdir(exist_ok=True)
        restrict_permissions(path, made_from, path.parent)


def restrict_permissions(path: Path, made_from: Sequence[InputOrigin], final_folder: Path) -> None:
    """Take away the permissions on `path` of whoever cannot read all of `made_from`.

    `final_folder` is the folder where the output will finally lie, which a draft is not yet in.
    """
    status = path.stat()
    final_folder = final_folder.resolve()
    output_folders = {final_folder, *final_folder.parents}
    allowed = _EVERYONE
    for origin in made_from:
        allowed &= _allowed_permissions(origin, status.st_gid, output_folders)
    forbidden = _EVERYONE & ~allowed
    if status.st_mode & forbidden:
        with suppress(PermissionError):  # Some file systems have no permissions.
            path.chmod(stat.S_IMODE(status.st_mode) & ~forbidden)


def _allowed_permissions(
    origin: InputOrigin, output_group_id: int, output_folders: set[Path]
) -> int:
    """Return a mask of the permission bits that an output made from this input may have."""
    if origin is None or file_id(origin) is None:
        return _OWNER
    try:
        steps = _access_steps(origin, output_folders)
    except OSError:
        return _OWNER
    if all(step.group_may and step.others_may for step in steps):
        return _EVERYONE
    # A step that is closed to others lets the output's group through only if it has that group too.
    if all(
        step.group_may and (step.others_may or step.group_id == output_group_id) for step in steps
    ):
        return _OWNER_AND_GROUP
    return _OWNER


def _access_steps(origin: Path | int, output_folders: set[Path]) -> list[_Access]:
    """Return who may take each step to an input: reading it, and entering each folder above it.

    The folders that are also above the output are left out, since they protect both alike.
    """
    steps = [_check_access(origin, stat.S_IRGRP, stat.S_IROTH)]
    if isinstance(origin, Path):
        for folder in set(origin.resolve().parents) - output_folders:
            steps.append(_check_access(folder, stat.S_IXGRP, stat.S_IXOTH))
    return steps


def _check_access(file: Path | int, group_bit: int, others_bit: int) -> _Access:
    status = os.stat(file)  # noqa: PTH116
    return _Access(
        group_id=status.st_gid,
        group_may=bool(status.st_mode & group_bit),
        others_may=bool(status.st_mode & others_bit),
    )
