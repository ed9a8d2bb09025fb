"""A loaded classifier, which predicts the labels of texts or, if it is a scorer, their scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Doubles, Floats, Ids
from nce_lm.base.errors import ConfigError, NceLmError, suggest_name
from nce_lm.base.names import command, is_in_command, option
from nce_lm.classifier.calibration import Calibration
from nce_lm.classifier.embedding_head import embed_texts
from nce_lm.classifier.label_sets import LabelMatcher
from nce_lm.classifier.score_scale import ScoreScale
from nce_lm.config.schema import LABEL_PREFIX, Config
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.storage.stored_model import StoredModel

_MAX_LISTED_LABELS = 20  # A message lists no more than this.
_FASTTEXT_EPSILON = 1e-5  # fastText adds it to a probability before it takes the logarithm.

Result = TypeVar("Result")


class OutputKind(IntEnum):
    """How the core turns scores into probabilities. See `core/classifier/classifier.h`."""

    SOFTMAX = 0
    SIGMOIDS = 1
    FASTTEXT_SIGMOIDS = 2
    FASTTEXT_TREE = 3


@dataclass(frozen=True)
class ClassifierModel:
    """A classifier that is ready to predict, wherever it was loaded from. Threads may share it."""

    path: Path  # As the user wrote it, for messages.
    labels: list[str]  # The labels' names. A label's id is its index here.
    core_model: core.Classifier
    files: list[Path]  # What it was loaded from.
    identity: Sequence[object]  # Values that tell it from any other model.
    label_words: list[str]  # The labels as the lines of its training text had them.
    output_kind: OutputKind
    # Its run folder or exported file, or None for a fastText model. Predicting never reads this.
    stored: StoredModel | None = None
    embeddings: TextEmbeddings | None = None  # If it has an `EmbeddingHead`, they are its input.
    scoring: tuple[ScoreScale, Calibration] | None = None  # If it is a scorer.
    contents: Any = None  # For a fastText model, the bytes of its file.
    _idle_predictors: list[core.Predictor] = field(default_factory=list)

    @property
    def needs_clean_text(self) -> bool:
        """Whether its input must be clean text. fastText takes a text as it is written."""
        return self.stored is not None

    @property
    def is_scorer(self) -> bool:
        return self.scoring is not None

    @property
    def unlisted_probability(self) -> float:
        """fastText's tree lists no label that is less than this above the caller's threshold."""
        return _FASTTEXT_EPSILON if self.output_kind == OutputKind.FASTTEXT_TREE else 0.0

    def reading_config(self, config: Config) -> Config:
        """Return the settings by which to read examples for this model, given the user's."""
        given = config.classifier
        if given.score is not None and not self.is_scorer:
            raise ConfigError(
                f"{self.path} predicts labels, and no score. Name the labels' field with "
                f"{option('--label')}."
            )
        if not self.stored:
            return config
        trained = self.stored.config.classifier
        settings = replace(given, label_prefix=trained.label_prefix)
        if self.is_scorer:
            settings = replace(
                settings, label=None, score=given.score or given.label or trained.score
            )
        return replace(config, classifier=settings)

    def predict(self, texts: core.Texts, top: int) -> tuple[Ids, Floats]:
        """Return each text's likeliest labels and their probabilities, both as [texts, top].

        If the model has fewer than `top` labels, all of them are returned.
        """
        top = min(top, len(self.labels))
        label_ids, probabilities = self._call_predictor(core.Predictor.predict, texts, top)
        return label_ids.reshape(-1, top), probabilities.reshape(-1, top)

    def predict_names(self, texts: core.Texts, top: int) -> list[list[tuple[str, float]]]:
        """Do as `predict` does, but return a list of (name, probability) for each text."""
        top = min(top, len(self.labels))
        return self._call_predictor(core.Predictor.predict_names, texts, top, self.labels)

    def probabilities(self, texts: core.Texts, label_id: int) -> Floats:
        """Return, for each text, the probability of the label with that id."""
        return self._call_predictor(core.Predictor.probabilities, texts, label_id)

    def scores(self, texts: core.Texts) -> Doubles:
        """Return a scorer's score for each text."""
        assert self.scoring
        scale, calibration = self.scoring
        logits, trusts = self._call_predictor(core.Predictor.scores, texts)
        return scale.predict(logits.reshape(-1, len(self.labels)), trusts, calibration)

    def figures(self, texts: core.Texts, label_id: int) -> Array:
        """Return each text's score if it is a scorer, and otherwise that label's probability."""
        return self.scores(texts) if self.is_scorer else self.probabilities(texts, label_id)

    def evidence(self, texts: core.Texts, label_id: int) -> Doubles:
        """Do as `figures` does, but give the label's log-odds, which do not level off near 1."""
        if self.is_scorer:
            return self.scores(texts)
        if self.output_kind == OutputKind.FASTTEXT_SIGMOIDS:
            probabilities = self.probabilities(texts, label_id).astype(np.float64)
            return np.log(probabilities + _FASTTEXT_EPSILON) - np.log1p(
                _FASTTEXT_EPSILON - probabilities
            )
        flat_scores, _ = self._call_predictor(core.Predictor.scores, texts)
        scores = flat_scores.reshape(-1, len(self.labels)).astype(np.float64)
        if self.output_kind == OutputKind.SIGMOIDS or len(self.labels) == 1:
            return scores[:, label_id]
        if self.output_kind == OutputKind.FASTTEXT_TREE:  # These are probabilities already.
            scores = np.log(scores + np.finfo(np.float32).tiny)
        rivals = np.logaddexp.reduce(np.delete(scores, label_id, axis=1), axis=1)
        return np.asarray(scores[:, label_id] - rivals)

    def label_id(self, label: str | None) -> int:
        """Return the id of the label that a user has named, or raise ConfigError.

        A scorer takes no label, and gives 0.
        """
        if self.is_scorer and label is not None:
            raise ConfigError(
                f"{self.path} is a scorer, which has no labels. Leave out {option('--label')}."
            )
        if self.is_scorer:
            return 0
        if label is None:
            hint = ""
            if is_in_command():
                hint = f" To see each line's likeliest label, use {command('classifier predict')}."
            raise ConfigError(
                f"{self.path} is a classifier. Name one of its labels with {option('--label')}: "
                f"{self._listed_labels()}.{hint}"
            )
        name = label.removeprefix(LABEL_PREFIX)
        if known_name := LabelMatcher(self.labels).find(name):
            return self.labels.index(known_name)

        hint = suggest_name(name, self.labels)
        lists_every_label = hint.startswith("Choose from")  # It does if no label is near.
        if lists_every_label:  # There may be thousands.
            hint = f"Its labels are: {self._listed_labels()}."
        raise ConfigError(f"{self.path} has no label {name!r}. {hint}")

    def _listed_labels(self) -> str:
        names = self.labels[:_MAX_LISTED_LABELS]
        if len(self.labels) > _MAX_LISTED_LABELS:
            names.append("…")
        return ", ".join(names)

    def _call_predictor(
        self, method: Callable[..., Result], texts: core.Texts, *arguments: object
    ) -> Result:
        """Call that method of a `core.Predictor` that no other thread is using."""
        # A list's `pop` and `append` are atomic. A lock could be left held by a fork.
        try:
            predictor = self._idle_predictors.pop()
        except IndexError:
            predictor = core.Predictor(self.core_model)
        try:
            return method(predictor, texts, embed_texts(self.embeddings, texts), *arguments)
        except ValueError as error:
            raise NceLmError(f"{self.path} is damaged ({error}). Copy it again.") from None
        finally:
            self._idle_predictors.append(predictor)
