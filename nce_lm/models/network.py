from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

# What a network remembers from one window to the next. It is empty at first.
State = tuple[Tensor, ...]


class Network(nn.Module, ABC):
    """Word vectors to hidden vectors. The output is zero before training."""

    @abstractmethod
    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        """`x` and the output are [window, sequences, dim]. Where `starts` is true, nothing that
        came before may affect the output.
        """
