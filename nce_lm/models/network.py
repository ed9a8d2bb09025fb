from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.config.schema import ModelConfig
from nce_lm.models.dropout import dropout

# What a network remembers from one window to the next. It is empty at first.
State = tuple[Tensor, ...]


@dataclass(frozen=True)
class Defaults:
    """What suits a network. The rate is a factor on the plan's, which suits the LSTM."""

    layers: int = 1
    span: int | None = None
    learning_rate: float = 1.0


class Network(nn.Module, ABC):
    """Word vectors to hidden vectors. The output is zero before training."""

    defaults: ClassVar[Defaults] = Defaults()
    reach: int | None = None  # the most words of a history that can affect the output

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = config.dropout or 0.0

    @classmethod
    @abstractmethod
    def squares(cls, config: ModelConfig) -> int:
        """Its weights, in units of dim²."""

    @abstractmethod
    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        """`x` and the output are [window, sequences, dim]. Where `starts` is true, nothing that
        came before may affect the output.
        """

    def _drop(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        return dropout(x, self.dropout if self.training else 0.0, generator)


def zero_projection(inputs: int, outputs: int) -> nn.Linear:
    projection = nn.Linear(inputs, outputs)
    nn.init.zeros_(projection.weight)
    nn.init.zeros_(projection.bias)
    return projection


def ages_of(starts: Tensor, last_ages: Tensor | None) -> Tensor:
    """How many earlier words of its own history each position has, given the window before's."""
    steps = torch.arange(len(starts), device=starts.device).unsqueeze(1)
    began = torch.where(starts, steps, 0 if last_ages is None else -1 - last_ages)
    return steps - began.cummax(0).values


def last_steps(x: Tensor, count: int) -> Tensor:
    """Of [steps, sequences, dim], with zeros in front if there are too few. For a state."""
    if len(x) < count:
        x = functional.pad(x, (0, 0, 0, 0, count - len(x), 0))
    return x[len(x) - count :].detach()
