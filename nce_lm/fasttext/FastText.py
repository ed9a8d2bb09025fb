"""A classifier with the methods of fastText's. The names here, and this file's, are fastText's.

Like the package's other adapters, it uses a private part of `nce_lm.Classifier`.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nce_lm.api.classifier import Classifier, load_classifier, pack_strings
from nce_lm.api.training import train_classifier
from nce_lm.base.arrays import Array
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import python_names
from nce_lm.classifier.pruning import shrunk_row_bytes
from nce_lm.classifier.reading import read_examples_for
from nce_lm.config.schema import LABEL_PREFIX, Config, InputConfig
from nce_lm.io.atomic import write_atomically
from nce_lm.io.files import PathLike, find_sources

_MAX_PREDICTIONS_AT_ONCE = 1 << 18
# Training chooses these for itself, by trials, so a script's values for them are not used.
_TUNED_ARGUMENTS = """
    lr dim ws epoch minCount minCountLabel minn maxn neg wordNgrams loss bucket lrUpdateRate t
    verbose autotuneMetric autotunePredictions min_count word_ngrams lr_update_rate
"""
# A file's labels and settings, beside its table. `quantize` leaves this much room for them.
_FIXED_BYTES = 1 << 16


class _UnusableError(NceLmError, ValueError):
    """A model or a file cannot be used. Scripts that were written for fastText catch ValueError."""


class _LabelCounts(NamedTuple):
    """For each label, how many examples have it, are given it, and both."""

    num_examples: int
    true: Counter[str]
    predicted: Counter[str]
    correct: Counter[str]


class _FastText:
    """A supervised model: fastText's `.bin` or `.ftz`, or a classifier of nce-lm's."""

    def __init__(self, model_path: PathLike | Classifier) -> None:
        try:
            if isinstance(model_path, Classifier):
                self._classifier = model_path
            else:
                self._classifier = load_classifier(model_path, threads=1)
        except NceLmError as error:
            raise _UnusableError(str(error)) from None
        self._model = self._classifier._model
        if self._model.is_scorer:
            raise _UnusableError(f"{self._model.path} is a scorer. Use `nce_lm.load_classifier`.")
        self._labels = np.array(self._model.label_words, object)
        self._max_size: int | str | None = None
        self._temporary_run: tempfile.TemporaryDirectory[str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _FastText, (self._classifier,)

    @property
    def labels(self) -> list[str]:
        """The labels, each with its prefix."""
        return list(self._labels)

    def get_labels(self, on_unicode_error: str = "strict") -> list[str]:
        """Return the labels, each with its prefix."""
        return self.labels

    def get_dimension(self) -> int:
        """Return the width of a feature's vector."""
        return self._model.core_model.dim

    def predict(
        self,
        text: str | Sequence[str],
        k: int = 1,
        threshold: float = 0.0,
        on_unicode_error: str = "strict",
    ) -> tuple[Any, Any]:
        """Return the `k` likeliest labels that reach the threshold, and their probabilities.

        With `k=-1`, every label may come. For one text, the result is a tuple and an array. For a
        list of texts, it is a list of lists and a list of arrays.
        """
        if isinstance(text, str):
            ((labels, probabilities),) = self._predict([text], k, threshold)
            return tuple(labels), probabilities.astype(np.float64)
        predictions = list(self._predict(text, k, threshold))
        return [labels for labels, _ in predictions], [row for _, row in predictions]

    def test(self, path: PathLike, k: int = 1, threshold: float = 0.0) -> tuple[int, float, float]:
        """Return the number of a file's labelled lines, and the precision and the recall at `k`."""
        counts = self._count_labels(path, k, threshold)
        num_correct = counts.correct.total()
        precision = _divide(num_correct, counts.predicted.total())
        return counts.num_examples, precision, _divide(num_correct, counts.true.total())

    def test_label(
        self, path: PathLike, k: int = 1, threshold: float = 0.0
    ) -> dict[str, dict[str, float]]:
        """Return each label's "precision", "recall" and "f1score" on a file."""
        _, true, predicted, correct = self._count_labels(path, k, threshold)
        return {
            label: {
                "precision": _divide(correct[label], predicted[label]),
                "recall": _divide(correct[label], true[label]),
                "f1score": _divide(2 * correct[label], predicted[label] + true[label]),
            }
            for label in self.labels
        }

    def quantize(self, input: PathLike | None = None, cutoff: int = 0, **_: object) -> None:
        """Have `save_model` keep about `cutoff` features. What it saves is always quantised."""
        if self._model.stored is None:
            raise _UnusableError("only a model that nce-lm has trained can be quantised.")
        if cutoff:
            label_bytes = 4 * len(self._labels) * self.get_dimension()
            row_bytes = cutoff * shrunk_row_bytes(self.get_dimension())
            self._max_size = _FIXED_BYTES + label_bytes + row_bytes

    def save_model(self, path: PathLike) -> None:
        """Save the model as one file, which `load_model` reads. It replaces any that is there.

        A model that nce-lm has trained is saved as an export, which fastText itself cannot read.
        """
        if self._model.stored:
            self._classifier.export(path, max_size=self._max_size, overwrite=True)
            return
        with write_atomically(Path(path), self._model.files) as draft:
            draft.write_bytes(self._model.contents)

    def _predict(
        self, texts: Sequence[str], k: int, threshold: float
    ) -> Iterator[tuple[list[str], Array]]:
        if k < 1 and k != -1:
            raise _UnusableError("k needs to be 1 or higher, or -1 for every label.")
        top = len(self._labels) if k == -1 else min(k, len(self._labels))
        threshold += self._model.unlisted_probability
        batch_size = max(_MAX_PREDICTIONS_AT_ONCE // top, 1)
        for first in range(0, len(texts), batch_size):
            batch = list(texts[first : first + batch_size])
            packed = pack_strings(batch, self._model.needs_clean_text)
            label_ids, probabilities = self._model.predict(packed, top)
            rows = zip(self._labels[label_ids].tolist(), probabilities, strict=True)
            if probabilities.min() >= threshold:
                yield from rows
                continue
            sizes = (probabilities >= threshold).sum(1).tolist()
            for (labels, row), size in zip(rows, sizes, strict=True):
                yield labels[:size], row[:size]

    def _count_labels(self, path: PathLike, k: int, threshold: float) -> _LabelCounts:
        """As fastText does, pass over the labels that the model lacks, and lines with no other."""
        words_by_name = dict(zip(self._model.labels, self.labels, strict=True))
        config = Config(input=InputConfig(errors="skip"))
        num_examples = 0
        true, predicted, correct = Counter[str](), Counter[str](), Counter[str]()
        with python_names():
            for batch in read_examples_for(self._model, find_sources([path]), config):
                texts = [example.text.decode() for example in batch]
                predictions = self._predict(texts, k, threshold)
                for example, (labels, _) in zip(batch, predictions, strict=True):
                    truths = {
                        words_by_name[name] for name in example.labels if name in words_by_name
                    }
                    if truths:
                        num_examples += 1
                        true.update(truths)
                        predicted.update(labels)
                        correct.update(truths.intersection(labels))
        return _LabelCounts(num_examples, true, predicted, correct)


def load_model(path: PathLike) -> _FastText:
    """Load fastText's `.bin` or `.ftz`, or a classifier's run folder or export."""
    return _FastText(path)


def train_supervised(
    input: PathLike,
    *,
    label: str = LABEL_PREFIX,
    label_prefix: str | None = None,
    thread: int | None = None,
    seed: int = 0,
    pretrainedVectors: PathLike = "",
    autotuneValidationFile: PathLike = "",
    autotuneDuration: float | None = None,
    autotuneModelSize: str = "",
    **tuned_arguments: object,
) -> _FastText:
    """Train a classifier of nce-lm's on lines with labels. Nothing is kept until `save_model`.

    It tunes itself, so fastText's other arguments, such as `lr` and `epoch`, are accepted and have
    no effect.
    """
    for name in tuned_arguments:
        if name not in _TUNED_ARGUMENTS.split():
            raise TypeError(f"train_supervised() got an unexpected keyword argument {name!r}")
    settings = {
        "classifier.label_prefix": label_prefix or label,
        "input.errors": "skip",  # fastText passes over a line that has no label.
        "runtime.threads": thread,
        "train.seed": seed,
        "train.time": f"{autotuneDuration}s" if autotuneDuration else None,
    }
    folder = tempfile.TemporaryDirectory()
    try:
        classifier = train_classifier(
            input,
            valid=autotuneValidationFile or None,
            out=Path(folder.name, "run"),
            init_from=pretrainedVectors or None,
            settings=settings,
        )
    except NceLmError as error:
        folder.cleanup()
        raise _UnusableError(str(error)) from None
    model = _FastText(classifier)
    model._temporary_run = folder  # It is deleted with the model.
    model._max_size = f"{autotuneModelSize.upper()}B" if autotuneModelSize else None
    return model


def tokenize(text: str) -> list[str]:
    """Return the words between ASCII white space, with `</s>` for each line end."""
    return [
        word.decode() for word in text.replace("\n", " </s> ").replace("\0", " ").encode().split()
    ]


def _divide(numerator: int, denominator: int) -> float:
    return numerator / denominator if denominator else math.nan
