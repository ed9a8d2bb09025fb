from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nce_lm.config.schema import ModelConfig
from nce_lm.models.lstm import Lstm
from nce_lm.models.network import Network, State
from nce_lm.models.table import Table

NETWORKS: dict[str, Callable[[ModelConfig], Network]] = {"lstm": Lstm}

_INITIAL_SCALE = 0.05


class LanguageModel(nn.Module):
    """Scores the word w after a history h as s(w, h) = ln u(w) + hidden(h) · vector(w) - gamma.

    u is the unigram distribution, so the untrained model is the unigram model, with Z = 1. One
    table gives the vectors of both the history and the word.
    """

    log_unigram: Tensor

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        """The weights are left to be loaded. `untrained` makes a new model."""
        super().__init__()
        assert config.dim
        self.words = Table(vocabulary_size, config.dim)
        self.network = NETWORKS[config.arch](config)
        self.gamma = nn.Parameter(torch.zeros(()))
        self.register_buffer("log_unigram", torch.empty(vocabulary_size))

    @classmethod
    def untrained(
        cls, config: ModelConfig, unigram: NDArray[np.float64], seed: int
    ) -> "LanguageModel":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = cls(config, len(unigram))
            bound = _INITIAL_SCALE * 3**0.5
            model.words.weight.uniform_(-bound, bound)
        model.log_unigram.copy_(torch.from_numpy(np.log(unigram)))
        return model

    def forward(
        self,
        inputs: Tensor,
        starts: Tensor,
        state: State = (),
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, State]:
        """The hidden vector after each of [window, sequences] words, and the next state."""
        hidden: tuple[Tensor, State] = self.network(self.words(inputs), starts, state, generator)
        return hidden

    def offsets(self, words: Tensor | slice) -> Tensor:
        """The part of each word's score that does not depend on the history."""
        return self.log_unigram[words] - self.gamma

    def scores(self, hidden: Tensor, words: Tensor) -> Tensor:
        """s for each hidden vector and the word beside it, in fp32."""
        vectors: Tensor = self.words(words)
        return (hidden * vectors).sum(-1) + self.offsets(words)

    def parameter_count(self) -> int:
        return self.words.weight.numel() + sum(weight.numel() for weight in self.parameters())
