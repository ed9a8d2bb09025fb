import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.config.schema import ModelConfig
from nce_lm.models.network import Defaults, Network, State, ages_of, last_steps, zero_projection

_HEAD_WIDTH = 32
# Queries attend a block at a time, so that a long input needs no square matrix.
_BLOCK = 64


class Transformer(Network):
    """Causal. Each layer attends to the last `span` positions of the same history.

    Positions enter only as a penalty on distance (ALiBi), so a word's output does not depend on
    where its line lies in a window, and the window slides over a line of any length.
    """

    defaults = Defaults(layers=2, span=64, learning_rate=0.5)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.layers and config.span
        self.span = config.span
        self.reach = config.layers * (config.span - 1) + 1
        self.heads = max(n for n in range(1, config.dim // _HEAD_WIDTH + 2) if config.dim % n == 0)
        self.layers: Any = nn.ModuleList(_Layer(config.dim) for _ in range(config.layers))
        self.projection = zero_projection(config.dim, config.dim)

    @classmethod
    def squares(cls, config: ModelConfig) -> int:
        assert config.layers
        return 8 * config.layers + 1

    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        ages = ages_of(starts, state[0] if state else None)
        remembered = [ages[-1]]
        x = self._drop(_normalised(x), generator)
        for index, layer in enumerate(self.layers, 1):
            queries, memory = layer.attention(_normalised(x)).tensor_split([x.shape[-1]], -1)
            if state:
                memory = torch.cat([state[index], memory])
            remembered.append(last_steps(memory, self.span - 1))
            x = x + self._drop(layer.mixing(self._attend(queries, memory, ages)), generator)
            x = x + self._drop(layer.feed_forward(_normalised(x)), generator)
        return self.projection(_normalised(x)), tuple(remembered)

    def _attend(self, queries: Tensor, memory: Tensor, ages: Tensor) -> Tensor:
        """`memory` is the keys beside the values. It ends where the queries do."""
        steps = torch.arange(len(memory), device=memory.device)
        slopes = 2 ** -torch.linspace(0, 4, self.heads, device=memory.device).view(-1, 1, 1)
        furthest = ages.clamp(max=self.span - 1).T[:, None, :, None]
        earlier, outputs = len(memory) - len(queries), []
        for start in range(0, len(queries), _BLOCK):
            block = slice(start, start + _BLOCK)
            seen = slice(max(earlier + start - self.span + 1, 0), earlier + block.stop)
            distances = steps[earlier:][block, None] - steps[seen]
            visible = (distances >= 0) & (distances <= furthest[:, :, block])
            penalties = torch.where(visible, -slopes * distances, -math.inf).to(queries.dtype)
            query, key, value = (
                part.unflatten(-1, (self.heads, -1)).permute(1, 2, 0, 3)
                for part in (queries[block], *memory[seen].chunk(2, -1))
            )
            output = functional.scaled_dot_product_attention(query, key, value, penalties)
            outputs.append(output.permute(2, 0, 1, 3).flatten(2))
        return torch.cat(outputs)


class _Layer(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attention = nn.Linear(dim, 3 * dim, bias=False)
        self.mixing = nn.Linear(dim, dim)
        self.feed_forward = nn.Sequential(
            nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim)
        )


def _normalised(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])
