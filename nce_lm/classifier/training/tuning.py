"""Searches for the best plan by trials, and cross-validates a plan where examples are few.

A *trial* trains a model with one plan, and measures it on the held-out examples. The search is
greedy: each round tries a few changes to the best plan so far. `docs/mathematics.md` lists them.
"""

import math
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

from nce_lm.base.names import current_names, use_names
from nce_lm.base.progress import progress_task
from nce_lm.base.units import parse_duration
from nce_lm.classifier.training.census import take_census
from nce_lm.classifier.training.fitting import fit
from nce_lm.classifier.training.plan import ONE_VS_ALL_RATE, SMALL_TEXT_BYTES, competing_objective
from nce_lm.classifier.training.samples import Split, split_for_fold
from nce_lm.classifier.training.training_set import TrainingSet
from nce_lm.classifier.training.trials import Fold, Trial, calibrate_and_measure
from nce_lm.config.keys import get_setting, with_settings
from nce_lm.config.schema import Config

# The fraction of a trial's cost that a change has to save, so that chance alone seldom wins.
_MIN_SAVING = 0.02
# Words alone are far quicker than words with n-grams, so they win even if they are a little worse.
_MIN_SAVING_OF_WORDS_ALONE = -2 * _MIN_SAVING
# A scorer of documents is meant for whole crawls, which words alone read twice as fast. Its few
# held-out documents also favour more features by chance, by up to a tenth of the cost.
_MIN_SAVING_FOR_CRAWLS = -0.12
_DOCUMENT_BYTES = 1000  # Texts of this mean size are documents.
# More epochs take long on a text that is not small, so there they must pay well.
_MIN_SAVING_OF_SLOW_EPOCHS = 5 * _MIN_SAVING
_MORE_EPOCHS_FACTOR = 3
_MAX_PARALLEL_TRIALS = 2  # No round has more candidates.
_NUM_STAGES = 3  # For the progress bar: n-grams and objective, then rate, then pairs and epochs.

# If fewer than ENOUGH_HELD_OUT examples can be held out, this many folds take turns.
_NUM_FOLDS = 7
CROSS_VALIDATED_EXAMPLES = 800  # No more folds are trained once so many have been held out.

# The fractions of the user's time limit that all the trials get, and that each fold gets.
_TIME_FRACTION_FOR_TRIALS = 0.4
_TIME_FRACTION_PER_FOLD = 0.03

_RATE = "train.row_learning_rate"


class _Candidate(NamedTuple):
    plan: Config
    min_saving: float = _MIN_SAVING


class Tuner:
    """Searches for the best plan. It changes only the settings that the user has left open."""

    def __init__(
        self, data: TrainingSet, split: Split, config: Config, first_plan: Config, threads: int
    ) -> None:
        """`config` has None for each open setting, and `first_plan` has those filled in by rule."""
        self._data = data
        self._held_out = split.held_out
        self._config = config
        self._first_plan = first_plan
        self._threads = min(threads, _MAX_PARALLEL_TRIALS)
        self._started = time.monotonic()
        self._max_seconds = math.inf
        if config.train.time:
            self._max_seconds = _TIME_FRACTION_FOR_TRIALS * parse_duration(config.train.time)
        self._cancelled = threading.Event()
        # No trial adds a kind of feature, so the first plan's census serves them all.
        self._census = take_census(data, split.for_trials, first_plan.classifier, threads)

    def find_best_trial(self, may_change_objective: bool) -> Trial:
        """Run the rounds of trials, and return the winner."""
        examples = self._data.examples
        with progress_task("Tuning", _NUM_STAGES) as update:
            words_alone = self._change(
                self._first_plan, "classifier.characters", "0", self._min_saving_of_fewer_features()
            )
            best = self._run_round(None, [_Candidate(self._first_plan, 0.0), *words_alone])
            if may_change_objective:
                best = self._run_round(best, self._switch_objective(best.plan))
            update(1)

            first_rate = _learning_rate(best.plan)
            best = self._run_round(best, self._scale_rate(best.plan, 1 / 3, 3))
            if _learning_rate(best.plan) < first_rate:  # This happens if labels are often wrong.
                best = self._run_round(best, self._scale_rate(best.plan, 1 / 3, 1 / 10))
            update(2)

            min_saving = self._min_saving_of_fewer_features() if examples.scale else _MIN_SAVING
            without_pairs = self._change(best.plan, "classifier.pairs", False, min_saving)
            more_epochs = self._add_epochs(best.plan, _learning_rate(best.plan) > first_rate)
            return self._run_round(best, without_pairs + more_epochs)

    def _min_saving_of_fewer_features(self) -> float:
        examples = self._data.examples
        if examples.scale and examples.training_bytes > _DOCUMENT_BYTES * examples.num_training:
            return _MIN_SAVING_FOR_CRAWLS
        return _MIN_SAVING_OF_WORDS_ALONE

    def _change(
        self, plan: Config, key: str, value: object, min_saving: float = _MIN_SAVING
    ) -> list[_Candidate]:
        """Return a candidate with that change, or no candidate if the user has set the key.

        The value may be text, which is parsed as the setting's type. That is how numbers are
        rounded to three figures here.
        """
        if get_setting(self._config, key) is not None:
            return []
        return [_Candidate(with_settings(plan, {key: value}), min_saving)]

    def _scale_rate(self, plan: Config, *factors: float) -> list[_Candidate]:
        candidates = []
        for factor in factors:
            candidates += self._change(plan, _RATE, f"{factor * _learning_rate(plan):.3g}")
        return candidates

    def _add_epochs(self, plan: Config, has_higher_rate_won: bool) -> list[_Candidate]:
        """Return the plan with more epochs, if they are quick or there is a sign that they pay."""
        epochs = f"{_MORE_EPOCHS_FACTOR * get_setting(plan, 'train.epochs'):.3g}"
        if self._data.examples.training_bytes < SMALL_TEXT_BYTES:
            return self._change(plan, "train.epochs", epochs)
        if has_higher_rate_won:
            return self._change(plan, "train.epochs", epochs, _MIN_SAVING_OF_SLOW_EPOCHS)
        return []

    def _switch_objective(self, plan: Config) -> list[_Candidate]:
        """Return the plan with sigmoids in place of competing labels, or the other way round.

        That is tried only for texts with several labels, and only for a model with no parent.
        """
        examples = self._data.examples
        if self._data.parent or examples.may_lack_labels or not examples.have_several_labels:
            return []
        if plan.objective.name == "binary":
            objective = competing_objective(self._config, examples.num_labels)
            rate = _learning_rate(plan) / ONE_VS_ALL_RATE
        else:
            objective = "binary"
            rate = _learning_rate(plan) * ONE_VS_ALL_RATE
        changes = {"objective.name": objective}
        if self._config.train.row_learning_rate is None:
            changes[_RATE] = f"{rate:.3g}"
        return [_Candidate(with_settings(plan, changes))]

    def _run_round(self, best: Trial | None, candidates: list[_Candidate]) -> Trial:
        """Try the candidates at once, unless half the time is spent. Return the best trial so far.

        A candidate wins if its cost · (1 + its `min_saving`) is the lowest. In the first round,
        `best` is None.
        """
        if best and time.monotonic() - self._started > self._max_seconds / 2:
            return best
        lowest_cost = best.cost if best else math.inf
        # `map_in_threads` would wait for its threads before they could be told to stop. As in its
        # pool, the threads must spell options in their messages as this thread does.
        names = current_names()
        with ThreadPoolExecutor(self._threads, initializer=use_names, initargs=(names,)) as pool:
            try:
                trials = pool.map(self._run_trial, [candidate.plan for candidate in candidates])
                for candidate, trial in zip(candidates, trials, strict=True):
                    cost = trial.cost * (1 + candidate.min_saving)
                    if best is None or cost < lowest_cost:
                        best = trial
                        lowest_cost = cost
            except BaseException:
                # The pool waits for its threads, so after Ctrl-C they must stop by themselves.
                self._cancelled.set()
                raise
        assert best is not None
        return best

    def _run_trial(self, plan: Config) -> Trial:
        self._stop_if_cancelled()
        fitted = fit(
            self._data,
            self._census,
            _with_part_of_the_time(plan, _TIME_FRACTION_FOR_TRIALS),
            threads=1,
            started=self._started,
            update=self._stop_if_cancelled,
        )
        self._stop_if_cancelled()
        return calibrate_and_measure(plan, [Fold(fitted.weights, self._held_out)])

    def _stop_if_cancelled(self, *_progress: object) -> None:
        if self._cancelled.is_set():
            raise CancelledError


def cross_validate(data: TrainingSet, plan: Config, threads: int) -> Trial | None:
    """Measure a plan on several folds, or return None if no example can be held out.

    Each example that is new to the parent is held out once at most.
    """
    fold_plan = _with_part_of_the_time(plan, _TIME_FRACTION_PER_FOLD)
    folds = []
    num_held_out = 0
    for fold in range(_NUM_FOLDS):
        if num_held_out >= CROSS_VALIDATED_EXAMPLES:
            break
        rest, held_out = split_for_fold(data.examples, fold, _NUM_FOLDS)
        if held_out.size == 0 or rest.size == 0:
            continue
        census = take_census(data, rest, plan.classifier, threads)
        fitted = fit(data, census, fold_plan, threads=1, started=time.monotonic())
        folds.append(Fold(fitted.weights, held_out))
        num_held_out += held_out.num_groups
    return calibrate_and_measure(plan, folds) if folds else None


def _learning_rate(plan: Config) -> float:
    assert plan.train.row_learning_rate is not None
    return plan.train.row_learning_rate


def _with_part_of_the_time(plan: Config, fraction: float) -> Config:
    """Return the plan with that fraction of its time limit, if it has one."""
    if not plan.train.time:
        return plan
    return with_settings(plan, {"train.time": f"{fraction * parse_duration(plan.train.time):f}s"})
