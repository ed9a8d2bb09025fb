"""The *figures* that the formats `jsonl` and `records` give for each record, such as its tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Doubles
from nce_lm.base.logarithms import LN_10
from nce_lm.io.batches import Batch
from nce_lm.lm.scoring.scores import Scores
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.pipelines.pipeline import LanguageModelPipeline


class BatchFigures(NamedTuple):
    """A batch of records with their figures."""

    batch: Batch
    # Each array has the shape [records]. In JSON, a name such as "a.b" is the key b inside a.
    columns: dict[str, Array]
    is_skipped: Booleans

    def as_objects(self) -> list[dict[str, Any] | None]:
        """Return each record's figures as a dictionary for JSON, or None if it was skipped."""
        objects: list[Any] = [{} for _ in range(len(self.is_skipped))]
        for name, column in self.columns.items():
            parent_key, _, key = name.rpartition(".")
            parents = objects
            if parent_key:
                parents = [figures.setdefault(parent_key, {}) for figures in objects]
            for parent, value in zip(parents, column.tolist(), strict=True):
                parent[key] = value
        for index in np.flatnonzero(self.is_skipped).tolist():
            objects[index] = None
        return objects


def compute_figures(pipeline: LanguageModelPipeline | ClassifierPipeline) -> Iterator[BatchFigures]:
    """Yield each batch with its figures, rounded as they are to be shown."""
    if isinstance(pipeline, ClassifierPipeline):
        return _classifier_figures(pipeline)
    return _language_model_figures(pipeline)


def _classifier_figures(pipeline: ClassifierPipeline) -> Iterator[BatchFigures]:
    label = pipeline.classifier.labels[pipeline.label_index]
    for batch, probabilities, _ in pipeline.labelled(all_columns=True):
        columns: dict[str, Array] = {
            "label": np.full(len(probabilities), label),
            "probability": _round_to_digits(probabilities, 6),
        }
        yield BatchFigures(batch, columns, np.isnan(probabilities))


def _language_model_figures(pipeline: LanguageModelPipeline) -> Iterator[BatchFigures]:
    for scored in pipeline.scored(all_columns=True):
        columns = _columns(scored.scores)
        for against in scored.other_scores:
            columns |= {f"against.{name}": column for name, column in _columns(against).items()}
            columns["difference"] = scored.scores.differences(against).round(6)
        yield BatchFigures(scored.batch, columns, np.isnan(scored.scores.log_probs))


def _columns(scores: Scores) -> dict[str, Array]:
    columns: dict[str, Array] = {
        "log10_prob": (scores.log_probs / LN_10).round(6),
        "perplexity": _round_to_digits(scores.perplexities, 7),
        "tokens": scores.token_counts,
        "oov": scores.oov_counts,
        "bits_per_byte": (scores.bits / scores.byte_counts).round(6),
    }
    if scores.repetitions is not None:
        columns["repetition"] = scores.repetitions.round(6)
    return columns


def _round_to_digits(values: Doubles, significant_digits: int) -> Doubles:
    number_format = f"%.{significant_digits}g"
    return np.array([float(number_format % value) for value in values.tolist()])
