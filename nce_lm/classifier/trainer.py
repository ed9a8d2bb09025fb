"""Trains a classifier: from labelled text to a run folder and its report."""

import json
import time
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain
from typing import Any

from nce_lm.classifier.examples import GIVEN, Examples
from nce_lm.classifier.fitting import Sample, calibrated, census_of, fit
from nce_lm.classifier.loading import labeller_at
from nce_lm.classifier.model import Labeller, packed
from nce_lm.classifier.plan import best_trial, first_plan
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
        batches = read_examples(job.corpus, config) if given is None else given
        valid = read_examples(job.held_out_sources["valid"], config) if job.valid else ()
        weights: Arrays = {}
        if parent and (run := parent.run):
            config = updated(
                config, values_of(run.config, ["classifier.pairs", "classifier.characters"])
            )
            weights, batches = run.tensors(FEATURES).arrays, chain(batches, [kept_examples(run)])
        examples = Examples.of(batches, valid, parent.labels if parent else [])
        _refuse_if_nothing_to_learn(job, examples)
        plan, weights, figures = _trained(job, config, examples, weights, threads)
        trained = int(weights.pop("trained"))
        weights |= packed(weights["codes"], 8)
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
    share = (
        0
        if job.valid
        else min(_HELD_OUT if is_whole else _HELD_OUT_OF_MUCH, _MOST_HELD_OUT / examples.count)
    )
    held_out, trial = Sample(examples, GIVEN, share), None
    if sum(map(len, held_out.blocks())) >= (1 if job.valid else _FEWEST_HELD_OUT):
        sample = Sample(examples, share if is_whole else 1 - affordable / examples.size, 2)
        plan = (trial := best_trial(config, plan, sample, held_out, parent, threads)).plan
    sample = Sample(examples, share if trial and not is_whole else 0, 2)
    log.info(f"Text   {examples.count:,} examples")
    log.info(f"Model  {describe_classifier(plan, len(examples.names))}")
    with task("Counting", examples.count) as update:
        census = census_of(sample, plan.classifier, update)
    with task("Training", 1) as update:
        threads = min(threads, 1 + examples.size // _THREAD_BYTES)
        weights = fit(sample, census, plan, parent, threads, job.started, update)
    if not trial:
        return plan, weights, None
    calibration, _, figures = (
        trial[1:] if is_whole and not job.valid else calibrated(weights, plan, held_out)
    )
    return plan, weights | {"calibration": calibration}, figures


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
    if missing := [
        x for x, count in zip(examples.names, examples.counts, strict=True) if not count
    ]:
        raise NceLmError(
            f"{name} has no example of {len(missing):,} of the labels of {job.init_from}, such as "
            f"{missing[0]!r}, which would be forgotten. Add some, or give --init-from the run's "
            "folder, which keeps a few."
        )
