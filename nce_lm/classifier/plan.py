"""Chooses the open settings: by rule, and then by trials on held-out examples."""

import math
import time
from collections.abc import Iterator, Mapping

from nce_lm import core
from nce_lm.arrays import Array, Flags
from nce_lm.classifier.calibration import ENOUGH, Trial, calibrated
from nce_lm.classifier.examples import LEARNT, USUAL, Examples
from nce_lm.classifier.fitting import FEW_LABELS, Sample, census_of, fit
from nce_lm.config.schema import Config, seconds_in, settled, updated, value_of
from nce_lm.errors import ConfigError
from nce_lm.progress import task
from nce_lm.storage.tensors import Arrays
from nce_lm.training.rules import Rule, to_three_figures
from nce_lm.workers import threaded_map

MAX_DIM = 1024

_EPOCHS = Rule(4, {"examples": (1e4, -0.35)}, 1, 30)
_SMALL_BYTES, _LARGE_BYTES = 4 << 20, 32 << 20
_WIDTHS = {_SMALL_BYTES: 256, _LARGE_BYTES: 128, math.inf: 64}  # at most, for up to so much text
_TRIALS_SHARE = 0.4  # of a time limit
_MARGIN = 0.02  # of the cost, that a change has to save
_PARALLEL_TRIALS = 2
_FOLDS, _FOLD_SHARE = 7, 0.03  # the last is of a time limit


def first_plan(
    config: Config, given: Mapping[str, object], examples: Examples, parent: Arrays
) -> Config:
    labels, dim = len(examples.names), config.model.dim or 0
    if dim % core.LINE or dim > MAX_DIM:
        raise ConfigError(f"--dim must be a multiple of {core.LINE}, up to {MAX_DIM:,}.")
    is_many, has_several = labels > FEW_LABELS, examples.have_several_labels(parent)
    if "objective.name" not in given:
        needs_noise = is_many or config.noise.samples
        name = "binary" if has_several else "ranking" if needs_noise else "softmax"
        config = updated(config, {"objective.name": name})
    objective = config.objective.name
    if objective == "softmax" and config.noise.samples:
        raise ConfigError("softmax meets every label and draws no noise. Leave out -k.")
    meets_all = objective == "softmax" or (objective == "binary" and has_several and not is_many)
    widest = max(next(x for size, x in _WIDTHS.items() if examples.size < size), 128 * is_many)
    rates = {
        "train.epochs": _EPOCHS(examples=examples.count),
        "train.row_learning_rate": 3 if has_several else 1,
    }
    return settled(
        config,
        to_three_figures(rates)
        | {
            "model.dim": max(
                min(labels + -labels % core.LINE, widest),
                parent["vectors"].shape[1] if parent else 0,
            ),
            # It costs nothing there, and saves time.
            "model.dropout": 0.5 * (examples.size > _LARGE_BYTES),
            "noise.samples": None if meets_all else 256,
            "classifier.pairs": True,
            "classifier.characters": "2-4",
        },
    )


def best_trial(
    config: Config, plan: Config, sample: Sample, held_out: Sample, parent: Arrays, threads: int
) -> Trial:
    """Each round tries some changes to the best so far, of the keys that `config` leaves open."""
    limit = _TRIALS_SHARE * seconds_in(plan.train.time) if plan.train.time else math.inf
    deadline, census = time.monotonic() + limit, census_of(sample, plan.classifier)

    def tried(candidate: Config) -> Trial:
        hurried = updated(candidate, {"train.time": f"{limit:f}s" if plan.train.time else None})
        weights = fit(sample, census, hurried, parent, 1, deadline - limit)
        return calibrated(candidate, [(weights, held_out)])

    def best_of(best: Trial | None, *changes: tuple[str, object, float]) -> Trial:
        """Each change comes with the margin that it has to win by."""
        start = best.plan if best else plan
        if best and deadline - time.monotonic() < limit / 2:
            return best
        options = [
            (updated(start, {key: x}), margin)
            for key, x, margin in changes
            if value_of(config, key) is None
        ]
        options = [(start, 0.0)] * (not best) + options
        trials = threaded_map(tried, [x for x, _ in options], min(threads, _PARALLEL_TRIALS))
        ranked = [
            (x.cost * (1 + margin), x) for x, (_, margin) in zip(trials, options, strict=True)
        ]
        return min([(best.cost, best), *ranked] if best else ranked, key=lambda x: x[0])[1]

    def times(factor: float, key: str = "train.row_learning_rate") -> tuple[str, object, float]:
        return key, f"{factor * value_of(best.plan, key):.3g}", _MARGIN

    def rate_of(candidate: Config) -> float:
        return candidate.train.row_learning_rate or 0

    with task("Tuning", 3) as update:
        best = best_of(None, ("classifier.characters", "0", -2 * _MARGIN))  # which is far quicker
        update(1)
        best = best_of(best, times(1 / 3), times(3))
        if rate_of(best.plan) < rate_of(plan):
            best = best_of(best, times(1 / 3), times(1 / 10))  # as where labels are often wrong
        update(2)
        # Where they take long, more epochs need a sign that they would pay, and must pay well.
        is_quick = sample.examples.size < _SMALL_BYTES
        longer = *times(3, "train.epochs")[:2], _MARGIN if is_quick else 5 * _MARGIN
        may_pay = is_quick or rate_of(best.plan) > rate_of(plan)
        return best_of(best, ("classifier.pairs", False, _MARGIN), *[longer] * may_pay)


def cross_validated(plan: Config, examples: Examples, parent: Arrays) -> Trial:
    """Where one held-out part would be too small. Each new example is held out once at most."""
    limit = plan.train.time and f"{_FOLD_SHARE * seconds_in(plan.train.time):f}s"
    hurried = updated(plan, {"train.time": limit})

    def split(fold: int) -> tuple[Sample, Sample]:
        def is_held_out(lots: Array) -> Flags:
            is_in: Flags = lots % 1 * _FOLDS // 1 == fold
            return is_in & (lots >= USUAL) & (lots < LEARNT)

        rest = Sample(examples, lambda lots: (lots >= USUAL) & ~is_held_out(lots))
        return rest, Sample(examples, is_held_out)

    def folds() -> Iterator[tuple[Arrays, Sample]]:
        count = 0
        for rest, held_out in map(split, range(_FOLDS)):
            if count < 4 * ENOUGH and held_out.size and rest.size:
                census, count = census_of(rest, plan.classifier), count + held_out.size
                yield fit(rest, census, hurried, parent, 1, time.monotonic()), held_out

    return calibrated(plan, folds())
