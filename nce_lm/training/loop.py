"""The training loop."""

from collections.abc import Iterator

from nce_lm.corpus.batches import Tokens
from nce_lm.optim.schedule import rate_factor
from nce_lm.progress import Update
from nce_lm.runtime.device import ContentionAlarm
from nce_lm.runtime.signals import on_stop_signal
from nce_lm.training.budget import Budget
from nce_lm.training.monitor import Monitor
from nce_lm.training.step import Step

_COLLECT_EVERY_STEPS = 20
_METRICS_ROWS = 200


def fit(
    step: Step,
    batches: Iterator[Tokens],
    budget: Budget,
    monitor: Monitor,
    checkpoints: int,
    update: Update,
) -> int | None:
    """Trains until the budget is spent or a signal comes, and ends on a checkpoint either way.

    Returns the signal's number, if there was one.
    """
    signals: list[int] = []
    contention = ContentionAlarm(step.runtime)
    spent, stopping = 0.0, False
    with on_stop_signal(signals.append):
        while not stopping:
            monitor.add(step(next(batches), rate_factor(spent)))
            before, spent = spent, max(spent, budget.spent(monitor.steps))
            stopping = spent == 1 or bool(signals)
            if stopping or (_crossed(before, spent, checkpoints) and budget.affords_checkpoint()):
                budget.reserve(monitor.checkpoint())
            elif _crossed(before, spent, _METRICS_ROWS):
                monitor.collect()
                monitor.log()
            elif monitor.steps % _COLLECT_EVERY_STEPS == 0:
                monitor.collect()
            else:
                continue
            contention.check()
            update(spent, monitor.summary())
    return signals[0] if signals else None


def _crossed(before: float, after: float, parts: int) -> bool:
    """Whether a step went over one of the marks that divide the budget into equal parts."""
    return int(after * parts) > int(before * parts)
