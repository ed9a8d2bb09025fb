"""The run folder to use when the user names none."""

import logging
import re
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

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


def find_run(path: Path | None) -> RunFolder:
    """That run or, by default, the language model under runs/ that finished last."""
    run = RunFolder(path) if path else _latest_run()
    run.read_manifest()
    if not path:
        log.info(f"Using the latest run, {run.path}")
    return run


def _latest_run() -> RunFolder:
    runs = [RunFolder(manifest.parent) for manifest in sorted(RUNS.glob("*/run.json"))]
    if finished := [run for run in runs if run.report.is_file()]:
        return max(finished, key=lambda run: run.report.stat().st_mtime_ns)
    unfinished = [run.path for run in runs if run.best.is_file()]
    raise NceLmError(
        f"there is no finished run under {RUNS}/. Make one with `nce-lm train CORPUS`, or name "
        "one with --model" + (f", such as the unfinished {unfinished[-1]}." if unfinished else ".")
    )
