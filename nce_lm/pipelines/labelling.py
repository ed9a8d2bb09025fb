"""The pipeline of a classifier.

`score` and `filter` ask it for one label's probability for each record, and `classifier predict`
for each record's likeliest labels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.base.workers import map_in_threads
from nce_lm.io.batches import Batch
from nce_lm.io.packed import PackedTexts
from nce_lm.io.records import pack_record_texts
from nce_lm.pipelines.pipeline import BasePipeline, BatchWithTexts

if TYPE_CHECKING:
    from nce_lm.classifier.model import ClassifierModel

Item = TypeVar("Item")
Result = TypeVar("Result")

# So many labels are predicted and written at a time, however many each record gets.
_MAX_LABELS_PER_WRITE = 1 << 16


class LabelledBatch(NamedTuple):
    """A batch of records with a *figure* for each: one label's probability, or a scorer's score."""

    batch: Batch
    figures: Doubles  # A record that was skipped has NaN.
    is_blank: Booleans


class _PackedRecords(NamedTuple):
    """The texts of some consecutive records of a batch, in the form that the core takes."""

    texts: core.Texts
    skipped: list[int]  # The indices of those that could not be read.


@dataclass(frozen=True)
class ClassifierPipeline(BasePipeline):
    """Runs a classifier, ours or fastText's, over records."""

    classifier: "ClassifierModel"
    threads: int
    label_index: int = 0  # The index of the label whose probability `score` and `filter` want.

    @property
    def model_files(self) -> list[Path]:
        return self.classifier.files

    @property
    def model_identities(self) -> list[list[object]]:
        return [list(self.classifier.identity)]

    @property
    def needs_clean_text(self) -> bool:
        return self.classifier.needs_clean_text

    def figure_of_blank(self) -> float:
        """Return the figure for a record that has no text."""
        blank_text = core.Texts(b"", np.zeros(2, np.int64))
        return float(self.classifier.figures(blank_text, self.label_index)[0])

    def labelled(self, all_columns: bool = False) -> Iterator[LabelledBatch]:
        """Yield each batch with a figure for each of its records, in order.

        Of Parquet, only the text's column is read unless `all_columns` is set.
        """
        return self._map(self._label_batch, self.read(all_columns))

    def predictions(self, top: int, as_json: bool, explains: bool = False) -> Iterator[bytes]:
        """Yield a line for each record, with its `top` likeliest labels, some lines at a time."""
        from nce_lm.pipelines.predictions import PredictionFormatter

        formatter = PredictionFormatter(self.classifier, top, as_json, explains)
        max_records = max(_MAX_LABELS_PER_WRITE // formatter.top, 1)
        return self._map(lambda records: formatter.lines(*records), self._read_packed(max_records))

    def _label_batch(self, batch_with_texts: BatchWithTexts) -> LabelledBatch:
        batch, texts = batch_with_texts
        packed, skipped = pack_record_texts(batch, texts)
        core_texts = core.Texts(packed.data, packed.offsets)
        figures = self.classifier.figures(core_texts, self.label_index).astype(float)
        figures[skipped] = np.nan
        is_blank = _are_blank(packed)
        is_blank[skipped] = False
        return LabelledBatch(batch, figures, is_blank)

    def _read_packed(self, max_records: int) -> Iterator[_PackedRecords]:
        """Yield the records' texts, at most so many at a time."""
        for batch, texts in self.read(all_columns=False):
            packed, skipped = pack_record_texts(batch, texts)
            offsets = packed.offsets
            for first in range(0, len(packed), max_records):
                end = first + max_records
                yield _PackedRecords(
                    core.Texts(packed.data, offsets[first : end + 1]),
                    [index - first for index in skipped if first <= index < end],
                )

    def _map(self, work: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
        """Like `map`, but in several threads where that is safe."""
        if self.threads > 1 and self.may_read_ahead:
            return map_in_threads(work, items, self.threads)
        return map(work, items)


def _are_blank(texts: PackedTexts) -> Booleans:
    """Return which texts have nothing but white space."""
    is_blank: Booleans = texts.sizes == 0
    nonempty = np.flatnonzero(~is_blank)
    first_bytes = np.frombuffer(texts.data, np.uint8)[texts.offsets[nonempty]]
    candidates = nonempty[first_bytes <= ord(" ")]
    is_blank[candidates] = list(map(bytes.isspace, texts.select(candidates)))
    return is_blank
