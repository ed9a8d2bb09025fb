"""Fits one model: its rows by SGD in the core, and then its calibration."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.arrays import Array, Floats, Ids, Numbers, aligned_zeros
from nce_lm.classifier.evaluation import figures_of
from nce_lm.classifier.examples import Examples
from nce_lm.classifier.features import are_used, dictionary_of
from nce_lm.classifier.model import core_of, rows_of, texts_of
from nce_lm.config.schema import ClassifierConfig, Config
from nce_lm.errors import NceLmError
from nce_lm.nn.distributions import alias_table
from nce_lm.progress import Update, ignore
from nce_lm.storage.tensors import Arrays
from nce_lm.training.fused import OBJECTIVES
from nce_lm.training.loop import Budget
from nce_lm.workers import side_by_side

MOST_NUMBERS = 1 << 26  # in the table
FEW_LABELS = 1024  # with more, NCE is quicker than meeting them all

_MANY_ROWS = 1 << 19  # with more, those of a single text are not worth their room
_BATCH = 16
_STEP_BYTES, _FEWEST_STEPS = (
    1 << 19,
    50,
)  # for each thread; and in all, so that the rate falls smoothly
# A row's rate goes by its inverse document frequency, to that power. So does tf-idf's, to the
# second.
_RARITY_POWER, _NGRAM_RATE = 3, 0.25
_OUTPUT_RATE = 0.2


class Sample(NamedTuple):
    """The examples whose lots are from `low` to under `high`."""

    examples: Examples
    low: float
    high: float

    def blocks(self, seed: int = 0) -> Iterator[Numbers]:
        return self.examples.shuffled(self.low, self.high, seed)


class Census(NamedTuple):
    buckets: Ids
    counts: Array  # of the texts that have each
    texts: int


def census_of(sample: Sample, features: ClassifierConfig, update: Update = ignore) -> Census:
    cells, dictionary, texts = np.zeros(core.BUCKETS, np.uint32), dictionary_of(features), 0
    for block in sample.blocks():
        for some in np.array_split(
            np.sort(block),
            1 + len(block) * sample.examples.size // sample.examples.count // (16 * _STEP_BYTES),
        ):
            dictionary.count(sample.examples.texts, some, cells)
            update(texts := texts + len(some))
    buckets = np.flatnonzero(cells > 0).astype(np.int32)
    return Census(buckets, cells[buckets] >> 12, texts)


def fit(
    sample: Sample,
    census: Census,
    plan: Config,
    parent: Arrays,
    threads: int,
    started: float,
    update: Update = ignore,
) -> Arrays:
    """`parent` has the weights to start from, or is empty. Threads share them without locks."""
    examples, train, random = sample.examples, plan.train, np.random.default_rng(plan.train.seed)
    assert train.epochs and train.row_learning_rate
    weights = _first_weights(examples, census, plan, parent, random)
    counts, labels, draws = weights["counts"], len(examples.names), plan.noise.samples or 0
    rates = (1 + np.log((1 + max(census.texts, counts.max())) / (1 + counts))) ** _RARITY_POWER
    rates *= np.where(weights["buckets"] < core.BUCKETS // 2, 1, _NGRAM_RATE) / np.average(
        rates, weights=counts
    )
    q = (q := np.sqrt(examples.counts + 1)) / q.sum()
    objective, (kept, aliases) = plan.objective.name, alias_table(q)
    learn = core.LabelModel(
        **{x: getattr(examples, x) for x in ("texts", "labels", "label_edges")},
        **{x: weights[x] for x in ("vectors", "biases")},
        table=weights["codes"],
        dictionary=dictionary_of(plan.classifier, weights["buckets"]),
        dim=plan.model.dim,
        batch=_BATCH,
        objective=OBJECTIVES.index("sampled-softmax" if objective == "softmax" else objective),
        are_exclusive=bool(weights["are_exclusive"]),
        dropout=plan.model.dropout or 0.0,
        # Separate questions about few labels are best asked along directions that stay apart.
        output_rate=_OUTPUT_RATE if weights["are_exclusive"] or labels > FEW_LABELS else 0.0,
        squares=np.zeros(2 * labels, np.float32),
        rates=rates.astype(np.float32),
        log_q=np.log(q).astype(np.float32),
    ).learn

    def drawn(chosen: Numbers) -> tuple[Numbers, Ids, int]:
        cells = (points := random.random(math.ceil(len(chosen) / _BATCH) * draws) * labels).astype(
            int
        )
        noise = np.where(points - cells < kept[cells], cells, aliases[cells])
        return chosen, noise.astype(np.int32), int(random.integers(2**63))

    def step(rate: float, piece: tuple[Numbers, Ids, int]) -> float:
        return learn(*piece[:2], rate, piece[2])

    size = min(
        threads * _STEP_BYTES * examples.count / examples.size,
        train.epochs * census.texts / _FEWEST_STEPS,
        1 << 14,
    )
    budget, done = Budget(plan, census.texts, started), 0
    for chosen in _steps(
        (x for epoch in count() for x in sample.blocks(train.seed + epoch)), math.ceil(size)
    ):
        if (spent := budget.spent(done)) == 1 and done:
            break
        pieces = [*map(drawn, np.array_split(chosen, threads))]
        loss = sum(side_by_side(partial(step, train.row_learning_rate * (1 - spent)), pieces))
        if not math.isfinite(loss):
            raise NceLmError("training diverged. Lower train.row_learning_rate with --set.")
        done += len(chosen)
        update(spent, f"loss {loss / len(chosen):.3f}")
    return weights | {"trained": np.array(done)}


def calibrated(
    weights: Arrays, plan: Config, held_out: Sample
) -> tuple[Floats, float, dict[str, Any]]:
    """The scale and the shift of the scores that suit those examples, their loss and figures."""
    examples, labels = held_out.examples, len(weights["biases"])
    chosen = np.concatenate([*held_out.blocks()])[: max(MOST_NUMBERS // 16 // labels, 200)]
    some, numbers = (
        [examples[x] for x in chosen.tolist()],
        {x: n for n, x in enumerate(examples.names)},
    )
    hidden = core.Predictor(core_of(weights, plan.classifier)).hidden(
        texts_of([x.text for x in some])
    )
    scores = hidden.reshape(len(some), -1) @ weights["vectors"].T + weights["biases"]
    truths = np.zeros_like(scores)
    for row, example in zip(truths, some, strict=True):
        row[[numbers[x] for x in example.labels]] = 1 / (
            len(example.labels) if weights["are_exclusive"] else 1
        )
    calibration, loss, chances = (_temperature if weights["are_exclusive"] else _platt)(
        scores, truths
    )
    figures = figures_of(
        examples.names, [(some, chances.argmax(1).astype(np.int32), chances.max(1))]
    )
    return np.array(calibration, np.float32), loss / len(some), figures


def _temperature(scores: Floats, truths: Floats) -> tuple[list[float], float, Floats]:
    """By Newton's method. A weak prior keeps a few examples, all right, from making it certain."""
    scores, scale = scores - scores.max(1, keepdims=True), 1.0
    for _ in range(10):
        chances = np.exp(scale * scores)
        chances /= (totals := chances.sum(1, keepdims=True))
        loss, means = (
            np.log(totals).sum() - scale * np.vdot(scores, truths),
            np.vecdot(chances, scores),
        )
        slope = means.sum() - np.vdot(scores, truths) + scale - 1
        step = float(slope / (np.vdot(chances * scores, scores) - means @ means + 1))
        if abs(step) < 0.01 * scale:
            break
        scale = min(max(scale - step, scale / 2), 2 * scale)
    return [scale, 0], float(loss), chances


def _platt(scores: Floats, truths: Floats) -> tuple[list[float], float, Floats]:
    """The same for separate probabilities, which need a shift too."""
    inputs, values = (
        np.stack([scores.ravel(), np.ones(scores.size, np.float32)]),
        np.array([1, 0], np.float32),
    )
    for _ in range(10):
        chances = 1 / (1 + np.exp(-(logits := (values @ inputs).clip(-30, 30))))
        slopes = inputs @ (chances - truths.ravel()) + values - [1, 0]
        step = np.linalg.solve(inputs * (chances * (1 - chances)) @ inputs.T + np.eye(2), slopes)
        if abs(step).max() < 0.01:
            break
        values -= step / max(1, 3 * abs(step[0]) / values[0])
    loss = np.log1p(np.exp(logits)).sum() - np.vdot(logits, truths)
    return values.tolist(), float(loss), chances.reshape(scores.shape)


def _steps(blocks: Iterable[Numbers], size: int) -> Iterator[Numbers]:
    return (block[at : at + size] for block in blocks for at in range(0, len(block), size))


def _first_weights(
    examples: Examples, census: Census, plan: Config, parent: Arrays, random: np.random.Generator
) -> Arrays:
    """Rows start at zero, and labels as far apart as the width allows."""
    dim, labels, is_used = (
        plan.model.dim or 0,
        len(examples.names),
        are_used(census.buckets, plan.classifier),
    )
    buckets, counts = census.buckets[is_used], census.counts[is_used]
    if parent:  # the larger count, since some of the texts are the parent's own
        cells = np.zeros(core.BUCKETS, np.uint32)
        cells[parent["buckets"]] = parent.get("counts", 2)
        cells[buckets] = np.maximum(cells[buckets], counts)
        counts = cells[buckets := np.flatnonzero(cells > 0).astype(np.int32)]
    if len(counts) > (most := min(MOST_NUMBERS // dim, max(int((counts > 1).sum()), _MANY_ROWS))):
        kept = np.sort(np.argsort(~counts, kind="stable")[:most])
        buckets, counts = buckets[kept], counts[kept]
    table, vectors = aligned_zeros(len(buckets), dim), aligned_zeros(labels, dim)
    vectors[:] = (
        np.eye(labels, dim) if labels <= dim else random.standard_normal((labels, dim), np.float32)
    )
    if dim < labels <= FEW_LABELS:
        vectors[:] = np.linalg.qr(vectors)[0]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    biases = np.log((examples.counts + 0.5) / (examples.count + 1)).astype(np.float32)
    if parent:
        _, rows, places = np.intersect1d(buckets, parent["buckets"], True, return_indices=True)
        old, width = parent["vectors"].shape
        table[rows, :width], vectors[:old] = rows_of(parent, places), 0
        vectors[:old, :width] = parent["vectors"]
    several = examples.have_several_labels or not parent.get("are_exclusive", True)
    return {
        "buckets": buckets,
        "counts": counts,
        "codes": table,
        "vectors": vectors,
        "biases": biases,
        "calibration": np.array([1, 0], np.float32),
        "are_exclusive": np.array(not (several and plan.objective.name == "binary"), np.uint8),
    }
