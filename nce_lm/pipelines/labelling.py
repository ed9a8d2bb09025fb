"""The pipeline of a classifier.

`score` and `filter` ask it for one label's probability for each record, and `classifier predict`
for each record's likeliest labels.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Booleans, Doubles, Floats
from nce_lm.base.workers import map_in_threads
from nce_lm.io.batches import Batch
from nce_lm.io.packed import PackedTexts
from nce_lm.io.records import pack_record_texts, read_records
from nce_lm.pipelines.output.escaping import escape_cell
from nce_lm.pipelines.pipeline import BasePipeline, BatchWithTexts

if TYPE_CHECKING:
    from nce_lm.classifier.model import ClassifierModel

Item = TypeVar("Item")
Result = TypeVar("Result")

# So many labels are predicted and written at a time, however many each record gets.
_MAX_LABELS_PER_WRITE = 1 << 16


class LabelledBatch(NamedTuple):
    """A batch of records with one label's probability for each."""

    batch: Batch
    probabilities: Doubles  # A record that was skipped has NaN.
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

    def probability_of_blank(self) -> float:
        """Return the label's probability for a record that has no text."""
        blank_text = core.Texts(b"", np.zeros(2, np.int64))
        return float(self.classifier.probabilities(blank_text, self.label_index)[0])

    def labelled(self, all_columns: bool = False) -> Iterator[LabelledBatch]:
        """Yield each batch with the label's probability for each of its records, in order.

        Of Parquet, only the text's column is read unless `all_columns` is set.
        """
        return self._map(self._label_batch, self._read(all_columns))

    def predictions(self, top: int, as_json: bool) -> Iterator[bytes]:
        """Yield a line for each record, with its `top` likeliest labels, some lines at a time."""
        top = min(top, len(self.classifier.labels))
        names = self.classifier.labels
        if as_json:
            names_by_index = np.array([json.dumps(name).encode() for name in names], object)
        else:
            names_by_index = np.array([escape_cell(name, "\t") for name in names], object)
        format_lines = _json_lines if as_json else _table_lines

        def predict(records: _PackedRecords) -> bytes:
            labels, probabilities = self.classifier.predict(records.texts, top)
            return format_lines(names_by_index[labels], probabilities, records.skipped)

        max_records = max(_MAX_LABELS_PER_WRITE // top, 1)
        return self._map(predict, self._read_packed(max_records))

    def _label_batch(self, batch_with_texts: BatchWithTexts) -> LabelledBatch:
        batch, texts = batch_with_texts
        if self.by_line:
            batch = self._split_into_lines(batch, texts or [])
            texts = batch.clean_lines
        packed, skipped = pack_record_texts(batch, texts)
        core_texts = core.Texts(packed.data, packed.offsets)
        probabilities = self.classifier.probabilities(core_texts, self.label_index).astype(float)
        probabilities[skipped] = np.nan
        is_blank = _are_blank(packed)
        is_blank[skipped] = False
        return LabelledBatch(batch, probabilities, is_blank)

    def _read_packed(self, max_records: int) -> Iterator[_PackedRecords]:
        """Yield the records' texts, at most so many at a time."""
        for batch, texts in self._read(all_columns=False):
            packed, skipped = pack_record_texts(batch, texts)
            offsets = packed.offsets
            for first in range(0, len(packed), max_records):
                end = first + max_records
                yield _PackedRecords(
                    core.Texts(packed.data, offsets[first : end + 1]),
                    [index - first for index in skipped if first <= index < end],
                )

    def _read(self, all_columns: bool) -> Iterator[BatchWithTexts]:
        # fastText takes a text as it is written, but only clean text can be split into lines.
        should_clean = self.classifier.needs_clean_text or self.by_line
        return read_records(self.sources, self.input_config, None, all_columns, should_clean)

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


def _table_lines(labels: Array, probabilities: Floats, skipped: list[int]) -> bytes:
    """Return a row of labels and probabilities for each text. Both arrays are [texts, top]."""
    num_texts, top = labels.shape
    cells = np.stack([labels, probabilities], -1).reshape(num_texts, 2 * top)
    cells[skipped] = ["", np.nan] * top
    row_format = "\t".join(["%s\t%.6g"] * top) + "\n"
    table_format: str = row_format * num_texts  # One `%` is faster than one for each row.
    table = table_format % tuple(cells.ravel().tolist())
    return table.encode()


def _json_lines(labels: Array, probabilities: Floats, skipped: list[int]) -> bytes:
    """Return an object for each text, or null if it was skipped. Both arrays are [texts, top].

    The labels are already written as JSON.
    """
    # It imports msgspec, which is slow, and which no other output of this module needs.
    from nce_lm.pipelines.output.json_values import round_to_digits, values_as_json

    num_texts, top = labels.shape
    rounded = round_to_digits(probabilities.ravel().astype(np.float64), 6)
    numbers = np.array(values_as_json(rounded), object).reshape(num_texts, top)
    cells = np.delete(np.hstack([labels, numbers]), skipped, axis=0)
    places = b", ".join([b"%b"] * top)
    row_formats = [b'{"labels": [%b], "probabilities": [%b]}\n' % (places, places)] * num_texts
    for index in skipped:
        row_formats[index] = b"null\n"
    return b"".join(row_formats) % tuple(cells.ravel().tolist())
