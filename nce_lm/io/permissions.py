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
    PermissionLimiter(final_folder).restrict(path, made_from)


class PermissionLimiter:
    """Does as `restrict_permissions` does, for any number of outputs in one folder.

    It looks at each input and each folder only once, so it must not be kept for long.
    """

    def __init__(self, final_folder: Path) -> None:
        self._final_folder = final_folder
        self._steps_by_origin: dict[InputOrigin, list[_Access] | None] = {}
        self._steps_by_folder: dict[Path, list[_Access]] = {}

    def restrict(self, path: Path, made_from: Sequence[InputOrigin]) -> None:
        status = path.stat()
        allowed = _EVERYONE
        for origin in made_from:
            if origin not in self._steps_by_origin:
                self._steps_by_origin[origin] = self._find_steps(origin)
            allowed &= _allowed_permissions(self._steps_by_origin[origin], status.st_gid)
        forbidden = _EVERYONE & ~allowed
        if status.st_mode & forbidden:
            with suppress(PermissionError):  # Some file systems have no permissions.
                path.chmod(stat.S_IMODE(status.st_mode) & ~forbidden)

    def _find_steps(self, origin: InputOrigin) -> list[_Access] | None:
        """Return who may take each step to an input: reading it, and entering each folder above it.

        Return None if that cannot be known.
        """
        if origin is None or file_id(origin) is None:
            return None
        try:
            steps = [_check_access(origin, stat.S_IRGRP, stat.S_IROTH)]
            if isinstance(origin, Path):
                real_file = origin.resolve() if origin.is_symlink() else origin
                steps += self._find_steps_into(real_file.parent)
        except OSError:
            return None
        return steps

    def _find_steps_into(self, folder: Path) -> list[_Access]:
        """Return who may enter the folder, and each one above it.

        The folders that are also above the output are left out, since they protect both alike.
        """
        if folder not in self._steps_by_folder:
            on_the_way = _with_parents(folder) - _with_parents(self._final_folder)
            self._steps_by_folder[folder] = [
                _check_access(step, stat.S_IXGRP, stat.S_IXOTH) for step in on_the_way
            ]
        return self._steps_by_folder[folder]


def _with_parents(folder: Path) -> set[Path]:
    """Return the real paths of a folder and of all those above it."""
    real_folder = folder.resolve()
    return {real_folder, *real_folder.parents}


def _allowed_permissions(steps: list[_Access] | None, output_group_id: int) -> int:
    """Return a mask of the permission bits that an output may have, given the steps to an input."""
    if steps is None:
        return _OWNER
    if all(step.group_may and step.others_may for step in steps):
        return _EVERYONE
    # A step that is closed to others lets the output's group through only if it has that group too.
    if all(
        step.group_may and (step.others_may or step.group_id == output_group_id) for step in steps
    ):
        return _OWNER_AND_GROUP
    return _OWNER


def _check_access(file: Path | int, group_bit: int, others_bit: int) -> _Access:
    status = os.stat(file)  # noqa: PTH116
    return _Access(
        group_id=status.st_gid,
        group_may=bool(status.st_mode & group_bit),
        others_may=bool(status.st_mode & others_bit),
    )
