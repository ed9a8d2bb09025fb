"""Watches training: keeps the metrics, validates, and saves checkpoints."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nce_lm.errors import NceLmError
from nce_lm.models.language_model import LanguageModel
from nce_lm.runs.checkpoints import save_checkpoint
from nce_lm.runs.folder import RunFolder
from nce_lm.scoring.evaluation import Evaluation


class Monitor:
    def __init__(
        self,
        model: LanguageModel,
        run: RunFolder,
        validate: Callable[[], Evaluation],
        batch_tokens: int,
        started: float,
    ) -> None:
        self.steps = self.best_step = 0
        self._model = model
        self._run = run
        self._validate = validate
        self._batch_tokens = batch_tokens
        self._started = started
        self._losses: list[Tensor] = []
        self._loss = self._perplexity = self._best_perplexity = math.inf
        self._training_seconds = 0.0
        self._clock = time.monotonic()

    @property
    def tokens(self) -> int:
        return self.steps * self._batch_tokens

    @property
    def tokens_per_second(self) -> float:
        """Of the steps alone."""
        return self.tokens / self._training_seconds

    @property
    def seconds(self) -> float:
        """Since the command started."""
        return time.monotonic() - self._started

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
        valid = f"  valid ppl ~{self._perplexity:,.1f}" if self.best_step else ""
        return f"{self.tokens_per_second:,.0f} tok/s  loss {self._loss:.3f}{valid}"

    def log(self, **more: Any) -> None:
        row = {"step": self.steps, "tokens": self.tokens, "seconds": round(self.seconds, 3)}
        gamma = self._finite(self._model.gamma.item(), "gamma")
        self._run.log_metrics({**row, "loss": self._loss, "gamma": gamma, **more})

    def checkpoint(self) -> float:
        """Validates and saves. Returns the seconds that it took."""
        self.collect()
        for weight in self._model.state_dict().values():
            self._finite(float(weight.sum()), "a weight")
        valid = self._validate()
        self._perplexity = self._finite(valid.perplexity, "the held-out perplexity")
        is_best = self._perplexity < self._best_perplexity
        save_checkpoint(self._model, self._run, self.steps, is_best)
        if is_best:
            self.best_step, self._best_perplexity = self.steps, self._perplexity
        self.log(
            valid_perplexity=valid.perplexity, log_z_mean=valid.log_z_mean, log_z_sd=valid.log_z_sd
        )
        began, self._clock = self._clock, time.monotonic()
        return self._clock - began

    def _finite(self, value: float, what: str) -> float:
        if math.isfinite(value):
            return value
        kept = f"{self._run.path} keeps its earlier checkpoints"
        raise NceLmError(
            f"training diverged: {what} is {value} (not finite) at step {self.steps:,}. "
            f"{kept if self.best_step else 'Nothing was saved'}. Lower train.learning_rate and "
            "train.row_learning_rate with --set, or try --precision fp32."
        )
