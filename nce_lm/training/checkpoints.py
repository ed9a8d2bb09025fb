"""Saves a run's progress in a checkpoint, and restores it when the run is resumed.

A checkpoint is the weights, and a *training state* with all else that the next steps depend on.
Each of those files also holds a few numbers, which are called its *facts*.
"""

import math
import time
from dataclasses import dataclass

import numpy as np

from nce_lm.base.errors import log
from nce_lm.devices.runtime import Runtime
from nce_lm.storage.layout import BEST, LAST, STATE
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.tensors import Tensors, read_facts
from nce_lm.training.learner import Learner, require_finite


@dataclass
class Progress:
    """How far a run has got. A loss or a perplexity is infinite until it has been measured."""

    started: float  # when the run would have started, by `time.monotonic`, had it never stopped
    steps: int = 0
    spent: float = 0.0  # the fraction of the budget, from 0 to 1
    training_seconds: float = 0.0  # in the steps alone, without validating and saving
    loss: float = math.inf  # a moving average
    perplexity: float = math.inf  # at the latest validation
    best_step: int = 0  # of the best checkpoint, or 0 before the first
    best_perplexity: float = math.inf

    @property
    def seconds(self) -> float:
        """The time that the run has used, over all its attempts."""
        return time.monotonic() - self.started

    def add_loss(self, loss: float) -> None:
        """Add the mean loss of the latest steps to the moving average."""
        if self.loss == math.inf:
            self.loss = loss
        else:
            self.loss = 0.7 * self.loss + 0.3 * loss


def save_checkpoint(
    run: RunFolder, learner: Learner, runtime: Runtime, progress: Progress, perplexity: float
) -> None:
    """Save the last checkpoint, and make it the best too if it is. Every rank must call this.

    `perplexity` is that of these very weights, and is infinite if they have not been validated.
    Such weights count as the best only until the first validation. So checkpoints that a clock or
    a signal asked for have no say in which model the run ends with.
    """
    is_best = perplexity < progress.best_perplexity or progress.best_perplexity == math.inf
    weight_facts: dict[str, float] = {"step": progress.steps}
    if perplexity < math.inf:
        weight_facts["valid_perplexity"] = perplexity
    state_facts = {
        "spent": progress.spent,
        "seconds": progress.seconds,
        "training_seconds": progress.training_seconds,
        "loss": progress.loss,
        "arithmetic": runtime.arithmetic,
    }
    state = Tensors(learner.state(), state_facts)

    def write() -> None:
        weights = learner.weights()
        with np.errstate(all="ignore"):
            for array in weights.values():
                require_finite(float(array.sum()), "a weight")
        RunWriter(run).save_checkpoint(Tensors(weights, weight_facts), state, is_best)

    runtime.ranks.run_on_leader(write)
    if is_best:
        progress.best_step = progress.steps
        progress.best_perplexity = perplexity


def restore_checkpoint(
    run: RunFolder, learner: Learner, runtime: Runtime, started: float
) -> Progress:
    """Put the learner and the metrics back to the run's last checkpoint, and return its progress.

    `started` is when this attempt started.
    """
    progress = Progress(started)
    # The very first checkpoint may have been killed after it wrote BEST, and before LAST.
    weights_file = LAST if run.has(LAST) else BEST
    with run.reading(weights_file):
        weights = run.tensors(weights_file)
        progress.steps = weights.facts["step"]
        learner.load_weights(weights.arrays)
    with run.reading(BEST):
        best_facts = read_facts(run.location / BEST)
        progress.best_step = best_facts["step"]
        progress.best_perplexity = best_facts.get("valid_perplexity", math.inf)

    state_file = STATE.format(progress.steps)
    with run.reading(state_file):
        state, facts = run.tensors(state_file)
        is_same_arithmetic = facts["arithmetic"] == runtime.arithmetic
        learner.load_state(state, is_same_arithmetic)
        progress.spent = facts["spent"]
        progress.training_seconds = facts["training_seconds"]
        progress.loss = facts["loss"]
        # The time between the last checkpoint and a kill was used too, and the metrics show it.
        checkpoint_seconds = facts["seconds"]
        metrics_seconds = runtime.ranks.run_on_leader(
            lambda: RunWriter(run).rewind_metrics(progress.steps)
        )
        progress.started -= max(checkpoint_seconds, metrics_seconds)

    if not is_same_arithmetic:
        log.info(
            f"It ran on {facts['arithmetic']} before, so its random numbers will differ from those "
            "of an uninterrupted run."
        )
    log.info(f"Resuming at step {progress.steps:,}, with {progress.spent:.0%} done")
    return progress
