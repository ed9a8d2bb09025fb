from abc import ABC, abstractmethod

from torch import Tensor

from nce_lm.runs.checkpoints import Arrays


class Learner(ABC):
    """A model with its optimizer and its place in the text: all that the loop needs to know."""

    step_tokens: int  # over all ranks
    remedy: str  # for training that diverges

    @abstractmethod
    def learn(self, spent: float) -> Tensor:
        """Takes a step, when that share of the budget has gone. The loss stays on the device."""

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
        """Figures for every row of the metrics."""
        return {}

    def validate(self) -> dict[str, float]:
        """Figures from held-out text, if it has any. `valid_perplexity` picks the best weights."""
        return {}
