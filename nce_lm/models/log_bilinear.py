import torch
from torch import Tensor

from nce_lm.config.schema import ModelConfig
from nce_lm.models.network import Defaults, Network, State, ages_of, last_steps, zero_projection


class LogBilinear(Network):
    """Mnih and Teh's model: each of the last `span` words' vectors through a matrix of its own."""

    defaults = Defaults(span=5)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.span
        self.span = self.reach = config.span
        self.projection = zero_projection(config.span * config.dim, config.dim)

    @classmethod
    def squares(cls, config: ModelConfig) -> int:
        assert config.span
        return config.span

    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        kept = self.span - 1
        ages = ages_of(starts, state[0] if state else None)
        words = torch.cat(
            [state[1] if state else last_steps(x[:0], kept), self._drop(x, generator)]
        )
        context = [
            words[kept - back : len(words) - back] * (ages >= back).unsqueeze(-1).to(x.dtype)
            for back in range(self.span)
        ]
        return self.projection(torch.cat(context, -1)), (ages[-1], last_steps(words, kept))
