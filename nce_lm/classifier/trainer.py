"""Trains a classifier: from labelled text to a run folder and its report."""

import json
import time
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.progress import task
from nce_lm.base.system import allowed_cores, tuned_for
from nce_lm.classifier.calibration import Calibration
from nce_lm.classifier.copies import SIGNATURES, TrainedTexts, keep_copies_together
from nce_lm.classifier.coverage import TypicalTexts
from nce_lm.classifier.examples import (
    FIRST_OF_LABEL,
    KEPT_BY_PARENT,
    ORDINARY,
    SEEN_BY_PARENT,
    VALIDATION,
    Examples,
    Sample,
    store_examples,
)
from nce_lm.classifier.fitting import TrainingSet, choose_reference_length, fit, take_census
from nce_lm.classifier.loading import labeller_at
from nce_lm.classifier.model import Labeller, packed, weights_of
from nce_lm.classifier.plan import CROSS_VALIDATED_EXAMPLES, Tuner, cross_validated, first_plan
from nce_lm.classifier.pruning import without_rare_rows
from nce_lm.classifier.reading import Example, kept_examples, read_examples
from nce_lm.classifier.secrets import mark_secrets, unmarked
from nce_lm.classifier.trials import ENOUGH_HELD_OUT, Fold, Trial, calibrated
from nce_lm.config.kinds import CLASSIFIER, describe_classifier
from nce_lm.config.schema import Config, seconds_in, updated, values_of
from nce_lm.devices.processor import explaining_lack_of_memory
from nce_lm.io.atomic import discard
from nce_lm.io.files import name_of
from nce_lm.storage.layout import EXAMPLES, FEATURES, LABELS
from nce_lm.storage.migrations import FORMAT_VERSION
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.tensors import Arrays
from nce_lm.training.job import Job, changes_from, take_folder, take_new_folder

# The share of the examples that is held out: if the final model learns from them too, and if not.
_HELD_OUT_SHARE = 0.15
_HELD_OUT_SHARE_OF_MUCH = 0.05
_MIN_HELD_OUT = 20
_MAX_HELD_OUT = 10_000
_MAX_TRIAL_BYTES = 20e6
_TRIAL_BYTES_A_SECOND = 4e5  # of a time limit
_THREAD_BYTES = 4 << 20  # Less text is left to one thread, which repeats its results exactly.


class _Trained(NamedTuple):
    plan: Config
    weights: Arrays
    # The figures on held-out examples, if there were enough: as it is, and after a default export.
    figures: dict[str, Any] | None
    exported_figures: dict[str, Any] | None


def train_classifier(job: Job, given: Iterable[list[Example]] | None = None) -> dict[str, Any]:
    """Train a classifier, and return its run's report.

    Batches of examples may be `given` in place of the job's files.
    """
    if job.place.ranks > 1:
        raise ConfigError("a classifier is trained by one process. Run it without torchrun.")
    config = job.config
    threads = config.runtime.threads or allowed_cores()
    with ExitStack() as stack, tuned_for(threads), explaining_lack_of_memory("--dim"):
        take_folder(job, stack)
        parent = _parent_of(job)
        batches = {ORDINARY: read_examples(job.corpus, config) if given is None else given}
        parent_weights: Arrays = {}
        parent_texts = TrainedTexts.none()
        if parent and parent.run:
            features = values_of(parent.run.config, ["classifier.pairs", "classifier.characters"])
            config = updated(config, features)
            parent_weights = weights_of(parent.run)
            parent_texts = TrainedTexts.of_run(parent.run)
            batches[KEPT_BY_PARENT] = [kept_examples(parent.run)]
        if job.valid:
            batches[VALIDATION] = read_examples(job.held_out_sources["valid"], config)
        examples = store_examples(batches, parent.labels if parent else [])
        _refuse_if_nothing_to_learn(job, examples)
        plan = first_plan(config, job.choices, examples, parent_weights)

        grouping = keep_copies_together(examples, parent_texts, threads)
        kept = examples.few_of_each()
        keeps_secrets = config.train.secrets == "keep"
        data = TrainingSet(
            examples=examples,
            marked=unmarked(examples) if keeps_secrets else mark_secrets(examples, threads),
            typical=TypicalTexts.of(kept, examples.names),
            reference_length=choose_reference_length(examples, parent_weights),
            copies_per_text=grouping.copies_per_text,
            parent=parent_weights,
        )
        trained = _tune_and_train(job, data, config, plan, threads)

        # The run is written aside, and moves up when it is whole.
        run = RunFolder(job.out or take_new_folder(job, stack), is_next=True)
        discard(run.location)
        stack.callback(RunWriter(run).remove_if_useless)
        manifest = {
            "kind": CLASSIFIER.name,
            "sources": name_of(job.corpus),
            "init_from": job.init_from and str(job.init_from),
        }
        files: dict[str, Any] = {
            LABELS: json.dumps(examples.names, ensure_ascii=False),
            EXAMPLES: "".join(_as_json_line(example) for example in kept),
            SIGNATURES: grouping.trained_texts.write,
        }
        RunWriter(run).begin(manifest, trained.plan, files, {}, job.made_from)
        weights = trained.weights | packed(trained.weights["codes"], 8)
        num_trained = int(weights.pop("trained"))
        RunWriter(run).save(FEATURES, weights)
        return RunWriter(run).save_report(
            {
                "format_version": FORMAT_VERSION,
                "run": str(run.path),
                "examples": examples.count,
                "examples_trained": num_trained,
                "labels": len(examples.names),
                "features": len(weights["buckets"]),
                "seconds": time.monotonic() - job.started,
                "threads": threads,
                "config": CLASSIFIER.sections(trained.plan),
                "valid": trained.figures,
                "valid_exported": trained.exported_figures,
            }
        )


def _as_json_line(example: Example) -> str:
    text = example.text.decode(errors="ignore")  # It may have been cut inside a character.
    return json.dumps([text, example.labels], ensure_ascii=False) + "\n"


def _tune_and_train(
    job: Job, data: TrainingSet, config: Config, plan: Config, threads: int
) -> _Trained:
    """Tune the settings that `config` leaves open, starting from `plan`, and train the model.

    If the text is small enough for the trials to have all of it, the final model learns from the
    held-out examples too. It then takes the calibration and the figures of the best trial.
    """
    examples = data.examples
    trial_bytes = _MAX_TRIAL_BYTES
    if config.train.time:
        trial_bytes = min(trial_bytes, _TRIAL_BYTES_A_SECOND * seconds_in(config.train.time))
    is_small = (1 - _HELD_OUT_SHARE) * examples.size <= trial_bytes

    given = Sample(examples, lambda keys: keys < ORDINARY)
    held_out_share = 0.0
    if given.size < ENOUGH_HELD_OUT:
        max_share = _HELD_OUT_SHARE if is_small else _HELD_OUT_SHARE_OF_MUCH
        held_out_share = min(max_share, _MAX_HELD_OUT / examples.count)
    held_out = Sample(examples, lambda keys: keys < held_out_share)
    rest = Sample(examples, lambda keys: keys >= held_out_share)
    everything = Sample(examples, lambda keys: keys >= ORDINARY)

    def is_in_part(keys: Doubles) -> Booleans:
        is_affordable = keys % 1 >= 1 - trial_bytes / examples.size
        return is_affordable | np.equal(keys // 1, FIRST_OF_LABEL)

    trial: Trial | None = None
    if held_out.num_groups >= _MIN_HELD_OUT and rest.size:
        trial_sample = rest if is_small else Sample(examples, is_in_part)
        trial = Tuner(data, config, trial_sample, held_out, threads).best_trial(plan, job.choices)
        plan = trial.plan
    if is_small and _needs_cross_validation(held_out):
        trial = cross_validated(data, plan) or trial

    learns_held_out = trial is None or (is_small and held_out_share > 0)
    measured = _measured(data, trial) if trial and learns_held_out else None
    trial = None  # Its weights take as much memory as the final model's.

    log.info(f"Text   {examples.count:,} examples")
    log.info(f"Model  {describe_classifier(plan, len(examples.names))}")
    sample = everything if learns_held_out else rest
    with task("Counting", examples.count) as update:
        census = take_census(data, sample, plan.classifier, update)
    with task("Training", 1) as update:
        threads = min(threads, 1 + examples.size // _THREAD_BYTES)
        weights = fit(data, sample, census, plan, threads, job.started, update)

    if not learns_held_out:
        measured = _measured(data, calibrated(plan, [Fold(weights, held_out)]))
    if measured:
        weights |= measured.calibration.as_weights()
    else:
        log.warning(
            "the probabilities are not calibrated, because too few distinct texts are sure to be "
            "new. Add more examples, or --valid."
        )
    if held_out_share > 0 and given.size > 0:
        # They are too few to calibrate on, but the user has asked for their figures.
        measured = _measured(data, calibrated(plan, [Fold(weights, given)]))
    if not measured:
        return _Trained(plan, weights, None, None)
    return _Trained(plan, weights, measured.figures, measured.exported_figures)


def _needs_cross_validation(held_out: Sample) -> bool:
    """Return whether one held-out part gives unsteady figures, and more could be held out."""
    num_groups = held_out.num_groups
    is_mostly_copies = 2 * num_groups < held_out.size
    if num_groups >= (CROSS_VALIDATED_EXAMPLES if is_mostly_copies else ENOUGH_HELD_OUT):
        return False
    new = Sample(held_out.examples, lambda keys: (keys >= ORDINARY) & (keys < SEEN_BY_PARENT))
    return new.num_groups >= _MIN_HELD_OUT


class _Measured(NamedTuple):
    calibration: Calibration
    figures: dict[str, Any]
    exported_figures: dict[str, Any]


def _measured(data: TrainingSet, trial: Trial) -> _Measured:
    """Return what the run keeps of a trial, with the figures that a default export would have."""
    as_exported = partial(without_rare_rows, features=trial.plan.classifier, typical=data.typical)
    return _Measured(trial.calibration, trial.figures, trial.figures_after(as_exported))


def _parent_of(job: Job) -> Labeller | None:
    if not job.init_from:
        return None
    if not ((parent := labeller_at(job.init_from)) and parent.run):
        raise ConfigError(
            f"--init-from {job.init_from} is no classifier that `nce-lm classifier train` made."
        )
    if changes := changes_from(parent.run.config, job.choices, CLASSIFIER.shape_keys):
        raise ConfigError(
            f"--init-from fixes the features and the width, but {changes}. Leave that out."
        )
    return parent


def _refuse_if_nothing_to_learn(job: Job, examples: Examples) -> None:
    name = name_of(job.corpus)
    if not examples.count:
        raise NceLmError(f"{name} is empty: it has no text with a label.")
    if len(examples.names) < 2:
        raise NceLmError(
            f"every text of {name} has the label {examples.names[0]!r}, and a classifier needs at "
            "least two. Add examples of another. To find text like this, `nce-lm train` a language "
            "model."
        )
    if {*examples.names} in ({"0", "1"}, {"False", "True"}) and examples.have_several_labels({}):
        raise NceLmError(
            f"the labels of {name} look like rows of flags, such as [0, 1, 0]. Give each text the "
            "names of its labels instead."
        )
    if job.valid and examples.count == len(examples.split_keys):
        raise NceLmError(f"{job.valid} is empty: it has no text with one of the labels.")
    if missing := [
        x for x, count in zip(examples.names, examples.counts, strict=True) if not count
    ]:
        raise NceLmError(
            f"{name} has no example of {len(missing):,} of the labels of {job.init_from}, such as "
            f"{missing[0]!r}, which would be forgotten. Add some, or give --init-from the run's "
            "folder, which keeps a few."
        )
