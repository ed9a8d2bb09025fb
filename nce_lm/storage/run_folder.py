"""Reads a run folder: the model that training leaves, with its held-out text and its metrics."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nce_lm.base.checksums import checksum_file
from nce_lm.base.errors import NceLmError
from nce_lm.io.documents import CleanText
from nce_lm.io.snapshots import ensure_unchanged
from nce_lm.storage import layout, migrations
from nce_lm.storage.layout import BEST, MANIFEST, METRICS, NEXT, REPORT, SPLITS
from nce_lm.storage.stored_model import CHANGED, PARSING_ERRORS, StoredModel
from nce_lm.storage.tensors import Arrays, Tensors, read_tensors

# One line of metrics.jsonl.
MetricsRow = dict[str, float]

_REQUIRED_METRICS = {"step", "tokens", "seconds", "loss"}

# In the order in which they are deleted. The report goes first, so that a half-cleared run never
# looks finished, and the manifest goes last, because it lists the run's other files.
_OUTPUT_NAMES = (
    REPORT,
    layout.LOG_Z_HEAD,
    layout.VECTORS,
    layout.FEATURES,
    layout.LAST,
    BEST,
    layout.STATE,
    layout.COUNTS,
    layout.NGRAM_INDEX,
    layout.SINGLE_LINE_NGRAMS,
    METRICS,
    layout.EVENTS,
    layout.CONFIG,
    MANIFEST,
)


class RunFolder(StoredModel):
    """A run folder, which need not exist yet. `RunWriter` writes one."""

    def __init__(self, path: Path, is_next: bool = False) -> None:
        """Open the run in a folder or, with `is_next`, the run that is to replace it.

        A run that replaces another is written into the subfolder `NEXT`. From the moment that it
        has finished it is the folder's run, even if its files have yet to be moved up.
        """
        super().__init__(path)
        # Unlike Path.exists, os.path.exists does not raise an error for a folder without access.
        if is_next or os.path.exists(self.location / NEXT / REPORT):  # noqa: PTH110
            self.location /= NEXT
        self._step_of_weights_read: int | None = None  # BEST may change while training goes on.

    @property
    def is_next(self) -> bool:
        """Whether the run's files lie in `NEXT`, waiting to replace those of an earlier run."""
        return self.location.name == NEXT

    @property
    def run_name(self) -> str:
        has_no_name = self.path.name in ("", "..")
        return str(self.path.resolve() if has_no_name else self.path)

    @property
    def best_step(self) -> int | None:
        """The report's best step or, for an unfinished run, that of the weights read first."""
        if self.report:
            return super().best_step
        return self._step_of_weights_read

    def has(self, name: str) -> bool:
        return (self.location / name).exists()

    def has_weights(self) -> bool:
        """Return whether the run has saved a checkpoint or has finished."""
        return any(self.has(name) for name in (BEST, layout.LAST, REPORT))

    def read_bytes(self, name: str) -> bytes:
        return (self.location / name).read_bytes()

    def read_text(self, name: str) -> str:
        with self.using_checked(name) as path, self.reading(name):
            return path.read_bytes().decode()

    def checked_path(self, name: str) -> Path:
        """Return the path of a file, having compared it with its checksum in the manifest."""
        with self.reading(MANIFEST):
            expected = self.manifest_as_written["checksums"][name]
        path = self.location / name
        with self.reading(name):
            if not file_matches(path, expected):
                raise ValueError(CHANGED)
        return path

    @contextmanager
    def using_checked(self, name: str) -> Iterator[Path]:
        """Yield a file's `checked_path`, and raise NceLmError if it changes during the block."""
        with ensure_unchanged(self.location / name, self.path / name):
            yield self.checked_path(name)

    def tensors(self, name: str) -> Tensors:
        with self.reading(name):
            tensors = read_tensors(self.location / name)
            if tensors.facts.get("run") != self.run_id:
                raise ValueError(CHANGED)
        if name == BEST and self._step_of_weights_read is None:
            self._step_of_weights_read = tensors.facts.get("step")
        return tensors

    def best_weights(self) -> Arrays:
        return self.tensors(BEST).arrays

    def splits(self) -> list[str]:
        with self.reading(MANIFEST):
            return [split for split in SPLITS if split in self.manifest["documents"]]

    @contextmanager
    def open_text(self, split: str) -> Iterator[CleanText]:
        if split not in self.splits():
            raise NceLmError(f"{self.path} has no held-out text. Name a text.")
        name = layout.held_out_file(split)
        with self.reading(MANIFEST):
            document_lengths = self.manifest["documents"][split]
        with ExitStack() as stack:
            with self.using_checked(name) as path:
                text = stack.enter_context(CleanText.load(path, document_lengths))
                stack.enter_context(ensure_unchanged(text.file.fileno(), self.path / name))
            yield text

    def metrics(self) -> list[MetricsRow]:
        """Return the metric rows, skipping any that a crash truncated."""
        if not self.has(METRICS):
            return []
        with self.reading(METRICS):
            lines = self.read_bytes(METRICS).splitlines()
        rows = []
        for line in lines:
            with suppress(*PARSING_ERRORS):
                row = json.loads(line)
                if row.keys() >= _REQUIRED_METRICS and all(map(math.isfinite, row.values())):
                    rows.append(row)
        return rows

    def files(self) -> list[Path]:
        """Return the files of the run that is in the folder now, or none if it holds no run."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            manifest = json.loads(self.read_bytes(MANIFEST))
            if manifest["format_version"]:
                listed = [self.location / Path(name).name for name in manifest["checksums"]]
                return self.outputs() + listed
        return []

    def outputs(self) -> list[Path]:
        """Return the files here that have one of `_OUTPUT_NAMES`, even if no run made them.

        `files` differs in that it needs a manifest, and adds the files which that lists.
        """
        return [path for name in _OUTPUT_NAMES for path in self.matching(name)]

    def matching(self, name: str) -> list[Path]:
        """Return the files here that have this name, in which {} stands for anything."""
        return sorted(self.location.glob(name.format("*")))

    def damage(self, name: str, cause: object) -> NceLmError:
        if self.is_replaced():
            return self.replacement_error()
        problem = "damaged" if self.has(name) else "missing"
        return NceLmError(
            f"{self.path / name} is {problem} ({cause}). "
            "Copy the whole run folder again, or train anew."
        )


def file_matches(path: Path, expected: str | int) -> bool:
    """Return whether a file has the checksum that a manifest or a report gives for it."""
    if isinstance(expected, str):
        return checksum_file(path) == expected
    return migrations.sampled_crc_of_file(path) == expected
