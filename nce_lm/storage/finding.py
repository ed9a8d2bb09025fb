"""Which model a command means: the one that is named, or the latest."""

from contextlib import suppress
from pathlib import Path

from nce_lm.base.errors import NceLmError, log
from nce_lm.config.kinds import LANGUAGE_MODEL, MIXTURE, Kind
from nce_lm.storage.exported import Exported
from nce_lm.storage.run import BEST, LAST, MANIFEST, METRICS, NEXT, REPORT, RUNS, Run


def find_model(path: Path | None, option: str = "--model") -> Run:
    """Anything that scores text."""
    return find_run(path, LANGUAGE_MODEL, option, other=MIXTURE)


def find_run(
    path: Path | None,
    kind: Kind | None = LANGUAGE_MODEL,
    option: str = "--model",
    *,
    other: Kind | None = None,
    needs_weights: bool = True,
) -> Run:
    """That run or exported model or, by default, the run under runs/ that finished last. With no
    kind, any will do, and so will the `other`.
    """
    run = Run(path) if path else _latest_finished(kind, other, option)
    if run.path.is_file():
        run = Exported(run.path)
    elif not (run.location / MANIFEST).is_file():
        problem = "has no run.json, so it is no run" if run.path.exists() else "does not exist"
        raise NceLmError(f"{run.path} {problem}. Give {option} a folder that `nce-lm train` made.")
    if run.kind not in (kind, other) and kind:
        raise NceLmError(
            f"{run.path} holds {run.kind.label}, not {kind.label}. "
            f"Give {option} a folder that `{kind.command}` made."
        )
    if needs_weights and not run.has(BEST, LAST, REPORT):
        raise NceLmError(f"{run.path} has no checkpoint yet. Wait for one, or train again.")
    if not path:
        log.info(f"Using the latest run, {run.path}")
    return run


def latest_trained() -> Path:
    """The run under runs/ that took a step last, whether it has finished or not."""
    if not (begun := [*RUNS.glob(f"*/{METRICS}"), *RUNS.glob(f"*/{NEXT}/{METRICS}")]):
        raise NceLmError(
            f"no run under {RUNS}/ has trained yet. Start one with `nce-lm train CORPUS`, or name "
            "a run folder."
        )
    path = max(begun, key=lambda metrics: metrics.stat().st_mtime_ns).parent
    log.info(f"Using the latest run, {path}")
    return path


def _latest_finished(kind: Kind | None, other: Kind | None, option: str) -> Run:
    runs = [Run(manifest.parent) for manifest in sorted(RUNS.glob(f"*/{MANIFEST}"))]
    runs = [run for run in runs if not kind or _may_hold(run, kind, other)]
    if finished := [run for run in runs if run.has(REPORT)]:
        return max(finished, key=lambda run: (run.location / REPORT).stat().st_mtime_ns)
    unfinished = [run.path for run in runs if run.has(BEST)]
    command = (kind or LANGUAGE_MODEL).command
    raise NceLmError(
        f"there is no finished run under {RUNS}/. Make one with `{command} CORPUS`, or give "
        f"{option} one" + (f", such as the unfinished {unfinished[-1]}." if unfinished else ".")
    )


def _may_hold(run: Run, *kinds: Kind | None) -> bool:
    """A damaged run may: it is reported, rather than passed over for an older one."""
    with suppress(NceLmError):
        return run.kind in kinds
    return True
