"""Fits one model's rows, by SGD in the core."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.arrays import Array, Flags, Ids, Numbers, aligned_zeros
from nce_lm.classifier.examples import KEPT, Examples
from nce_lm.classifier.features import are_used, dictionary_of
from nce_lm.classifier.model import rows_of
from nce_lm.config.schema import ClassifierConfig, Config
from nce_lm.errors import NceLmError
from nce_lm.nn.distributions import alias_table
from nce_lm.progress import Update, ignore
from nce_lm.storage.tensors import Arrays
from nce_lm.training.fused import OBJECTIVES
from nce_lm.training.loop import Budget
from nce_lm.workers import side_by_side

_MOST_NUMBERS = 1 << 26  # in the table
FEW_LABELS = 1024  # with more, NCE is quicker than meeting them all

_MANY_ROWS = 1 << 19  # with more, those of a single text are not worth their room
_BATCH = 16
_STEP_BYTES = 1 << 19  # for each thread
_FEWEST_STEPS = 50  # so that the rate falls smoothly
# A row's rate goes by its inverse document frequency, to that power. So does tf-idf's, to the
# second.
_RARITY_POWER, _NGRAM_RATE = 3, 0.25
_OUTPUT_RATE = 0.2


class Sample(NamedTuple):
    examples: Examples
    takes: Callable[[Array], Flags]  # by their lots

    @property
    def size(self) -> int:
        return self.examples.count_of(self.takes)

    def blocks(self, seed: int = 0) -> Iterator[Numbers]:
        return self.examples.shuffled(self.takes, seed)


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
            # A parent has counted those that it kept.
            dictionary.count(sample.examples.texts, some[sample.examples.lots[some] < KEPT], cells)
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
        cells[parent["buckets"]] = parent["counts"]
        cells[buckets] = np.maximum(cells[buckets], counts)
        counts = cells[buckets := np.flatnonzero(cells > 0).astype(np.int32)]
    if len(counts) > (most := min(_MOST_NUMBERS // dim, max(int((counts > 1).sum()), _MANY_ROWS))):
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
    is_exclusive = not (examples.have_several_labels(parent) and plan.objective.name == "binary")
    is_alike = parent.get("are_exclusive") == is_exclusive
    return {
        "buckets": buckets,
        "counts": counts,
        "codes": table,
        "vectors": vectors,
        "biases": biases,
        "calibration": parent["calibration"] if is_alike else np.array([1, 0], np.float32),
        "are_exclusive": np.array(is_exclusive, np.uint8),
    }
