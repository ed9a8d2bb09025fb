"""The training loop."""

import logging
from typing import Any

from nce_lm import units
from nce_lm.config.schema import Config, seconds_in
from nce_lm.errors import Interrupted
from nce_lm.progress import Update
from nce_lm.runs.folder import FORMAT_VERSION
from nce_lm.runtime.contention import ContentionAlarm
from nce_lm.runtime.signals import on_stop_signal
from nce_lm.training.attempt import Attempt
from nce_lm.training.budget import Budget
from nce_lm.training.learner import Learner
from nce_lm.training.monitor import Monitor

_COLLECT_EVERY_STEPS = 20
_METRICS_ROWS = 200

log = logging.getLogger(__name__)


def fit(attempt: Attempt, learner: Learner, plan: Config, validations: int = 1) -> dict[str, Any]:
    """Trains from where the run stands until its budget is spent, and returns the facts that every
    report has. A signal raises Interrupted, once a checkpoint is saved.
    """
    run, runtime, corpus_tokens = attempt.run, attempt.runtime, len(attempt.corpus.text.ids)
    monitor = Monitor(learner, run, runtime, attempt.job.started, plan.runtime.tensorboard)
    if attempt.is_resumed:
        monitor.resume()
        log.info(f"Resuming at step {monitor.steps:,}, with {monitor.spent:.0%} done")
    elif plan.train.time and monitor.seconds > 0.9 * seconds_in(plan.train.time):
        log.warning(
            f"starting up and reading the corpus took {units.duration(monitor.seconds)} of --time "
            f"{plan.train.time}, so the model will be nearly untrained. Allow more time."
        )
    budget = Budget(plan, corpus_tokens / learner.step_tokens, monitor.started, monitor.spent)
    with attempt.progress.task("Training", 1, monitor.spent) as update:
        signal = _loop(learner, budget, monitor, validations, update)
    if signal:
        more = "--resume" if attempt.job.out else f"--resume --out {run.path}"
        raise Interrupted(
            signal, f"The run is saved in {run.path}. To go on, repeat the command with {more}"
        )
    return {
        "format_version": FORMAT_VERSION,
        "run": str(run.path),
        "vocabulary_size": len(attempt.corpus.vocabulary),
        "corpus_tokens": corpus_tokens,
        "tokens_trained": monitor.tokens,
        "steps": monitor.steps,
        "best_step": monitor.best_step,
        "tokens_per_second": monitor.tokens_per_second,
        "seconds": monitor.seconds,
        "device": str(runtime.device),
        "precision": runtime.precision,
        "threads": runtime.threads,
        "ranks": runtime.ranks.count,
        "config": attempt.kind.sections(plan),
    }


def _loop(
    learner: Learner, budget: Budget, monitor: Monitor, validations: int, update: Update
) -> int:
    """Ends on a checkpoint. Returns the number of the signal that stopped it, or 0."""
    signals, signal = [0], 0.0
    ranks, contention = monitor.runtime.ranks, ContentionAlarm(monitor.runtime)
    with on_stop_signal(signals.append):
        while monitor.spent < 1 and not signal:
            before = monitor.spent
            monitor.add(learner.learn(before))
            # Clocks and signals differ from rank to rank, and all must take the same branch.
            monitor.spent, signal, is_overdue, is_hurried = ranks.most(
                max(before, budget.spent(monitor.steps)),
                max(signals),
                budget.needs_checkpoint(),
                not budget.affords_validation(),
            )
            after = monitor.spent
            validates = after == 1 or (_crossed(before, after, validations) and not is_hurried)
            if validates or signal or is_overdue:
                budget.reserve(monitor.checkpoint(validates))
            elif _crossed(before, after, _METRICS_ROWS):
                monitor.collect()
                monitor.log()
            elif monitor.steps % _COLLECT_EVERY_STEPS == 0:
                monitor.collect()
            else:
                continue
            contention.check()
            update(after, monitor.summary())
        return int(ranks.most(max(signals))[0])


def _crossed(before: float, after: float, parts: int) -> bool:
    """Whether a step went over one of the marks that divide the budget into equal parts."""
    return int(after * parts) > int(before * parts)
