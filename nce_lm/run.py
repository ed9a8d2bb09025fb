"""The run folder: what training leaves, and all that using a model needs."""

import json
import math
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from nce_lm import __version__
from nce_lm.checkpoint import Arrays, Tensors, read_tensors, write_tensors
from nce_lm.config.kinds import KINDS, LANGUAGE_MODEL, Kind
from nce_lm.config.loading import read_settings
from nce_lm.config.schema import Config, updated
from nce_lm.errors import ConfigError, NceLmError, log
from nce_lm.system import atomic, checksum, write_json, write_text
from nce_lm.text.clean import CleanText
from nce_lm.text.tokenizers import Tokenizer, make_tokenizer, needs_definition
from nce_lm.text.vocabulary import Vocabulary
from nce_lm.upgrade import FORMAT_VERSION, Stored, refuse_newer_format, upgrade

RUNS = Path("runs")

MANIFEST = "run.json"
CONFIG = "config.yaml"
VOCABULARY = "vocabulary.tsv"
TOKENIZER = "tokenizer.json"
COUNTS = "ngrams.safetensors"
BEST = "best.safetensors"
LAST = "last.safetensors"
STATE = "training-state-{}.safetensors"  # what training needs to go on from that step's weights
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents.nce-lm.{}"
REPORT = "report.json"  # there once training has finished
SPLITS = {"valid": "the held-out text", "test": "the test text"}

Row = dict[str, float]


class Run:
    """Reads each file when it is first needed, checked and upgraded."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def kind(self) -> Kind:
        with self.reading(MANIFEST):
            return KINDS[self._manifest_as_written["kind"]]

    @property
    def manifest(self) -> dict[str, Any]:
        return self._stored.manifest

    @cached_property
    def report(self) -> dict[str, Any]:
        """Read apart, since a model can be used even if this is damaged."""
        stored = self._stored
        with self.reading(REPORT):
            report = json.loads((self.path / REPORT).read_bytes()) if self.has(REPORT) else {}
            return self._upgraded(stored._replace(report={**report})).report

    @cached_property
    def config(self) -> Config:
        return updated(self.kind.defaults, self._stored.settings)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        text = self.config.text
        return make_tokenizer(text, self._read(TOKENIZER) if needs_definition(text) else None)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        with self.reading(MANIFEST):
            folded = int(self.manifest["folded"])
        vocabulary = Vocabulary.from_table(self._read(VOCABULARY), self.tokenizer.unk, folded)
        if vocabulary.unk not in vocabulary.words:
            raise NceLmError(f"{self.path / CONFIG} has been changed: put text.unk back as it was.")
        return vocabulary

    def splits(self) -> list[str]:
        """The held-out texts that it has copies of."""
        with self.reading(MANIFEST):
            return [split for split in SPLITS if split in self.manifest["documents"]]

    @contextmanager
    def open_text(self, split: str) -> Iterator[CleanText]:
        path = self._checked(f"{split}.txt")
        with self.reading(MANIFEST):
            lengths = self.manifest["documents"][split]
        with CleanText.load(path, lengths) as text:
            yield text

    def tensors(self, name: str) -> Tensors:
        with self.reading(name):
            return read_tensors(self.path / name, mapped=name == COUNTS)

    def metrics(self) -> list[Row]:
        """But for any row that is torn."""
        rows = []
        with self.reading(METRICS):
            lines = (self.path / METRICS).read_bytes().splitlines() if self.has(METRICS) else []
        for line in lines:
            with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
                row = json.loads(line)
                is_whole = {"step", "tokens", "seconds", "loss"} <= row.keys()
                if is_whole and all(map(math.isfinite, row.values())):
                    rows.append(row)
        return rows

    def describe(self) -> dict[str, Any]:
        """The report, and what holds even for a run that has none yet."""
        with self.reading(MANIFEST):
            facts = {
                x: self.manifest[x] for x in ("format_version", "kind", "sources", "corpus_tokens")
            }
        return (
            self.report
            | facts
            | {
                "run": str(self.path),
                "finished": bool(self.report),
                "vocabulary_size": len(self.vocabulary),
                "config": self.kind.sections(self.config),
            }
        )

    def has(self, *names: str) -> bool:
        """Any of them."""
        return any((self.path / name).exists() for name in names)

    def files(self) -> list[Path]:
        """Those of the run that is here, if there is one."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["format_version"]:
                return self.outputs() + [self.path / Path(x).name for x in manifest["checksums"]]
        return []

    def outputs(self) -> list[Path]:
        """With the report first, so that a half-cleared run never looks finished."""
        names = REPORT, LAST, BEST, STATE, COUNTS, METRICS, EVENTS, CONFIG, MANIFEST
        return [path for name in names for path in self.numbered(name)]

    def numbered(self, name: str) -> list[Path]:
        """The files that are here, with anything in place of the name's {}."""
        return sorted(self.path.glob(name.format("*")))

    def begin(
        self, manifest: dict[str, Any], files: Mapping[str, str], texts: Mapping[str, CleanText]
    ) -> None:
        """Removes an earlier run's files, and writes those that will never change."""
        names = [*(name for name in files if name != CONFIG), *(f"{x}.txt" for x in texts)]
        manifest = {"format_version": FORMAT_VERSION, "written_by": __version__, **manifest}
        with self.writing("the run"):
            for file in self.files():
                if file.name != MANIFEST:
                    file.unlink(missing_ok=True)
            # Claim the names first, so that --overwrite can clear up after a crash.
            write_json(self.path / MANIFEST, manifest | {"checksums": dict.fromkeys(names)})
            for name, content in files.items():
                write_text(self.path / name, content)
            manifest["documents"] = {
                split: text.save(self.path / f"{split}.txt") for split, text in texts.items()
            }
            manifest["checksums"] = {name: checksum(self.path / name) for name in names}
            write_json(self.path / MANIFEST, manifest)

    def save_counts(self, counts: Arrays) -> None:
        with self.writing("the n-gram counts"), atomic(self.path / COUNTS) as draft:
            self._write_tensors(draft, Tensors(counts, {}))

    def save_checkpoint(self, weights: Tensors, state: Tensors, is_best: bool) -> None:
        """A kill at any moment leaves a whole one: the state goes first, under its step's number,
        and the weights name that step.
        """
        kept = self.path / STATE.format(weights.facts["step"])
        with self.writing("a checkpoint"):
            with atomic(kept) as draft:
                self._write_tensors(draft, state)
            try:
                with atomic(self.path / LAST) as draft:
                    self._write_tensors(draft, weights)
                    if is_best:
                        with atomic(self.path / BEST) as link:
                            _link_or_copy(draft, link)
            except OSError:
                if self.has(LAST) or not self.has(BEST):
                    kept.unlink()
                raise
            for path in set(self.numbered(STATE)) - {kept}:
                path.unlink()

    def save_report(self, report: dict[str, Any]) -> None:
        """The run then counts as finished, and needs its training state no more."""
        with self.writing("the report"):
            write_json(self.path / REPORT, report)
            for path in self.numbered(STATE):
                path.unlink()

    def append_metrics(self, row: Row) -> None:
        with self.writing("the metrics"), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(row) + "\n")

    def rewind_metrics(self, step: int) -> float:
        """Drops the rows after that step. Returns the latest time among all."""
        rows = self.metrics()
        with self.writing("the metrics"):
            kept = (json.dumps(row) + "\n" for row in rows if row["step"] <= step)
            write_text(self.path / METRICS, "".join(kept))
        return max((row["seconds"] for row in rows), default=0.0)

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
    def reading(self, name: str) -> Iterator[None]:
        """Blames any failure on that file."""
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError, ConfigError) as error:
            raise NceLmError(
                f"{self.path / name} is {'damaged' if self.has(name) else 'missing'} "
                f"({getattr(error, 'strerror', None) or error}). "
                "Copy the whole run folder again, or train anew."
            ) from None

    @cached_property
    def _manifest_as_written(self) -> dict[str, Any]:
        with self.reading(MANIFEST):
            manifest: dict[str, Any] = json.loads((self.path / MANIFEST).read_bytes())
            refuse_newer_format(manifest["format_version"], self.path)
        return manifest

    @cached_property
    def _stored(self) -> Stored:
        with self.reading(CONFIG):
            settings = read_settings(self.path / CONFIG)
        with self.reading(MANIFEST):
            return self._upgraded(Stored(self._manifest_as_written, settings, {}))

    def _upgraded(self, stored: Stored) -> Stored:
        return upgrade(stored, partial(self._read, VOCABULARY))

    def _read(self, name: str) -> str:
        return self._checked(name).read_bytes().decode()

    def _checked(self, name: str) -> Path:
        with self.reading(MANIFEST):
            expected = self._manifest_as_written["checksums"][name]
        with self.reading(name):
            if checksum(self.path / name) != expected:
                raise ValueError("it has changed since training")
        return self.path / name

    def _write_tensors(self, path: Path, tensors: Tensors) -> None:
        write_tensors(path, tensors, stat.S_IMODE((self.path / MANIFEST).stat().st_mode))


def find_run(
    path: Path | None,
    kind: Kind | None = LANGUAGE_MODEL,
    option: str = "--model",
    *,
    needs_weights: bool = True,
) -> Run:
    """That run or, by default, the one under runs/ that finished last. None takes any kind."""
    run = Run(path) if path else _latest_finished(kind, option)
    if not (run.path / MANIFEST).is_file():
        problem = "has no run.json" if run.path.exists() else "does not exist"
        raise NceLmError(
            f"{run.path} is not a run folder: it {problem}. "
            f"Give {option} a folder that `nce-lm train` made."
        )
    if run.kind is not kind and kind:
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
    if not (begun := sorted(RUNS.glob(f"*/{METRICS}"))):
        raise NceLmError(
            f"no run under {RUNS}/ has trained yet. Start one with `nce-lm train CORPUS`, or name "
            "a run folder."
        )
    path = max(begun, key=lambda metrics: metrics.stat().st_mtime_ns).parent
    log.info(f"Using the latest run, {path}")
    return path


def _latest_finished(kind: Kind | None, option: str) -> Run:
    runs = [Run(manifest.parent) for manifest in sorted(RUNS.glob(f"*/{MANIFEST}"))]
    runs = [run for run in runs if not kind or _may_hold(run, kind)]
    if finished := [run for run in runs if run.has(REPORT)]:
        return max(finished, key=lambda run: (run.path / REPORT).stat().st_mtime_ns)
    unfinished = [run.path for run in runs if run.has(BEST)]
    command = (kind or LANGUAGE_MODEL).command
    raise NceLmError(
        f"there is no finished run under {RUNS}/. Make one with `{command} CORPUS`, or give "
        f"{option} one" + (f", such as the unfinished {unfinished[-1]}." if unfinished else ".")
    )


def _may_hold(run: Run, kind: Kind) -> bool:
    """A damaged run may: it is reported, rather than passed over for an older one."""
    with suppress(NceLmError):
        return run.kind is kind
    return True


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
