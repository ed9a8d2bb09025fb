from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.config.schema import ModelConfig
from nce_lm.models.dropout import dropout
from nce_lm.models.network import Network, State

# Far enough down for a sigmoid, and its gradient, to be exactly zero.
_SHUT = -1e4


class Lstm(Network):
    """LSTM layers, and a projection of their output together with the last word's vector."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.dim
        self.dropout = config.dropout or 0.0
        self.layers = nn.ModuleList(_Layer(config.dim) for _ in range(config.layers))
        self.projection = nn.Linear(2 * config.dim, config.dim)
        nn.init.zeros_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)

    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        rate = self.dropout if self.training else 0.0
        y = x = dropout(x, rate, generator)
        remembered: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            output, *last = layer(y, starts, state[2 * index : 2 * index + 2])
            output = dropout(output, rate, generator)
            y = y + output if index else output
            remembered += (tensor.detach() for tensor in last)
        return self.projection(torch.cat([x.to(y.dtype), y], -1)), tuple(remembered)


class _Layer(nn.Module):
    """An LSTM that can forget in mid-window, and still runs as one fused kernel.

    The kernels cannot reset a state. But one more input, a flag whose weight shuts every gate,
    leaves the state at exactly zero. The word under the flag, which is <s>, goes unseen.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        bound = dim**-0.5
        self.input_weight = nn.Parameter(torch.empty(4 * dim, dim).uniform_(-bound, bound))
        self.hidden_weight = nn.Parameter(torch.empty(4 * dim, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(4 * dim))

    def forward(self, x: Tensor, starts: Tensor, state: State) -> State:
        kind = x.device.type
        mixed = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if mixed else x.dtype
        _, sequences, dim = x.shape
        flags = 1 if kind == "cpu" else 8  # tensor cores need multiples of 8
        x = torch.cat([x.to(dtype), starts.unsqueeze(-1).expand(-1, -1, flags).to(dtype)], -1)
        weights = [
            functional.pad(self.input_weight, (0, flags), value=_SHUT),
            self.hidden_weight,
            self.bias,
            torch.zeros_like(self.bias),
        ]
        state = state or (x.new_zeros(1, sequences, dim),) * 2
        # cuDNN wants its weights in one block.
        block = torch.cat([weight.flatten() for weight in weights]).to(dtype)
        parts = block.split([weight.numel() for weight in weights])
        weights = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
        # Autocast would turn a cuDNN LSTM to fp16, whatever dtype it was given.
        with torch.autocast(kind, enabled=False) if mixed else nullcontext():
            return torch.lstm(x, state, weights, True, 1, 0.0, self.training, False, False)
