"""Where a run's files are, and the checks on them."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nce_lm.corpus.clean_text import CleanText
from nce_lm.errors import NceLmError
from nce_lm.files import checksum, write_json, write_text

FORMAT_VERSION = 4
RESUMABLE_SINCE = 3

_EVENTS = "events.out.tfevents.nce-lm."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.config = path / "config.yaml"
        self.vocabulary = path / "vocabulary.tsv"
        self.tokenizer = path / "tokenizer.json"
        self.ngrams = path / "ngrams.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.best = path / "best.safetensors"
        self.last = path / "last.safetensors"
        self.report = path / "report.json"  # there once training has finished

    def state(self, step: int) -> Path:
        """What training needs, besides the weights, to go on from that step."""
        return self.path / f"training-state-{step:d}.safetensors"

    def states(self) -> list[Path]:
        return sorted(self.path.glob("training-state-*.safetensors"))

    def new_events(self) -> Path:
        """For TensorBoard, which reads such files in the order of their names."""
        return self.path / f"{_EVENTS}{len(self._events()):06d}"

    def splits(self) -> list[str]:
        """The held-out texts that it has copies of."""
        with self.reading(self.manifest):
            return [x for x in ("valid", "test") if x in self.read_manifest()["documents"]]

    def files(self) -> list[Path]:
        """Those of the run that is here, if there is one."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            manifest = json.loads(self.manifest.read_bytes())
            if manifest["format_version"]:
                return self._outputs() + [self.path / Path(n).name for n in manifest["checksums"]]
        return []

    def has_progress(self) -> bool:
        return self.best.exists() or self.last.exists() or self.report.exists()

    def check_usable(self, overwrite: bool) -> None:
        """Refuses a folder where writing would lose something."""
        earlier = self.files()
        if earlier and not overwrite:
            raise NceLmError(
                f"{self.path} already holds a run. Choose another --out, or add --resume to "
                "continue it or --overwrite to replace it."
            )
        inputs = [self.vocabulary, self.tokenizer, self._text("valid"), self._text("test")]
        for file in (*self._outputs(), *inputs):
            if file.exists() and file not in earlier:
                raise NceLmError(
                    f"{file} is not a run's file, and a run could replace it. "
                    "Move it, or choose another --out."
                )

    def begin(
        self, facts: dict[str, Any], files: Mapping[Path, str], texts: Mapping[str, CleanText]
    ) -> None:
        """Removes an earlier run's files, and writes those that will never change."""
        for file in self.files():
            if file != self.manifest:
                file.unlink(missing_ok=True)
        names = [file.name for file in (*files, *map(self._text, texts))]
        manifest = {"format_version": FORMAT_VERSION, **facts}
        # Claim the names first, so that --overwrite can clear up after a crash.
        write_json(self.manifest, manifest | {"checksums": dict.fromkeys(names)})
        for file, content in files.items():
            write_text(file, content)
        manifest["documents"] = {
            split: text.save(self._text(split)) for split, text in texts.items()
        }
        manifest["checksums"] = {name: checksum(self.path / name) for name in names}
        write_json(self.manifest, manifest)

    def read_checked(self, file: Path) -> str:
        self._check(file)
        return file.read_bytes().decode()

    @contextmanager
    def open_text(self, split: str) -> Iterator[CleanText]:
        """The copy of the "valid" or the "test" text."""
        self._check(self._text(split))
        with self.reading(self.manifest):
            lengths = self.read_manifest()["documents"][split]
        with CleanText.load(self._text(split), lengths) as text:
            yield text

    def read_manifest(self, option: str = "--model") -> dict[str, Any]:
        if not self.manifest.is_file():
            problem = "has no run.json" if self.path.exists() else "does not exist"
            raise NceLmError(
                f"{self.path} is not a run folder: it {problem}. "
                f"Give {option} a folder that `nce-lm train` made."
            )
        with self.reading(self.manifest):
            manifest: dict[str, Any] = json.loads(self.manifest.read_bytes())
            refuse_newer_format(manifest["format_version"], self.path)
        return manifest

    def read_report(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        with self.reading(self.report):
            report = json.loads(self.report.read_bytes()) if self.report.exists() else {}
            return {**report}

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NceLmError(
                f"cannot save {what} in {self.path} ({error.strerror or error}). Any earlier "
                "checkpoint is whole. Make room there, and continue with --resume."
            ) from None

    @contextmanager
    def reading(self, file: Path) -> Iterator[None]:
        """Blames any failure on that file."""
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError) as error:
            state = "damaged" if file.exists() else "missing"
            raise NceLmError(
                f"{file} is {state} ({getattr(error, 'strerror', None) or error}). "
                "Copy the whole run folder again, or train anew."
            ) from None

    def _events(self) -> list[Path]:
        return sorted(self.path.glob(f"{_EVENTS}*"))

    def _text(self, split: str) -> Path:
        return self.path / f"{split}.txt"

    def _check(self, file: Path) -> None:
        with self.reading(self.manifest):
            expected = self.read_manifest()["checksums"][file.name]
        with self.reading(file):
            if checksum(file) != expected:
                raise ValueError("it has changed since training")

    def _outputs(self) -> list[Path]:
        """With the report first, so that a half-cleared run never looks finished."""
        weights = self.last, self.best, *self.states()
        logs = self.metrics, *self._events()
        return [self.report, *weights, self.ngrams, *logs, self.config, self.manifest]


def refuse_newer_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise NceLmError(
            f"{path} is in format version {version}, and this nce-lm reads up to version "
            f"{FORMAT_VERSION}. Upgrade nce-lm."
        )


def check_writable(path: Path) -> None:
    try:
        existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise NceLmError(
            f"cannot write to the output folder {path}: {error.strerror}. Choose another --out."
        ) from None
