"""The run folder: what training leaves, and all that using a model needs."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from nce_lm import __version__
from nce_lm.base.errors import ConfigError, NceLmError, log, remedy
from nce_lm.base.system import as_json, checksum, checksum_of, matches
from nce_lm.base.workers import cached_property
from nce_lm.config.kinds import CLASSIFIER, KINDS, MIXTURE, Kind
from nce_lm.config.loading import dump_settings, parse_settings
from nce_lm.config.schema import Config, keys_under, updated, value_of, values_of
from nce_lm.io.clean import CleanText
from nce_lm.io.outputs import Input, atomic, discard, make_folder, restrict, write_json, write_text
from nce_lm.io.snapshots import unchanged
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.migrations import (
    FORMAT_VERSION,
    Stored,
    refuse_newer_format,
    upgrade,
    upgrade_counts,
)
from nce_lm.storage.tensors import MISMATCH, Arrays, Tensors, read_tensors, write_tensors
from nce_lm.text.definitions import make_tokenizer, needs_definition
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import Vocabulary, case_of

RUNS = Path("runs")

MANIFEST = "run.json"
CONFIG = "config.yaml"
VOCABULARY = "vocabulary.tsv"
TOKENIZER = "tokenizer.json"
PHRASES = "phrases.json"
COUNTS = "ngrams.safetensors"
LONE = "lone-ngrams.safetensors"  # those that come more than once, but all in one line
BEST = "best.safetensors"
HEAD = "log-z.safetensors"  # for the best weights
VECTORS = "vectors.safetensors"  # word vectors as they are used
LABELS = "labels.json"  # these three are a classifier's
FEATURES = "classifier.safetensors"
EXAMPLES = "examples.jsonl"  # a few of each label, to train further with
LAST = "last.safetensors"
STATE = "training-state-{}.safetensors"  # what training needs to go on from that step's weights
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents.nce-lm.{}"
REPORT = "report.json"  # there once training has finished
NEXT = ".nce-lm-next"  # a folder, for a run that is to replace this one
SPLITS = {"valid": "the held-out text", "test": "the test text"}

FINGERPRINTS = "fingerprints"  # in a manifest: those of the training files

# The keys of a manifest that stay in the run folder. With the hash of the corpus, whoever knows the
# rest of the text could confirm a guess at a secret.
_OF_A_FOLDER = "documents", "checksums", "thins", "reports_flat_penalty", "corpus"
MISREADINGS = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError

Row = dict[str, float]


class Run:
    """Reads each file when it is first needed, checked and upgraded.

    The manifest has the checksums of the files that never change, and a random id that the others
    repeat. So a file from another run is noticed, as well as one that has changed.
    """

    def __init__(self, path: Path, is_next: bool = False) -> None:
        """A run that replaces another lies in `NEXT`. From the moment that it has finished it is
        the folder's run, even if it has yet to be moved up.
        """
        self.path = path  # as the user knows it
        self.location = path.absolute()  # a program may change its folder meanwhile
        if is_next or os.path.exists(self.location / NEXT / REPORT):  # noqa: PTH110
            self.location /= NEXT
        self._step_read: int | None = None  # of the best weights, when they were first read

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
            report = json.loads(self._bytes(REPORT)) if self.has(REPORT) else {}
            if self._id and report.get("calibration"):
                sealed = report.get("checksums", {}).get("calibration")
                _expect(sealed == _seal(report["calibration"], self._id))
            return self._upgraded(stored._replace(report={**report})).report

    @cached_property
    def config(self) -> Config:
        config = updated(self.kind.defaults, self._stored.settings)
        for key, value in self.manifest.get("fixed", {}).items():
            if value_of(config, key) != value:
                raise NceLmError(
                    f"{self.path / CONFIG} has been changed: put {key} back to {json.dumps(value)}."
                )
        return config

    @cached_property
    def tokenizer(self) -> Tokenizer:
        text = self.config.text
        name = PHRASES if text.phrases else TOKENIZER
        return make_tokenizer(text, self.read(name) if needs_definition(text) else None)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        with self.reading(MANIFEST):
            folded = int(self.manifest["folded"])
        text, unk = self.read(VOCABULARY), self.tokenizer.unk
        with self.reading(VOCABULARY):
            vocabulary = Vocabulary.parsed(text, unk, folded, self.config.text.normalise)
        with suppress(ValueError):
            vocabulary.index(vocabulary.unk)
            return vocabulary
        raise NceLmError(f"{self.path / CONFIG} has been changed: put text.unk back as it was.")

    @cached_property
    def case(self) -> str | None:
        """Its corpus's letter case, if it has only one. A subword's name does not show it."""
        seen = self.vocabulary.seen
        return case_of(seen if self.tokenizer.gives_words else self.tokenizer.tails_of(seen))

    @cached_property
    def counts(self) -> Trie | None:
        if not (order := self.config.model.ngrams):
            return None
        size, end_id = len(self.vocabulary), self.vocabulary.end_id
        with self.reading(COUNTS):
            counts = upgrade_counts(self.tensors(COUNTS).arrays, order, size, end_id)
            _expect((counts.order, counts.size) == (order, size), MISMATCH)
        return counts

    @property
    def has_head(self) -> bool:
        """Or should have."""
        return self.has(HEAD) or bool((self.report.get("calibration") or {}).get("learnt_error_sd"))

    def splits(self) -> list[str]:
        """The held-out texts that it has copies of."""
        with self.reading(MANIFEST):
            return [split for split in SPLITS if split in self.manifest["documents"]]

    @contextmanager
    def open_text(self, split: str) -> Iterator[CleanText]:
        if split not in self.splits():
            raise NceLmError(f"{self.path} has no held-out text. Name a text.")
        name = f"{split}.txt"
        with self.reading(MANIFEST):
            lengths = self.manifest["documents"][split]
        with ExitStack() as stack:
            with self.checking(name) as path:
                text = stack.enter_context(CleanText.load(path, lengths))
                stack.enter_context(unchanged(text.file.fileno(), self.path / name))
            yield text

    def tensors(self, name: str) -> Tensors:
        with self.reading(name):
            tensors = read_tensors(self.location / name)
            _expect(tensors.facts.get("run") == self._id)
        if name == BEST and self._step_read is None:
            self._step_read = tensors.facts.get("step")
        return tensors

    def packed(self, name: str) -> Tensors:
        """As they lie in the file. Only an exported model packs any."""
        return self.tensors(name)

    def verify(self) -> None:
        """Reads every file, and raises NceLmError at the first that is not as it was written."""
        for name in self.manifest["checksums"]:
            self.checked(name)
        self._verify_records()
        needed = {BEST, LAST, *([COUNTS] if self.config.model.ngrams else [])}
        needed |= {HEAD} if self.has_head else set()
        needed |= set(filter(self.has, (VECTORS, LONE)))
        needed = {MIXTURE.name: set(), CLASSIFIER.name: {FEATURES}}.get(self.kind.name, needed)
        for name in sorted(needed | {path.name for path in self.numbered(STATE)}):
            facts = self.tensors(name).facts
            if self.report and (key := {BEST: "best_step", LAST: "steps"}.get(name)):
                with self.reading(name):
                    _expect(facts["step"] == self.report[key], "it is from another step")

    def _verify_records(self) -> None:
        """Check the manifest, the report and the metrics, which the other files are held to."""
        if not self._id:
            log.warning(
                f"{self.path} is in format {self.manifest['format_version']}, whose checksums "
                "cover only its texts and a sample of its tensors. `nce-lm export` makes a file "
                "that is checked whole."
            )
            return
        with self.reading(MANIFEST):
            _expect(self._bytes(MANIFEST) == as_json(self._manifest_as_written).encode())
        if self.has(REPORT):
            with self.reading(REPORT):
                metrics = self.report["checksums"]["metrics"]
                _expect(
                    self._bytes(REPORT)
                    == as_json(_sealed_report(self.report, self._id, metrics)).encode()
                )
            with self.reading(METRICS):
                _expect(not metrics or matches(self.location / METRICS, metrics))

    def metrics(self) -> list[Row]:
        """But for any row that is torn."""
        rows = []
        with self.reading(METRICS):
            lines = (self.location / METRICS).read_bytes().splitlines() if self.has(METRICS) else []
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
                "finished": "steps" in self.report or self.kind is MIXTURE,
                "vocabulary_size": len(self.vocabulary),
                "config": self.kind.sections(self.config),
            }
        )

    def has(self, *names: str) -> bool:
        """Any of them."""
        return any((self.location / name).exists() for name in names)

    def files(self) -> list[Path]:
        """Those of the run that is here, if there is one."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            manifest = self._manifest_on_disk()
            if manifest["format_version"]:
                return self.outputs() + [
                    self.location / Path(x).name for x in manifest["checksums"]
                ]
        return []

    def outputs(self) -> list[Path]:
        """With the report first, so that a half-cleared run never looks finished."""
        names = (
            REPORT,
            HEAD,
            VECTORS,
            FEATURES,
            LAST,
            BEST,
            STATE,
            COUNTS,
            LONE,
            METRICS,
            EVENTS,
            CONFIG,
        )
        return [path for name in (*names, MANIFEST) for path in self.numbered(name)]

    def numbered(self, name: str) -> list[Path]:
        """The files that are here, with anything in place of the name's {}."""
        return sorted(self.location.glob(name.format("*")))

    def begin(
        self,
        manifest: dict[str, Any],
        config: Config,
        files: Mapping[str, str | Callable[[Path], object]],
        texts: Mapping[str, CleanText],
        made_from: Sequence[Input],
    ) -> None:
        """Removes an earlier run's files, and writes those that will never change: each from its
        text, or by its function.
        """
        kind = KINDS[manifest["kind"]]
        files = {CONFIG: dump_settings(config, kind), **files}
        names = [*files, *(f"{split}.txt" for split in texts)]
        # Those that scores depend on. The others may be edited.
        fixed = [
            x for x in kind.keys if x in (*keys_under("text.", "model.context"), *kind.shape_keys)
        ]
        manifest = _new_manifest(manifest | {"fixed": values_of(config, fixed)})
        with self.writing("the run"):
            make_folder(self.location, made_from)
            for file in self.files():
                if file.name != MANIFEST:
                    file.unlink(missing_ok=True)
            # Claim the names first, so that --overwrite can clear up after a crash.
            claim = manifest | {"checksums": dict.fromkeys(names)}
            write_json(self.location / MANIFEST, claim, made_from)
            for name, content in files.items():
                with self._atomic(name) as draft:
                    if isinstance(content, str):
                        draft.write_bytes(content.encode())
                    else:
                        content(draft)
            manifest["documents"] = {}
            for split, text in texts.items():
                with self._atomic(f"{split}.txt") as draft:
                    manifest["documents"][split] = text.save(draft)
            manifest["checksums"] = {name: checksum(self.location / name) for name in names}
            write_json(self.location / MANIFEST, _sealed_manifest(manifest), self._readers)

    def restrict(self, made_from: Sequence[Input]) -> None:
        """Shuts out whoever cannot read those, from its files and so from all that it adds."""
        restrict(self.location / MANIFEST, made_from, self.location)
        for file in filter(Path.exists, self.files()):
            restrict(file, self._readers, self.location)

    def save(self, name: str, arrays: Arrays) -> None:
        with self.writing(name), self._atomic(name) as draft:
            self._write_tensors(draft, Tensors(arrays, {}))

    def save_checkpoint(self, weights: Tensors, state: Tensors, is_best: bool) -> None:
        """A kill at any moment leaves a whole one: the state goes first, under its step's number,
        and the weights name that step.
        """
        kept = self.location / STATE.format(weights.facts["step"])
        with self.writing("a checkpoint"):
            with self._atomic(kept.name) as draft:
                self._write_tensors(draft, state)
            try:
                with self._atomic(LAST) as draft:
                    self._write_tensors(draft, weights)
                    if is_best:
                        with self._atomic(BEST) as link:
                            _link_or_copy(draft, link)
            except OSError:
                if self.has(LAST) or not self.has(BEST):
                    kept.unlink()
                raise
            for path in set(self.numbered(STATE)) - {kept}:
                path.unlink()

    def save_report(self, report: dict[str, Any]) -> dict[str, Any]:
        """Returns it as it is stored. The run then counts as finished, and needs its training
        state no more.
        """
        with self.writing("the report"):
            metrics = checksum(self.location / METRICS) if self.has(METRICS) else ""
            report = _sealed_report(report, self._id, metrics)
            write_json(self.location / REPORT, report, self._readers)
            for path in self.numbered(STATE):
                path.unlink()
        self.move_up()
        return report

    def move_up(self) -> None:
        """Puts a finished run from `NEXT` in the place of the earlier one. It stays whole where it
        is until that is done, so this can be stopped and repeated.
        """
        if self.location.name != NEXT or not self.has(REPORT):
            return
        earlier = Run(self.path)
        earlier.location = folder = self.location.parent
        with self.writing("the run"):
            for file in earlier.files():
                if file.name != MANIFEST:
                    file.unlink(missing_ok=True)
            for file in reversed(self.files()):
                with atomic(folder / file.name, self._readers) as link:
                    _link_or_copy(file, link)
            discard(self.location)
        self.location = folder

    def remove_if_useless(self) -> None:
        """If it was to replace another, and failed before it had anything to go on from."""
        if self.location.name == NEXT and not self.has(BEST, LAST, REPORT):
            discard(self.location)

    def texts(self) -> dict[str, str]:
        """The files that say how it reads."""
        files = {CONFIG: dump_settings(self.config, self.kind)}
        return files | lexicon_files(self.tokenizer, self.vocabulary)

    def records_with(
        self, figures: dict[str, Any], facts: dict[str, Any] | None = None
    ) -> dict[str, str]:
        """Return the manifest and the report of a new model that is made from this one.

        The `figures` replace those of the report, and the `facts` those of the manifest. The new
        model may be handed on, so its paths do not show where the user keeps things.
        """
        kept = {key: x for key, x in self.manifest.items() if key not in _OF_A_FOLDER}
        with self.reading(MANIFEST):
            for key in ("sources", "init_from"):
                if kept.get(key):
                    kept[key] = shareable_path(kept[key])
            if "parts" in kept:
                kept["parts"] = [x | {"source": shareable_path(x["source"])} for x in kept["parts"]]
        manifest = _sealed_manifest(_new_manifest(kept | (facts or {})))
        changes = {"format_version": FORMAT_VERSION, "run": shareable_path(self.folder_name)}
        report = _sealed_report(self.report | changes | figures, manifest["id"])
        return {MANIFEST: json.dumps(manifest), REPORT: json.dumps(report)}

    @property
    def folder_name(self) -> str:
        """Return the path of the run folder that the model comes from."""
        return str(self.path.resolve() if self.path.name in ("", "..") else self.path)

    def append_metrics(self, row: Row) -> None:
        with self.writing("the metrics"), self.appending(METRICS) as file:
            file.write(json.dumps(row).encode() + b"\n")

    def appending(self, name: str) -> BinaryIO:
        if not self.has(name):
            write_text(self.location / name, "", self._readers)
        return (self.location / name).open("ab")

    def rewind_metrics(self, step: int) -> float:
        """Drops the rows after that step. Returns the latest time among all."""
        rows = self.metrics()
        with self.writing("the metrics"):
            kept = (json.dumps(row) + "\n" for row in rows if row["step"] <= step)
            write_text(self.location / METRICS, "".join(kept), self._readers)
        return max((row["seconds"] for row in rows), default=0.0)

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = f"{remedy(error)}, and repeat the command."
            if self.has(BEST):
                advice = f"Its last checkpoint is whole. {remedy(error)}, and go on with --resume."
            if self.location.name == NEXT and not self.has(REPORT):
                advice = f"The model that it was to replace is unchanged. {advice}"
            if not self.path.is_dir():
                advice = (
                    "The folder has been deleted or moved meanwhile. Put it back, or train anew."
                )
            raise NceLmError(
                f"cannot save {what} in {self.path} ({error.strerror or error}). {advice}"
            ) from None

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Blames any failure on that file."""
        try:
            yield
        except (OSError, ConfigError, *MISREADINGS) as error:
            raise self.damage(name, getattr(error, "strerror", None) or error) from None

    def damage(self, name: str, cause: object) -> NceLmError:
        if self._is_replaced():
            return self.replacement()
        return NceLmError(
            f"{self.path / name} is {'damaged' if self.has(name) else 'missing'} ({cause}). "
            "Copy the whole run folder again, or train anew."
        )

    def replacement(self) -> NceLmError:
        return NceLmError(
            f"{self.path} has been replaced since the model was loaded. Load it again."
        )

    def refuse_if_replaced(self) -> None:
        """Raise NceLmError if the run that was opened is no longer in its folder."""
        if not self.has(MANIFEST) or self._is_replaced():
            raise self.replacement()

    def _is_replaced(self) -> bool:
        """Whether another run has begun in the folder since its manifest was read."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            read = vars(self)["_manifest_as_written"]
            return bool(self._manifest_on_disk()["id"] != read.get("id"))
        return False

    @property
    def identity(self) -> tuple[object, ...]:
        """Return values that tell its model from any other, wherever it is kept.

        An unfinished run has no report, and its model is known by the step of the weights that
        were read. So ask for this after the model has been loaded.
        """
        step = self.report.get("best_step") if self.report else self._step_read
        return self.manifest.get("id"), step, self.report.get("seconds")

    @property
    def _id(self) -> str | None:
        """Older formats have none."""
        return self._manifest_as_written.get("id")

    @cached_property
    def _manifest_as_written(self) -> dict[str, Any]:
        with self.reading(MANIFEST):
            manifest: dict[str, Any] = self._manifest_on_disk()
            refuse_newer_format(manifest["format_version"], self.path)
            if manifest["format_version"] >= 5 or "id" in manifest:
                _expect(manifest == _sealed_manifest(manifest))
        return manifest

    @cached_property
    def _stored(self) -> Stored:
        with self.reading(CONFIG):
            settings = parse_settings(self._bytes(CONFIG), self.path / CONFIG)
        with self.reading(MANIFEST):
            return self._upgraded(Stored(self._manifest_as_written, settings, {}))

    def _upgraded(self, stored: Stored) -> Stored:
        return upgrade(stored, partial(self.read, VOCABULARY))

    def _manifest_on_disk(self) -> Any:
        """As it is now, unchecked."""
        return json.loads(self._bytes(MANIFEST))

    def _bytes(self, name: str) -> bytes:
        return (self.location / name).read_bytes()

    def read(self, name: str) -> str:
        with self.checking(name) as path:
            return path.read_bytes().decode()

    @contextmanager
    def checking(self, name: str) -> Iterator[Path]:
        """Yield the path of a file that has the right checksum, and keeps it during the block."""
        with unchanged(self.location / name, self.path / name):
            yield self.checked(name)

    def checked(self, name: str) -> Path:
        with self.reading(MANIFEST):
            expected = self._manifest_as_written["checksums"][name]
        with self.reading(name):
            _expect(matches(self.location / name, expected))
        return self.location / name

    @property
    def _readers(self) -> list[Path]:
        """Each file is open to those that the manifest is open to."""
        return [self.location / MANIFEST]

    def _atomic(self, name: str) -> AbstractContextManager[Path]:
        return atomic(self.location / name, self._readers)

    def _write_tensors(self, path: Path, tensors: Tensors) -> None:
        write_tensors(path, Tensors(tensors.arrays, tensors.facts | {"run": self._id}))


def lexicon_files(tokenizer: Tokenizer, vocabulary: Vocabulary) -> dict[str, str]:
    name = PHRASES if tokenizer.config.phrases else TOKENIZER
    files = {VOCABULARY: vocabulary.table.decode(), name: tokenizer.definition}
    return {name: text for name, text in files.items() if text}


def shareable_path(path: str) -> str:
    """Return a path as it is if it leads down from the working folder, or else its last part."""
    is_local = not Path(path).is_absolute() and ".." not in Path(path).parts
    return path if is_local else Path(path).name


def _new_manifest(facts: dict[str, Any]) -> dict[str, Any]:
    new = {"format_version": FORMAT_VERSION, "written_by": __version__, "id": secrets.token_hex(8)}
    return new | facts | new


def _sealed_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    facts = {key: value for key, value in manifest.items() if key != "checksum"}
    return facts | {"checksum": _seal(facts)}


def _sealed_report(report: dict[str, Any], run_id: str | None, metrics: str = "") -> dict[str, Any]:
    """The calibration has a checksum to itself, since scores depend on nothing else here."""
    report = {key: value for key, value in report.items() if key != "checksums"}
    checksums = {"calibration": _seal(report.get("calibration"), run_id), "metrics": metrics}
    return report | {"checksums": checksums | {"report": _seal(report, metrics, run_id)}}


def _seal(*values: object) -> str:
    return checksum_of([json.dumps(values, sort_keys=True).encode()])


def _expect(holds: bool, otherwise: str = "it has changed, or belongs to another run") -> None:
    if not holds:
        raise ValueError(otherwise)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def to_write(path: Path) -> Run:
    """Where a new run for that folder goes. A model that is there stays until it has finished."""
    (earlier := Run(path)).move_up()
    discard(earlier.location / NEXT)
    return Run(path, is_next=earlier.has(BEST, LAST, REPORT))
