"""Records beside their scores, a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from nce_lm.base.errors import ConfigError
from nce_lm.base.workers import threaded_map
from nce_lm.config.schema import Config, InputConfig
from nce_lm.io.batches import Batch, Lines, Texts
from nce_lm.io.files import Source, name_of, total_size
from nce_lm.io.permissions import Input
from nce_lm.io.raw_chunks import Damage
from nce_lm.io.records import Extract, read_batches, read_records
from nce_lm.lm.backends.loading import engines, for_quick_scoring
from nce_lm.lm.scoring.scorer import Engine, Scorer, Scores
from nce_lm.pipelines.inner_lines import InnerLines
from nce_lm.storage.finding import find_language_model

# Takes a batch's output, and passes it on at once.
Write = Callable[[bytes], object]

# Endless input cannot wait for its end to be warned about.
_WORDS_BEFORE_A_WARNING = 20_000


class Scored(NamedTuple):
    batch: Batch
    texts: Texts  # none if the lines were clean as they stood
    scores: Scores
    others: list[Scores]  # by any further models


@dataclass(frozen=True)
class Reader(ABC):
    """The records that a model is to judge."""

    sources: Sequence[Source]
    input: InputConfig
    by_line: bool  # whether each line inside a record is judged by itself

    @property
    @abstractmethod
    def model_files(self) -> list[Path]: ...

    @property
    @abstractmethod
    def identities(self) -> list[list[object]]:
        """That tell its models from any others."""

    @property
    def made_from(self) -> list[Input]:
        return [*(source.origin for source in self.sources), *self.model_files]

    def batches(self, label: str, is_whole: bool = True) -> Iterator[Batch]:
        """Of the records that are judged."""
        for batch in read_batches(self.sources, self.input, label, is_whole):
            yield self._inner(batch, batch.texts(self.input, Damage())) if self.by_line else batch

    def _inner(self, batch: Batch, texts: Iterable[bytes | None]) -> InnerLines:
        return InnerLines.of(batch, [*texts], self.input.field or "")


@dataclass(frozen=True)
class Pipeline(Reader):
    scorer: Scorer
    others: Sequence[Scorer] = ()

    @property
    def model_files(self) -> list[Path]:
        return [x for scorer in (self.scorer, *self.others) for x in scorer.engine.run.files()]

    @property
    def identities(self) -> list[list[object]]:
        return [list(scorer.engine.run.identity) for scorer in (self.scorer, *self.others)]

    def scored(self, extract: Extract | None = None, is_whole: bool = False) -> Iterator[Scored]:
        """Unless it `is_whole`, a table's batches may have only the text."""
        coverage, name = self.scorer.coverage, name_of(self.sources)
        scorers = [self.scorer, *self.others]
        batches = read_records(self.sources, self.input, extract, is_whole)

        are_files = self.scorer.context == "stream" and self.input.field is None
        source = None

        def score(read: tuple[Batch, Texts | None]) -> Scored:
            nonlocal source, scorers
            batch, texts = read
            if self.by_line:
                texts = (batch := self._inner(batch, texts or [])).clean
            if are_files and batch.source is not source:
                source, scorers = batch.source, [scorer.continuing() for scorer in scorers]
            if texts is None and isinstance(batch, Lines):
                ours, *others = (scorer.lines(batch.data) for scorer in scorers)
            else:
                ours, *others = (scorer(texts or []) for scorer in scorers)
            return Scored(batch, texts or [], ours, others)

        # A pipe is not read ahead, since its writer may be waiting for an answer.
        overlaps = (
            total_size(self.sources) and not are_files and all(x.waits_on_python for x in scorers)
        )
        for scored in threaded_map(score, batches, 2, 1) if overlaps else map(score, batches):
            yield scored
            if coverage.words >= _WORDS_BEFORE_A_WARNING:
                coverage.warn(name)
        coverage.warn(name)


@contextmanager
def open_pipeline(
    sources: Sequence[Source],
    config: Config,
    models: Sequence[Path | None],
    make_scorer: Callable[[Engine], Scorer],
    sums_words: bool,
) -> Iterator[Pipeline]:
    """A GPU pays if the scorer `sums_words` for ln Z."""
    runs = [find_language_model(model) for model in models]
    for one, other in combinations(runs, 2):
        if one.path.samefile(other.path):
            raise ConfigError(f"two of the models are both {other.path}. Name two runs.")
    runtime = config.runtime if sums_words else for_quick_scoring(runs, config.runtime)
    with engines(runs, runtime) as loaded:
        scorer, *others = map(make_scorer, loaded)
        yield Pipeline(sources, config.input, False, scorer, others)
