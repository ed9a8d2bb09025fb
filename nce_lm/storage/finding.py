"""Opens the stored model that a user means: the one that is named, or else the latest run."""

from pathlib import Path

from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import command, option
from nce_lm.config.kinds import LANGUAGE_MODEL, MIXTURE, Kind
from nce_lm.storage.exported import ExportedFile
from nce_lm.storage.layout import BEST, LAST, MANIFEST, METRICS, NEXT, REPORT, RUNS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel


def find_language_model(path: Path | None, flag: str = "--model") -> StoredModel:
    """Open a stored model that scores text: a language model or a mixture."""
    return find_stored(path, LANGUAGE_MODEL, MIXTURE, flag=flag)


def find_stored(
    path: Path | None, *kinds: Kind, flag: str = "--model", needs_weights: bool = True
) -> StoredModel:
    """Open a run folder or an exported file or, with no path, the run that finished last.

    The model must be of one of those kinds, if any are given. `flag` is the option by which the
    user names the model, for messages.
    """
    stored = _open(path, flag) if path else _latest_finished(kinds, flag)
    kind = stored.kind
    if kinds and kind not in kinds:
        raise NceLmError(
            f"{stored.path} holds {kind.label}, not {kinds[0].label}. "
            f"Give {option(flag)} a folder that {command(kinds[0].command)} made."
        )
    if needs_weights and not any(stored.has(name) for name in (BEST, LAST, REPORT)):
        raise NceLmError(f"{stored.path} has no checkpoint yet. Wait for one, or train again.")
    if not path:
        log.info(f"Using the latest run, {stored.path}")
    return stored


def latest_trained() -> Path:
    """Return the run under runs/ that took a step last, whether it has finished or not."""
    metrics_files = [*RUNS.glob(f"*/{METRICS}"), *RUNS.glob(f"*/{NEXT}/{METRICS}")]
    if not metrics_files:
        raise NceLmError(
            f"no run under {RUNS}/ has trained yet. Start one with {command('train', 'CORPUS')}, "
            "or name a run folder."
        )
    path = max(metrics_files, key=_modification_time).parent
    log.info(f"Using the latest run, {path}")
    return path


def _open(path: Path, flag: str) -> StoredModel:
    if path.is_file():
        return ExportedFile(path)
    run = RunFolder(path)
    if not (run.location / MANIFEST).is_file():
        problem = (
            "has no run.json, so it is not a run folder" if path.exists() else "does not exist"
        )
        raise NceLmError(
            f"{path} {problem}. Give {option(flag)} a folder that {command('train')} made."
        )
    return run


def _latest_finished(kinds: tuple[Kind, ...], flag: str) -> RunFolder:
    runs = [RunFolder(manifest.parent) for manifest in sorted(RUNS.glob(f"*/{MANIFEST}"))]
    if kinds:
        runs = [run for run in runs if _may_be_one_of(run, kinds)]
    finished = [run for run in runs if run.has(REPORT)]
    if finished:
        return max(finished, key=lambda run: _modification_time(run.location / REPORT))
    unfinished = [run.path for run in runs if run.has(BEST)]
    example = f", such as the unfinished {unfinished[-1]}" if unfinished else ""
    kind = kinds[0] if kinds else LANGUAGE_MODEL
    raise NceLmError(
        f"there is no finished run under {RUNS}/. Make one with {command(kind.command, 'CORPUS')}, "
        f"or give {option(flag)} one{example}."
    )


def _may_be_one_of(run: RunFolder, kinds: tuple[Kind, ...]) -> bool:
    try:
        return run.kind in kinds
    except NceLmError:
        return True  # A damaged run is reported, rather than passed over for an older one.


def _modification_time(path: Path) -> int:
    return path.stat().st_mtime_ns
