"""Keeps two runs out of one folder."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nce_lm.errors import NceLmError

# A run that has just been killed may need a moment to let go.
PATIENCE_SECONDS = 3.0

log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and removes it again if it stays empty.

    The system drops the lock when its process dies, so there is never one to clear by hand.
    """
    is_new, path = not folder.exists(), folder / ".lock"
    file = _acquire(path)
    try:
        yield
    finally:
        with suppress(OSError):
            with file:
                path.unlink()
            if is_new:
                folder.rmdir()


def _acquire(path: Path) -> BinaryIO:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have removed the file since it was opened here.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError as error:
            log.warning(
                f"cannot lock {path.parent} ({error.strerror}). Keep other runs out of it yourself."
            )
            return file
        file.close()
        time.sleep(0.1)
    raise NceLmError(
        f"another run is writing to {path.parent}. Wait for it, stop it, or choose another --out."
    )
