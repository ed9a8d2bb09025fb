"""Trains a classifier: from labelled text to a run folder and its report."""

import json
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from nce_lm.classifier.calibration import ENOUGH, calibrated
from nce_lm.classifier.examples import FIRST, GIVEN, KEPT, USUAL, Examples
from nce_lm.classifier.fitting import Sample, census_of, fit
from nce_lm.classifier.loading import labeller_at
from nce_lm.classifier.model import Labeller, packed
from nce_lm.classifier.plan import best_trial, cross_validated, first_plan
from nce_lm.classifier.reading import Example, kept_examples, read_examples
from nce_lm.config.kinds import CLASSIFIER, describe_classifier
from nce_lm.config.schema import Config, seconds_in, updated, values_of
from nce_lm.devices.processor import explaining_lack_of_memory
from nce_lm.errors import ConfigError, NceLmError, log
from nce_lm.outputs import discard
from nce_lm.progress import task
from nce_lm.sources.files import name_of
from nce_lm.storage.run import EXAMPLES, FEATURES, LABELS, Run
from nce_lm.storage.tensors import Arrays
from nce_lm.storage.upgrade import FORMAT_VERSION
from nce_lm.system import allowed_cores, tuned_for
from nce_lm.training.job import Job, changes_from, take_folder, take_new_folder

_HELD_OUT, _HELD_OUT_OF_MUCH = 0.15, 0.05  # shares, at most
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 20, 10_000
_TRIAL_BYTES, _TRIAL_BYTES_A_SECOND = 20e6, 4e5  # at most; and for each second of a time limit
_THREAD_BYTES = 4 << 20  # less text is left to one thread, which repeats its results exactly


def train_classifier(job: Job, given: Iterable[list[Example]] | None = None) -> dict[str, Any]:
    """Returns the run's report. Examples may be `given` in place of the job's files."""
    if job.place.ranks > 1:
        raise ConfigError("a classifier is trained by one process. Run it without torchrun.")
    config, threads = job.config, job.config.runtime.threads or allowed_cores()
    with ExitStack() as stack, tuned_for(threads), explaining_lack_of_memory("--dim"):
        take_folder(job, stack)
        parent = _parent_of(job)
        batches = {USUAL: read_examples(job.corpus, config) if given is None else given}
        weights: Arrays = {}
        if parent and (run := parent.run):
            config = updated(
                config, values_of(run.config, ["classifier.pairs", "classifier.characters"])
            )
            weights, batches[KEPT] = run.tensors(FEATURES).arrays, [kept_examples(run)]
        if job.valid:
            batches[GIVEN] = read_examples(job.held_out_sources["valid"], config)
        learnt = weights.get("hashes") if parent else np.zeros(0)
        examples = Examples.of(batches, parent.labels if parent else [], learnt)
        _refuse_if_nothing_to_learn(job, examples)
        plan, weights, figures = _trained(job, config, examples, weights, threads)
        trained = int(weights.pop("trained"))
        weights |= packed(weights["codes"], 8)
        if learnt is not None:
            weights["hashes"] = examples.lowest_hashes(learnt)
        kept = ([x.text.decode(errors="ignore"), x.labels] for x in examples.few_of_each())
        files = {
            LABELS: json.dumps(examples.names, ensure_ascii=False),
            EXAMPLES: "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in kept),
        }
        # It is written aside, and moves up when it is whole.
        run = Run(job.out or take_new_folder(job, stack), is_next=True)
        discard(run.location)
        stack.callback(run.remove_if_useless)
        manifest = {
            "kind": CLASSIFIER.name,
            "sources": name_of(job.corpus),
            "init_from": job.init_from and str(job.init_from),
        }
        run.begin(manifest, plan, files, {}, job.made_from)
        run.save(FEATURES, weights)
        return run.save_report(
            {
                "format_version": FORMAT_VERSION,
                "run": str(run.path),
                "examples": examples.count,
                "examples_trained": trained,
                "labels": len(examples.names),
                "features": len(weights["buckets"]),
                "seconds": time.monotonic() - job.started,
                "threads": threads,
                "config": CLASSIFIER.sections(plan),
                "valid": figures,
            }
        )


def _trained(
    job: Job, config: Config, examples: Examples, parent: Arrays, threads: int
) -> tuple[Config, Arrays, dict[str, Any] | None]:
    """Where the trials had all the text, the model learns from the held-out examples too, and takes
    the best trial's calibration and figures.
    """
    plan, time_limit = first_plan(config, job.choices, examples, parent), config.train.time
    affordable = min(
        _TRIAL_BYTES, _TRIAL_BYTES_A_SECOND * seconds_in(time_limit) if time_limit else _TRIAL_BYTES
    )
    is_whole = (1 - _HELD_OUT) * examples.size <= affordable
    valid = Sample(examples, lambda lots: lots < USUAL)
    most = min(_HELD_OUT if is_whole else _HELD_OUT_OF_MUCH, _MOST_HELD_OUT / examples.count)
    share, trial = 0 if valid.size >= ENOUGH else most, None
    held_out, rest, everything = (
        Sample(examples, lambda lots: lots < share),
        Sample(examples, lambda lots: lots >= share),
        Sample(examples, lambda lots: lots >= USUAL),
    )
    if held_out.size >= _FEWEST_HELD_OUT and rest.size:
        low = 1 - affordable / examples.size
        part = Sample(examples, lambda lots: (lots % 1 >= low) | np.equal(lots // 1, FIRST))
        trial = best_trial(config, plan, rest if is_whole else part, held_out, parent, threads)
        plan = trial.plan
    if is_whole and held_out.size < ENOUGH and examples.are_new(_FEWEST_HELD_OUT):
        trial = cross_validated(plan, examples, parent)
    sample = rest if trial and not is_whole else everything
    log.info(f"Text   {examples.count:,} examples")
    log.info(f"Model  {describe_classifier(plan, len(examples.names))}")
    with task("Counting", examples.count) as update:
        census = census_of(sample, plan.classifier, update)
    with task("Training", 1) as update:
        threads = min(threads, 1 + examples.size // _THREAD_BYTES)
        weights = fit(sample, census, plan, parent, threads, job.started, update)
    if trial and not (is_whole and share):
        trial = calibrated(plan, [(weights, held_out)])
    if trial:
        weights["calibration"] = trial.calibration
    else:
        log.warning("too few examples are sure to be new to fit the probabilities. Add --valid.")
    if share and job.valid:
        trial = calibrated(plan, [(weights, valid)])
    return plan, weights, trial.figures if trial else None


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
    if job.valid and examples.count == len(examples.lots):
        raise NceLmError(f"{job.valid} is empty: it has no text with one of the labels.")
    if missing := [
        x for x, count in zip(examples.names, examples.counts, strict=True) if not count
    ]:
        raise NceLmError(
            f"{name} has no example of {len(missing):,} of the labels of {job.init_from}, such as "
            f"{missing[0]!r}, which would be forgotten. Add some, or give --init-from the run's "
            "folder, which keeps a few."
        )
