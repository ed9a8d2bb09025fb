"""Tells the user how a run is going: its opening summary, metrics, progress and report."""

import math
from typing import Any

from nce_lm.base.errors import log
from nce_lm.config.descriptions import describe_model_and_loss
from nce_lm.config.schema import Config
from nce_lm.devices.ranks import Ranks
from nce_lm.storage.migrations import FORMAT_VERSION
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.training.checkpoints import Progress
from nce_lm.training.job import PreparedJob
from nce_lm.training.learner import Learner, require_finite


def log_summary(
    prepared: PreparedJob[Any],
    run: RunFolder,
    plan: Config,
    learner: Learner,
    budget: str,
    held_out: str = "",
) -> None:
    """Log what is about to be trained.

    `budget` is a phrase such as "5 epochs". `held_out` is added to the end of the corpus's line.
    """
    corpus = prepared.corpus
    model, loss = describe_model_and_loss(plan, prepared.job.kind, learner.parameters)
    if prepared.parent:
        model += f", from {prepared.parent.path}"
    num_tokens, num_words = len(corpus.text.ids), len(corpus.vocabulary)
    log.info(f"Corpus {num_tokens:,} tokens, a vocabulary of {num_words:,}{held_out}")
    log.info(f"Model  {model}")
    log.info(f"Loss   {loss}")
    log.info(f"Budget {budget} on {prepared.runtime.describe()}")
    log.info(f"Run    {run.path}")


class MetricsLog:
    """Writes rows to a run's metrics.jsonl, and also for TensorBoard if the settings ask for it."""

    def __init__(self, run: RunFolder, plan: Config, ranks: Ranks) -> None:
        self._writers = []
        if not ranks.is_leader:
            return
        self._writers.append(RunWriter(run).append_metrics)
        if plan.runtime.tensorboard:
            from nce_lm.training.board import TensorBoardWriter

            self._writers.append(TensorBoardWriter(run).append)

    def append(self, progress: Progress, learner: Learner, validation_figures: MetricsRow) -> None:
        """Add a row for the current step. Every rank checks its figures, but only rank 0 writes."""
        row = {
            "step": progress.steps,
            "tokens": progress.steps * learner.step_tokens,
            "seconds": round(progress.seconds, 3),
            "loss": progress.loss,
        }
        for name, value in learner.extra_metrics().items():
            row[name] = require_finite(value, name)
        for write in self._writers:
            write(row | validation_figures)


def describe_progress(progress: Progress, learner: Learner) -> str:
    """Return the figures that are shown beside the progress bar."""
    description = f"{_tokens_per_second(progress, learner):,.0f} tok/s  loss {progress.loss:.3f}"
    if progress.perplexity < math.inf:
        description += f"  valid ppl ~{progress.perplexity:,.1f}"
    return description


def make_report(
    prepared: PreparedJob[Any], run: RunFolder, plan: Config, learner: Learner, progress: Progress
) -> dict[str, Any]:
    """Return the entries of report.json that do not depend on the kind of model."""
    corpus, runtime = prepared.corpus, prepared.runtime
    return {
        "format_version": FORMAT_VERSION,
        "run": str(run.path),
        "vocabulary_size": len(corpus.vocabulary),
        "corpus_tokens": len(corpus.text.ids),
        "tokens_trained": progress.steps * learner.step_tokens,
        "steps": progress.steps,
        "best_step": progress.best_step,
        "tokens_per_second": _tokens_per_second(progress, learner),
        "seconds": progress.seconds,
        "device": runtime.name,
        "precision": runtime.precision,
        "threads": runtime.threads,
        "ranks": runtime.ranks.count,
        "config": prepared.job.kind.settings_by_section(plan),
        "parameters": learner.parameters,
    }


def _tokens_per_second(progress: Progress, learner: Learner) -> float:
    return progress.steps * learner.step_tokens / progress.training_seconds
