"""Steps for datatrove's pipelines: one that filters as `nce-lm filter` does, and two of its own.

Like the package's other adapters, it uses a private part of `nce_lm.Model`. See
`nce_lm/decoders/__init__.py`.
"""

import math
from typing import Any, Self

import numpy as np

from nce_lm import fasttext
from nce_lm.api.arguments import optional_model
from nce_lm.api.classifier import Classifier
from nce_lm.api.loading import open_classifier, open_if_classifier
from nce_lm.api.model import Model, load
from nce_lm.base.errors import ConfigError, requiring_extra
from nce_lm.io.files import PathLike
from nce_lm.lm.scoring.filter_measures import are_within_bounds, refuse_unknown_measure

with requiring_extra("datatrove", "datatrove", "nce_lm.datatrove"):
    from datatrove.data import Document
    from datatrove.io import cached_asset_path_or_download
    from datatrove.pipeline import filters
    from datatrove.pipeline.filters.base_filter import BaseFilter

# What datatrove expects for a document: True to keep it, or False with the reason for dropping it.
Verdict = bool | tuple[bool, str]

# The attributes of a `Score` that go into a document's metadata.
_METADATA_FIELDS = ("log10_prob", "perplexity", "tokens", "oov", "bits_per_byte")


class NceLmFilter(BaseFilter):  # type: ignore[misc]
    """Keeps the documents that `nce-lm filter --by BY --min MIN --max MAX` would keep.

    Args:
        model: A run folder or an exported file, at a path that every worker can read. It may also
            be a model or a classifier that is already loaded.
        by: A measure of `nce-lm filter --by`, such as "bits-per-byte", but not "junk".
        label: Give this if the model is a classifier, ours or fastText's. Documents are then judged
            by that label's probability. A scorer needs none, and judges them by their score.
        min, max: The bounds, which are inclusive. With neither, the step only adds metadata.
        key: The key under which a document's figures are added to its metadata. None adds nothing.
        threads: The number of threads that each worker uses.
        exclusion_writer, batch_size: These are as for datatrove's own filters.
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
        # It is loaded now, so that a mistake fails before any job is queued. A model is pickled as
        # its path, so sending this step to the workers costs little.
        self._model = _load_and_check(model, label, threads)
        self.label = label
        self.model = str(self._model.path)
        self.by = by
        self.min = min
        self.max = max
        self.key = key

    def filter(self, doc: Document) -> Verdict:
        """Return the verdict on one document, and add its figures to its metadata."""
        return self.filter_batch([doc])[0]

    def filter_batch(self, batch: list[Document]) -> list[Verdict]:
        """Return the verdict on each document, and add its figures to its metadata."""
        if isinstance(self._model, Classifier):
            return self._filter_by_classifier(self._model, batch)
        return self._filter_by_measure(self._model, batch)

    def _filter_by_classifier(self, classifier: Classifier, batch: list[Document]) -> list[Verdict]:
        texts = [doc.text for doc in batch]
        if classifier.is_scorer:
            name, metadata = "score", {}
            figures = classifier.scores(texts).tolist()
        else:
            name, metadata = "probability", {"label": self.label}
            figures = classifier.probabilities(texts, str(self.label))
        verdicts: list[Verdict] = []
        for doc, figure in zip(batch, figures, strict=True):
            if self.key:
                doc.metadata[self.key] = metadata | {name: figure}
            if self.min <= figure <= self.max:
                verdicts.append(True)
            elif figure < self.min:
                verdicts.append((False, f"low_{name}"))
            else:
                verdicts.append((False, f"high_{name}"))
        return verdicts

    def _filter_by_measure(self, model: Model, batch: list[Document]) -> list[Verdict]:
        """Judge each document by its value of the measure `by`, with each line scored afresh.

        A document that only repeats itself has the value infinity, whatever the measure. Either
        bound drops it, even a lower one.
        """
        texts = [doc.text for doc in batch]
        # This is `Model.judge`, but it also gives each text's `Score`, for the metadata.
        scores_and_values = model._judged(texts, self.by, context="line", errors="strict")
        measure = self.by.replace("-", "_")
        verdicts: list[Verdict] = []
        for doc, (score, value) in zip(batch, scores_and_values, strict=True):
            if self.key:
                doc.metadata[self.key] = {name: getattr(score, name) for name in _METADATA_FIELDS}
            if are_within_bounds(np.array(value), self.min, self.max):
                verdicts.append(True)
            elif value == math.inf:
                verdicts.append((False, "repetitive"))
            elif value < self.min:
                verdicts.append((False, f"low_{measure}"))
            else:
                verdicts.append((False, f"high_{measure}"))
        return verdicts


def _load_and_check(
    model: PathLike | Model | Classifier, label: str | None, threads: int
) -> Model | Classifier:
    """Load the model if it is a path, and raise an error unless the label suits it."""
    if not isinstance(model, Model | Classifier):
        path = optional_model(model, "model")
        classifier = open_if_classifier(path) if label is None else open_classifier(path)
        if classifier:
            model = Classifier(classifier, threads)
        else:
            model = load(path, device="cpu", threads=threads)
    needs_label = isinstance(model, Classifier) and not model.is_scorer
    if needs_label != (label is not None):
        raise ConfigError("a classifier needs a `label`. A language model or a scorer takes none.")
    if isinstance(model, Classifier) and needs_label:
        model.probabilities([], str(label))  # This refuses a label that the classifier lacks.
    return model


class _WithoutFastText:
    """Lets one of datatrove's steps be made although the fastText package is not installed."""

    def __new__(cls, *_arguments: Any, **_keywords: Any) -> Self:
        return object.__new__(cls)  # datatrove's own would look for that package.


class FastTextClassifierFilter(_WithoutFastText, filters.FastTextClassifierFilter):  # type: ignore[misc]
    """datatrove's filter of the same name, with nce-lm in the place of fastText."""

    model_url: str
    _model: Any

    @property
    def model(self) -> Any:
        if self._model is None:
            model = _load_as_fasttext(self.model_url, namespace="filters", subfolder="fasttext")
            for label, _ in self.keep_labels or self.remove_labels or ():
                if f"__label__{label}" not in model.labels:
                    raise ConfigError(f"{self.model_url} has no label {label!r}.")
            self._model = model
        return self._model


class LanguageFilter(_WithoutFastText, filters.LanguageFilter):  # type: ignore[misc]
    """datatrove's filter of the same name, with nce-lm in the place of fastText.

    It also takes a `model_url`, to use another model than the one that datatrove downloads.
    """

    def __init__(self, *arguments: Any, model_url: str | None = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.model_url = model_url

    def filter(self, doc: Document) -> Verdict:
        identifier = self.model
        if identifier._model is None:
            url = self.model_url or identifier.MODEL_URL
            identifier._model = _load_as_fasttext(url, "lid", identifier.MODEL_SUBFOLDER)
        verdict: Verdict = super().filter(doc)
        return verdict


def _load_as_fasttext(url: str, namespace: str, subfolder: str) -> Any:
    """Load a model. datatrove fetches one with an address, into the cache that its filters use."""
    if "://" in str(url):
        url = cached_asset_path_or_download(url, namespace=namespace, subfolder=subfolder)
    return fasttext.load_model(url)
