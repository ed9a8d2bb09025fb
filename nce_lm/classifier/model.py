"""A loaded classifier, which predicts the labels of texts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

from nce_lm import core
from nce_lm.base.arrays import Floats, Ids
from nce_lm.base.errors import ConfigError, NceLmError, suggest_name
from nce_lm.base.names import option
from nce_lm.classifier.embedding_head import embed_texts
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.storage.stored_model import StoredModel

LABEL_PREFIX = "__label__"  # It marks a word as a label, in fastText's format.

_MAX_LISTED_LABELS = 20  # A message lists no more than this.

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
    # Its run folder or exported file, or None for a fastText model. Predicting never reads this.
    stored: StoredModel | None = None
    embeddings: TextEmbeddings | None = None  # If it has an `EmbeddingHead`, they are its input.
    _idle_predictors: list[core.Predictor] = field(default_factory=list)

    @property
    def needs_clean_text(self) -> bool:
        """Whether its input must be clean text. fastText takes a text as it is written."""
        return self.stored is not None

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

    def label_id(self, label: str | None) -> int:
        """Return the id of the label that a user has named, or raise ConfigError."""
        if label is None:
            raise ConfigError(
                f"{self.path} is a classifier. Name one of its labels with {option('--label')}: "
                f"{self._listed_labels()}."
            )
        name = label.removeprefix(LABEL_PREFIX)
        if name not in self.labels:
            name = name.removesuffix(".0")  # A record's label 1.0 is read as "1".
        if name in self.labels:
            return self.labels.index(name)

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
