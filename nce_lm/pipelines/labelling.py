"""Records beside what a classifier says of them, and `classifier predict`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from nce_lm.arrays import Doubles, Flags
from nce_lm.classifier.model import Labeller, texts_of
from nce_lm.core import Texts
from nce_lm.pipelines.pipeline import Reader
from nce_lm.sources.files import total_size
from nce_lm.sources.records import Batch, Lines, read_records
from nce_lm.workers import threaded_map

Answer = TypeVar("Answer")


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

    def chances(self, is_whole: bool = False) -> Iterator[tuple[Batch, Doubles, Flags]]:
        """With NaN for a record that was skipped, and with which ones are blank."""
        for batch, chances, texts in self._answered(
            lambda x: self.labeller.chances(x, self.label), is_whole
        ):
            values, are_blank = chances.astype(float), np.zeros(len(chances), bool)
            for at, text in enumerate(texts):
                if text is None:
                    values[at] = np.nan
                elif not text or text.isspace():
                    are_blank[at] = True
            yield batch, values, are_blank

    def predictions(self, top: int, as_json: bool) -> Iterator[bytes]:
        """A line for each record."""
        names = np.array(self.labeller.labels, object)
        for _, (labels, chances), texts in self._answered(
            lambda x: self.labeller.likeliest(x, top)
        ):
            cells = np.stack([names[labels], chances], -1).reshape(len(labels), 2 * labels.shape[1])
            skipped = [at for at, text in enumerate(texts) if text is None]
            if as_json:
                rows = [
                    {"labels": x[::2], "probabilities": [float(f"{p:.6g}") for p in x[1::2]]}
                    for x in cells.tolist()
                ]
                nulls = {*skipped}
                yield "".join(
                    json.dumps(None if at in nulls else x) + "\n" for at, x in enumerate(rows)
                ).encode()
                continue
            cells[skipped] = ["", np.nan] * labels.shape[1]
            line = "\t".join(["%s\t%.6g"] * labels.shape[1]) + "\n"
            yield (line * len(cells) % tuple(cells.ravel().tolist())).encode()

    def _answered(
        self, answer: Callable[[Texts], Answer], is_whole: bool = False
    ) -> Iterator[tuple[Batch, Answer, list[bytes | None]]]:
        """With their texts, unless all were clean lines."""

        def work(
            read: tuple[Batch, list[bytes | None] | None],
        ) -> tuple[Batch, Answer, list[bytes | None]]:
            batch, texts = read
            if self.by_line:
                texts = (batch := self._inner(batch, texts or [])).clean
            if texts is None and isinstance(batch, Lines):
                return batch, answer(Texts(batch.data, np.append(0, batch.ends))), []
            return batch, answer(texts_of([x or b"" for x in texts or ()])), texts or []

        batches = read_records(
            self.sources, self.input, None, is_whole, self.labeller.tidies or self.by_line
        )
        # A pipe is not read ahead, since its writer may be waiting for an answer.
        if self.threads > 1 and total_size(self.sources):
            return threaded_map(work, batches, self.threads)
        return map(work, batches)
