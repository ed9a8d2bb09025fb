"""Messages for users. Each names the cause and the way out, as the command line spells it."""

import difflib
import errno
import logging
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger("nce_lm")


class NceLmError(Exception):
    """Bad input or a failed run."""

    exit_status = 1


class ConfigError(NceLmError):
    """Bad usage or configuration. `setting` is the key that is at fault, if just one is."""

    exit_status = 2

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class Interrupted(BaseException):
    """A signal ended the work. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, signal_number: int, consequence: str = "") -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"Stopped by {name}. {consequence}".strip())
        self.exit_status = 128 + signal_number


@contextmanager
def needing_extra(extra: str, package: str, user: str) -> Iterator[None]:
    """Around the import of something that only that extra makes possible."""
    try:
        yield
    except ImportError as error:
        raise NceLmError(
            f"{user} needs {package} ({error}). Install it with `pip install {package}`, or with "
            f"`pip install '.[{extra}]'` in a clone of nce-lm."
        ) from None


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them if none is near."""
    names = list(valid)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def remedy(error: OSError) -> str:
    """For a folder that could not be written to."""
    for numbers, advice in (
        ((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room there"),
        ((errno.EACCES, errno.EPERM, errno.EROFS), "It is read-only to you: make it writable"),
        ((errno.ENOENT,), "Something has been deleted there: let nothing remove files meanwhile"),
        ((errno.ENOTDIR, errno.EEXIST, errno.EISDIR), "Move the file that is in the way"),
    ):
        if error.errno in numbers:
            return advice
    return "Check that disk"


def cannot_write(name: object, error: OSError) -> NceLmError:
    return NceLmError(f"cannot write to {name}: {error.strerror}. Send the output elsewhere.")


def printable(text: str) -> str:
    """Names come from users' files, and must not be able to steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
