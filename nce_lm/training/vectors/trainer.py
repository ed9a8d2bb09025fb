"""A whole run: from the user's files to word vectors and their report."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nce_lm import units
from nce_lm.config.descriptions import describe_vector_loss, describe_vectors
from nce_lm.config.kinds import WORD_VECTORS
from nce_lm.config.schema import Config
from nce_lm.corpus.prepared import Corpus
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.progress import SILENT, Progress
from nce_lm.runtime.device import explaining_lack_of_memory
from nce_lm.training.attempt import attempting
from nce_lm.training.job import Job
from nce_lm.training.loop import fit
from nce_lm.training.vectors.learner import VectorLearner
from nce_lm.training.vectors.plan import make_plan

# With less text, batches must be too small to keep a GPU busy, so `auto` stays with the kernel.
_ACCELERATOR_TOKENS = 64_000_000


def train(job: Job, progress: Progress = SILENT) -> dict[str, Any]:
    """Returns the run's report."""
    if job.place.ranks > 1:
        raise ConfigError("word vectors are trained by one process. Run it without torchrun.")
    if (noise := job.choices.get("noise.name")) in ("bigram", "batch"):
        raise ConfigError(f"{noise} noise is for language models. Choose --noise unigram.")
    if noise not in (None, "unigram"):  # the default power is unigram noise's
        job = replace(job, choices={"noise.power": 1.0, **job.choices})
    with attempting(job, WORD_VECTORS, progress) as attempt:
        if report := attempt.earlier_report():
            return report
        corpus, config = attempt.corpus, attempt.config
        _refuse_if_no_pairs(corpus, config)
        if config.runtime.device == "auto" and len(corpus.text.ids) < _ACCELERATOR_TOKENS:
            attempt.runtime = replace(attempt.runtime, device=torch.device("cpu"))
        plan = make_plan(config, corpus.counts, attempt.runtime, is_further=bool(job.init_from))
        with explaining_lack_of_memory("--dim, --max-vocab or --window"):
            learner = VectorLearner(plan, corpus, attempt.runtime)
            with progress.task("Compiling the kernel, once for each width", None):
                learner.compile()
            attempt.begin(plan, learner)
            attempt.announce("", describe_vectors(plan), describe_vector_loss(plan), _budget(plan))
            report = fit(attempt, learner, plan)
        tables = learner.engine.inputs, learner.engine.contexts
        report["parameters"] = sum(table.numel() for table in tables)
        attempt.write_report(report)
        return report


def _budget(plan: Config) -> str:
    epochs = units.epochs(plan.train.epochs or 0)
    return f"{plan.train.time} in all, and at most {epochs}," if plan.train.time else epochs


def _refuse_if_no_pairs(corpus: Corpus, config: Config) -> None:
    vocabulary = corpus.vocabulary
    for ids in corpus.text.blocks():
        is_word = ids[ids != vocabulary.unk_id] != vocabulary.end_id
        if np.any(is_word[1:] & is_word[:-1]):
            return
    raise NceLmError(
        "vectors are learnt from the words around a word, and no line has two words of the "
        f"vocabulary, which has {len(vocabulary) - 2:,}. Give running text, lower --min-count from "
        f"{config.vocabulary.min_count}, or use --tokenizer bpe for a script without spaces."
    )
