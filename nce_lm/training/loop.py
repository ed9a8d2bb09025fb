"""The training loop, for every kind of run: its budget, its checkpoints and its metrics."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nce_lm.base import units
from nce_lm.base.errors import Interrupted, NceLmError, log
from nce_lm.base.progress import task
from nce_lm.base.signals import on_stop_signal
from nce_lm.config.kinds import describe
from nce_lm.config.schema import Config, seconds_in
from nce_lm.devices.limits import seconds_kept_waiting
from nce_lm.devices.processor import Processor
from nce_lm.storage.layout import BEST, LAST, STATE
from nce_lm.storage.migrations import FORMAT_VERSION
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.tensors import Arrays, Tensors, read_facts
from nce_lm.training.job import Training

_READ_EVERY_STEPS = 20
_METRICS_ROWS = 200
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 0.5  # of a time limit, which training gets in any case


class Learner(ABC):
    """A model with its optimizer and its place in the text: all that the loop needs to know."""

    parameters: int
    step_tokens: int  # over all ranks
    remedy: str  # for training that diverges
    minds_busy_cores = True

    @abstractmethod
    def learn(self, spent: float) -> Any:
        """Takes a step, when that share of the budget has gone. The loss may stay on a device."""

    @abstractmethod
    def weights(self) -> Arrays: ...

    @abstractmethod
    def load_weights(self, weights: Arrays) -> None:
        """Raises ValueError if they are another model's."""

    @abstractmethod
    def state(self) -> Arrays:
        """All else that the next steps depend on, on every rank."""

    @abstractmethod
    def restore(self, state: Arrays, is_same_arithmetic: bool) -> None:
        """On another kind of device, or in another precision, some of the state is of no use."""

    def watch(self) -> dict[str, float]:
        """More figures for every row of the metrics."""
        return {}


@dataclass
class Status:
    started: float  # as if the run had never been stopped
    steps: int = 0
    spent: float = 0.0  # of the budget, from 0 to 1
    training_seconds: float = 0.0  # in the steps alone
    loss: float = math.inf  # smoothed
    perplexity: float = math.inf  # at the latest validation
    best_step: int = 0
    best_perplexity: float = math.inf

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


def announce(
    training: Training[Any],
    run: RunFolder,
    plan: Config,
    learner: Learner,
    budget: str,
    held_out: str = "",
) -> None:
    tokens, size = len(training.corpus.text.ids), len(training.corpus.vocabulary)
    model, loss = describe(plan, training.job.kind, learner.parameters)
    log.info(f"Corpus {tokens:,} tokens, a vocabulary of {size:,}{held_out}")
    log.info(f"Model  {model}" + (f", from {training.parent.path}" if training.parent else ""))
    log.info(f"Loss   {loss}")
    log.info(f"Budget {budget} on {training.runtime.describe()}")
    log.info(f"Run    {run.path}")


def fit(
    training: Training[Any],
    run: RunFolder,
    learner: Learner,
    plan: Config,
    validate: Callable[[], MetricsRow] = dict,
    validations: int = 1,
    afterwards: float = 0,
    validating: float = 0,
) -> dict[str, Any]:
    """Trains from where the run stands until its budget is spent, and returns the facts that every
    report has. A signal raises Interrupted, once a checkpoint is saved.

    `validate` gives figures from held-out text, whose `valid_perplexity` picks the best weights.
    It should take about `validating` seconds, and a time limit leaves so many for `afterwards`.
    """
    job, runtime, corpus = training.job, training.runtime, training.corpus
    status = _first_status(training, learner, plan)
    budget = Budget(plan, len(corpus.text.ids) / learner.step_tokens, status.started, status.spent)
    budget.deadline -= afterwards
    budget.reserve(validating)
    logs, contention = _logs(run, plan) if runtime.ranks.is_leader else [], ContentionAlarm(runtime)
    signals, signal, losses, clock = [0], 0.0, list[Any](), time.monotonic()
    with (
        task("Training", 1, status.spent) as update,
        on_stop_signal(signals.append),
        _explaining_divergence(run, status, learner.remedy),
    ):
        while status.spent < 1 and not signal:
            before = status.spent
            losses.append(learner.learn(before))
            status.steps += 1
            # Clocks and signals differ from rank to rank, and all must take the same branch.
            status.spent, signal, is_overdue, is_hurried = runtime.ranks.maximum(
                max(before, budget.spent(status.steps)),
                max(signals),
                budget.needs_checkpoint(),
                not budget.affords_validation(),
            )
            is_due = _crossed(before, status.spent, validations) and not is_hurried
            validates = is_due or status.spent == 1
            saves = validates or signal or is_overdue
            records = saves or _crossed(before, status.spent, _METRICS_ROWS)
            if not records and status.steps % _READ_EVERY_STEPS:
                continue

            # Reading the losses back is the only time that the device is waited for.
            loss, losses = _finite(float(sum(losses)) / len(losses), "the loss"), []
            status.loss = loss if status.loss == math.inf else 0.7 * status.loss + 0.3 * loss
            now = time.monotonic()
            status.training_seconds, clock = status.training_seconds + now - clock, now

            # Only validated weights compete to be the best, so that no clock or signal has a say.
            figures, perplexity = validate() if validates else {}, math.inf
            if figures:
                perplexity = _finite(figures["valid_perplexity"], "the held-out perplexity")
                status.perplexity = perplexity
            if saves:
                is_best = perplexity < status.best_perplexity or status.best_perplexity == math.inf
                _save(run, learner, runtime, status, perplexity, is_best)
                if is_best:
                    status.best_step, status.best_perplexity = status.steps, perplexity
                clock = time.monotonic()
                budget.reserve(clock - now)

            tokens = status.steps * learner.step_tokens
            if records:
                row = {"step": status.steps, "tokens": tokens, "seconds": round(status.seconds, 3)}
                watched = {name: _finite(value, name) for name, value in learner.watch().items()}
                for write in logs:
                    write({**row, "loss": status.loss, **watched, **figures})
            if learner.minds_busy_cores:
                contention.check()
            valid = f"  valid ppl ~{status.perplexity:,.1f}" if status.perplexity < math.inf else ""
            speed = tokens / status.training_seconds
            update(status.spent, f"{speed:,.0f} tok/s  loss {status.loss:.3f}{valid}")
        (signal,) = runtime.ranks.maximum(max(signals))
    if signal:
        more = "--resume" if job.out else f"--resume --out {run.path}"
        more += " in place of --overwrite" * job.overwrite
        advice = f"The run is saved in {run.path}. To go on, repeat the command with {more}"
        raise Interrupted(int(signal), advice)
    return {
        "format_version": FORMAT_VERSION,
        "run": str(run.path),
        "vocabulary_size": len(corpus.vocabulary),
        "corpus_tokens": len(corpus.text.ids),
        "tokens_trained": status.steps * learner.step_tokens,
        "steps": status.steps,
        "best_step": status.best_step,
        "tokens_per_second": status.steps * learner.step_tokens / status.training_seconds,
        "seconds": status.seconds,
        "device": runtime.name,
        "precision": runtime.precision,
        "threads": runtime.threads,
        "ranks": runtime.ranks.count,
        "config": job.kind.sections(plan),
        "parameters": learner.parameters,
    }


class Budget:
    """How much of the training is done, by steps or by the clock: whichever is further on."""

    def __init__(self, plan: Config, epoch_steps: float, started: float, spent: float = 0) -> None:
        """A resumed run has `spent` some already, and `started` that much earlier."""
        epochs, limit = plan.train.epochs, plan.train.time
        self.steps = math.ceil(epochs * epoch_steps) if epochs else math.inf
        self.deadline = started + seconds_in(limit) if limit else math.inf
        # The first moments of training are worth far more than being a little late.
        self._least = min(_LEAST_SHARE * seconds_in(limit), _LEAST_SECONDS) if limit else 0
        self._interval = seconds_in(plan.runtime.checkpoint_every)
        self._spent_before, self._reserved = spent, 0.0
        self._began = self._saved = self._next_affordable = time.monotonic()

    def reserve(self, seconds: float) -> None:
        """Keeps time for the last checkpoint, given how long one takes."""
        self._reserved = max(self._reserved, 1.5 * seconds)
        self._saved = time.monotonic()
        self._next_affordable = self._saved + 15 * seconds

    def affords_validation(self) -> bool:
        """A time limit is for training, so a large model is validated less often under one."""
        return self.deadline == math.inf or time.monotonic() >= self._next_affordable

    def needs_checkpoint(self) -> bool:
        return time.monotonic() - self._saved >= self._interval

    def spent(self, steps: int) -> float:
        """From 0 to 1. Without a time limit, it does not depend on the clock."""
        available = max(self.deadline - self._reserved - self._began, self._least)
        share = (time.monotonic() - self._began) / available if available > 0 else 1.0
        by_clock = 1.0 if share >= 1 else self._spent_before + (1 - self._spent_before) * share
        return min(1.0, max(steps / self.steps, by_clock))


class ContentionAlarm:
    """Warns, once, if other work has the cores: threads that wait for each other crawl."""

    def __init__(self, runtime: Processor) -> None:
        self._armed = runtime.is_cpu and runtime.threads > 1
        self._began, self._waited = time.monotonic(), seconds_kept_waiting()

    def check(self) -> None:
        if self._armed and (elapsed := time.monotonic() - self._began) > 10:
            waited = seconds_kept_waiting()
            if waited - self._waited > 0.15 * elapsed:
                log.warning("other work is using these cores. Fewer --threads may be much faster.")
                self._armed = False
            self._began, self._waited = time.monotonic(), waited


def _save(
    run: RunFolder,
    learner: Learner,
    runtime: Processor,
    status: Status,
    perplexity: float,
    is_best: bool,
) -> None:
    facts = {"step": status.steps} | (
        {"valid_perplexity": perplexity} if perplexity < math.inf else {}
    )
    progress = {
        key: getattr(status, key) for key in ("spent", "seconds", "training_seconds", "loss")
    }
    state = Tensors(learner.state(), progress | {"arithmetic": runtime.arithmetic})

    def save() -> None:
        weights = learner.weights()
        with np.errstate(all="ignore"):
            for array in weights.values():
                _finite(float(array.sum()), "a weight")
        RunWriter(run).save_checkpoint(Tensors(weights, facts), state, is_best)

    runtime.ranks.lead(save)


def _first_status(training: Training[Any], learner: Learner, plan: Config) -> Status:
    """For a run that is resumed, it also puts the learner back where its last checkpoint was."""
    started, runtime = training.job.started, training.runtime
    if not (run := training.resumed):
        status = Status(started)
        if plan.train.time and status.seconds > 0.9 * seconds_in(plan.train.time):
            log.warning(
                f"starting up and reading the corpus took {units.duration(status.seconds)} of "
                f"--time {plan.train.time}, so the model will be nearly untrained. Allow more time."
            )
        return status
    # The very first checkpoint may have got no further than `best`.
    with run.reading(latest := LAST if run.has(LAST) else BEST):
        weights = run.tensors(latest)
        steps = weights.facts["step"]
        learner.load_weights(weights.arrays)
    with run.reading(BEST):
        best = read_facts(run.location / BEST)
        best_step, best_perplexity = best["step"], best.get("valid_perplexity", math.inf)
    with run.reading(STATE.format(steps)):
        state, facts = run.tensors(STATE.format(steps))
        learner.restore(state, facts["arithmetic"] == runtime.arithmetic)
        progress = facts["spent"], facts["training_seconds"], facts["loss"]
        # The time between the last checkpoint and a kill was used too.
        seconds = max(
            facts["seconds"], runtime.ranks.lead(lambda: RunWriter(run).rewind_metrics(steps))
        )
    if facts["arithmetic"] != runtime.arithmetic:
        log.info(f"It ran on {facts['arithmetic']} before, so its random draws start anew.")
    log.info(f"Resuming at step {steps:,}, with {facts['spent']:.0%} done")
    return Status(started - seconds, steps, *progress, math.inf, best_step, best_perplexity)


def _logs(run: RunFolder, plan: Config) -> list[Callable[[MetricsRow], None]]:
    if not plan.runtime.tensorboard:
        return [RunWriter(run).append_metrics]
    from nce_lm.training.board import Board

    return [RunWriter(run).append_metrics, Board(run).add]


@contextmanager
def _explaining_divergence(run: RunFolder, status: Status, remedy: str) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        kept = (
            f"{run.path} keeps its earlier checkpoints" if status.best_step else "Nothing was saved"
        )
        raise NceLmError(
            f"training diverged: {error} (not finite) at step {status.steps:,}. {kept}. {remedy}"
        ) from None


def _finite(value: float, what: str) -> float:
    if not math.isfinite(value):
        raise FloatingPointError(f"{what} is {value}")
    return value


def _crossed(before: float, after: float, parts: int) -> bool:
    """Whether a step went over one of the marks that divide the budget into equal parts."""
    return int(after * parts) > int(before * parts)
