"""The package's exceptions and its logger, and phrases that many of their messages share.

An error is written for the user, who sees no traceback: it gives the cause, and then the way out.
`names.py` spells the options that it mentions.
"""

import errno
import logging
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

log = logging.getLogger("nce_lm")


class NceLmError(Exception):
    """The input is bad, or a run has failed."""

    exit_status = 1


class ConfigError(NceLmError):
    """A command or a function was used wrongly, or a setting is bad.

    `setting` is the key of the setting that is at fault, such as "model.dim", if there is one.
    """

    exit_status = 2

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class Interrupted(BaseException):
    """A signal ended the work. Like KeyboardInterrupt, this is not caught by `except Exception`."""

    def __init__(self, signal_number: int, consequence: str = "") -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"Stopped by {name}. {consequence}".strip())
        self.exit_status = 128 + signal_number  # as a shell reports a death by that signal


@contextmanager
def requiring_extra(extra: str, package: str, needed_by: str) -> Iterator[None]:
    """Turn an ImportError in the block into advice on installing an optional dependency.

    `extra` is the name of the extra in pyproject.toml that installs `package`. The message starts
    with `needed_by`, so "reading Parquet" gives "reading Parquet needs pyarrow".
    """
    try:
        yield
    except ImportError as error:
        raise NceLmError(
            f"{needed_by} needs {package} ({error}). Install it with `{pip_install()} {package}`, "
            f"or with `{pip_install()} '.[{extra}]'` in a clone of nce-lm."
        ) from None


def pip_install() -> str:
    """Return the start of a command that installs a package where this program can import it.

    In an environment that has no pip of its own, a plain `pip` would belong to another Python.
    """
    if find_spec("pip"):
        return "pip install"
    return f"pip --python {shlex.quote(sys.executable)} install"


def suggest_name(wrong: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the valid name nearest to `wrong`, or all if none is near."""
    import difflib  # Only an error needs it, so start-up does not wait for it.

    names = list(valid)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}."


def advice_for_write_error(error: OSError) -> str:
    """Return what to do about a folder that could not be written to, with no full stop."""
    match error.errno:
        case errno.ENOSPC | errno.EDQUOT | errno.EFBIG:
            return "Make room there"
        case errno.EACCES | errno.EPERM | errno.EROFS:
            return "It is read-only to you: make it writable"
        case errno.ENOENT:
            return "Something has been deleted there: let nothing remove files meanwhile"
        case errno.ENOTDIR | errno.EEXIST | errno.EISDIR:
            return "Move the file that is in the way"
    return "Check that disk"


def write_error(name: object, error: OSError) -> NceLmError:
    """Return the error to raise for an output that could not be written."""
    return NceLmError(f"cannot write to {name}: {error.strerror}. Send the output elsewhere.")
