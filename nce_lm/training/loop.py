"""The training loop of language models and of word vectors.

It takes steps until the budget is spent. Along the way it reads back the loss, validates, saves a
checkpoint and logs a row of metrics, each at its own interval. A signal makes it save and stop.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nce_lm.base import units
from nce_lm.base.errors import Interrupted, NceLmError, log
from nce_lm.base.names import invocation, option
from nce_lm.base.progress import progress_task
from nce_lm.base.signals import on_stop_signal
from nce_lm.config.schema import Config
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.training.budget import Budget
from nce_lm.training.checkpoints import Progress, restore_checkpoint, save_checkpoint
from nce_lm.training.contention import ContentionAlarm
from nce_lm.training.job import Job, PreparedJob
from nce_lm.training.learner import Learner, require_finite
from nce_lm.training.reporting import MetricsLog, describe_progress, make_report

# Reading the losses back is the only time that the host waits for a GPU, so it is done seldom.
_STEPS_BETWEEN_READS = 20
_METRICS_ROWS = 200  # over a whole run
# If more of a time limit than this has gone before the first step, the user is warned.
_LATE_START_FRACTION = 0.9

_NO_SIGNAL = 0


def _measure_nothing() -> MetricsRow:
    return {}


class Validation(NamedTuple):
    """How a model is measured on held-out text while it trains. By default, it is not."""

    # This returns figures for the metrics. Their "valid_perplexity" picks the best checkpoint.
    measure: Callable[[], MetricsRow] = _measure_nothing
    times: int = 1  # how often to measure and to save, at even intervals of the budget
    seconds: float = 0  # an estimate of how long that takes each time


def train_loop(
    prepared: PreparedJob[Any],
    run: RunFolder,
    learner: Learner,
    plan: Config,
    validation: Validation = Validation(),  # noqa: B008
    seconds_afterwards: float = 0,
) -> dict[str, Any]:
    """Train from where the run stands until its budget is spent, and return its report.

    The caller adds its kind's entries to the report, and saves it.

    Under a time limit, `seconds_afterwards` are left for whatever the caller does next. If a signal
    asks the program to stop, this saves a checkpoint and raises Interrupted.
    """
    runtime, ranks = prepared.runtime, prepared.runtime.ranks
    progress = _starting_progress(prepared, learner, plan)
    epoch_steps = len(prepared.corpus.text.ids) / learner.step_tokens
    budget = Budget(plan, epoch_steps, progress.started, progress.spent)
    budget.end_earlier(seconds_afterwards)
    budget.record_checkpoint(validation.seconds)  # Nothing is saved yet, so this is an estimate.
    metrics = MetricsLog(run, plan, ranks)
    contention = ContentionAlarm(runtime)
    # Validations choose the model that a run ends with. On a CPU and without a time limit, a run
    # can be repeated exactly, so the clock must not have a say in them.
    may_skip_validations = bool(plan.train.time) or not runtime.is_cpu

    caught_signals = [_NO_SIGNAL]  # by this rank
    stop_signal: float = _NO_SIGNAL  # as all ranks have agreed
    unread_losses = []
    steps_began = time.monotonic()
    with (
        progress_task("Training", 1, progress.spent) as update,
        on_stop_signal(caught_signals.append),
        _explaining_divergence(run, learner, progress),
    ):
        while progress.spent < 1 and not stop_signal:
            # Take a step.
            spent_before = progress.spent
            unread_losses.append(learner.learn(spent_before))
            progress.steps += 1

            # Decide what is due. Clocks and signals differ from rank to rank, and all must take the
            # same branches, so they agree on the largest of each value.
            progress.spent, stop_signal, is_checkpoint_due, is_short_of_time = ranks.maximum(
                max(spent_before, budget.fraction_spent(progress.steps)),
                max(caught_signals),
                budget.needs_checkpoint(),
                may_skip_validations and not budget.affords_validation(),
            )
            is_last_step = progress.spent == 1
            is_validation_due = _passes_mark(spent_before, progress.spent, validation.times)
            should_validate = is_last_step or (is_validation_due and not is_short_of_time)
            should_save = should_validate or stop_signal or is_checkpoint_due
            should_log = should_save or _passes_mark(spent_before, progress.spent, _METRICS_ROWS)
            if not should_log and progress.steps % _STEPS_BETWEEN_READS != 0:
                continue

            # Read the losses back.
            mean_loss = float(sum(unread_losses)) / len(unread_losses)
            progress.add_loss(require_finite(mean_loss, "the loss"))
            unread_losses = []
            steps_ended = time.monotonic()
            progress.training_seconds += steps_ended - steps_began
            steps_began = steps_ended

            # Validate and save.
            figures = validation.measure() if should_validate else {}
            perplexity = math.inf
            if figures:
                perplexity = require_finite(figures["valid_perplexity"], "the held-out perplexity")
                progress.perplexity = perplexity
            if should_save:
                save_checkpoint(run, learner, runtime, progress, perplexity)
                steps_began = time.monotonic()
                budget.record_checkpoint(seconds=steps_began - steps_ended)

            # Tell the user.
            if should_log:
                metrics.append(progress, learner, figures)
            if learner.needs_free_cores:
                contention.check()
            update(progress.spent, describe_progress(progress, learner))

        # A signal may also have come during the last checkpoint.
        (stop_signal,) = ranks.maximum(max(caught_signals))
    if stop_signal:
        raise Interrupted(int(stop_signal), how_to_resume(prepared.job, run))
    return make_report(prepared, run, plan, learner, progress)


def _starting_progress(prepared: PreparedJob[Any], learner: Learner, plan: Config) -> Progress:
    """Return where the run stands. For a resumed run, this also restores the learner."""
    started = prepared.job.started
    if prepared.resumed:
        return restore_checkpoint(prepared.resumed, learner, prepared.runtime, started)
    progress = Progress(started)
    time_limit = plan.train.time
    if time_limit and progress.seconds > _LATE_START_FRACTION * units.parse_duration(time_limit):
        log.warning(
            f"starting up and reading the corpus took {units.format_duration(progress.seconds)} of "
            f"{option('--time', time_limit)}, so the model will be nearly untrained. "
            "Allow more time."
        )
    return progress


def _passes_mark(before: float, after: float, num_parts: int) -> bool:
    """Return whether a step passed one of the marks that cut the budget into equal parts."""
    return int(after * num_parts) > int(before * num_parts)


@contextmanager
def _explaining_divergence(run: RunFolder, learner: Learner, progress: Progress) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        if progress.best_step:
            kept = f"{run.path} keeps its earlier checkpoints"
        else:
            kept = "Nothing was saved"
        raise NceLmError(
            f"training diverged: {error} (not finite) at step {progress.steps:,}. {kept}. "
            f"{learner.divergence_advice}"
        ) from None


def how_to_resume(job: Job, run: RunFolder) -> str:
    """Return the advice for a run that a signal has stopped."""
    options = option("--resume")
    if not job.out:
        options += f" {option('--out', str(run.path))}"
    if job.overwrite:
        options += f" in place of {option('--overwrite')}"
    return f"The run is saved in {run.path}. To go on, repeat the {invocation()} with {options}"
