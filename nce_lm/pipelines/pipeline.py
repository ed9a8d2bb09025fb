"""A pipeline reads records a batch at a time, and yields each batch with what a model says of it.

`LanguageModelPipeline.scored` is the loop that `score`, `filter` and `rescore` all draw on.
Its counterpart for classifiers is in labelling.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import NamedTuple

from nce_lm.base.workers import map_in_threads
from nce_lm.config.schema import InputConfig
from nce_lm.io.batches import Batch, LineBatch, RecordTexts
from nce_lm.io.files import Source, describe_sources, total_size
from nce_lm.io.permissions import InputOrigin
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.io.records import TextExtractor, read_batches, read_records
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.lm.scoring.scores import Scores
from nce_lm.pipelines.inner_lines import InnerLines

# A batch and its records' clean texts. They are None if the batch is lines that are clean already.
BatchWithTexts = tuple[Batch, RecordTexts | None]

# An input may never end, so a warning of too many unknown words comes after this many words.
_WORDS_BEFORE_WARNING = 20_000


class ScoredBatch(NamedTuple):
    """A batch of records with their scores.

    If a record cannot be read, the scores stop before it, and asking for the next batch raises.
    """

    batch: Batch
    texts: RecordTexts  # This is empty if the batch is lines that were clean already.
    scores: Scores
    other_scores: list[Scores]  # These are by any further models, such as that of `--against`.


@dataclass(frozen=True)
class BasePipeline(ABC):
    """What the pipelines of language models and of classifiers have in common: their input."""

    sources: Sequence[Source]
    input_config: InputConfig
    _: KW_ONLY
    by_line: bool = False  # Whether each line inside a record is treated as a record of its own.

    @property
    def unit(self) -> str:
        """What messages call each thing that gets a result: a "line" or a "record"."""
        return "line" if self.by_line or self.input_config.field is None else "record"

    # If this is set, it has the sources' records, which a `ModelChain` has read already.
    feed: Iterator[BatchWithTexts] | None = None

    @property
    @abstractmethod
    def model_files(self) -> list[Path]:
        """The files of all its models."""

    @property
    @abstractmethod
    def model_identities(self) -> list[list[object]]:
        """For each model, something that tells it from any other and can be stored as JSON."""

    @property
    def needs_clean_text(self) -> bool:
        """Whether its models must be given clean text, as opposed to text as it is written."""
        return True

    @property
    def reads_clean_text(self) -> bool:
        """Whether `read` cleans the texts. Only clean text can be split into lines."""
        return self.needs_clean_text or self.by_line

    @property
    def made_from(self) -> list[InputOrigin]:
        """The inputs and the models' files. An output must be no easier to read than these."""
        origins = [source.origin for source in self.sources]
        return [*origins, *self.model_files]

    @property
    def may_read_ahead(self) -> bool:
        """Whether all the sources have known sizes, as files do.

        A pipe must not be read ahead, since its writer may be waiting for an answer.
        """
        return bool(total_size(self.sources))

    def read(
        self, all_columns: bool, extract: TextExtractor | None = None
    ) -> Iterator[BatchWithTexts]:
        """Yield the records for the models, with their texts. `read_records` has the arguments."""
        if self.feed is not None:
            yield from self.feed
            return
        for batch, texts in read_records(
            self.sources, self.input_config, extract, all_columns, self.reads_clean_text
        ):
            if self.by_line:
                lines = self._split_into_lines(batch, texts or [])
                yield lines, lines.clean_lines
            else:
                yield batch, texts

    def unscored_batches(self, label: str, all_columns: bool = True) -> Iterator[Batch]:
        """Yield the same records that the model would be given, under a progress bar's label."""
        for batch in read_batches(self.sources, self.input_config, label, all_columns):
            if self.by_line:
                texts = batch.clean_texts(self.input_config, ErrorCounts())
                yield self._split_into_lines(batch, texts)
            else:
                yield batch

    def _split_into_lines(self, batch: Batch, texts: Iterable[bytes | None]) -> InnerLines:
        return InnerLines.from_records(batch, list(texts), self.input_config.field or "")


@dataclass(frozen=True)
class LanguageModelPipeline(BasePipeline):
    """Scores records with one or more language models."""

    scorer: Scorer
    other_scorers: Sequence[Scorer] = ()

    @property
    def scorers(self) -> list[Scorer]:
        """The scorers of all its models, with the main one first."""
        return [self.scorer, *self.other_scorers]

    @property
    def model_files(self) -> list[Path]:
        files: list[Path] = []
        for scorer in self.scorers:
            files += scorer.model.source.files()
        return files

    @property
    def model_identities(self) -> list[list[object]]:
        return [list(scorer.model.source.identity) for scorer in self.scorers]

    def scored(
        self, extract: TextExtractor | None = None, all_columns: bool = False
    ) -> Iterator[ScoredBatch]:
        """Yield each batch of records with its scores, in order.

        `extract` takes the text to score from a line of an n-best list. Of Parquet, only the text's
        column is read unless `all_columns` is set.
        """
        batches = self.read(all_columns, extract)
        coverage = self.scorer.coverage
        input_name = describe_sources(self.sources)
        for scored in self._score_batches(batches):
            yield scored
            if coverage.num_words >= _WORDS_BEFORE_WARNING:
                coverage.warn(input_name)
        coverage.warn(input_name)

    def _score_batches(self, batches: Iterator[BatchWithTexts]) -> Iterator[ScoredBatch]:
        if self.scorer.options.context == "stream" and self.input_config.field is None:
            return self._score_files_as_documents(batches)
        scorers = self.scorers

        def score(batch_with_texts: BatchWithTexts) -> ScoredBatch:
            return self._score_batch(*batch_with_texts, scorers)

        # A fast model's threads would idle while Python reads and prints, so the next batch is
        # scored meanwhile.
        if self.may_read_ahead and all(scorer.is_limited_by_python for scorer in scorers):
            return map_in_threads(score, batches, threads=2, ahead=1)
        return map(score, batches)

    def _score_files_as_documents(self, batches: Iterator[BatchWithTexts]) -> Iterator[ScoredBatch]:
        """Score each file's lines as one history, which goes on from one batch to the next."""
        source = None
        scorers = self.scorers
        for batch, texts in batches:
            if batch.source is not source:
                source = batch.source
                scorers = [scorer.as_one_document() for scorer in scorers]
            yield self._score_batch(batch, texts, scorers)

    def _score_batch(
        self, batch: Batch, texts: RecordTexts | None, scorers: list[Scorer]
    ) -> ScoredBatch:
        if texts is None:
            assert isinstance(batch, LineBatch)
            all_scores = [scorer.score_lines(batch.data) for scorer in scorers]
        else:
            all_scores = [scorer.score_records(texts) for scorer in scorers]
        return ScoredBatch(batch, texts or [], all_scores[0], all_scores[1:])
