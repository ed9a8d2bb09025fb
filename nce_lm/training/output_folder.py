"""Chooses, checks and locks the folder that a run is written to.

The folder that `--out` names is checked before any work is done, so that a mistake costs no time. A
folder under runs/ is made as late as possible, so that a job which is refused leaves none behind.
"""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import option
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.io.atomic import remove_abandoned_drafts
from nce_lm.io.files import Source
from nce_lm.io.permissions import InputOrigin, make_folder, restrict_permissions
from nce_lm.storage import layout
from nce_lm.storage.layout import MANIFEST, NEXT, RUNS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.training.job import Job

# A run that has just been killed may need a moment to let go of its folder.
LOCK_SECONDS = 3.0
_LOCK_FILE = ".lock"
_MAX_CORPUS_NAME_LENGTH = 40

# A run may write these as it begins. They are not among `RunFolder.outputs`.
_FIRST_FILES = (
    layout.VOCABULARY,
    layout.TOKENIZER,
    layout.PHRASES,
    layout.LABELS,
    layout.EXAMPLES,
    *map(layout.held_out_file, layout.SPLITS),
)


def claim_output_folder(job: Job, stack: ExitStack) -> bool:
    """Lock the job's `out` folder until the stack closes. Return whether it has a run to resume.

    Raise NceLmError if it cannot be written to, or if writing there would lose something. If the
    job names no folder, this only checks that one could be made under runs/.
    """
    _refuse_unwritable(job.out or RUNS)
    if not job.out:
        return False
    folder = job.out
    stack.enter_context(_locked(folder, job.made_from))

    # Finish or undo whatever a killed run was in the middle of.
    remove_abandoned_drafts(folder)
    remove_abandoned_drafts(folder / NEXT)
    run = RunFolder(folder)
    RunWriter(run).move_into_place_if_finished()

    has_next_run = (folder / NEXT / MANIFEST).exists()
    newest_run = RunFolder(folder, is_next=True) if has_next_run else run
    if job.resume and newest_run.has(MANIFEST) and newest_run.has_weights():
        return True
    _refuse_to_lose_files(job, run)
    return False


def claim_new_folder(job: Job, stack: ExitStack) -> Path:
    """Make runs/CORPUS-TIME, and lock it until the stack closes."""
    name = f"{_corpus_name(job.corpus[0])}-{time.strftime('%Y%m%d-%H%M%S')}"
    RUNS.mkdir(exist_ok=True)
    folder = _make_unused_folder(name)
    restrict_permissions(folder, job.made_from, RUNS)
    stack.enter_context(_locked(folder, job.made_from))
    return folder


def _refuse_unwritable(folder: Path) -> None:
    """Try to make a file in the folder or, if it does not exist yet, in its nearest ancestor."""
    try:
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise NceLmError(
            f"cannot write to the output folder {folder}: {error.strerror}. "
            f"Choose another {option('--out')}."
        ) from None


def _refuse_to_lose_files(job: Job, run: RunFolder) -> None:
    """Raise NceLmError if a new run would replace an earlier one unasked, or anyone else's file."""
    earlier_files = run.files()
    if earlier_files and not (job.overwrite or job.resume):
        ways_out = f"{option('--overwrite')} to replace it"
        if job.kind is not CLASSIFIER:  # A classifier has no checkpoints to resume from.
            ways_out = f"{option('--resume')} to continue it or {ways_out}"
        raise NceLmError(
            f"{run.path} already holds a run. Choose another {option('--out')}, or add {ways_out}."
        )
    first_files = [run.location / name for name in _FIRST_FILES]
    for file in (*run.outputs(), *first_files):
        if file.exists() and file not in earlier_files:
            raise NceLmError(
                f"{run.path / file.name} is not a run's file, and a run could replace it. "
                f"Move it, or choose another {option('--out')}."
            )


def _corpus_name(source: Source) -> str:
    """Return a short name for a source, which is safe to use in a folder's name."""
    if not source.path:
        return "sentences" if source.sentences else "stdin"
    stem = source.path.name.partition(".")[0]
    return re.sub(r"\W+", "-", stem)[:_MAX_CORPUS_NAME_LENGTH] or "run"


def _make_unused_folder(name: str) -> Path:
    """Make runs/NAME or, if another process has already made that, runs/NAME-2 and so on."""
    folder = RUNS / name
    attempt = 1
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        attempt += 1
        folder = RUNS / f"{name}-{attempt}"


@contextmanager
def _locked(folder: Path, made_from: Sequence[InputOrigin]) -> Iterator[None]:
    """Lock a folder within the block. If it has to be made, and stays empty, it is removed again.

    The system drops the lock when its process dies, so there is never one to clear by hand.
    """
    is_new = not folder.exists()
    make_folder(folder, made_from)
    lock_file = folder / _LOCK_FILE
    lock = filelock.FileLock(lock_file, timeout=LOCK_SECONDS, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise NceLmError(
            f"another run is writing to {folder}. Wait for it, stop it, or choose another "
            f"{option('--out')}."
        ) from None
    except OSError as error:
        log.warning(f"cannot lock {folder} ({error.strerror}). Keep other runs out of it yourself.")
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                folder.rmdir()
