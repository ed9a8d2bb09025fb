"""What the training loop needs from a model. Language models and word vectors each implement it."""

import math
from abc import ABC, abstractmethod
from typing import Any

from nce_lm.storage.tensors import Arrays


class Learner(ABC):
    """A model in training, together with its optimizer and its position in the corpus."""

    parameters: int  # how many numbers the model learns
    step_tokens: int  # the tokens of one step, over all ranks
    divergence_advice: str  # a sentence that says what to change if training diverges
    # This says whether its threads wait for each other, so that they crawl if their cores are busy.
    needs_free_cores = True

    @abstractmethod
    def learn(self, spent: float) -> Any:
        """Take one step on the next batch, and return its mean loss.

        `spent` is the fraction of the budget that has gone, which sets the learning rate. The loss
        may be a tensor on a GPU, so that returning it does not wait for the device.
        """

    @abstractmethod
    def weights(self) -> Arrays:
        """Return the model's weights, by the names that they are stored under."""

    @abstractmethod
    def load_weights(self, weights: Arrays) -> None:
        """Replace the model's weights. Raise ValueError if these do not fit the model."""

    @abstractmethod
    def state(self) -> Arrays:
        """Return all besides the weights that the next steps depend on, for every rank.

        That is the optimizer's state, the position in the corpus, and any random or recurrent
        state. Every rank must call this at the same step.
        """

    @abstractmethod
    def load_state(self, state: Arrays, is_same_arithmetic: bool) -> None:
        """Go back to a saved `state`.

        If it was saved on another type of device or in another precision, `is_same_arithmetic` is
        false, and its random and recurrent states are of no use.
        """

    def extra_metrics(self) -> dict[str, float]:
        """Return any further figures to put in every row of the metrics."""
        return {}


def require_finite(value: float, what: str) -> float:
    """Return a figure from a learner, or raise FloatingPointError if it is NaN or infinite.

    The loop reports that error as divergence, in which `what` names the figure.
    """
    if not math.isfinite(value):
        raise FloatingPointError(f"{what} is {value}")
    return value
