"""The run folder to use when the user names none."""

import logging
import re
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from nce_lm.config.kinds import KINDS, LANGUAGE_MODEL, Kind
from nce_lm.errors import NceLmError
from nce_lm.runs.folder import RunFolder

RUNS = Path("runs")

log = logging.getLogger(__name__)


def new_run(corpus: Path | None) -> RunFolder:
    """A folder under runs/ that no other process has taken, named after the corpus and the time."""
    label = re.sub(r"\W+", "-", corpus.name.partition(".")[0] if corpus else "stdin")[:40]
    name = f"{label or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
    RUNS.mkdir(exist_ok=True)
    for attempt in count(1):
        path = RUNS / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return RunFolder(path)


def find_run(
    path: Path | None, kind: Kind | None = LANGUAGE_MODEL, option: str = "--model"
) -> RunFolder:
    """That run or, by default, the one under runs/ that finished last. None takes any kind."""
    run = RunFolder(path) if path else _latest_run(kind, option)
    manifest = run.read_manifest(option)
    with run.reading(run.manifest):
        found = KINDS[manifest["kind"]]
    if kind and found is not kind:
        raise NceLmError(
            f"{run.path} holds {found.label}, not {kind.label}. "
            f"Give {option} a folder that `{kind.command}` made."
        )
    if not path:
        log.info(f"Using the latest run, {run.path}")
    return run


def latest_trained() -> Path:
    """The run under runs/ that took a step last, whether it has finished or not."""
    runs = [RunFolder(path) for path in sorted(RUNS.glob("*"))]
    if not (begun := [run for run in runs if run.metrics.is_file()]):
        raise NceLmError(
            f"no run under {RUNS}/ has trained yet. Start one with `nce-lm train CORPUS`, or name "
            "a run folder."
        )
    path = max(begun, key=lambda run: run.metrics.stat().st_mtime_ns).path
    log.info(f"Using the latest run, {path}")
    return path


def _latest_run(kind: Kind | None, option: str) -> RunFolder:
    runs = [RunFolder(manifest.parent) for manifest in sorted(RUNS.glob("*/run.json"))]
    runs = [run for run in runs if not kind or _may_hold(run, kind)]
    if finished := [run for run in runs if run.report.is_file()]:
        return max(finished, key=lambda run: run.report.stat().st_mtime_ns)
    unfinished = [run.path for run in runs if run.best.is_file()]
    command = (kind or LANGUAGE_MODEL).command
    raise NceLmError(
        f"there is no finished run under {RUNS}/. Make one with `{command} CORPUS`, or give "
        f"{option} one" + (f", such as the unfinished {unfinished[-1]}." if unfinished else ".")
    )


def _may_hold(run: RunFolder, kind: Kind) -> bool:
    """A damaged run may: it is reported, rather than passed over for an older one."""
    with suppress(NceLmError):
        return bool(run.read_manifest().get("kind", kind.name) == kind.name)
    return True
