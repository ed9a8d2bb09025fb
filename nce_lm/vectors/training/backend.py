"""What a backend is given, and what it must do.

A backend holds the two tables and takes steps of SGD on them. Both backends follow the same
`TrainingSetup`, and differ in how many words they learn from at once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nce_lm.base.arrays import Doubles, Floats
from nce_lm.config.schema import Config
from nce_lm.embedding.bags import Bags
from nce_lm.storage.tensors import Arrays
from nce_lm.vectors.training.objective import Objective, score_offsets
from nce_lm.vectors.training.row_rates import RowUsage, plasticity
from nce_lm.vectors.training.sampling import Chunk, Sampler

# A block's updates are all computed before any is applied. In a small corpus, where words repeat
# and weight decay is weak, one can overshoot, and then each makes the next one larger. So an update
# is clipped to move a word's vector by at most this norm, which is about half that of a trained
# one. That keeps corpora of 30 to 3,000 lines stable, and costs nothing in quality on `mix`.
_MAX_STEP = 1.0
# Above this learning rate, clipping would turn a mistake that is reported into useless vectors.
_MAX_CLIPPED_RATE = 1.0


@dataclass(frozen=True)
class TrainingSetup:
    """Everything that is worked out before training, from the plan and the corpus's counts."""

    objective: Objective
    sampler: Sampler
    input_usage: RowUsage
    context_usage: RowUsage
    max_step: float  # The furthest that one update may move a word's vector.

    @classmethod
    def from_plan(
        cls, plan: Config, sampler: Sampler, bags: Bags, evidence: Doubles | None = None
    ) -> "TrainingSetup":
        """Return the setup for a plan. `bags` has each word's rows in the input table.

        Only a run with --init-from has `evidence`. See `EVIDENCE` in `vectors/weights.py`.
        """
        noise_ratio = plan.noise.samples
        rate = plan.train.row_learning_rate
        assert noise_ratio and rate
        objective = Objective(
            is_cbow=plan.vectors.arch == "cbow",
            window=plan.vectors.window,
            end_id=sampler.end_id,
            bags=bags,
            noise_ratio=noise_ratio,
            offsets=score_offsets(
                plan.vectors.objective, sampler.unigram, sampler.noise_probs, noise_ratio
            ),
        )
        input_plasticity: Doubles | float = 1.0
        context_plasticity: Doubles | float = 1.0
        if evidence is not None:
            input_evidence, context_evidence = evidence
            epochs = plan.train.epochs or 1
            input_plasticity = plasticity(
                bags.row_counts(sampler.word_counts), bags.row_counts(input_evidence), epochs
            )
            context_plasticity = plasticity(sampler.word_counts, context_evidence, epochs)
        input_usage = RowUsage(bags.row_counts(sampler.kept_counts), input_plasticity)
        context_usage = RowUsage(sampler.kept_counts, context_plasticity)
        max_step = _MAX_STEP if rate <= _MAX_CLIPPED_RATE else math.inf
        return cls(objective, sampler, input_usage, context_usage, max_step)

    def rate_factors(self, batch_words: int) -> tuple[Floats, Floats]:
        """Return the input and the context rows' factors on the rate, for batches of this size."""
        batches_per_epoch = self.sampler.kept_counts.sum() / batch_words
        return (
            self.input_usage.rate_factors(batches_per_epoch),
            self.context_usage.rate_factors(batches_per_epoch),
        )


class Backend(ABC):
    """Holds the input table and the context table, and learns from text."""

    chunks_per_step: int  # How many chunks it would like each step's text to be cut into.

    @abstractmethod
    def learn(self, chunks: Sequence[Chunk], rate: float) -> Any:
        """Learn from one step's text. Return the mean loss of a pair, which may be on a device."""

    @abstractmethod
    def decay(self, amount: float) -> None:
        """Apply weight decay: multiply each row by exp(-amount · its factor on the rate)."""

    @abstractmethod
    def tables(self) -> tuple[Floats, Floats]:
        """Return the input table and the context table, each as (rows, dim)."""

    @abstractmethod
    def load_tables(self, inputs: Floats, contexts: Floats) -> None:
        """Copy these values into the two tables."""

    def state(self) -> Arrays:
        """Return any other arrays that training depends on. Writing into them restores them."""
        return {}
