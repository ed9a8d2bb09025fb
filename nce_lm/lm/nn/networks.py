"""The networks, which turn a history's word vectors into hidden vectors."""

import math
from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.config.schema import ModelConfig

# What a network remembers from one window to the next. It is empty at first.
State = tuple[Tensor, ...]

# Far enough down for a sigmoid, and its gradient, to be exactly zero.
_SHUT = -1e4
_FLAGS = 8  # copies of one, on a GPU: tensor cores need multiples of 8
_HEAD_WIDTH = 32
# Queries attend a block at a time, so that a long input needs no square matrix.
_QUERY_BLOCK = 64


class Network(nn.Module, ABC):
    """Word vectors to hidden vectors. The output is zero before training."""

    reach: int | None = None  # the most words of a history that can affect the output

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_dropout, self.dropout = config.dropouts

    @abstractmethod
    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        """`x` and the output are [window, sequences, dim]. Where `starts` is true, nothing that
        came before may affect the output. The state is empty at first, and is returned detached.
        `ages_of` and `last_steps` help to keep one.
        """

    def _drop_inputs(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        return dropout(x, self.input_dropout if self.training else 0.0, generator)

    def _drop(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        return dropout(x, self.dropout if self.training else 0.0, generator)


class _Recurrent(Network):
    """Recurrent layers, and a projection of their output together with the last word's vector.

    The kernels cannot reset a state in mid-window. But one more input, a flag whose weight shuts
    the gates, leaves nothing of the state before.
    """

    blocks: ClassVar[int]  # of dim rows in each weight
    shut_blocks: ClassVar[int]  # the first ones
    states: ClassVar[int]
    flag_weight: Tensor
    second_bias: Tensor  # which the kernels want

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.layers
        self.layers: Any = nn.ModuleList(
            _Gates(self.blocks * config.dim, config.dim) for _ in range(config.layers)
        )
        self.projection = zero_projection(2 * config.dim, config.dim)
        flag_weight = torch.zeros(self.blocks * config.dim, _FLAGS)
        flag_weight[: self.shut_blocks * config.dim] = _SHUT
        self.register_buffer("flag_weight", flag_weight, persistent=False)
        self.register_buffer("second_bias", torch.zeros(len(flag_weight)), persistent=False)

    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        y = x = self._drop_inputs(x, generator)
        remembered: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            output, *last = self._run(layer, y, starts, state[len(remembered) :][: self.states])
            output = self._drop(output, generator)
            y = y + output if index else output
            remembered += (tensor.detach() for tensor in last)
        return self.projection(torch.cat([x.to(y.dtype), y], -1)), tuple(remembered)

    def _run(self, layer: "_Gates", x: Tensor, starts: Tensor, state: State) -> State:
        kind = x.device.type
        mixed = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if mixed else x.dtype
        _, sequences, dim = x.shape
        flags = 1 if kind == "cpu" else _FLAGS
        x = torch.cat([x.to(dtype), starts.unsqueeze(-1).expand(-1, -1, flags).to(dtype)], -1)
        input_weight = torch.cat([layer.input_weight, self.flag_weight[:, :flags]], 1)
        weights = [input_weight, layer.hidden_weight, layer.bias, self.second_bias]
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


class Lstm(_Recurrent):
    """The flag leaves the state at exactly zero, so the word under it, <s>, goes unseen."""

    blocks, shut_blocks, states = 4, 4, 2

    def _kernel(self, x: Tensor, state: State, weights: list[Tensor]) -> State:
        return torch.lstm(x, state, weights, True, 1, 0.0, self.training, False, False)


class Gru(_Recurrent):
    """The flag shuts the reset and update gates, so the state comes from the word under it."""

    blocks, shut_blocks, states = 3, 2, 1

    def _kernel(self, x: Tensor, state: State, weights: list[Tensor]) -> State:
        return torch.gru(x, state[0], weights, True, 1, 0.0, self.training, False, False)


class _Gates(nn.Module):
    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        bound = dim**-0.5
        self.input_weight = nn.Parameter(torch.empty(rows, dim).uniform_(-bound, bound))
        self.hidden_weight = nn.Parameter(torch.empty(rows, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(rows))


class Transformer(Network):
    """Causal. Each layer attends to the last `span` positions of the same history.

    Positions enter only as a penalty on distance (ALiBi), so a word's output does not depend on
    where its line lies in a window, and the window slides over a line of any length.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.layers and config.span
        self.span = config.span
        self.reach = config.layers * (config.span - 1) + 1
        self.heads = max(n for n in range(1, config.dim // _HEAD_WIDTH + 2) if config.dim % n == 0)
        self.layers: Any = nn.ModuleList(
            _TransformerLayer(config.dim) for _ in range(config.layers)
        )
        self.projection = zero_projection(config.dim, config.dim)

    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        ages = ages_of(starts, state[0] if state else None)
        remembered = [ages[-1]]
        x = self._drop_inputs(_normalised(x), generator)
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
        for start in range(0, len(queries), _QUERY_BLOCK):
            block = slice(start, start + _QUERY_BLOCK)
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


class _TransformerLayer(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attention = nn.Linear(dim, 3 * dim, bias=False)
        self.mixing = nn.Linear(dim, dim)
        self.feed_forward = nn.Sequential(
            nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim)
        )


def _normalised(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


class LogBilinear(Network):
    """Mnih and Teh's model: each of the last `span` words' vectors through a matrix of its own."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.span
        self.span = self.reach = config.span
        self.projection = zero_projection(config.span * config.dim, config.dim)

    def forward(
        self, x: Tensor, starts: Tensor, state: State, generator: torch.Generator | None
    ) -> tuple[Tensor, State]:
        kept = self.span - 1
        ages = ages_of(starts, state[0] if state else None)
        words = torch.cat(
            [state[1] if state else last_steps(x[:0], kept), self._drop_inputs(x, generator)]
        )
        context = [
            words[kept - back : len(words) - back] * (ages >= back).unsqueeze(-1).to(x.dtype)
            for back in range(self.span)
        ]
        return self.projection(torch.cat(context, -1)), (ages[-1], last_steps(words, kept))


NETWORKS: dict[str, type[Network]] = {
    "lstm": Lstm,
    "gru": Gru,
    "transformer": Transformer,
    "log-bilinear": LogBilinear,
}


def dropout(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Several times as fast as torch's on a CPU: each random number decides four elements."""
    if not rate:
        return x
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device=x.device)
    draws = bits.random_(-(2**63), None, generator=generator).view(torch.int16)[: x.numel()]
    dropped = round(rate * 2**16)
    kept = draws.view(x.shape).to(torch.float32).ge_(dropped - 2**15)
    return x * kept.mul_(2**16 / (2**16 - dropped)).to(x.dtype)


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
