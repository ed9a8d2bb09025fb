from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nce_lm.config.schema import ModelConfig
from nce_lm.models.gate import Gate
from nce_lm.models.log_bilinear import LogBilinear
from nce_lm.models.network import Network, State
from nce_lm.models.recurrent import Gru, Lstm
from nce_lm.models.table import Table
from nce_lm.models.transformer import Transformer
from nce_lm.ngrams.counting import Counts
from nce_lm.ngrams.table import NgramTable

NETWORKS: dict[str, type[Network]] = {
    "lstm": Lstm,
    "gru": Gru,
    "transformer": Transformer,
    "log-bilinear": LogBilinear,
}

_INITIAL_SCALE = 0.05


class LanguageModel(nn.Module):
    """Scores the word w after a history h as s(w, h) = ln u(w) + hidden(h) · vector(w) - gamma.

    u is the unigram distribution, so the untrained softmax is the unigram model, with Z = 1. If
    tied, one table gives the vectors of both the history and the word. With n-gram counts, a
    gate shares the probability out between those and the softmax of these scores.
    """

    log_unigram: Tensor
    ngrams: NgramTable  # if there is a gate

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        """The weights are left to be loaded. `untrained` makes a new model."""
        super().__init__()
        assert config.dim
        self.words = Table(vocabulary_size, config.dim)
        self.untied_words = None if config.tied else Table(vocabulary_size, config.dim)
        self.network = NETWORKS[config.arch](config)
        self.gate = Gate(config.dim, config.ngrams) if config.ngrams else None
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
            for table in model.tables:
                table.weight.uniform_(-bound, bound)
        model.log_unigram.copy_(torch.from_numpy(np.log(unigram)))
        return model

    def load_weights(self, weights: Mapping[str, NDArray[np.float32]]) -> None:
        try:
            self.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
        except RuntimeError:
            raise ValueError("it does not match config.yaml and vocabulary.tsv") from None

    def use_counts(self, counts: Counts, end_id: int, device: torch.device) -> None:
        assert self.gate
        self.ngrams = NgramTable(counts, self.gate.order, end_id, len(self.log_unigram), device)

    @property
    def tables(self) -> list[Table]:
        """The history's first, and the predicted word's last."""
        return [self.words, self.untied_words] if self.untied_words else [self.words]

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

    def lookup(self, words: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The vectors of predicted words, and the parts of their scores that need no history.

        With no words, those of the whole vocabulary, which takes no gradient.
        """
        if words is None:
            return self.tables[-1].weight, self.log_unigram - self.gamma
        return self.tables[-1](words), self.log_unigram[words] - self.gamma

    def parameter_count(self) -> int:
        weights = (*self.parameters(), *(table.weight for table in self.tables))
        return sum(weight.numel() for weight in weights)
