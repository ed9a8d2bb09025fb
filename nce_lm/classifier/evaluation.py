"""How well a classifier does on labelled text that it was not trained on."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Floats, Ids
from nce_lm.base.errors import NceLmError, log
from nce_lm.base.workers import threaded_map
from nce_lm.classifier.copies import (
    COPY_AGREEMENT,
    SIMILAR_AGREEMENT,
    CopyFinder,
    TrainedTexts,
    agreement_to_leave_out,
    histogram_of,
)
from nce_lm.classifier.examples import MAX_TEXT_BYTES
from nce_lm.classifier.model import Labeller, texts_of
from nce_lm.classifier.reading import Example, read_examples
from nce_lm.config.schema import Config
from nce_lm.io.fields import listed
from nce_lm.io.files import Source, name_of
from nce_lm.storage.layout import REPORT
from nce_lm.storage.stored_model import StoredModel

_CALIBRATION_BINS = 15
_CONFUSIONS_SHOWN = 10
_RATES = "precision_at_1", "recall_at_1", "macro_f1", "calibration_error"


class Answers(NamedTuple):
    """Examples, each with the number of its likeliest label and that label's probability."""

    examples: list[Example]
    labels: Ids
    probabilities: Floats

    def only(self, is_chosen: Booleans) -> "Answers":
        examples = list(compress(self.examples, is_chosen))
        return Answers(examples, self.labels[is_chosen], self.probabilities[is_chosen])


class Meter:
    """Adds up answers, and gives the figures that `classifier eval` prints."""

    def __init__(self, names: list[str]) -> None:
        """`names` are the model's labels."""
        self._names = names
        self._true = Counter[str]()
        self._predicted = Counter[str]()
        self._right = Counter[str]()
        self._confusions = Counter[tuple[str, str]]()
        # For each bin of probabilities: their sum, less the number of right answers.
        self._gaps = np.zeros(_CALIBRATION_BINS)

    @property
    def num_examples(self) -> int:
        return self._predicted.total()

    def add(self, answers: Answers) -> None:
        predicted = [self._names[number] for number in answers.labels.tolist()]
        pairs = list(zip(answers.examples, predicted, strict=True))
        is_right = np.array([name in example.labels for example, name in pairs], bool)
        self._true.update(name for example in answers.examples for name in example.labels)
        self._predicted.update(predicted)
        self._right.update(compress(predicted, is_right))
        for example, name in compress(pairs, ~is_right):
            self._confusions.update((label, name) for label in example.labels)
        bins = (answers.probabilities * _CALIBRATION_BINS).astype(int)
        bins = bins.clip(max=_CALIBRATION_BINS - 1)
        self._gaps += np.bincount(bins, answers.probabilities - is_right, _CALIBRATION_BINS)

    def figures(self) -> dict[str, Any]:
        """Return the figures. With no examples, the rates are None."""
        rates: list[float | None] = [None] * len(_RATES)
        if self.num_examples > 0:
            totals = self._true + self._predicted
            f1_scores = [2 * self._right[name] / total for name, total in totals.items()]
            rates = [
                self._right.total() / self.num_examples,
                self._right.total() / self._true.total(),
                sum(f1_scores) / len(f1_scores),
                float(abs(self._gaps).sum() / self.num_examples),
            ]
        confusions = [
            {"label": label, "predicted": name, "examples": count}
            for (label, name), count in self._confusions.most_common(_CONFUSIONS_SHOWN)
        ]
        return {
            "examples": self.num_examples,
            **dict(zip(_RATES, rates, strict=True)),
            "confusions": confusions,
            "unknown_labels": sorted(self._true.keys() - set(self._names)),
        }


def evaluate(
    labeller: Labeller,
    sources: Sequence[Source],
    config: Config,
    threads: int,
    leave_out: bool = True,
) -> dict[str, Any]:
    """Return what `classifier eval --json` prints.

    With `leave_out`, the figures are for the texts that the model was not trained on. If the files
    have no such text, they are the figures that training found on its held-out examples.
    """
    run = labeller.run
    trained = TrainedTexts.of_run(run) if run and leave_out else TrainedTexts.none()
    figures = measure(labeller, sources, config, threads, trained)
    name = name_of(sources)
    num_left_out = figures["left_out"]
    if run and figures["examples"] == 0:
        return figures | _held_out_figures(run, name)
    if trained.hash_limit < 1:
        log.info(f"{labeller.path} does not record all of its texts, so {name} must be new to it.")
    if num_left_out:
        log.warning(
            f"left out {num_left_out:,} of the {num_left_out + figures['examples']:,} texts of "
            f"{name}, because the model was trained on them or on near copies."
        )
    if unknown := figures["unknown_labels"]:
        log.warning(
            f"{labeller.path} lacks {len(unknown):,} of the labels in {name}, which "
            f"count as missed: {listed(unknown[:5])}."
        )
    return figures


def measure(
    labeller: Labeller,
    sources: Sequence[Source],
    config: Config,
    threads: int,
    trained: TrainedTexts,
) -> dict[str, Any]:
    """Return the figures for the texts that are not among the trained ones, and how many are."""
    batches = filter(None, read_examples(sources, config, labeller.tidies))
    first_batch = next(batches, None)
    if first_batch is None:
        raise NceLmError(f"{name_of(sources)} is empty: it has no labelled text.")
    finder = CopyFinder(trained, [example.text for example in first_batch])

    def answer(examples: list[Example]) -> tuple[Answers, Ids]:
        labels, probabilities = labeller.likeliest(texts_of([x.text for x in examples]), 1)
        agreements = finder.agreements([example.text[:MAX_TEXT_BYTES] for example in examples])
        return Answers(examples, labels.ravel(), probabilities.ravel()), agreements

    # What to leave out is known only at the end, so both choices are measured.
    meters = {limit: Meter(labeller.labels) for limit in (SIMILAR_AGREEMENT, COPY_AGREEMENT)}
    histogram = histogram_of(np.zeros(0, np.int32))
    for answers, agreements in threaded_map(answer, chain([first_batch], batches), threads):
        histogram += histogram_of(agreements)
        for limit, meter in meters.items():
            meter.add(answers.only(agreements < limit))
    meter = meters[agreement_to_leave_out(histogram)]
    return meter.figures() | {"left_out": int(histogram.sum()) - meter.num_examples}


def _held_out_figures(run: StoredModel, name: str) -> dict[str, Any]:
    """Return the figures from training, if it has any, for a file that has no new text."""
    with run.reading(REPORT):
        figures: dict[str, Any] | None = run.report["valid"]
    cause = f"the model was trained on every text of {name}, or on a near copy"
    remedy = "Give it new texts, or add --no-leave-out to measure the learnt ones."
    if figures is None:
        log.warning(f"{cause}, so there are no figures. {remedy}")
        return {}
    log.warning(f"{cause}. These are the figures on the examples that training held out. {remedy}")
    return figures
