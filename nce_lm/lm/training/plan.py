"""Makes a run's *plan*: its settings with none left open, and what they are expected to cost.

Given the number of epochs, `settings.py` has a rule for everything else. So the plan starts from as
many epochs as are useful, and lowers that number until the estimated time is within the limit.
Without a time limit, no timing affects the settings.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nce_lm.base import units
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import Runtime, explaining_lack_of_memory
from nce_lm.lm.fitting.log_z_head import HeadPlan, plan_head
from nce_lm.lm.training.core_learner import can_train_in_core
from nce_lm.lm.training.memory import check_memory
from nce_lm.lm.training.settings import (
    Workload,
    choose_max_epochs,
    fill_counts,
    fill_rates,
    fill_sizes,
)
from nce_lm.lm.training.speed import CountingSpeed, Speed

# Of the time left. In a very short run the counts are worth more than the training.
_MAX_COUNTING_FRACTION = 0.85
_MAX_TIMING_FRACTION = 0.03  # Of the time left, for timing torch's steps.
_MIN_TRAINED_TOKENS = 1000  # However short the time is, the epochs are not cut once under this.
# For each second of a time limit, this many of a parent's tokens may count in sizing the ln Z head.
_INHERITED_TOKENS_PER_SECOND = 200_000
# Between two saves, each CPU thread trains on at least this many tokens for each word of the
# vocabulary. That takes about 20 times as long as the save.
_TOKENS_PER_SAVED_WORD = 2


class Inheritance(NamedTuple):
    """What a run takes from its parent. The defaults are for a run that has none."""

    trains_further: bool = False
    ngrams: int = 0  # How many the parent has counted, if they are yet to be merged.
    tokens: int = 0  # In the parent's corpus.


@dataclass(frozen=True)
class Plan:
    """What a run will do. All the durations are estimates, and so are the epochs under a limit."""

    config: Config  # It has no setting left open.
    epochs: float
    seconds: float  # For counting, training and fitting the ln Z head.
    validations: int
    validation_seconds: float  # For each one.
    head: HeadPlan
    head_seconds: float
    memory_settings: str  # For a message: the settings to lower if memory runs out.

    def describe_budget(self) -> str:
        """Return a phrase for the log, such as "5 epochs, about 20 s"."""
        epochs = units.format_epochs(self.epochs)
        if self.epochs == self.config.train.epochs:
            return f"{epochs}, about {units.format_duration(self.seconds)}"
        return f"{self.config.train.time} in all, about {epochs}"

    def head_for_time_left(self, seconds_spent: float) -> HeadPlan:
        """Return the plan of the ln Z head, with nearly all that is left of any time limit.

        If the run is late, the head still gets half of the time that was planned for it.
        """
        if not self.config.train.time:
            return self.head
        seconds_left = units.parse_duration(self.config.train.time) - seconds_spent
        return self.head._replace(seconds=max(0.95 * seconds_left, self.head_seconds / 2, 0.1))


def make_plan(
    config: Config,
    tokens: int,
    vocabulary_size: int,
    runtime: Runtime,
    elapsed: float = 0.0,
    inheritance: Inheritance = Inheritance(),  # noqa: B008
) -> Plan:
    """Plan a run on a corpus of that many tokens, when `elapsed` seconds of its limit have gone.

    Raise NceLmError if it would not fit in memory.
    """
    seconds_left = math.inf
    if config.train.time:
        seconds_left = units.parse_duration(config.train.time) - elapsed
    return _Planner(config, tokens, vocabulary_size, runtime, seconds_left, inheritance).plan()


class _Planner:
    """Works out what each number of epochs would mean for one run."""

    def __init__(
        self,
        config: Config,
        tokens: int,
        vocabulary_size: int,
        runtime: Runtime,
        seconds_left: float,
        inheritance: Inheritance,
    ) -> None:
        self._given = config
        self._tokens = tokens
        self._vocabulary_size = vocabulary_size
        self._runtime = runtime
        self._seconds_left = seconds_left
        self._inheritance = inheritance
        self._speed = Speed(runtime)
        self._memory = runtime.memory()
        self._counting_speed = CountingSpeed(inheritance.ngrams, runtime.threads)
        self._max_epochs = choose_max_epochs(config, tokens, inheritance.trains_further)

    def plan(self) -> Plan:
        epochs = self._affordable_epochs()
        if self._seconds_left < math.inf:
            epochs = self._affordable_epochs_after_timing(self._config_for(epochs))
        # The stored setting is only a cap. If time allows more than was expected, the run uses it.
        config = with_settings(self._config_for(epochs), {"train.epochs": self._max_epochs})
        memory_settings = check_memory(config, self._vocabulary_size, self._runtime)
        head = self._head_for(config, epochs)
        return Plan(
            config=config,
            epochs=epochs,
            seconds=self._seconds_for(epochs),
            validations=self._count_validations(epochs),
            validation_seconds=self._speed.validation_seconds(config, self._vocabulary_size),
            head=head,
            head_seconds=self._speed.head_seconds(config, self._vocabulary_size, head),
            memory_settings=memory_settings,
        )

    def _affordable_epochs(self) -> float:
        epochs = self._max_epochs
        while epochs * self._tokens > _MIN_TRAINED_TOKENS:
            seconds = self._seconds_for(epochs)
            if seconds <= self._seconds_left:
                break
            is_far_too_slow = seconds > 20 * self._seconds_left
            epochs *= 0.5 if is_far_too_slow else 0.95
        return epochs

    def _affordable_epochs_after_timing(self, draft: Config) -> float:
        """Time some steps with a first draft of the settings, and choose the epochs again."""
        memory_settings = check_memory(draft, self._vocabulary_size, self._runtime)
        max_seconds = _MAX_TIMING_FRACTION * self._seconds_left
        with explaining_lack_of_memory(memory_settings):
            self._speed.correct_by_timing(draft, self._vocabulary_size, max_seconds)
        return self._affordable_epochs()

    def _seconds_for(self, epochs: float) -> float:
        config = self._config_for(epochs)
        size = self._vocabulary_size
        counting = self._counting_speed.seconds(config, self._tokens)
        training = self._speed.training_seconds(config, size, epochs * self._tokens)
        head = self._speed.head_seconds(config, size, self._head_for(config, epochs))
        return counting + training + head

    def _config_for(self, epochs: float) -> Config:
        """Return the given settings, with the open ones filled in for that many epochs."""
        workload = Workload(
            corpus_tokens=self._tokens,
            vocabulary_size=self._vocabulary_size,
            epochs=epochs,
            is_hurried=epochs < self._max_epochs and can_train_in_core(self._given, self._runtime),
            trains_further=self._inheritance.trains_further,
        )
        counting = self._counting_speed
        counting_seconds = _MAX_COUNTING_FRACTION * (self._seconds_left - counting.fixed_seconds)
        config = fill_counts(self._given, workload, counting_seconds / counting.seconds_per_work)
        config = fill_sizes(config, workload, self._runtime, self._memory)
        return fill_rates(config, workload)

    def _head_for(self, config: Config, epochs: float) -> HeadPlan:
        # A model that is trained further is as hard to normalise as its long training has made it.
        affordable_tokens = _INHERITED_TOKENS_PER_SECOND * max(self._seconds_left, 0)
        inherited_tokens = min(self._inheritance.tokens, affordable_tokens)
        return plan_head(config.model.dim or 0, epochs * self._tokens + inherited_tokens)

    def _count_validations(self, epochs: float) -> int:
        """Return how many times to validate and to save, from 4 to 200.

        A short run does so every 500,000 tokens, at most 20 times. A long one does every 20
        million. A large vocabulary lowers the number, so that saving takes only about 5% of the
        time. On a GPU, the training loop sees to that by the clock.
        """
        trained_tokens = epochs * self._tokens
        in_short_run = min(trained_tokens / 500_000, 20)
        in_long_run = min(trained_tokens / 20_000_000, 200)
        validations = max(in_short_run, in_long_run)
        if self._runtime.is_cpu:
            tokens_per_save = _TOKENS_PER_SAVED_WORD * self._vocabulary_size * self._runtime.threads
            validations = min(validations, trained_tokens / tokens_per_save)
        return max(round(validations), 4)
