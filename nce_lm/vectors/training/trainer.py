"""Runs a job that trains word vectors: from the user's files to a run folder and its report."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import option
from nce_lm.config.schema import Config
from nce_lm.devices.gpus import may_use_gpu
from nce_lm.devices.limits import allowed_cores
from nce_lm.devices.runtime import CoreRuntime, Runtime, explaining_lack_of_memory
from nce_lm.devices.tuning import tuned_for
from nce_lm.nce.distributions import DISTRIBUTIONS
from nce_lm.storage.layout import BEST, VECTORS
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.tensors import Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.training.job import Job, PreparedJob, start_torch_for_job
from nce_lm.training.loop import train_loop
from nce_lm.training.new_run import begin_run
from nce_lm.training.preparation import prepare_job
from nce_lm.training.reporting import log_summary
from nce_lm.vectors.text_training import word_runs
from nce_lm.vectors.training.initialisation import FileOrigin, grow_weights
from nce_lm.vectors.training.learner import VectorLearner
from nce_lm.vectors.training.plan import plan_vectors
from nce_lm.vectors.weights import MATRIX, TEXT_MATRIX, finish_vectors

# With less text, batches must be too small to keep a GPU busy, so `--device auto` takes the CPU.
_MIN_TOKENS_FOR_GPU = 64_000_000


def train_vectors(job: Job) -> dict[str, Any]:
    """Train word vectors, or resume their training, and return the run's report."""
    _refuse_unsupported(job)
    job = _with_default_noise_power(job)
    device = job.config.runtime.device
    # A file for --init-from is needed for its vocabulary and later for its weights. Read it once.
    open_origin = cache(partial(FileOrigin, config=job.config))

    # Training is on the CPU unless the user names a GPU, or the corpus turns out to be large.
    runtime: Runtime = CoreRuntime(job.config.runtime.threads or allowed_cores())
    with tuned_for(runtime.threads), ExitStack() as stack:
        if device.startswith("cuda"):  # A missing GPU is refused before any text is read.
            runtime = stack.enter_context(start_torch_for_job(job))
        prepared = stack.enter_context(prepare_job(job, runtime, open_origin))
        if prepared.resumed and prepared.resumed.report:  # It has already finished.
            RunWriter(prepared.resumed).remove_training_states()  # A kill may have left one.
            return prepared.resumed.report

        corpus = prepared.corpus
        _refuse_if_no_pairs(corpus, prepared.config)
        is_large = len(corpus.text.ids) >= _MIN_TOKENS_FOR_GPU
        if device == "auto" and is_large and may_use_gpu("auto"):
            prepared = replace(prepared, runtime=stack.enter_context(start_torch_for_job(job)))
        is_growing = job.init_from is not None
        plan = plan_vectors(prepared.config, corpus.counts, prepared.runtime, is_growing=is_growing)

        memory_options = f"{option('--dim')}, {option('--max-vocab')} or {option('--window')}"
        stack.enter_context(explaining_lack_of_memory(memory_options))
        return _train(prepared, plan, _initial_weights(prepared, plan, open_origin))


def _with_default_noise_power(job: Job) -> Job:
    """Return the job with a noise power of 1, unless its noise is unigram or the user gave one.

    The usual default for word vectors is 0.75, but only unigram noise accepts a power. A job's
    config is made from its given settings, so that is where the new default goes.
    """
    if job.config.noise.name == "unigram":
        return job
    return replace(job, given_settings={"noise.power": 1.0, **job.given_settings})


def _initial_weights(
    prepared: PreparedJob[Runtime], plan: Config, open_origin: Callable[[Path], FileOrigin]
) -> Arrays:
    """Return the weights to start from, or none if they are to be random."""
    if prepared.resumed:
        return prepared.resumed.tensors(BEST).arrays
    if prepared.job.init_from:
        # `parent` is None if --init-from names another tool's file, and not a stored model.
        origin = prepared.parent or open_origin(prepared.job.init_from)
        return grow_weights(origin, prepared.corpus.vocabulary, plan)
    return {}


def _train(prepared: PreparedJob[Runtime], plan: Config, initial_weights: Arrays) -> dict[str, Any]:
    learner = VectorLearner(plan, prepared.corpus, prepared.runtime, initial_weights)
    budget = units.format_epochs(plan.train.epochs or 0)
    if plan.train.time:
        budget = f"{plan.train.time} in all, and at most {budget},"
    with begin_run(prepared, plan) as run:
        log_summary(prepared, run, plan, learner, budget)
        seconds_afterwards = word_runs.estimate_seconds(plan, prepared.corpus)
        report = train_loop(prepared, run, learner, plan, seconds_afterwards=seconds_afterwards)

        began = time.monotonic()
        finished = finish_vectors(learner.weights(), run.vocabulary, plan.vectors)
        finished[TEXT_MATRIX] = word_runs.train_text_matrix(plan, prepared.corpus, finished[MATRIX])
        report["seconds"] += time.monotonic() - began
        writer = RunWriter(run)
        writer.save(VECTORS, finished)
        return writer.save_report(report)


def _refuse_unsupported(job: Job) -> None:
    if job.rank_info.world_size > 1:
        raise ConfigError("word vectors are trained by one process. Run it without torchrun.")
    noise = job.config.noise.name
    if noise not in DISTRIBUTIONS:
        raise ConfigError(
            f"{noise} noise is for language models. Choose {option('--noise', 'unigram')}.",
            setting="noise.name",
        )


def _refuse_if_no_pairs(corpus: Corpus, config: Config) -> None:
    """Raise NceLmError unless some line has two words of the vocabulary."""
    vocabulary = corpus.vocabulary
    for ids in corpus.text.blocks():
        known_ids = ids[ids != vocabulary.unk_id]
        is_word = known_ids != vocabulary.end_id
        if np.any(is_word[1:] & is_word[:-1]):
            return
    num_words = len(vocabulary) - 2  # </s> and <unk> do not count.
    raise NceLmError(
        "vectors are learnt from the words around a word, and no line has two words of the "
        f"vocabulary, which has {num_words:,}. Give running text, lower {option('--min-count')} "
        f"from {config.vocabulary.min_count}, or use {option('--tokenizer', 'bpe')} for a script "
        "without spaces."
    )
