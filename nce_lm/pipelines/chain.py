"""Runs several models over the same records, which are read and parsed only once.

Each model keeps its own pipeline, which is *fed* with the records that the models before it have
let through. So a model sees just what it would if the output of the one before were its input.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nce_lm.base.arrays import Booleans, Indices
from nce_lm.config.schema import InputConfig
from nce_lm.io.batches import Batch, RecordTexts
from nce_lm.io.cleaning import clean_texts
from nce_lm.io.packed import PackedTexts
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.io.records import pack_record_texts
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.pipelines.pipeline import BasePipeline, BatchWithTexts, LanguageModelPipeline

ModelPipeline = LanguageModelPipeline | ClassifierPipeline
Result = TypeVar("Result")


class Step(NamedTuple, Generic[Result]):
    """What is to be done with one of a chain's models."""

    run: Callable[[ModelPipeline], Iterator[Result]]  # It yields a result for each batch.
    # It says which of a result's records go on to the next model. By default they all do.
    passes: Callable[[Result], Booleans] | None = None


@dataclass
class ChainedBatch(Generic[Result]):
    """A batch of records, with a result from each model that has seen it so far."""

    batch: Batch
    texts: RecordTexts | None  # None if the batch is lines that are their own texts.
    remaining: Indices  # The indices of the records that the next model is to see.
    results: list[tuple[Indices, Result]]  # Each result, after the indices of its records.

    @property
    def size(self) -> int:
        """The number of its records, up to any that could not be read."""
        return len(self.batch.line_numbers if self.texts is None else self.texts)


@dataclass(frozen=True)
class _SelectedRecords(Batch):
    """Some of a batch's records. They can be scored, but not written."""

    whole: Batch
    texts: RecordTexts

    @property
    def has_inner_lines(self) -> bool:
        return self.whole.has_inner_lines

    def contents(self) -> list[bytes]:
        return [text or b"" for text in self.texts]

    def clean_texts(
        self, config: InputConfig, error_counts: ErrorCounts, should_clean: bool = True
    ) -> RecordTexts:
        return self.texts


@dataclass(frozen=True)
class ModelChain(BasePipeline):
    """One or more models, in the order in which they see the records."""

    members: Sequence[ModelPipeline]  # The chain's own input takes the place of theirs.

    @property
    def model_files(self) -> list[Path]:
        return [file for member in self.members for file in member.model_files]

    @property
    def model_identities(self) -> list[list[object]]:
        return [identity for member in self.members for identity in member.model_identities]

    @property
    def needs_clean_text(self) -> bool:
        return all(member.needs_clean_text for member in self.members)

    def simplified(self) -> "ModelPipeline | ModelChain":
        """Return the pipeline of its model if it has only one, and otherwise the chain itself."""
        if len(self.members) > 1:
            return self
        return replace(self.members[0], sources=self.sources, by_line=self.by_line)

    def run(
        self, steps: Sequence[Step[Result]], all_columns: bool
    ) -> Iterator[ChainedBatch[Result]]:
        """Yield each batch with the result of each member's step, in order."""
        batches: Iterator[ChainedBatch[Result]] = map(_start_batch, self.read(all_columns))
        for member, step in zip(self.members, steps, strict=True):
            batches = self._apply(member, step, batches)
        return batches

    def _apply(
        self, member: ModelPipeline, step: Step[Result], batches: Iterator[ChainedBatch[Result]]
    ) -> Iterator[ChainedBatch[Result]]:
        # A pipeline may read a few batches ahead, so each waits here until its result has come.
        waiting: deque[ChainedBatch[Result]] = deque()
        must_clean = member.needs_clean_text and not self.reads_clean_text

        def feed() -> Iterator[BatchWithTexts]:
            for chained in batches:
                waiting.append(chained)
                yield _select_remaining(chained, must_clean)

        for result in step.run(replace(member, sources=self.sources, feed=feed())):
            chained = waiting.popleft()
            chained.results.append((chained.remaining, result))
            if step.passes:
                chained.remaining = chained.remaining[step.passes(result)]
            yield chained


def _start_batch(batch_with_texts: BatchWithTexts) -> ChainedBatch[Result]:
    batch, texts = batch_with_texts
    chained = ChainedBatch[Result](batch, texts, np.arange(0), [])
    chained.remaining = np.arange(chained.size)
    return chained


def _select_remaining(chained: ChainedBatch[Result], must_clean: bool) -> BatchWithTexts:
    """Return the records that the next model is to see."""
    batch, remaining = chained.batch, chained.remaining
    if len(remaining) == chained.size and not must_clean:
        return batch, chained.texts

    packed, skipped = pack_record_texts(batch, chained.texts)
    selected = packed.select(remaining)
    if must_clean:
        selected = clean_texts(selected)
    texts: RecordTexts
    if skipped:
        is_skipped = np.isin(remaining, skipped).tolist()
        texts = [None if skip else text for skip, text in zip(is_skipped, selected, strict=True)]
    else:
        texts = PackedTexts.from_texts(selected)
    line_numbers = [batch.line_numbers[index] for index in remaining.tolist()]
    return _SelectedRecords(batch.source, batch.text_format, line_numbers, batch, texts), texts
