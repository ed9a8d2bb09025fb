"""Tunes the plan, and then trains, calibrates and measures the model that the run keeps.

Calibrating and measuring need examples that the model has not learnt. There are two ways to get
them:

- The final model leaves out the held-out examples, and is itself calibrated and measured on them.
  That is done if the text is large, or if --valid has enough examples.
- On a small text every example matters, so the final model learns from them all. It then takes the
  calibration and the figures of the best trial, which has learnt from nearly the same text.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.base.progress import progress_task
from nce_lm.base.strings import format_count
from nce_lm.base.units import parse_duration
from nce_lm.classifier.calibration import Calibration
from nce_lm.classifier.meter import Figures
from nce_lm.classifier.training.census import take_census
from nce_lm.classifier.training.examples import Role
from nce_lm.classifier.training.fitting import Fitted, fit
from nce_lm.classifier.training.head_fitting import Blend, add_head, blend_trial
from nce_lm.classifier.training.samples import (
    ENOUGH_HELD_OUT,
    Sample,
    Split,
    new_examples,
    split_examples,
    training_examples,
    validation_examples,
)
from nce_lm.classifier.training.training_set import TrainingSet
from nce_lm.classifier.training.trials import (
    Fold,
    Trial,
    calibrate_and_measure,
    measure_as_calibrated,
)
from nce_lm.classifier.training.tuning import CROSS_VALIDATED_EXAMPLES, Tuner, cross_validate
from nce_lm.classifier.weights import Weights
from nce_lm.config.descriptions import describe_classifier
from nce_lm.config.schema import Config
from nce_lm.training.job import Job

_MIN_HELD_OUT_GROUPS = 20  # With fewer, nothing is tuned or calibrated.

# One trial learns from at most this much text, or this much for each second of a time limit.
_MAX_TRIAL_BYTES = 20e6
_TRIAL_BYTES_PER_SECOND = 4e5

_BYTES_PER_THREAD = 4 << 20  # Less text is left to one thread, which repeats its results exactly.


class Measurement(NamedTuple):
    """What the run keeps of a trial. It has no weights, so that their memory is freed."""

    calibration: Calibration
    figures: Figures
    exported_figures: Figures  # Those that an export with no options would have.


class FinalModel(NamedTuple):
    """The model that the run keeps."""

    plan: Config
    weights: Weights
    num_examples_trained: int
    measurement: Measurement | None  # None if too few examples could be held out.


def train_final_model(
    job: Job, data: TrainingSet, config: Config, first_plan: Config, threads: int
) -> FinalModel:
    """Tune the settings that `config` leaves open, starting from `first_plan`, and train.

    The module's docstring has the two ways in which the model gets its calibration.
    """
    examples = data.examples
    split = split_examples(examples, _max_trial_bytes(config))
    trial = _find_best_trial(job, data, split, config, first_plan, threads)
    plan = trial.plan if trial else first_plan
    blend = Blend()
    if trial and data.embeddings:
        with progress_task("Weighing the embeddings"):
            trial, blend = blend_trial(trial, data)
        if blend.head_weight == 0:
            log.info("The embeddings do not help on the held-out examples, so they are not used.")

    needs_every_example = split.is_small and split.holds_out_training_examples
    if trial is None or needs_every_example:
        measurement = _summarise(trial, data) if trial else None
        del trial  # Its weights take as much memory as the final model's.
        fitted = _fit_with_progress(job, data, training_examples(examples), plan, blend, threads)
    else:
        del trial
        fitted = _fit_with_progress(job, data, split.rest, plan, blend, threads)
        measurement = _measure(Fold(fitted.weights, split.held_out), plan, data)

    weights = fitted.weights
    if measurement:
        weights = replace(weights, calibration=measurement.calibration)
    else:
        outputs = "scores" if examples.scale else "probabilities"
        log.warning(
            f"the {outputs} are not calibrated, because too few examples can be held out. Copies "
            "of a text that the model has learnt do not count. Add more examples, or "
            f"{option('--valid')}."
        )
    validation = validation_examples(examples)
    if split.holds_out_training_examples and validation.size > 0:
        # These are too few to calibrate the model on, but the user has asked for their figures.
        measurement = _summarise(measure_as_calibrated(plan, Fold(weights, validation)), data)
    return FinalModel(plan, weights, fitted.num_examples_trained, measurement)


def _max_trial_bytes(config: Config) -> float:
    if not config.train.time:
        return _MAX_TRIAL_BYTES
    return min(_MAX_TRIAL_BYTES, _TRIAL_BYTES_PER_SECOND * parse_duration(config.train.time))


def _find_best_trial(
    job: Job, data: TrainingSet, split: Split, config: Config, plan: Config, threads: int
) -> Trial | None:
    """Return the trial of the best plan, or None if too few examples can be held out."""
    trial = None
    if split.held_out.num_groups >= _MIN_HELD_OUT_GROUPS and split.rest.size > 0:
        tuner = Tuner(data, split, config, plan, threads)
        trial = tuner.find_best_trial(
            may_change_objective="objective.name" not in job.given_settings
        )
        plan = trial.plan
    if split.is_small and _needs_cross_validation(split.held_out):
        return cross_validate(data, plan, threads) or trial
    return trial


def _needs_cross_validation(held_out: Sample) -> bool:
    """Return whether too few groups are held out for steady figures, and folds could give more."""
    num_groups = held_out.num_groups
    is_mostly_copies = 2 * num_groups < held_out.size
    enough_groups = CROSS_VALIDATED_EXAMPLES if is_mostly_copies else ENOUGH_HELD_OUT
    if num_groups >= enough_groups:
        return False
    return new_examples(held_out.examples).num_groups >= _MIN_HELD_OUT_GROUPS


def _fit_with_progress(
    job: Job, data: TrainingSet, sample: Sample, plan: Config, blend: Blend, threads: int
) -> Fitted:
    examples = data.examples
    num_kept = int(np.count_nonzero(examples.roles == Role.KEPT_BY_PARENT))
    also_kept = f", and {num_kept:,} that the earlier model kept" if num_kept else ""
    log.info(f"Text   {format_count(examples.num_training - num_kept, 'example')}{also_kept}")
    log.info(f"Model  {describe_classifier(plan, examples.num_labels, examples.score_range)}")
    with progress_task("Counting", 1) as update:
        census = take_census(data, sample, plan.classifier, threads, update)
    threads = min(threads, 1 + examples.training_bytes // _BYTES_PER_THREAD)
    with progress_task("Training", 1) as update:
        fitted = fit(data, census, plan, threads=threads, started=job.started, update=update)
    return fitted._replace(weights=add_head(fitted.weights, data, sample, blend))


def _measure(fold: Fold, plan: Config, data: TrainingSet) -> Measurement:
    return _summarise(calibrate_and_measure(plan, [fold]), data)


def _summarise(trial: Trial, data: TrainingSet) -> Measurement:
    return Measurement(trial.calibration, trial.figures, trial.figures_if_exported(data.typical))
