"""A classifier at work, and how one of ours is stored."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids
from nce_lm.base.errors import ConfigError, NceLmError, suggest
from nce_lm.classifier.features import dictionary_of
from nce_lm.classifier.migrations import upgrade_classifier
from nce_lm.config.schema import ClassifierConfig
from nce_lm.storage.layout import FEATURES, LABELS
from nce_lm.storage.quantisation import dequantise, quantise
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays

PREFIX = "__label__"
SOFTMAX, SIGMOIDS, FASTTEXT_SIGMOIDS, FASTTEXT_TREE = range(4)  # as `core/classifier.h` has them

Result = TypeVar("Result")

_MOST_LISTED = 20
_BLOCK_NUMBERS = 1 << 17


def texts_of(texts: Sequence[bytes]) -> core.Texts:
    return core.Texts(b"".join(texts), np.cumsum([0, *map(len, texts)]))


@dataclass(frozen=True)
class Labeller:
    """Ours or fastText's. Threads may share it."""

    path: Path
    labels: list[str]
    model: core.Classifier
    files: list[Path]
    identity: Sequence[object]  # tells it from any other
    run: StoredModel | None = None
    _idle: list[core.Predictor] = field(default_factory=list)

    @property
    def tidies(self) -> bool:
        """fastText takes a text as it is written."""
        return self.run is not None

    def likeliest(self, texts: core.Texts, top: int) -> tuple[Ids, Floats]:
        """Return each text's likeliest labels and their probabilities, both as [texts, top].

        If the model has fewer than `top` labels, all of them are returned.
        """
        top = min(top, len(self.labels))
        labels, probabilities = self._run(core.Predictor.predict, texts, top)
        return labels.reshape(-1, top), probabilities.reshape(-1, top)

    def chances(self, texts: core.Texts, label: int) -> Floats:
        """Return the probability of that label for each text."""
        return self._run(core.Predictor.probabilities, texts, label)

    def number_of(self, label: str | None) -> int:
        listed = ", ".join(self.labels[:_MOST_LISTED]) + ", …" * (len(self.labels) > _MOST_LISTED)
        if label is None:
            raise ConfigError(
                f"{self.path} is a classifier. Name one of its labels with --label: {listed}."
            )
        if (name := label.removeprefix(PREFIX)) not in self.labels:
            name = name.removesuffix(".0")  # as records' labels are read
        if name not in self.labels:
            hint = suggest(name, self.labels)
            hint = f"Its labels are: {listed}." if hint.startswith("Choose") else hint
            raise ConfigError(f"{self.path} has no label {name!r}. {hint}")
        return self.labels.index(name)

    def _run(self, method: Callable[..., Result], *arguments: object) -> Result:
        """Call that method of a `core.Predictor` that no other thread is using."""
        try:  # with no lock, which a fork could leave held
            predictor = self._idle.pop()
        except IndexError:
            predictor = core.Predictor(self.model)
        try:
            return method(predictor, *arguments)
        except ValueError as error:
            raise NceLmError(f"{self.path} is damaged ({error}). Copy it again.") from None
        finally:
            self._idle.append(predictor)


def weights_of(run: StoredModel) -> Arrays:
    """Return a classifier's weights, as today's format has them."""
    with run.reading(FEATURES):
        return upgrade_classifier(run.tensors(FEATURES).arrays)


def labeller_of(run: StoredModel) -> Labeller:
    with run.reading(LABELS):
        labels = [*map(str, json.loads(run.read_text(LABELS)))]
    with run.reading(FEATURES):
        weights = weights_of(run)
        if len(weights["biases"]) != len(labels):
            raise ValueError(f"it does not match {LABELS}")
        return Labeller(
            run.path,
            labels,
            core_of(weights, run.config.classifier),
            run.files(),
            run.identity,
            run,
        )


def core_of(weights: Arrays, features: ClassifierConfig) -> core.Classifier:
    """Return the core's model for these weights, which `docs/reference.md` lists."""
    codes = weights["codes"]
    scale, shift = weights["calibration"]
    dim = weights["vectors"].shape[1]
    row_scales = weights.get("scales", ())
    mean_row = np.zeros(dim, np.float32)
    return core.Classifier(
        dictionary=dictionary_of(features, int(weights["reference_length"]), weights["buckets"]),
        table=[(len(codes), _bits_of(weights), codes.view(np.uint8), row_scales, mean_row)],
        dim=dim,
        vectors=scale * weights["vectors"],
        biases=scale * weights["biases"] + shift,
        output=SOFTMAX if weights["are_exclusive"] else SIGMOIDS,
        children=(),
        competition=float(weights["competition"]),
        knots=weights["knots"],
        knot_logits=weights["knot_logits"],
        full_coverage=weights["full_coverage"],
        counts_symbols=weights["counts_symbols"],
    )


def packed(table: Floats, bits: int) -> Arrays:
    blocks = np.array_split(table, 1 + table.size // _BLOCK_NUMBERS)
    parts = [quantise(block, bits, is_centred=False) for block in blocks]
    return {name: np.concatenate([x[name] for x in parts]) for name in ("codes", "scales")}


def rows_of(weights: Arrays, places: Array | slice) -> Floats:
    mean = np.zeros(weights["vectors"].shape[1], np.float32)
    tier = {name: weights[name][places] for name in ("codes", "scales")}
    return dequantise(tier | {"mean": mean}, _bits_of(weights))


def _bits_of(weights: Arrays) -> int:
    codes = weights["codes"]
    return int(8 * codes.itemsize * codes.shape[1] // weights["vectors"].shape[1])
