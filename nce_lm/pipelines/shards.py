"""Where a pipeline's output goes: to streams, or to a folder with a file for each input.

In a folder, a file appears whole or not at all, and only after a receipt for it. So a file with a
receipt that still holds is finished, and a file with none is somebody else's.
"""

import json
import os
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import filelock

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import ConfigError, NceLmError, cannot_write, log
from nce_lm.base.progress import Display, Update, showing, task
from nce_lm.base.system import COMPRESSED, as_json, checksum, checksum_of, compressing
from nce_lm.io.atomic import atomic, drafts_in, remove_drafts, write_json, write_text
from nce_lm.io.file_identity import file_stamp, identity, is_start_of
from nce_lm.io.files import Source, find_sources, rereadable, total_size
from nce_lm.io.outputs import files_of_run
from nce_lm.io.permissions import Input, make_folder
from nce_lm.pipelines.pipeline import Reader, Write
from nce_lm.pipelines.writers import refuse_unlike_sources

Result = TypeVar("Result")
Measure = Callable[[Any], Iterable[Doubles]]
# Writes the shard of that number, and returns how many records each output got.
Work = Callable[[Any, int, Sequence[Write | None]], list[int]]

STATE = ".nce-lm"
_FORMAT_VERSION = 2  # an earlier one's outputs are ours too, but are made again
_FILES = *COMPRESSED, ".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet"
_WAY_OUT = "Choose another --out, or add --overwrite."
_KEPT = "json", "values", "scored"  # for each shard: its receipt, its values, and theirs


class Destination(ABC):
    pipeline: Reader

    @abstractmethod
    def values(self, measure: Measure) -> list[Path]:
        """A file of float64 for each shard. The shards can be read again afterwards."""

    @abstractmethod
    def write(self, work: Work, decided: Sequence[object] = ()) -> list[list[int]]:
        """`decided` is, for each shard, whatever the other shards have to do with its output."""


@dataclass
class Streams(Destination):
    """All the sources are one shard."""

    pipeline: Reader
    writes: Sequence[Write | None]
    stack: ExitStack

    def values(self, measure: Measure) -> list[Path]:
        sources = [self.stack.enter_context(rereadable(x)) for x in self.pipeline.sources]
        self.pipeline = replace(self.pipeline, sources=sources)
        if self.writes and len(sources) > 1:  # now, and not when all has been scored
            refuse_unlike_sources(sources, self.pipeline.input)
        path = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), "values")
        _save(measure(self.pipeline), path)
        return [path]

    def write(self, work: Work, decided: Sequence[object] = ()) -> list[list[int]]:
        return [work(self.pipeline, 0, self.writes)]


def find_shards(paths: Sequence[str], outputs: Iterable[Path]) -> dict[Path, Source]:
    """By their outputs' names: a file's own, or its path inside the folder that was given. Where
    two would have one name, all have their paths from the folder that they share.
    """
    found, outputs = [], [folder.resolve() for folder in outputs]
    for path in paths or ["-"]:
        root = Path(path).resolve()
        inner = [folder for folder in outputs if root in folder.parents]
        for source in find_sources([path]):
            if not (source.path and source.is_file):
                raise ConfigError(
                    f"--out writes a file for each input file, and {source.name} is no file. "
                    "Save it to one, or leave out --out."
                )
            name = source.path.relative_to(path) if root.is_dir() else Path(source.path.name)
            if not any(folder in (root / name).parents for folder in inner):
                found.append((name, source, Path(os.path.abspath(source.path))))  # noqa: PTH100
            elif not (outputs[0] / STATE).is_dir():
                raise ConfigError(
                    f"{source.name} is an input, and in a folder for outputs. Name another."
                )
    for folder in outputs:
        if folder.name == "-" or (
            len(found) == 1 and folder.suffix in _FILES and not folder.is_dir()
        ):
            raise ConfigError(
                f"--out and its --rejected name folders, and {folder.name} looks like a file. "
                "For one file, leave out --out and use >. For a folder of that name, make it first."
            )
    if not found:
        raise NceLmError(f"{paths[0]} has no files to read, other than earlier outputs.")
    if len({name for name, _, _ in found}) == len({path for _, _, path in found}):
        return {name: source for name, source, _ in found}
    shared = os.path.commonpath([path.parent for _, _, path in found])
    return {path.relative_to(shared): source for _, source, path in found}


@dataclass(frozen=True)
class Folders(Destination):
    """Several processes may work on one folder. They share out the shards that both were given."""

    pipeline: Reader
    names: Sequence[Path]  # of the outputs of the pipeline's sources
    out: Path
    folders: Sequence[Path | None]  # for each output
    scoring: Mapping[str, object]  # the options that the scores depend on
    choices: Mapping[str, object]  # and any others that the output does
    overwrite: bool

    def __post_init__(self) -> None:
        inputs = {identity(x.path): x.name for x in self.pipeline.sources if x.path}
        runs = [x for folder in self.folders if folder for x in files_of_run(folder)]
        inputs |= {identity(x): str(x) for x in [*self.pipeline.model_files, *runs] if x.is_file()}
        targets = [path for name in self.names for path in self._targets(name)]
        earlier = [x for name in self.names for x in self._earlier_targets(self._receipt(name))]
        for target in targets + earlier:
            if source := inputs.get(identity(target)):
                raise ConfigError(
                    f"{source} would be replaced by its output. Choose another --out."
                )
        if len({path.resolve() for path in targets}) < len(targets):
            raise ConfigError(
                "--out and --rejected would write to the same files. Name two folders."
            )
        for name, shard in zip(self.names, self.pipeline.sources, strict=True):
            self._refuse_loss(name, shard)
        try:
            for folder in filter(None, [self.out, self.out / STATE, *self.folders]):
                make_folder(folder, self.pipeline.made_from)
        except OSError as error:
            raise cannot_write(self.out, error) from None

    def values(self, measure: Measure) -> list[Path]:
        def scored(pipeline: Reader, number: int) -> Path:
            path, receipt = (self._own(self.names[number], x) for x in ("values", "scored"))
            facts = as_json([_FORMAT_VERSION, self._scoring, _state_of(pipeline.sources[0])])
            if not (path.exists() and receipt.exists() and receipt.read_bytes() == facts.encode()):
                receipt.unlink(missing_ok=True)
                with _writing(path, pipeline.made_from) as draft, rereadable(pipeline.sources[0]):
                    _save(measure(pipeline), draft)
                write_text(receipt, facts, pipeline.made_from)
            return path

        return self._each("Scoring", scored)

    def write(self, work: Work, decided: Sequence[object] = ()) -> list[list[int]]:
        done = 0

        def written(pipeline: Reader, number: int) -> list[int]:
            nonlocal done
            name, source = self.names[number], pipeline.sources[0]
            facts = {"format_version": _FORMAT_VERSION, "name": str(name), **self._settings}
            facts |= {"input": _state_of(source), "decided": repr(decided[number : number + 1])}
            earlier, targets = self._receipt(name), self._targets(name)
            if facts.items() <= earlier.items() and all(
                _is_as_written(x, earlier) for x in targets
            ):
                done += 1
                return list(earlier["counts"])
            self._refuse_loss(name, source)
            made_from = pipeline.made_from
            with ExitStack() as stack:
                drafts = [
                    x and stack.enter_context(_writing(x / name, made_from)) for x in self.folders
                ]
                with ExitStack() as files, rereadable(source):
                    ending = name.suffix if name.suffix.lower() in COMPRESSED else source.packing
                    writes = [
                        files.enter_context(compressing(x, ending or "")) if x else None
                        for x in drafts
                    ]
                    counts = work(pipeline, number, [x.write if x else None for x in writes])
                new = dict(zip(targets, filter(None, drafts), strict=True))
                self._clear(new, earlier)
                written = [[*file_stamp(x), checksum(x)] for x in new.values()]
                facts |= {"source": _path_of(source), "counts": counts, "written": written}
                write_json(self._own(name, "json"), facts, made_from)
            return counts

        counts = self._each("Writing" if decided else "Scoring", written)
        finished = f"; {done:,} had been finished before" if done else ""
        log.info(f"Wrote {len(counts) - done:,} of {len(counts):,} shards to {self.out}{finished}")
        if decided and (others := len([*(self.out / STATE).glob("*.json")]) - len(counts)):
            log.warning(
                f"{self.out} also has the outputs of {others:,} other shards, ranked apart."
            )
        return counts

    def _each(self, label: str, work: Callable[[Reader, int], Result]) -> list[Result]:
        """A shard that another process has taken is left to the last, and then waited for."""
        results: dict[int, Result] = {}
        sources, done, listing = self.pipeline.sources, 0, cache(drafts_in)
        waiting = deque((number, False) for number in range(len(sources)))
        with task(label, total_size(sources)) as update:
            while waiting:
                number, waits = waiting.popleft()
                lock = filelock.FileLock(self._own(self.names[number], "lock"))
                part = _as_part(update, done, f"shard {len(results) + 1:,} of {len(sources):,}")
                try:
                    with lock.acquire(blocking=waits), showing(part):
                        name = self.names[number]
                        for path in (*self._targets(name), *(self._own(name, x) for x in _KEPT)):
                            remove_drafts(path.parent, path.name, listing)
                        own = replace(self.pipeline, sources=[sources[number]])
                        results[number] = work(own, number)
                    done += sources[number].size or 0
                except filelock.Timeout:
                    waiting.append((number, True))
        return [results[number] for number in range(len(sources))]

    @property
    def _scoring(self) -> dict[str, object]:
        reading = {f"--{key}": value for key, value in asdict(self.pipeline.input).items()}
        return {"the model": self.pipeline.identities, **reading, **self.scoring}

    @property
    def _settings(self) -> dict[str, Any]:
        folders = [os.path.relpath(folder, self.out) for folder in self.folders if folder]
        return {"settings": {**self._scoring, **self.choices}, "folders": folders}

    def _targets(self, name: Path) -> list[Path]:
        return [folder / name for folder in self.folders if folder]

    def _earlier_targets(self, receipt: Mapping[str, Any]) -> list[Path]:
        """Those inside the folder, such as buckets that there no longer are."""
        folders = [x for x in receipt.get("folders", ()) if x == "." or x.isdecimal()]
        return [self.out / folder / receipt["name"] for folder in folders]

    def _own(self, name: Path, ending: str) -> Path:
        return self.out / STATE / f"{checksum_of([os.fsencode(name)])}.{ending}"

    def _receipt(self, name: Path) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError, LookupError):
            receipt = dict(json.loads(self._own(name, "json").read_bytes()))
            if receipt["format_version"] <= _FORMAT_VERSION and receipt["name"] == str(name):
                if receipt["settings"]["--errors"] == "strict":  # so the shard had none
                    receipt["settings"]["--errors"] = self.pipeline.input.errors
                return receipt
        return {}

    def _refuse_loss(self, name: Path, source: Source) -> None:
        if self.overwrite:
            return
        existing = [folder for folder in self.folders if folder and os.path.lexists(folder / name)]
        receipt, way_out = self._receipt(name), _WAY_OUT
        for folder in existing:
            if os.path.relpath(folder, self.out) not in receipt.get("folders", ()):
                raise NceLmError(f"{folder / name} exists, and is not from this command. {way_out}")
        if written := [path for path in self._earlier_targets(receipt) if path.exists()]:
            before, now = receipt["settings"], self._settings["settings"]
            if receipt["format_version"] < _FORMAT_VERSION:  # its default was another
                before["--leave-out"] = now["--leave-out"]
            if changed := [key for key in now if now[key] != before.get(key)]:
                raise NceLmError(f"{written[0]} was made before {changed[0]} changed. {way_out}")
            if receipt["source"] != _path_of(source) and receipt["input"] != _state_of(source):
                raise NceLmError(f"{written[0]} was made from {receipt['source']}. {way_out}")

    def _clear(self, drafts: Mapping[Path, Path], receipt: Mapping[str, Any]) -> None:
        """Removes the earlier outputs. One that was cut short has nothing that its draft lacks."""
        earlier = [*filter(Path.exists, {*drafts, *self._earlier_targets(receipt)})]
        for path in earlier:
            is_spare = self.overwrite or _is_as_written(path, receipt)
            if not (is_spare or (path in drafts and is_start_of(path, drafts[path]))):
                raise NceLmError(f"{path} has changed since it was written. {_WAY_OUT}")
        for path in earlier:
            path.unlink()


def _is_as_written(path: Path, receipt: Mapping[str, Any]) -> bool:
    """A copy has another time, so then its bytes have to tell."""
    if not path.is_file():
        return False
    size, time = file_stamp(path)
    alike = [x for x in receipt.get("written", ()) if x[0] == size]
    is_same = any(x[1] == time for x in alike) or any(x[2] == checksum(path) for x in alike)
    return is_same or size in receipt.get("sizes", ())


def _as_part(update: Update, before: float, detail: str) -> Display:
    """Shows a shard's tasks as a part of the whole."""
    return lambda *_: nullcontext(lambda done, _="": update(before + done, detail))


@contextmanager
def _writing(path: Path, made_from: Sequence[Input]) -> Iterator[Path]:
    try:
        make_folder(path.parent, made_from)
        with atomic(path, made_from) as draft:
            yield draft
    except OSError as error:
        raise NceLmError(
            f"cannot write to {path}: {error.strerror}. The shards that were finished are whole. "
            "Put that right, and repeat the command."
        ) from None


def _path_of(source: Source) -> str:
    assert source.path
    return str(source.path.resolve())


def _state_of(source: Source) -> list[int]:
    assert source.path
    return file_stamp(source.path)


def _save(values: Iterable[Doubles], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(block.data for block in values)
