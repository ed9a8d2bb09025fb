"""Writes a run folder, so that a kill at any moment leaves a whole model in it.

Each file is written as a *draft*, under a temporary name, and is then renamed into place. A run
that is to replace another is written into the subfolder `NEXT`, and moved up once it has finished.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from nce_lm.base.checksums import checksum_file
from nce_lm.base.errors import NceLmError, advice_for_write_error
from nce_lm.base.names import invocation, option
from nce_lm.config.keys import get_settings, keys_starting_with
from nce_lm.config.kinds import KINDS, Kind
from nce_lm.config.loading import dump_settings
from nce_lm.config.schema import Config
from nce_lm.io.atomic import delete_folder, write_atomically, write_json, write_text
from nce_lm.io.documents import CleanText
from nce_lm.io.permissions import InputOrigin, make_folder, restrict_permissions
from nce_lm.storage.layout import (
    BEST,
    CONFIG,
    LAST,
    MANIFEST,
    METRICS,
    NEXT,
    REPORT,
    STATE,
    held_out_file,
)
from nce_lm.storage.manifest import Report, new_manifest, seal_manifest, seal_report
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.storage.tensors import Arrays, Tensors, write_tensors

# The text of a file, or a function that writes the file at the path that it is given.
FileContents = str | Callable[[Path], object]


class RunWriter:
    """Writes the files of `run`."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def begin(
        self,
        facts: dict[str, Any],
        config: Config,
        files: Mapping[str, FileContents],
        held_out: Mapping[str, CleanText],
        made_from: Sequence[InputOrigin],
    ) -> None:
        """Remove an earlier run's files, and write the files that will never change.

        `facts` go into the manifest, and must include the kind of model. `held_out` has a text
        for each split. `made_from` are the run's inputs, such as its corpus, and only users who can
        read them all will be able to read the run.
        """
        folder = self.run.location
        kind = KINDS[facts["kind"]]
        files = {CONFIG: dump_settings(config, kind), **files}
        names = [*files, *map(held_out_file, held_out)]
        manifest = new_manifest(facts | {"fixed": get_settings(config, _fixed_keys(kind))})
        with self.writing("the run"):
            make_folder(folder, made_from)
            _delete_all_but_manifest(self.run)
            # Claim the names first, so that a later run can clear them up after a crash.
            claim = manifest | {"checksums": dict.fromkeys(names)}
            write_json(folder / MANIFEST, claim, made_from)
            for name, contents in files.items():
                with self._draft(name) as draft:
                    if isinstance(contents, str):
                        draft.write_bytes(contents.encode())
                    else:
                        contents(draft)
            manifest["documents"] = {}
            for split, text in held_out.items():
                with self._draft(held_out_file(split)) as draft:
                    manifest["documents"][split] = text.save(draft)
            manifest["checksums"] = {name: checksum_file(folder / name) for name in names}
            write_json(folder / MANIFEST, seal_manifest(manifest), self._permissions_from)

    def restrict(self, made_from: Sequence[InputOrigin]) -> None:
        """Let only users who can read all of `made_from` read the run's present and later files."""
        folder = self.run.location
        restrict_permissions(folder / MANIFEST, made_from, folder)
        for file in self.run.files():
            if file.exists():
                restrict_permissions(file, self._permissions_from, folder)

    def save(self, name: str, arrays: Arrays) -> None:
        """Write a file of tensors."""
        with self.writing(name), self._draft(name) as draft:
            self._write_tensors(draft, Tensors(arrays, {}))

    def save_checkpoint(self, weights: Tensors, state: Tensors, is_best: bool) -> None:
        """Write the weights, and the rest of the state that training needs to resume from them.

        The state goes first, under its step's number, and the weights name that step. The earlier
        state is deleted last. So the weights on disk always have their state beside them. If they
        are the best so far, they become BEST just before they become LAST.
        """
        state_file = self.run.location / STATE.format(weights.facts["step"])
        with self.writing("a checkpoint"):
            with self._draft(state_file.name) as draft:
                self._write_tensors(draft, state)
            try:
                with self._draft(LAST) as last_draft:
                    self._write_tensors(last_draft, weights)
                    if is_best:
                        with self._draft(BEST) as best_draft:
                            _link_or_copy(last_draft, best_draft)
            except OSError:
                # If the very first checkpoint got as far as BEST, a resumed run starts from it.
                is_state_needed = self.run.has(BEST) and not self.run.has(LAST)
                if not is_state_needed:
                    state_file.unlink()
                raise
            for path in self.run.matching(STATE):
                if path != state_file:
                    path.unlink()

    def save_report(self, report: Report) -> Report:
        """Write the report, which marks the run as finished, and return it as it is stored."""
        folder = self.run.location
        with self.writing("the report"):
            metrics_checksum = checksum_file(folder / METRICS) if self.run.has(METRICS) else ""
            report = seal_report(report, self.run.run_id, metrics_checksum)
            write_json(folder / REPORT, report, self._permissions_from)
        self.remove_training_states()
        self.move_into_place_if_finished()
        return report

    def remove_training_states(self) -> None:
        """Remove what only an unfinished run needs. If that fails, the files only waste space."""
        for path in self.run.matching(STATE):
            with suppress(OSError):
                path.unlink()

    def move_into_place_if_finished(self) -> None:
        """If the run has finished in `NEXT`, put its files in the place of the earlier run's.

        It stays whole in `NEXT` until that is done, so this can be interrupted and repeated.
        """
        run = self.run
        if not (run.is_next and run.has(REPORT)):
            return
        folder = run.location.parent
        earlier = RunFolder(run.path)
        earlier.location = folder  # `RunFolder` has chosen NEXT, since a finished run is there.
        with self.writing("the run"):
            _delete_all_but_manifest(earlier)
            for file in reversed(run.files()):  # The report comes last.
                with write_atomically(folder / file.name, self._permissions_from) as draft:
                    _link_or_copy(file, draft)
            delete_folder(run.location)
        run.location = folder

    def remove_if_useless(self) -> None:
        """Remove a run in `NEXT` that failed before it had anything to resume from."""
        if self.run.is_next and not self.run.has_weights():
            delete_folder(self.run.location)

    def append_metrics(self, row: MetricsRow) -> None:
        """Add a row to the end of the metrics."""
        with self.writing("the metrics"), self.open_for_appending(METRICS) as file:
            file.write(json.dumps(row).encode() + b"\n")

    def rewind_metrics(self, step: int) -> float:
        """Drop the metric rows after that step, and return the latest time that any row had."""
        rows = self.run.metrics()
        kept_lines = [json.dumps(row) + "\n" for row in rows if row["step"] <= step]
        with self.writing("the metrics"):
            write_text(self.run.location / METRICS, "".join(kept_lines), self._permissions_from)
        return max((row["seconds"] for row in rows), default=0.0)

    def open_for_appending(self, name: str) -> BinaryIO:
        """Open a log of the run, creating it with the run's permissions if it is new."""
        path = self.run.location / name
        if not path.exists():
            write_text(path, "", self._permissions_from)
        return path.open("ab")

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        """Turn an OSError inside the block into a message that says what is safe and what to do."""
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise NceLmError(
                f"cannot save {what} in {self.run.path} ({cause}). {self._advice_after(error)}"
            ) from None

    def _advice_after(self, error: OSError) -> str:
        run = self.run
        if not run.path.is_dir():
            return "The folder has been deleted or moved meanwhile. Put it back, or train anew."
        if run.has(BEST):
            advice = (
                f"Its last checkpoint is whole. {advice_for_write_error(error)}, and go on with "
                f"{option('--resume')}."
            )
        else:
            advice = f"{advice_for_write_error(error)}, and repeat the {invocation()}."
        if run.is_next and not run.has(REPORT):
            return f"The model that it was to replace is unchanged. {advice}"
        return advice

    @property
    def _permissions_from(self) -> list[Path]:
        """Every file of a run is open to those who can read its manifest, and to nobody else."""
        return [self.run.location / MANIFEST]

    def _draft(self, name: str) -> AbstractContextManager[Path]:
        return write_atomically(self.run.location / name, self._permissions_from)

    def _write_tensors(self, path: Path, tensors: Tensors) -> None:
        write_tensors(path, Tensors(tensors.arrays, tensors.facts | {"run": self.run.run_id}))


def make_way_for_run(path: Path) -> bool:
    """Clear up after an interrupted replacement, and return whether a new run must go in `NEXT`.

    It must if the folder holds a model, which has to stay usable until the new run has finished.
    """
    earlier = RunFolder(path)
    RunWriter(earlier).move_into_place_if_finished()
    delete_folder(earlier.location / NEXT)
    return earlier.has_weights()


def _fixed_keys(kind: Kind) -> list[str]:
    """Return the settings that scores depend on, and that users therefore may not edit."""
    fixed = {*keys_starting_with("text.", "model.context"), *kind.shape_keys}
    return [key for key in kind.keys if key in fixed]


def _delete_all_but_manifest(run: RunFolder) -> None:
    """Delete a run's files. The manifest stays, since it lists any that a crash leaves behind."""
    for file in run.files():
        if file.name != MANIFEST:
            file.unlink(missing_ok=True)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
