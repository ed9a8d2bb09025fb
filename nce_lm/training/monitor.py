"""Watches training: keeps the metrics, validates, and saves and restores checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nce_lm.errors import NceLmError
from nce_lm.runs.checkpoints import Stored, load_checkpoint, read_stored, save_checkpoint
from nce_lm.runs.folder import RunFolder
from nce_lm.runs.metrics import Row, append_metrics, rewind_metrics
from nce_lm.runtime.device import Runtime
from nce_lm.training.learner import Learner

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self, learner: Learner, run: RunFolder, runtime: Runtime, started: float, tensorboard: bool
    ) -> None:
        self.steps = self.best_step = 0
        self.spent = 0.0
        self.runtime = runtime
        self.started = started  # as if all the run's attempts had been one command
        self._learner = learner
        self._run = run
        self._logs: list[Callable[[Row], None]] = [partial(append_metrics, run)]
        if tensorboard:
            from nce_lm.charts.board import Board

            self._logs.append(Board(run).add)
        self._losses: list[Tensor] = []
        self._loss = self._perplexity = self._best_perplexity = math.inf
        self._training_seconds = 0.0
        self._clock = time.monotonic()

    @property
    def tokens(self) -> int:
        return self.steps * self._learner.step_tokens

    @property
    def tokens_per_second(self) -> float:
        """Of the steps alone."""
        return self.tokens / self._training_seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def add(self, loss: Tensor) -> None:
        self.steps += 1
        self._losses.append(loss)

    def collect(self) -> None:
        """Reads the losses back from the device, which is the only time that it is waited for."""
        if self._losses:
            loss = self._finite(float(torch.stack(self._losses).mean()), "the loss")
            self._loss = loss if self._loss == math.inf else 0.7 * self._loss + 0.3 * loss
            self._losses.clear()
        self._training_seconds -= self._clock
        self._clock = time.monotonic()
        self._training_seconds += self._clock

    def summary(self) -> str:
        valid = f"  valid ppl ~{self._perplexity:,.1f}" if self._perplexity < math.inf else ""
        return f"{self.tokens_per_second:,.0f} tok/s  loss {self._loss:.3f}{valid}"

    def log(self, **more: float) -> None:
        row = {"step": self.steps, "tokens": self.tokens, "seconds": round(self.seconds, 3)}
        watched = {name: self._finite(value, name) for name, value in self._learner.watch().items()}
        for write in self._logs if self.runtime.ranks.is_leader else ():
            write({**row, "loss": self._loss, **watched, **more})

    def checkpoint(self, validates: bool) -> float:
        """Returns the seconds that it took.

        Only validated weights compete to be the best, so that a clock or a signal has no say in it.
        """
        self.collect()
        valid = self._learner.validate() if validates else {}
        perplexity = math.inf
        if valid:
            perplexity = self._finite(valid["valid_perplexity"], "the held-out perplexity")
            self._perplexity = perplexity
        is_best = perplexity < self._best_perplexity or self._best_perplexity == math.inf
        facts = {"step": self.steps} | ({"valid_perplexity": perplexity} if valid else {})
        progress = {
            "spent": self.spent,
            "seconds": self.seconds,
            "training_seconds": self._training_seconds,
            "loss": self._loss,
            "arithmetic": self.runtime.arithmetic,
        }
        state = Stored(self._learner.state(), progress)
        self.runtime.ranks.lead(lambda: self._save(facts, state, is_best))
        if is_best:
            self.best_step, self._best_perplexity = self.steps, perplexity
        self.log(**valid)
        began, self._clock = self._clock, time.monotonic()
        return self._clock - began

    def resume(self) -> None:
        run = self._run
        weights, state = load_checkpoint(run)
        best = read_stored(run, run.best, facts_only=True).facts
        self.steps, self.best_step = weights.facts["step"], best["step"]
        self._best_perplexity = best.get("valid_perplexity", math.inf)
        with run.reading(run.last):
            self._learner.load_weights(weights.arrays)
        with run.reading(run.state(self.steps)):
            facts = state.facts
            self.spent, self._loss = facts["spent"], facts["loss"]
            self._training_seconds = facts["training_seconds"]
            is_same = facts["arithmetic"] == self.runtime.arithmetic
            self._learner.restore(state.arrays, is_same)
        if not is_same:
            log.info(f"It ran on {facts['arithmetic']} before, so its random draws start anew.")
        # The time between the last checkpoint and a kill was used too.
        used = self.runtime.ranks.lead(lambda: rewind_metrics(run, self.steps))
        self.started -= max(facts["seconds"], used)
        self._clock = time.monotonic()

    def _save(self, facts: dict[str, float], state: Stored, is_best: bool) -> None:
        weights = self._learner.weights()
        with np.errstate(all="ignore"):
            for array in weights.values():
                self._finite(float(array.sum()), "a weight")
        save_checkpoint(self._run, Stored(weights, facts), state, is_best)

    def _finite(self, value: float, what: str) -> float:
        if math.isfinite(value):
            return value
        kept = f"{self._run.path} keeps its earlier checkpoints"
        raise NceLmError(
            f"training diverged: {what} is {value} (not finite) at step {self.steps:,}. "
            f"{kept if self.best_step else 'Nothing was saved'}. {self._learner.remedy}"
        )
