"""The *figures* that the formats `jsonl` and `records` give for each record, such as its tokens."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Booleans
from nce_lm.base.logarithms import LN_10
from nce_lm.io.batches import Batch
from nce_lm.lm.scoring.scores import Scores
from nce_lm.pipelines.chain import ModelChain, ModelPipeline, Step
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.pipelines.output.json_values import round_to_digits, values_as_json
from nce_lm.pipelines.pipeline import LanguageModelPipeline


class BatchFigures(NamedTuple):
    """A batch of records with their figures."""

    batch: Batch
    # Each array has the shape [records]. In JSON, a name such as "a.b" is the key b inside a.
    columns: dict[str, Array]
    is_skipped: Booleans

    def as_json(self) -> list[bytes]:
        """Return each record's figures as `json.dumps` writes them, or null if it was skipped."""
        layout: dict[str, Any] = {}
        for name in self.columns:  # The keys inside one parent are next to each other.
            parent_key, _, key = name.rpartition(".")
            parent = layout.setdefault(parent_key, {}) if parent_key else layout
            parent[key] = None
        template = json.dumps(layout).replace(": null", ": %b").encode()
        rows = zip(*map(values_as_json, self.columns.values()), strict=True)
        objects = [template % row for row in rows]
        for index in np.flatnonzero(self.is_skipped).tolist():
            objects[index] = b"null"
        return objects


def compute_figures(pipeline: ModelPipeline | ModelChain) -> Iterator[BatchFigures]:
    """Yield each batch with its figures, rounded as they are to be shown."""
    if isinstance(pipeline, ModelChain):
        return _figures_of_several(pipeline)
    if isinstance(pipeline, ClassifierPipeline):
        return _classifier_figures(pipeline)
    return _language_model_figures(pipeline)


def _figures_of_several(chain: ModelChain) -> Iterator[BatchFigures]:
    """Yield the figures of all the models, with each model's under its name."""
    names = _name_members(chain)
    for chained in chain.run([Step(compute_figures)] * len(names), all_columns=True):
        columns: dict[str, Array] = {}
        for name, (_, figures) in zip(names, chained.results, strict=True):
            columns |= {f"{name}.{key}": column for key, column in figures.columns.items()}
        yield BatchFigures(chained.batch, columns, figures.is_skipped)


def _name_members(chain: ModelChain) -> list[str]:
    """Name each model after its folder or file: `runs/wiki` is wiki, and `lid.176.ftz` lid_176."""
    names: list[str] = []
    for member in chain.members:
        if isinstance(member, ClassifierPipeline):
            path = member.classifier.path
        else:
            path = member.scorer.model.source.path
        name = re.sub(r"\W+", "_", path.stem if path.is_file() else path.absolute().name)
        while not name or name in names:
            name += f"_{len(names) + 1}"
        names.append(name)
    return names


def _classifier_figures(pipeline: ClassifierPipeline) -> Iterator[BatchFigures]:
    classifier = pipeline.classifier
    for batch, figures, _ in pipeline.labelled(all_columns=True):
        rounded = round_to_digits(figures, 6)
        columns: dict[str, Array] = {"score": rounded}
        if not classifier.is_scorer:
            label = classifier.labels[pipeline.label_index]
            columns = {"label": np.full(len(figures), label), "probability": rounded}
        yield BatchFigures(batch, columns, np.isnan(figures))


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
        "perplexity": round_to_digits(scores.perplexities, 7),
        "tokens": scores.token_counts,
        "oov": scores.oov_counts,
        "bits_per_byte": (scores.bits / scores.byte_counts).round(6),
    }
    if scores.repetitions is not None:
        columns["repetition"] = scores.repetitions.round(6)
    return columns
