"""`nce-lm export`: the best model that fits into one file of a given size."""

import math
import tempfile
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nce_lm import units
from nce_lm.config.loading import dump_settings
from nce_lm.config.schema import InputConfig
from nce_lm.engine.evaluation import measure
from nce_lm.engine.fitting import estimate, fit_head, plan_head
from nce_lm.engine.scoring import Engine
from nce_lm.errors import ConfigError, cannot_write, log
from nce_lm.ngrams.assembly import build_trie
from nce_lm.ngrams.pruning import Ranking
from nce_lm.ngrams.trie import Trie
from nce_lm.progress import SILENT, Progress
from nce_lm.stored.exported import (
    BITS,
    as_one_file,
    is_exported,
    packed_files,
    packed_weights,
    unpacked_weights,
)
from nce_lm.stored.run import CONFIG, SPLITS, TOKENIZER, VOCABULARY
from nce_lm.stored.tensors import Arrays, Tensors, size_of, write_tensors
from nce_lm.system import atomic, remove_drafts
from nce_lm.text.encoding import EncodedText, encode_sample
from nce_lm.text.lines import read_for_scoring
from nce_lm.text.sources import Source, name_of
from nce_lm.workers import cached_property

_TEXT_BYTES = 400_000  # of a longer held-out text, a sample is used
# The squared error that each bit saves, as a row goes up to 8, 4 and 2 bits.
_GAINS = np.array([0.0029, 0.053, 0.44])
_VECTOR_STEP = 0.7  # each trial gives the vectors this much of the room that they had before
_SLACK = 1200  # bytes, for the figures and offsets that are known only at the end


class _Choice(NamedTuple):
    weights: Arrays  # packed
    counts: Trie | None
    head: Arrays


def export(
    engine: Engine,
    path: Path,
    max_size: int | None = None,
    valid: Sequence[Source] = (),
    reading: InputConfig = InputConfig(),  # noqa: B008
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Returns what `export --json` prints. The model is judged on `valid`, or else on the run's
    held-out text.
    """
    run = engine.run
    name = name_of(valid) if valid else SPLITS["valid"]
    with _writing(path, [*run.files(), *(x.path for x in valid if x.path)]):
        with read_for_scoring(valid, reading, 1, progress) if valid else _held_out(engine) as clean:
            text = encode_sample(clean, _TEXT_BYTES / clean.size, run.tokenizer, run.vocabulary)
        packer = _Packer(engine, text, path.parent, progress)
        choice = packer.with_new_head(packer.best_within(max_size or math.inf))
        before = run.report.get("valid") if not valid and text.byte_count == clean.size else None
        before = before or asdict(measure(engine, text, name, progress)[0])
        after, calibration = measure(
            packer.engine_of(choice), text, name, progress, calibrates=True
        )
        engine.refuse_non_finite(after.perplexity)
        assert calibration
        facts = {"ngrams": choice.counts.ngrams if choice.counts else 0}
        facts |= {"ngrams_before": packer.counts.ngrams if packer.counts else 0}
        figures = {"valid": asdict(after), "test": None, "calibration": asdict(calibration)}
        with atomic(path) as draft:
            write_tensors(draft, packer.file_of(choice, figures))
    facts |= {"bytes": path.stat().st_size}
    return {"path": str(path), **facts, "before": before, "after": figures["valid"]}


class _Packer:
    """Shares a file's bytes out between the vectors and the counts."""

    def __init__(self, engine: Engine, text: EncodedText, folder: Path, progress: Progress) -> None:
        self._engine, self._text, self._folder, self._progress = engine, text, folder, progress
        run, (model, vocabulary, weights, *_) = engine.run, engine.parts
        self._weights = unpacked_weights(weights, vocabulary.unigram())
        self._head_plan = plan_head(
            model.dim or 0, run.report.get("tokens_trained") or len(text.ids)
        )
        shape = min(self._head_plan.words, len(vocabulary)), model.dim or 0
        # It stands in for the head until the rest is chosen.
        self._blank = {"vectors": np.zeros(shape, "f"), "offsets": np.zeros(shape[0], "f")}
        files = {CONFIG: dump_settings(run.config), VOCABULARY: run.vocabulary.table.decode()}
        if run.tokenizer.definition:
            files[TOKENIZER] = run.tokenizer.definition
        self._files = packed_files(files)
        self._bytes_per_ngram = 4.0  # as it was at the latest pruning

    @cached_property
    def counts(self) -> Trie | None:
        counts = self._engine.parts.counts
        if counts is None or isinstance(counts, Trie):
            return counts
        with self._progress.task("Converting the counts", None):
            shape = counts.floors, counts.size, counts.end_id
            return build_trie(counts.listed(), *shape, self._folder)

    def best_within(self, size: float) -> _Choice:
        whole = _Choice(self._vectors(math.inf), self.counts, self._blank)
        if self._size(whole) <= size:
            return whole
        least = whole._replace(weights=self._vectors(0), counts=self._pruned(0))
        if (room := size - self._size(least)) < 0:
            smallest = units.size_at_least(self._size(least))
            raise ConfigError(
                f"the smallest file that holds this model's words and network takes {smallest}, "
                f"and would be a poor model. Raise --max-size to at least {smallest}, or train "
                "with a lower --max-vocab or --dim."
            )
        with self._progress.task("Trying sizes", None):
            vectors, counts = self._best_split(room)
            weights = self._vectors(vectors)
            while (
                excess := self._size(choice := _Choice(weights, counts, self._blank)) - size
            ) > 0:
                if counts and counts.ngrams:
                    counts = self._pruned(self._bytes_of(counts) - 1.02 * excess - 200)
                else:
                    weights = self._vectors(vectors := vectors - excess)
        if not counts:
            return choice
        with self._progress.task("Fitting the gate", None):
            reference = self.engine_of(choice).reference
            estimate(reference, self._engine.run.config, self._text)
        fitted = {
            x: y.cpu().numpy() for x, y in reference.model.state_dict().items() if "gate" in x
        }
        return choice._replace(weights=weights | fitted)

    def with_new_head(self, choice: _Choice) -> _Choice:
        """A run's own has seen far more text, and serves while every vector has 8 bits."""
        head = self._engine.parts.head
        is_whole = len(choice.weights["words.weight/8/codes"]) == len(self._importance)
        if not (head and is_whole and head["vectors"].shape == self._blank["vectors"].shape):
            with self._progress.task("Fitting ln Z", None):
                head = fit_head(self.engine_of(choice).reference, self._text.ids, self._head_plan)
        return choice._replace(head=head)

    def engine_of(self, choice: _Choice) -> Engine:
        return replace(self._engine, parts=self._engine.parts._replace(**choice._asdict()))

    def file_of(self, choice: _Choice, figures: dict[str, Any]) -> Tensors:
        # Not compressed, or the size would depend on the random id.
        records = packed_files(self._engine.run.records_with(figures), level=0)
        counts = choice.counts.arrays if choice.counts else {}
        return as_one_file(self._files | records, choice.weights, choice.head, counts)

    def _best_split(self, room: float) -> tuple[float, Trie | None]:
        """The bytes for the vectors, and counts that about fill the rest. The vectors get less and
        less, until the perplexity rises.
        """
        vectors = min(room, self._vector_bytes(0))
        if not self.counts:
            return vectors, None
        best: tuple[float, float, Trie | None] = math.inf, vectors, None
        vectors = min(vectors, _VECTOR_STEP * room)
        while True:
            choice = _Choice(self._vectors(vectors), self._pruned(room - vectors), self._blank)
            reference, config = self.engine_of(choice).reference, self._engine.run.config
            perplexity = estimate(reference, config, self._text)["valid_perplexity"]
            log.debug(f"{vectors / 1e6:.1f} MB of vectors: {perplexity:.2f}")
            if not perplexity < best[0]:
                break
            best, vectors = (perplexity, vectors, choice.counts), _VECTOR_STEP * vectors
        return best[1], self._pruned(room - best[1])

    def _size(self, choice: _Choice) -> int:
        return size_of(self.file_of(choice, {})) + _SLACK

    def _vectors(self, room: float) -> Arrays:
        """The weights, with tables that take at most that much more than they would at 0 bits."""
        prices = np.append(0, np.geomspace(1e-4, self._importance[0], 2000))
        price = prices[bisect(prices, -room - 0.5, key=lambda x: -self._vector_bytes(x), hi=2000)]
        return packed_weights(self._weights, self._tiers(price))

    def _vector_bytes(self, price: float) -> int:
        dim, tables = self._weights["words.weight"].shape[1], 2 - self._engine.parts.config.tied
        rows = np.diff(self._tiers(price), prepend=0)
        return tables * sum(
            int(n) * (-(-dim * x // 8) + 4) for n, x in zip(rows, BITS, strict=False)
        )

    def _tiers(self, price: float) -> list[int]:
        """A word gets the bits that save more error in the corpus than they cost."""
        tiers: list[int] = (-self._importance).searchsorted(-price / _GAINS).tolist()
        return tiers

    @cached_property
    def _importance(self) -> Any:
        """Each word's count, with ties broken."""
        counts = self._engine.run.vocabulary.counts
        return counts + np.linspace(1, 0.01, len(counts))

    def _pruned(self, room: float) -> Trie | None:
        """Counts whose n-grams take about that many bytes."""
        if not self.counts:
            return None
        counts = self._ranking.best(room / self._bytes_per_ngram, self._folder)
        if counts.ngrams > 1000:
            self._bytes_per_ngram = self._bytes_of(counts) / counts.ngrams
        return counts

    def _bytes_of(self, counts: Trie) -> int:
        return counts.byte_count - self._no_ngrams

    @cached_property
    def _no_ngrams(self) -> int:
        return self._ranking.best(0, self._folder).byte_count

    @cached_property
    def _ranking(self) -> Ranking:
        assert self.counts
        with self._progress.task("Ranking the n-grams", None):
            return Ranking(self.counts)


def _held_out(engine: Engine) -> Any:
    if "valid" not in engine.run.splits():
        raise ConfigError(
            f"{engine.run.path} has no held-out text to judge the new file by. Add --valid, or "
            "export from the run's folder."
        )
    return engine.run.open_text("valid")


@contextmanager
def _writing(path: Path, inputs: list[Path]) -> Iterator[None]:
    """Fails at once where it would fail in the end."""
    if path.is_dir():
        raise ConfigError(f"--out {path} is a folder. Name a file, such as {path / 'model.ncelm'}.")
    if path.exists() and (
        not path.is_file() or any(x.exists() and path.samefile(x) for x in inputs)
    ):
        raise ConfigError(f"--out {path} would replace something that is needed. Name a new file.")
    if path.exists() and path.stat().st_size and not (is_exported(path) or path.suffix == ".ncelm"):
        raise ConfigError(f"--out {path} would replace a file that is no model. Name a new file.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
        remove_drafts(path.parent, path.name)
        yield
    except OSError as error:
        raise cannot_write(path, error) from None
