"""Chooses the settings that the user has left open: by rule, and then by trials."""

import math
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

from nce_lm import core
from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.base.errors import ConfigError
from nce_lm.base.progress import task
from nce_lm.classifier.examples import ORDINARY, SEEN_BY_PARENT, Examples, Sample
from nce_lm.classifier.fitting import FEW_LABELS, TrainingSet, fit, take_census
from nce_lm.classifier.trials import Fold, Trial, calibrated
from nce_lm.config.schema import Config, seconds_in, settled, updated, value_of
from nce_lm.storage.tensors import Arrays
from nce_lm.training.rules import Rule, to_three_figures

MAX_DIM = 1024
CROSS_VALIDATED_EXAMPLES = 800  # No more folds are trained once so many have been held out.

_EPOCHS = Rule(4, {"examples": (1e4, -0.35)}, 1, 30)
_SMALL_BYTES = 4 << 20
_LARGE_BYTES = 32 << 20
_MAX_WIDTHS = {_SMALL_BYTES: 256, _LARGE_BYTES: 128, math.inf: 64}  # for up to so much text
_NOISE_LABELS = 256
# From this many labels for each text on, the first trial has a sigmoid for each label. With fewer,
# the softmax ranks better, as on `banking77` with second labels added.
_ONE_VS_ALL_LABELS = 1.25
_ONE_VS_ALL_RATE = 3  # against the softmax's

_TRIALS_SHARE = 0.4  # of a time limit
_MARGIN = 0.02  # of the cost, that a change has to save
_PARALLEL_TRIALS = 2
_FOLDS = 7
_FOLD_SHARE = 0.03  # of a time limit

_RATE = "train.row_learning_rate"
_OBJECTIVE = "objective.name"


def first_plan(
    config: Config, given: Mapping[str, object], examples: Examples, parent: Arrays
) -> Config:
    """Return the settings with every open one filled in by rule. `given` are the user's own."""
    num_labels = len(examples.names)
    dim = config.model.dim or 0
    if dim % core.LINE or dim > MAX_DIM:
        raise ConfigError(f"--dim must be a multiple of {core.LINE}, up to {MAX_DIM:,}.")
    has_many_labels = num_labels > FEW_LABELS
    has_several = examples.have_several_labels(parent)

    if _OBJECTIVE not in given:
        has_often_several = examples.counts.sum() >= _ONE_VS_ALL_LABELS * examples.count
        if has_often_several or parent.get("is_one_vs_all", False):
            config = updated(config, {_OBJECTIVE: "binary"})
        else:
            config = updated(config, {_OBJECTIVE: _exclusive_objective(config, num_labels)})
    objective = config.objective.name
    if objective == "softmax" and config.noise.samples:
        raise ConfigError("softmax meets every label and draws no noise. Leave out -k.")
    is_one_vs_all = objective == "binary" and has_several
    scores_every_label = objective == "softmax" or (is_one_vs_all and not has_many_labels)

    max_width = next(width for size, width in _MAX_WIDTHS.items() if examples.size < size)
    if has_many_labels:
        max_width = max(max_width, 128)
    width = min(math.ceil(num_labels / core.LINE) * core.LINE, max_width)
    if parent:
        width = max(width, parent["vectors"].shape[1])

    rates = {
        "train.epochs": _EPOCHS(examples=examples.count),
        _RATE: _ONE_VS_ALL_RATE if is_one_vs_all else 1,
    }
    others = {
        "model.dim": width,
        # On much text, dropout costs nothing and saves time.
        "model.dropout": 0.5 if examples.size > _LARGE_BYTES else 0.0,
        "noise.samples": None if scores_every_label else _NOISE_LABELS,
        "classifier.pairs": True,
        "classifier.characters": "2-4",
    }
    return settled(config, to_three_figures(rates) | others)


def _exclusive_objective(config: Config, num_labels: int) -> str:
    """Return the objective in which labels compete."""
    needs_noise = num_labels > FEW_LABELS or config.noise.samples
    return "ranking" if needs_noise else "softmax"


class _Candidate(NamedTuple):
    plan: Config
    margin: float  # the share of the cost that it has to save


class Tuner:
    """Searches for the best plan. Each round tries some changes to the best so far."""

    def __init__(
        self, data: TrainingSet, config: Config, sample: Sample, held_out: Sample, threads: int
    ) -> None:
        """Only the settings that `config` leaves open are changed."""
        self._data = data
        self._config = config
        self._sample = sample
        self._held_out = held_out
        self._threads = min(threads, _PARALLEL_TRIALS)
        self._started = time.monotonic()
        self._time_limit = math.inf
        if config.train.time:
            self._time_limit = _TRIALS_SHARE * seconds_in(config.train.time)
        self._is_cancelled = threading.Event()

    def best_trial(self, plan: Config, given: Mapping[str, object]) -> Trial:
        """Start from that plan. `given` are the user's own settings."""
        self._census = take_census(self._data, self._sample, plan.classifier)
        with task("Tuning", 3) as update:
            # Words alone are far quicker, so they win even if they are a little worse.
            words_alone = self._changed(plan, "classifier.characters", "0", -2 * _MARGIN)
            best = self._best_of(None, [_Candidate(plan, 0.0), *words_alone])
            if _OBJECTIVE not in given:
                best = self._best_of(best, self._with_other_objective(best.plan))
            update(1)

            first_rate = _rate_of(best.plan)
            best = self._best_of(best, self._with_rates(best.plan, 1 / 3, 3))
            if _rate_of(best.plan) < first_rate:  # as where labels are often wrong
                best = self._best_of(best, self._with_rates(best.plan, 1 / 3, 1 / 10))
            update(2)

            # Where they take long, more epochs need a sign that they would pay, and must pay well.
            candidates = self._changed(best.plan, "classifier.pairs", False)
            more_epochs = f"{3 * value_of(best.plan, 'train.epochs'):.3g}"
            if self._data.examples.size < _SMALL_BYTES:
                candidates += self._changed(best.plan, "train.epochs", more_epochs)
            elif _rate_of(best.plan) > first_rate:
                candidates += self._changed(best.plan, "train.epochs", more_epochs, 5 * _MARGIN)
            return self._best_of(best, candidates)

    def _changed(
        self, plan: Config, key: str, value: object, margin: float = _MARGIN
    ) -> list[_Candidate]:
        """Return the plan with that change, or nothing if the user has set the key."""
        if value_of(self._config, key) is not None:
            return []
        return [_Candidate(updated(plan, {key: value}), margin)]

    def _with_rates(self, plan: Config, *factors: float) -> list[_Candidate]:
        candidates = []
        for factor in factors:
            candidates += self._changed(plan, _RATE, f"{factor * _rate_of(plan):.3g}")
        return candidates

    def _with_other_objective(self, plan: Config) -> list[_Candidate]:
        """Return the plan with sigmoids in place of competing labels, or the other way round.

        That is tried only for texts with several labels, and only for a model with no parent.
        """
        examples = self._data.examples
        if self._data.parent or not examples.have_several_labels({}):
            return []
        if plan.objective.name == "binary":
            objective = _exclusive_objective(self._config, len(examples.names))
            rate = _rate_of(plan) / _ONE_VS_ALL_RATE
        else:
            objective = "binary"
            rate = _rate_of(plan) * _ONE_VS_ALL_RATE
        changes = {_OBJECTIVE: objective, _RATE: _rate_of(self._config) or f"{rate:.3g}"}
        return [_Candidate(updated(plan, changes), _MARGIN)]

    def _best_of(self, best: Trial | None, candidates: list[_Candidate]) -> Trial:
        """Try the candidates, unless half the time is spent. Return the best trial so far."""
        if best and time.monotonic() - self._started > self._time_limit / 2:
            return best
        lowest_cost = best.cost if best else math.inf
        with ThreadPoolExecutor(self._threads) as pool:
            try:
                trials = pool.map(self._try, [candidate.plan for candidate in candidates])
                for candidate, trial in zip(candidates, trials, strict=True):
                    cost = trial.cost * (1 + candidate.margin)
                    if best is None or cost < lowest_cost:
                        best = trial
                        lowest_cost = cost
            except BaseException:
                # The pool waits for its threads, so after Ctrl-C they must stop by themselves.
                self._is_cancelled.set()
                raise
        assert best is not None
        return best

    def _try(self, plan: Config) -> Trial:
        time_limit = f"{self._time_limit:f}s" if plan.train.time else None
        hurried = updated(plan, {"train.time": time_limit})
        self._stop_if_cancelled()
        weights = fit(
            self._data,
            self._sample,
            self._census,
            hurried,
            threads=1,
            started=self._started,
            update=self._stop_if_cancelled,
        )
        self._stop_if_cancelled()
        return calibrated(plan, [Fold(weights, self._held_out)])

    def _stop_if_cancelled(self, *_progress: object) -> None:
        if self._is_cancelled.is_set():
            raise CancelledError


def _rate_of(plan: Config) -> float:
    return plan.train.row_learning_rate or 0.0


def cross_validated(data: TrainingSet, plan: Config) -> Trial | None:
    """Measure a plan where one held-out part would be too small, or return None if none can be.

    Each example that is new to the parent is held out once at most.
    """
    time_limit = plan.train.time and f"{_FOLD_SHARE * seconds_in(plan.train.time):f}s"
    hurried = updated(plan, {"train.time": time_limit})
    folds = []
    num_held_out = 0
    for fold in range(_FOLDS):
        rest, held_out = _split(data.examples, fold)
        if num_held_out < CROSS_VALIDATED_EXAMPLES and held_out.size and rest.size:
            census = take_census(data, rest, plan.classifier)
            weights = fit(data, rest, census, hurried, threads=1, started=time.monotonic())
            folds.append(Fold(weights, held_out))
            num_held_out += held_out.num_groups
    return calibrated(plan, folds) if folds else None


def _split(examples: Examples, fold: int) -> tuple[Sample, Sample]:
    """Return the examples that the fold's model learns from, and those that are held out of it."""

    def is_held_out(keys: Doubles) -> Booleans:
        is_in_fold: Booleans = keys % 1 * _FOLDS // 1 == fold
        return is_in_fold & (keys >= ORDINARY) & (keys < SEEN_BY_PARENT)

    rest = Sample(examples, lambda keys: (keys >= ORDINARY) & ~is_held_out(keys))
    return rest, Sample(examples, is_held_out)
