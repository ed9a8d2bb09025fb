"""`--out DIR`: writes a file for each shard, so that repeating a killed command finishes it.

An output file appears whole or not at all, and only after its receipt (receipts.py). A shard whose
receipt still holds is passed over. Small shards are committed in groups (commits.py).

Several processes may work on one folder at once. Each shard has a lock, so they divide the shards
between them.
"""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from nce_lm.base.compression import COMPRESSED_SUFFIXES, open_compressed
from nce_lm.base.errors import log, write_error
from nce_lm.base.progress import ProgressCallback, ProgressDisplay, progress_task, showing_progress
from nce_lm.base.properties import cached_property
from nce_lm.base.strings import format_count, format_json
from nce_lm.io.atomic import remove_abandoned_drafts
from nce_lm.io.file_identity import file_stamp
from nce_lm.io.files import make_rereadable, total_size
from nce_lm.io.outputs import list_run_files
from nce_lm.io.permissions import InputOrigin, make_folder
from nce_lm.pipelines.output.commits import CommitGroup
from nce_lm.pipelines.output.destinations import (
    ComputeValues,
    Destination,
    WriteShard,
    write_values,
)
from nce_lm.pipelines.output.migrations import FORMAT_VERSION
from nce_lm.pipelines.output.overwriting import (
    refuse_colliding_outputs,
    refuse_foreign_outputs,
    refuse_to_replace_inputs,
    remove_old_outputs,
)
from nce_lm.pipelines.output.receipts import (
    STATE_FOLDER,
    Provenance,
    Receipt,
    WrittenFile,
)
from nce_lm.pipelines.output.shard import Shard
from nce_lm.pipelines.output.writers import Write
from nce_lm.pipelines.pipeline import BasePipeline

Result = TypeVar("Result")


class _Outcome(NamedTuple):
    """The result of writing one shard."""

    counts: list[int]  # As its receipt has them.
    was_finished_before: bool


@dataclass(frozen=True)
class FolderDestination(Destination):
    """A folder for each output, which gets a file for each of the pipeline's sources.

    Creating it makes the folders, or raises an error if writing there would destroy anything.
    """

    pipeline: BasePipeline
    names: Sequence[Path]  # For each source, its output's path inside each of the folders.
    out: Path  # The folder of `--out`, which holds the state folder.
    folders: Sequence[Path | None]  # There is one for each output, or None if that is not wanted.
    value_options: Mapping[str, object]  # By flag, the options that records' values depend on.
    output_options: Mapping[str, object]  # Any further options that the output depends on.
    overwrite: bool

    def __post_init__(self) -> None:
        model_files = list(self._model_files)
        for folder in self._wanted_folders:
            model_files += list_run_files(folder)  # The user may have named a run folder.
        refuse_to_replace_inputs(self._shards, self.pipeline.sources, model_files)
        refuse_colliding_outputs(self._shards)
        if not self.overwrite:
            for shard in self._shards:
                refuse_foreign_outputs(shard)
        try:
            made_from = self.pipeline.made_from
            for folder in (self.out, self.out / STATE_FOLDER, *self._wanted_folders):
                make_folder(folder, made_from)
        except OSError as error:
            raise write_error(self.out, error) from None

    def save_values(self, compute_values: ComputeValues) -> list[Path]:
        return self._for_each_shard("Scoring", partial(self._save_shard_values, compute_values))

    def write(self, write_shard: WriteShard, cuts: Sequence[object] = ()) -> list[list[int]]:
        is_ranked = bool(cuts)
        label = "Writing" if is_ranked else "Scoring"
        outcomes = self._for_each_shard(label, partial(self._finish_shard, write_shard, cuts))

        num_shards = len(outcomes)
        num_old = sum(outcome.was_finished_before for outcome in outcomes)
        message = (
            f"Wrote {num_shards - num_old:,} of {format_count(num_shards, 'shard')} to {self.out}"
        )
        if num_old:
            message += f"; {num_old:,} had been finished before"
        log.info(message)
        if is_ranked:
            self._warn_of_other_shards()
        return [outcome.counts for outcome in outcomes]

    def _for_each_shard(
        self, label: str, work: Callable[[Shard, CommitGroup], Result]
    ) -> list[Result]:
        """Call `work` for each shard while holding its lock, and return the results in order.

        A shard that another process has locked is left until last, and then waited for.
        """
        num_shards = len(self._shards)
        results: dict[int, Result] = {}
        finished_bytes = 0
        queue = deque((shard, False) for shard in self._shards)
        group = CommitGroup()
        with ExitStack() as stack:
            # A process that was killed has left its drafts, and one may be killed meanwhile.
            self._remove_abandoned_drafts()
            stack.callback(self._remove_abandoned_drafts)
            total_bytes = total_size(self.pipeline.sources)
            update_progress = stack.enter_context(progress_task(label, total_bytes))
            stack.callback(group.commit)  # The shards that come before a bad one are kept.
            while queue:
                shard, should_wait = queue.popleft()
                if not group.has_room_for(shard):
                    group.commit()
                if not group.try_to_lock(shard, should_wait):
                    queue.append((shard, True))
                    continue
                detail = f"shard {len(results) + 1:,} of {num_shards:,}"
                display = _display_within_total(update_progress, finished_bytes, detail)
                with showing_progress(display):
                    results[shard.index] = work(shard, group)
                finished_bytes += shard.source.size or 0
        return [results[index] for index in range(num_shards)]

    def _remove_abandoned_drafts(self) -> None:
        remove_abandoned_drafts(self.out / STATE_FOLDER)
        for subfolder in {name.parent for name in self.names}:
            for folder in self._wanted_folders:
                remove_abandoned_drafts(folder / subfolder)

    def _save_shard_values(
        self, compute_values: ComputeValues, shard: Shard, group: CommitGroup
    ) -> Path:
        """Return the file of the shard's values, which are computed unless they are up to date."""
        values_path = shard.state_file(".values")
        recipe_path = shard.state_file(".scored")  # It says what the values were computed from.
        recipe = format_json([FORMAT_VERSION, self._value_settings, file_stamp(shard.input_path)])
        both_exist = values_path.exists() and recipe_path.exists()
        if both_exist and recipe_path.read_bytes() == recipe.encode():
            return values_path

        recipe_path.unlink(missing_ok=True)
        with group.drafting([values_path], [recipe_path], self._origins_of(shard)) as drafts:
            # Here `make_rereadable` serves only to raise an error if the file changes meanwhile.
            with make_rereadable(shard.source):
                write_values(compute_values(self._pipeline_for(shard)), drafts[values_path])
            drafts[recipe_path].write_bytes(recipe.encode())
        return values_path

    def _finish_shard(
        self, write_shard: WriteShard, cuts: Sequence[object], shard: Shard, group: CommitGroup
    ) -> _Outcome:
        """Write the shard's outputs and its receipt, unless they are up to date."""
        provenance = _provenance(shard, cuts)
        old_receipt = shard.read_receipt()
        if old_receipt and old_receipt.still_holds(provenance, shard.outputs):
            return _Outcome(old_receipt.counts, was_finished_before=True)
        if not self.overwrite:
            refuse_foreign_outputs(shard)

        receipt_path = shard.state_file(".json")
        with group.drafting([receipt_path], shard.outputs, self._origins_of(shard)) as drafts:
            counts = self._write_drafts(write_shard, shard, drafts)
            remove_old_outputs(shard, old_receipt, drafts, self.overwrite)
            written = [WrittenFile.from_path(drafts[output]) for output in shard.outputs]
            receipt = Receipt(provenance, shard.real_input_path, counts, written)
            drafts[receipt_path].write_bytes(receipt.to_json())
        return _Outcome(counts, was_finished_before=False)

    def _write_drafts(
        self, write_shard: WriteShard, shard: Shard, drafts: Mapping[Path, Path]
    ) -> list[int]:
        """Fill each output's draft, compressed as its name says or else as the input is."""
        compression = shard.name.suffix
        if compression.lower() not in COMPRESSED_SUFFIXES:
            compression = shard.source.compression_suffix or ""
        # `make_rereadable` raises an error if the input changes meanwhile.
        with ExitStack() as stack, make_rereadable(shard.source):
            writes: list[Write | None] = []
            for folder in self.folders:
                if folder is None:
                    writes.append(None)
                else:
                    file = open_compressed(drafts[folder / shard.name], compression)
                    writes.append(stack.enter_context(file).write)
            return write_shard(self._pipeline_for(shard), shard.index, writes)

    def _warn_of_other_shards(self) -> None:
        num_receipts = len(list((self.out / STATE_FOLDER).glob("*.json")))
        num_others = num_receipts - len(self.names)
        if num_others:
            log.warning(
                f"{self.out} also has the outputs of {format_count(num_others, 'other shard')}, "
                "from a separate ranking."
            )

    @property
    def _wanted_folders(self) -> list[Path]:
        return [folder for folder in self.folders if folder is not None]

    @cached_property
    def _value_settings(self) -> dict[str, object]:
        """All that a record's value depends on, under the names that messages use."""
        input_options = {
            f"--{key}": value for key, value in asdict(self.pipeline.input_config).items()
        }
        return {"the model": self.pipeline.model_identities, **input_options, **self.value_options}

    @cached_property
    def _model_files(self) -> list[Path]:
        return self.pipeline.model_files

    @cached_property
    def _shards(self) -> list[Shard]:
        folders = self._wanted_folders
        settings = {**self._value_settings, **self.output_options}
        sources_and_names = zip(self.pipeline.sources, self.names, strict=True)
        return [
            Shard(index, source, name, self.out, folders, settings)
            for index, (source, name) in enumerate(sources_and_names)
        ]

    def _origins_of(self, shard: Shard) -> list[InputOrigin]:
        """Return what the shard's files must be no easier to read than."""
        return [shard.source.origin, *self._model_files]

    def _pipeline_for(self, shard: Shard) -> BasePipeline:
        return replace(self.pipeline, sources=[shard.source])


def _provenance(shard: Shard, cuts: Sequence[object]) -> Provenance:
    return Provenance(
        format_version=FORMAT_VERSION,
        name=str(shard.name),
        settings=shard.settings,
        folders=[os.path.relpath(folder, shard.out) for folder in shard.folders],
        input=file_stamp(shard.input_path),
        decided=repr(cuts[shard.index : shard.index + 1]),  # The slice is empty if unranked.
    )


def _display_within_total(
    update_whole: ProgressCallback, finished_bytes: int, detail: str
) -> ProgressDisplay:
    """Return a display that shows the progress within a shard on the bar for all shards."""

    def update(bytes_read: float, _detail: str = "") -> None:
        update_whole(finished_bytes + bytes_read, detail)

    def display(*_task: object) -> AbstractContextManager[ProgressCallback]:
        return nullcontext(update)

    return display
