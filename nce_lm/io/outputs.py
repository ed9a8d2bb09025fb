"""Writes to a path that the user has named, under the three rules for all that nce-lm writes.

1. A file appears whole or not at all (atomic.py).
2. It is no easier to read than the files that it is made from (permissions.py).
3. It replaces nothing but an earlier output of its kind, unless the user says so.

For the third rule, each output leaves a *receipt* in the cache folder, with the file's size and
time of modification. A file that still matches its receipt is an earlier output.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.errors import ConfigError, NceLmError, write_error
from nce_lm.base.names import option
from nce_lm.base.paths import cache_folder
from nce_lm.io.atomic import DraftGroup, lock_folder, remove_abandoned_drafts, write_json
from nce_lm.io.file_identity import file_id, file_stamp
from nce_lm.io.permissions import PRIVATE, InputOrigin, make_folder

RECEIPTS_FOLDER = "outputs"  # The name of the receipts' folder, inside the cache folder.

_MAX_STAMPS_IN_RECEIPT = 64  # This is more than the processes likely to write one file at once.
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
# The files of a run folder that its manifest does not list, as glob patterns.
_UNLISTED_RUN_FILES = ("run.json", "report.json", "metrics.jsonl", "*.safetensors")


@dataclass(frozen=True)
class OutputFile:
    """An output file that the user has named."""

    path: Path
    description: str  # What it is, such as "chart". Messages say "an earlier chart".
    made_from: Sequence[InputOrigin]
    overwrite: bool = False
    # A test of whether a file is an earlier output, for formats that need no receipt to show that.
    is_earlier_output: Callable[[Path], bool] | None = None

    def check_writable(self) -> None:
        """Raise the error that writing would end in, so that a command can fail before its work."""
        if self.path.is_dir():
            raise NceLmError(f"cannot write to {self.path}: it is a folder. Name a file.")
        if self._is_pipe_or_device or self._descriptor is not None:
            return
        if self.path.exists():
            self._refuse_replacing_needed_file()
            self._refuse_replacing_users_file()
        with self._explain_write_errors():
            tempfile.TemporaryFile(dir=self.path.resolve().parent).close()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a path to write to, whose contents reach the target if the block succeeds.

        A pipe or a device is written to directly.
        """
        with self._explain_write_errors(), DraftGroup() as drafts:
            with self.drafting(drafts) as draft:
                yield draft
            drafts.publish_as_one()

    @contextmanager
    def drafting(self, drafts: DraftGroup) -> Iterator[Path]:
        """Do as `writing` does, but leave the finished draft in the group, to be published."""
        self.check_writable()
        with self._explain_write_errors():
            if self._is_pipe_or_device:
                yield self.path
            elif self._descriptor is not None:
                # Opening /dev/fd/N by name would empty its file, so the output is copied to it.
                with tempfile.NamedTemporaryFile() as file:
                    yield Path(file.name)
                    with open(self._descriptor, "wb", closefd=False) as stream:
                        shutil.copyfileobj(file, stream)
            else:
                path = self.path.resolve()
                remove_abandoned_drafts(path.parent, path.name)
                draft = drafts.add(path)
                yield draft
                self.check_writable()  # A file may have appeared at the path meanwhile.
                if not self.is_earlier_output:
                    self._write_receipt(draft)
                drafts.finish(path, self.made_from)

    @property
    def _is_pipe_or_device(self) -> bool:
        return self.path.exists() and not self.path.is_file()

    @property
    def _descriptor(self) -> int | None:
        """The open file descriptor that the path names, as /dev/stdout does, or None."""
        match = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(self.path))
        return int(match[1]) if match else _STANDARD_STREAMS.get(str(self.path))

    def _refuse_replacing_needed_file(self) -> None:
        """Refuse to replace an input or a run's file, which not even --overwrite allows."""
        needed = [*self.made_from, *list_run_files(self.path.resolve().parent)]
        needed_identities = (file_id(file) for file in needed if file is not None)
        target_identity = file_id(self.path)
        if target_identity and target_identity in needed_identities:
            raise ConfigError(f"{self.path} is an input, or one of a run's files. Name a new file.")

    def _refuse_replacing_users_file(self) -> None:
        """Refuse to replace a file unless it is empty, an earlier output, or to be overwritten."""
        if self.is_earlier_output:
            is_earlier_output = self.is_earlier_output(self.path)
        else:
            is_earlier_output = file_stamp(self.path) in self._read_receipt()
        is_empty = self.path.stat().st_size == 0
        if not (is_empty or is_earlier_output or self.overwrite):
            raise ConfigError(
                f"{self.path} exists, and is not an unchanged {self.description} that nce-lm "
                f"wrote. Name a new file, or add {option('--overwrite')}."
            )

    @property
    def _receipt_path(self) -> Path:
        name = checksum_bytes([os.fsencode(self.path.resolve()), self.description.encode()])
        return cache_folder() / RECEIPTS_FOLDER / name

    def _read_receipt(self) -> list[list[int]]:
        """Return the stamps of the latest outputs of this kind that were written for this path."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return list(json.loads(self._receipt_path.read_bytes())["stamps"])
        return []

    def _write_receipt(self, draft: Path) -> None:
        """Record in the cache that the draft is an output of this kind.

        The receipt keeps its earlier stamps too, because this draft may never replace the file, or
        another process may be about to put its own draft there. A failure is ignored: without a
        receipt, the next command only asks for --overwrite.
        """
        with suppress(OSError):
            receipt_path = self._receipt_path
            make_folder(cache_folder(), PRIVATE)
            make_folder(receipt_path.parent, PRIVATE)
            with lock_folder(receipt_path.parent):
                stamps = [*self._read_receipt(), file_stamp(draft)][-_MAX_STAMPS_IN_RECEIPT:]
                receipt = {"path": str(self.path.resolve()), "stamps": stamps}
                write_json(receipt_path, receipt, PRIVATE)

    @contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # The reader of standard output has stopped, which is no failure.
            raise
        except OSError as error:
            raise write_error(self.path, error) from None


def list_run_files(folder: Path) -> list[Path]:
    """Return the files that belong to the run in a folder, or none if it is no run folder."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        listed_names = json.loads((folder / "run.json").read_bytes())["checksums"]
        listed = [folder / name for name in listed_names]
        unlisted = [path for pattern in _UNLISTED_RUN_FILES for path in folder.glob(pattern)]
        return listed + unlisted
    return []
