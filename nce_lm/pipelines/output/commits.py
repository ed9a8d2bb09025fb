"""Commits the files of several small shards together, as a database commits transactions in groups.

Waiting for a disk takes far longer than filtering a small file, and a group waits little longer
than one file would. A crash loses only the work on the group that had not been committed.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nce_lm.base.errors import NceLmError
from nce_lm.io.atomic import DraftGroup, lock_file
from nce_lm.io.permissions import InputOrigin, make_folder
from nce_lm.pipelines.output.shard import Shard

# Each shard's lock and each folder of drafts needs an open file, of which macOS allows 256.
_MAX_SHARDS = 128
_MAX_DRAFT_FOLDERS = 32
# These bound the work that a crash can lose. They were chosen by judgement.
_MAX_INPUT_BYTES = 4 << 20
_MAX_SECONDS = 1


class CommitGroup:
    """Holds some shards' locks and finished drafts, until `commit` is called."""

    def __init__(self) -> None:
        self._start_afresh()

    def has_room_for(self, shard: Shard) -> bool:
        """Return whether the shards so far may wait for that one before they are committed."""
        return (
            self._num_shards < _MAX_SHARDS
            and self._drafts.num_folders < _MAX_DRAFT_FOLDERS
            and self._input_bytes + (shard.source.size or 0) <= _MAX_INPUT_BYTES
            and time.monotonic() - self._began < _MAX_SECONDS
        )

    def try_to_lock(self, shard: Shard, should_wait: bool) -> bool:
        """Take the shard's lock until the next commit, and return whether that was possible."""
        if should_wait:  # Its holder may in turn be waiting for one of this group's locks.
            self.commit()
        try:
            self._locks.enter_context(lock_file(shard.state_file(".lock"), should_wait))
        except BlockingIOError:
            return False
        self._num_shards += 1
        self._input_bytes += shard.source.size or 0
        return True

    @contextmanager
    def drafting(
        self, first: Sequence[Path], second: Sequence[Path], made_from: Sequence[InputOrigin]
    ) -> Iterator[dict[Path, Path]]:
        """Yield a draft for each of those files. If the block succeeds, they will be committed.

        Even after a power cut, none of the `second` files is there without all of the `first`.
        """
        with _explaining_failure(second[-1]):
            drafts = {}
            for path in (*first, *second):
                if not self._drafts.has_folder(path.parent):
                    make_folder(path.parent, made_from)
                drafts[path] = self._drafts.add(path)
            yield drafts
            for path in drafts:
                self._drafts.finish(path, made_from)
        self._first_files += first
        self._second_files += second

    def commit(self) -> None:
        """Put the finished files in their places, and release the locks."""
        try:
            with self._locks, self._drafts:
                if self._second_files:
                    with _explaining_failure(self._second_files[0]):
                        self._drafts.publish(self._first_files, self._second_files)
        finally:
            self._start_afresh()

    def _start_afresh(self) -> None:
        self._locks = ExitStack()
        self._drafts = DraftGroup()
        self._first_files: list[Path] = []
        self._second_files: list[Path] = []
        self._num_shards = 0
        self._input_bytes = 0
        self._began = time.monotonic()


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NceLmError(
            f"cannot write to {path}: {error.strerror}. The shards that were finished are whole. "
            "Put that right, and repeat the command."
        ) from None
