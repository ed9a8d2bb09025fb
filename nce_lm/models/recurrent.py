"""The LSTM and the GRU."""

from abc import abstractmethod
from contextlib import nullcontext
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.config.schema import ModelConfig
from nce_lm.models.network import Network, State, zero_projection

# Far enough down for a sigmoid, and its gradient, to be exactly zero.
_SHUT = -1e4


class _Layer(nn.Module):
    """A recurrent layer that can forget in mid-window, and still runs as one kernel.

    The kernels cannot reset a state. But one more input, a flag whose weight shuts the gates,
    leaves nothing of the state before.
    """

    blocks: ClassVar[int]  # of dim rows in each weight
    shut_blocks: ClassVar[int]  # the first ones
    states: ClassVar[int]

    def __init__(self, dim: int) -> None:
        super().__init__()
        bound, rows = dim**-0.5, self.blocks * dim
        self.input_weight = nn.Parameter(torch.empty(rows, dim).uniform_(-bound, bound))
        self.hidden_weight = nn.Parameter(torch.empty(rows, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(rows))

    def forward(self, x: Tensor, starts: Tensor, state: State) -> State:
        kind = x.device.type
        mixed = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if mixed else x.dtype
        _, sequences, dim = x.shape
        flags = 1 if kind == "cpu" else 8  # tensor cores need multiples of 8
        x = torch.cat([x.to(dtype), starts.unsqueeze(-1).expand(-1, -1, flags).to(dtype)], -1)
        shut = self.bias.new_full((self.shut_blocks * dim, flags), _SHUT)
        shut = functional.pad(shut, (0, 0, 0, len(self.bias) - len(shut)))
        weights = [
            torch.cat([self.input_weight, shut], 1),
            self.hidden_weight,
            self.bias,
            torch.zeros_like(self.bias),
        ]
        state = state or (x.new_zeros(1, sequences, dim),) * self.states
        # cuDNN wants its weights in one block.
        block = torch.cat([weight.flatten() for weight in weights]).to(dtype)
        parts = block.split([weight.numel() for weight in weights])
        weights = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
        # Autocast would turn a cuDNN kernel to fp16, whatever dtype it was given.
        with torch.autocast(kind, enabled=False) if mixed else nullcontext():
            return self._kernel(x, state, weights)

    @abstractmethod
    def _kernel(self, x: Tensor, state: State, weights: list[Tensor]) -> State:
        """The outputs, and then the last state."""


class _LstmLayer(_Layer):
    """The flag leaves the state at exactly zero, so the word under it, <s>, goes unseen."""

    blocks, shut_blocks, states = 4, 4, 2

    def _kernel(self, x: Tensor, state: State, weights: list[Tensor]) -> State:
        return torch.lstm(x, state, weights, True, 1, 0.0, self.training, False, False)


class _GruLayer(_Layer):
    """The flag shuts the reset and update gates, so the state comes from the word under it."""

    blocks, shut_blocks, states = 3, 2, 1

    def _kernel(self, x: Tensor, state: State, weights: list[Tensor]) -> State:
        return torch.gru(x, state[0], weights, True, 1, 0.0, self.training, False, False)


class _Recurrent(Network):
    """Recurrent layers, and a projection of their output together with the last word's vector."""

    layer: ClassVar[type[_Layer]]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.layers
        self.layers = nn.ModuleList(self.layer(config.dim) for _ in range(config.layers))
        self.projection = zero_projection(2 * config.dim, config.dim)

    @classmethod
    def squares(cls, config: ModelConfig) -> int:
        assert config.layers
        return 2 * cls.layer.blocks * config.layers + 2

    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        y = x = self._drop(x, generator)
        remembered: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            output, *last = layer(y, starts, state[len(remembered) :][: self.layer.states])
            output = self._drop(output, generator)
            y = y + output if index else output
            remembered += (tensor.detach() for tensor in last)
        return self.projection(torch.cat([x.to(y.dtype), y], -1)), tuple(remembered)


class Lstm(_Recurrent):
    layer = _LstmLayer


class Gru(_Recurrent):
    layer = _GruLayer
