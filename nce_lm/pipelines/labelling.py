"""Records beside what a classifier says of them, and `classifier predict`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Doubles, Floats
from nce_lm.base.workers import threaded_map
from nce_lm.classifier.model import Labeller, texts_of
from nce_lm.core import Texts
from nce_lm.io.batches import Batch, Lines
from nce_lm.io.files import total_size
from nce_lm.io.records import read_records
from nce_lm.pipelines.cells import as_cell
from nce_lm.pipelines.pipeline import Reader

Item = TypeVar("Item")
Result = TypeVar("Result")

# A batch, and its records' texts unless it consists of clean lines.
_Records = tuple[Batch, list[bytes | None] | None]

_MAX_ANSWERS = 1 << 16  # labels that are written at a time, however many each record gets


class _Part(NamedTuple):
    """Some of a batch's records."""

    texts: Texts
    skipped: list[int]  # the numbers of those that could not be read


@dataclass(frozen=True)
class Labelling(Reader):
    labeller: Labeller
    threads: int
    label: int = 0  # whose probability is a record's figure

    @property
    def model_files(self) -> list[Path]:
        return self.labeller.files

    @property
    def identities(self) -> list[list[object]]:
        return [[*self.labeller.identity]]

    @property
    def chance_of_blank(self) -> float:
        return float(self.labeller.chances(texts_of([b""]), self.label)[0])

    def chances(self, is_whole: bool = False) -> Iterator[tuple[Batch, Doubles, Booleans]]:
        """Yield each batch with its records' probabilities, and with which records are blank.

        A record that was skipped has NaN.
        """
        return self._map(self._with_chances, self._records(is_whole))

    def _with_chances(self, records: _Records) -> tuple[Batch, Doubles, Booleans]:
        batch, texts = records
        if self.by_line:
            batch = self._inner(batch, texts or [])
            texts = batch.clean
        if texts is None and isinstance(batch, Lines):
            joined = Texts(batch.data, np.append(0, batch.ends))
        else:
            joined = texts_of([text or b"" for text in texts or ()])
        values = self.labeller.chances(joined, self.label).astype(float)
        are_blank = np.zeros(len(values), bool)
        for index, text in enumerate(texts or ()):
            if text is None:
                values[index] = np.nan
            elif not text or text.isspace():
                are_blank[index] = True
        return batch, values, are_blank

    def predictions(self, top: int, as_json: bool) -> Iterator[bytes]:
        """Yield a line for each record, with its `top` likeliest labels, some lines at a time."""
        top = min(top, len(self.labeller.labels))
        names = self.labeller.labels
        if not as_json:
            names = [as_cell(name, "\t") for name in names]
        names_by_number = np.array(names, object)
        lines_of = _json_lines if as_json else _table_lines

        def predict(part: _Part) -> bytes:
            labels, probabilities = self.labeller.likeliest(part.texts, top)
            return lines_of(names_by_number[labels], probabilities, part.skipped).encode()

        return self._map(predict, self._parts(max(_MAX_ANSWERS // top, 1)))

    def _parts(self, max_records: int) -> Iterator[_Part]:
        """Yield the records' texts, at most so many at a time."""
        for batch, texts in self._records(is_whole=False):
            if texts is None and isinstance(batch, Lines):
                edges = np.append(0, batch.ends)
                for first in range(0, len(batch.ends), max_records):
                    yield _Part(Texts(batch.data, edges[first : first + max_records + 1]), [])
                continue
            texts = texts or []
            for first in range(0, len(texts), max_records):
                some = texts[first : first + max_records]
                skipped = [index for index, text in enumerate(some) if text is None]
                yield _Part(texts_of([text or b"" for text in some]), skipped)

    def _records(self, is_whole: bool) -> Iterator[_Records]:
        tidies = self.labeller.tidies or self.by_line
        return read_records(self.sources, self.input, None, is_whole, tidies)

    def _map(self, work: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
        # A pipe is not read ahead, since its writer may be waiting for an answer.
        if self.threads > 1 and total_size(self.sources):
            return threaded_map(work, items, self.threads)
        return map(work, items)


def _table_lines(labels: Array, probabilities: Floats, skipped: list[int]) -> str:
    """Return a row of labels and probabilities for each text. Both arrays are [texts, top]."""
    num_texts, top = labels.shape
    cells = np.stack([labels, probabilities], -1).reshape(num_texts, 2 * top)
    cells[skipped] = ["", np.nan] * top
    row_format = "\t".join(["%s\t%.6g"] * top) + "\n"
    table_format: str = row_format * num_texts
    return table_format % tuple(cells.ravel().tolist())


def _json_lines(labels: Array, probabilities: Floats, skipped: list[int]) -> str:
    """Return an object for each text, or null if it was skipped. Both arrays are [texts, top]."""
    lines = []
    for names, values in zip(labels.tolist(), probabilities.tolist(), strict=True):
        rounded = [float(f"{value:.6g}") for value in values]
        lines.append(json.dumps({"labels": names, "probabilities": rounded}) + "\n")
    for index in skipped:
        lines[index] = "null\n"
    return "".join(lines)
