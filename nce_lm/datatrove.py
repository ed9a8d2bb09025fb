"""A filter for datatrove's pipelines."""

import math
from functools import partial
from typing import Any

import numpy as np

from nce_lm.api.classifier import Classifier, load_classifier
from nce_lm.api.model import Model, load
from nce_lm.base.errors import ConfigError, requiring_extra
from nce_lm.io.files import PathLike
from nce_lm.lm.scoring.filter_measures import are_within_bounds, refuse_unknown_measure

with requiring_extra("datatrove", "datatrove", "nce_lm.datatrove"):
    from datatrove.data import Document
    from datatrove.pipeline.filters.base_filter import BaseFilter


class NceLmFilter(BaseFilter):  # type: ignore[misc]
    """Keeps the documents that `nce-lm filter --by BY --min MIN --max MAX` would keep.

    Args:
        model: a run folder or an exported file, at a path that every worker can read.
        by: a measure of `nce-lm filter --by`, such as "bits-per-byte", but not "junk".
        label: for a classifier, ours or fastText's. The figure is then that label's probability.
        min, max: the bounds, ends included. With neither, it only adds the figures.
        key: of the figures in each document's metadata. None adds nothing.
        threads: of each worker.
        exclusion_writer, batch_size: as for datatrove's own filters.
    """

    name = "nce-lm"

    def __init__(
        self,
        model: PathLike | Model | Classifier,
        *,
        by: str = "perplexity",
        label: str | None = None,
        min: float = -math.inf,
        max: float = math.inf,
        key: str | None = "nce_lm",
        threads: int = 1,
        exclusion_writer: Any = None,
        batch_size: int = 256,
    ) -> None:
        super().__init__(exclusion_writer, batch_size)
        refuse_unknown_measure(by)
        if not min <= max:
            raise ConfigError("`min` is above `max`, so no document could pass.")
        # Opened now, so that a wrong path fails before any job is queued. It pickles as its path.
        if not isinstance(model, Model | Classifier):
            opening = partial(load, device="cpu") if label is None else load_classifier
            model = opening(model, threads=threads)
        if isinstance(model, Classifier) == (label is None):
            raise ConfigError("a classifier needs a `label`, and a language model takes none.")
        if isinstance(model, Classifier):
            model.probabilities([], str(label))
        self._model, self.label = model, label
        self.model, self.by, self.min, self.max, self.key = str(self._model.path), by, min, max, key

    def filter(self, doc: Document) -> bool | tuple[bool, str]:
        return self.filter_batch([doc])[0]

    def filter_batch(self, batch: list[Document]) -> list[bool | tuple[bool, str]]:
        verdicts: list[bool | tuple[bool, str]] = []
        if isinstance(self._model, Classifier):
            chances = self._model.probabilities([x.text for x in batch], str(self.label))
            for doc, chance in zip(batch, chances, strict=True):
                if self.key:
                    doc.metadata[self.key] = {"label": self.label, "probability": chance}
                reason = f"{'low' if chance < self.min else 'high'}_probability"
                verdicts.append(self.min <= chance <= self.max or (False, reason))
            return verdicts
        judged = self._model._judged([x.text for x in batch], self.by, "line", "strict")
        for doc, (score, value) in zip(batch, judged, strict=True):
            if self.key:
                names = "log10_prob", "perplexity", "tokens", "oov", "bits_per_byte"
                doc.metadata[self.key] = {name: getattr(score, name) for name in names}
            reason = f"{'low' if value < self.min else 'high'}_{self.by.replace('-', '_')}"
            reason = "repetitive" if value == math.inf else reason
            verdicts.append(
                bool(are_within_bounds(np.array(value), self.min, self.max)) or (False, reason)
            )
        return verdicts
