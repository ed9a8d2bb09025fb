"""How well a classifier does on labelled text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nce_lm.arrays import Floats, Ids
from nce_lm.classifier.model import Labeller, texts_of
from nce_lm.classifier.reading import Example, read_examples
from nce_lm.config.schema import Config
from nce_lm.errors import NceLmError, log
from nce_lm.sources.fields import listed
from nce_lm.sources.files import Source, name_of
from nce_lm.workers import threaded_map

_BINS, _CONFUSIONS = 15, 10

Answered = tuple[list[Example], Ids, Floats]  # each with its likeliest label and its probability


def evaluate(
    labeller: Labeller, sources: Sequence[Source], config: Config, threads: int
) -> dict[str, Any]:
    def answered(examples: list[Example]) -> Answered:
        return examples, *labeller.likeliest(texts_of([x.text for x in examples]), 1)

    batches = read_examples(sources, config, labeller.tidies)
    figures = figures_of(labeller.labels, threaded_map(answered, batches, threads))
    if not figures["examples"]:
        raise NceLmError(f"{name_of(sources)} is empty: it has no labelled text.")
    if unknown := figures["unknown_labels"]:
        log.warning(
            f"{labeller.path} lacks {len(unknown):,} of the labels in {name_of(sources)}, which "
            f"count as missed: {listed(unknown[:5])}."
        )
    return figures


def figures_of(names: list[str], batches: Iterable[Answered]) -> dict[str, Any]:
    """What `classifier eval --json` prints."""
    true, given, right, confused = (
        Counter[str](),
        Counter[str](),
        Counter[str](),
        Counter[tuple[str, str]](),
    )
    gaps = np.zeros(_BINS)  # between the probabilities in each bin and how often they were right
    for examples, best, chances in batches:
        pairs = [(x.labels, names[n]) for x, n in zip(examples, best.ravel().tolist(), strict=True)]
        true.update(name for labels, _ in pairs for name in labels)
        given.update(name for _, name in pairs)
        right.update(name for labels, name in pairs if name in labels)
        confused.update((x, name) for labels, name in pairs if name not in labels for x in labels)
        bins = (chances.ravel() * _BINS).astype(int).clip(max=_BINS - 1)
        gaps += np.bincount(bins, chances.ravel() - [name in x for x, name in pairs], _BINS)
    count, each = max(given.total(), 1), [2 * right[x] / n for x, n in (true + given).items()]
    return {
        "examples": given.total(),
        "precision_at_1": right.total() / count,
        "recall_at_1": right.total() / max(true.total(), 1),
        "macro_f1": sum(each) / max(len(each), 1),
        "calibration_error": float(abs(gaps).sum() / count),
        "confusions": [
            {"label": label, "predicted": name, "examples": times}
            for (label, name), times in confused.most_common(_CONFUSIONS)
        ],
        "unknown_labels": sorted(true.keys() - {*names}),
    }
