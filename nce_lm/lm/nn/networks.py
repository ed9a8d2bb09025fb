"""The networks, which turn the word vectors of a history into a hidden vector.

A network reads a *window* of consecutive steps from several sequences at once, as
[window, sequences, dim]. Each sequence packs many histories (usually lines) end to end, with no
padding. A history may go on into the next window, by way of the network's *state*.

To add a network, subclass `Network` and end it with `zero_projection`. List it in `NETWORKS` and
in the table in `architectures.py`, and add its name to `ModelConfig.arch` in `config/schema.py`.
"""

import math
from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.config.schema import ModelConfig
from nce_lm.devices.cuda import recurrent_dtype
from nce_lm.lm.nn.architectures import initial_lstm_bias

# What a network carries from one window to the next. It is empty before the first window.
NetworkState = tuple[Tensor, ...]

# The weight of the start flag in a recurrent gate. It is low enough for the sigmoid, and its
# gradient, to be exactly zero.
_START_FLAG_WEIGHT = -1e4
# On a GPU the flag is repeated this many times, because tensor cores need multiples of 8.
_GPU_FLAG_COPIES = 8
# The other arguments of torch's recurrent kernels. Stacking and dropout are done in this file.
_ONE_PLAIN_LAYER: dict[str, Any] = {
    "has_biases": True,
    "num_layers": 1,
    "dropout": 0.0,
    "bidirectional": False,
    "batch_first": False,
}
# About how wide an attention head is.
_HEAD_WIDTH = 32
# The heads' penalties for each position of distance run from 1 down to 2 ** -_SLOPE_OCTAVES.
_SLOPE_OCTAVES = 4
# Queries attend a block at a time, so that a long window needs no square matrix.
_QUERY_BLOCK = 64


class Network(nn.Module, ABC):
    """Maps word vectors to hidden vectors. Before training, its output is zero."""

    reach: int | None = None  # how many of the latest words can affect the output; None for all

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_dropout, self.dropout = config.dropouts

    @abstractmethod
    def forward(
        self,
        vectors: Tensor,
        starts: Tensor,
        state: NetworkState,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, NetworkState]:
        """Return the hidden vectors, and the state for the next window, detached.

        `vectors` and the hidden vectors are [window, sequences, dim]. `starts` is
        [window, sequences], and is true where a new history begins: nothing before that may affect
        the output. `positions_in_history` and `last_steps` help to keep a state.
        """

    def _drop_inputs(self, vectors: Tensor, generator: torch.Generator | None) -> Tensor:
        return dropout(vectors, self.input_dropout if self.training else 0.0, generator)

    def _drop_outputs(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        return dropout(outputs, self.dropout if self.training else 0.0, generator)


class _Recurrent(Network):
    """Recurrent layers. The hidden vector projects their output and the last word's vector.

    torch's fused kernels cannot reset their state in the middle of a window. So each layer gets one
    more input, a *start flag*, which is 1 where a history begins. Its fixed, very negative weight
    closes the cell's gates, and nothing of the earlier state gets through.

    The state holds `states_per_layer` tensors of [1, sequences, dim] for each layer in turn.
    """

    num_gates: ClassVar[int]  # each has `dim` rows in a layer's weights, in torch's order
    num_closed_gates: ClassVar[int]  # the start flag closes this many, from the first
    states_per_layer: ClassVar[int]
    flag_weight: Tensor
    second_bias: Tensor  # zeros: the kernels take two biases, and this model has only one

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.layers
        num_rows = self.num_gates * config.dim
        self.layers: Any = nn.ModuleList(
            _RecurrentWeights(num_rows, config.dim) for _ in range(config.layers)
        )
        self.projection = zero_projection(2 * config.dim, config.dim)
        flag_weight = torch.zeros(num_rows, _GPU_FLAG_COPIES)
        flag_weight[: self.num_closed_gates * config.dim] = _START_FLAG_WEIGHT
        self.register_buffer("flag_weight", flag_weight, persistent=False)
        self.register_buffer("second_bias", torch.zeros(num_rows), persistent=False)

    def forward(
        self,
        vectors: Tensor,
        starts: Tensor,
        state: NetworkState,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, NetworkState]:
        vectors = self._drop_inputs(vectors, generator)
        activations = vectors
        next_state: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            layer_state = state[index * self.states_per_layer : (index + 1) * self.states_per_layer]
            outputs, *final_state = self._run_layer(layer, activations, starts, layer_state)
            outputs = self._drop_outputs(outputs, generator)
            # Every layer but the first has a residual connection.
            activations = outputs if index == 0 else activations + outputs
            next_state.extend(tensor.detach() for tensor in final_state)
        hidden = self.projection(torch.cat([vectors.to(activations.dtype), activations], -1))
        return hidden, tuple(next_state)

    def _run_layer(
        self, layer: "_RecurrentWeights", inputs: Tensor, starts: Tensor, state: NetworkState
    ) -> tuple[Tensor, ...]:
        """Run one layer over the window, with the start flag added to its inputs and its weights.

        Return its outputs, followed by the tensors of its final state.
        """
        device_type = inputs.device.type
        is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if is_autocast else inputs.dtype
        dtype = recurrent_dtype(inputs.device, dtype)
        _, num_sequences, dim = inputs.shape

        num_flags = 1 if device_type == "cpu" else _GPU_FLAG_COPIES
        flags = starts.unsqueeze(-1).expand(-1, -1, num_flags).to(dtype)
        inputs = torch.cat([inputs.to(dtype), flags], -1)
        input_weight = torch.cat([layer.input_weight, self.flag_weight[:, :num_flags]], 1)
        weights = [input_weight, layer.hidden_weight, layer.bias, self.second_bias]
        weights = _pack_contiguously(weights, dtype)
        if not state:
            state = (inputs.new_zeros(1, num_sequences, dim),) * self.states_per_layer

        # Autocast would turn a cuDNN kernel to fp16, whatever dtype it was given.
        with torch.autocast(device_type, enabled=False) if is_autocast else nullcontext():
            return self._call_kernel(inputs, state, weights)

    @abstractmethod
    def _call_kernel(
        self, inputs: Tensor, state: NetworkState, weights: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """Call torch's kernel for one layer. Return its outputs, followed by its final state."""


class Lstm(_Recurrent):
    """The start flag closes all four gates, which leaves the state and the output at exactly zero.

    So the layers do not see the word at the start of a history, which is always <s>.
    """

    num_gates = 4  # input, forget, cell and output
    num_closed_gates = 4
    states_per_layer = 2  # the output and the cell

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim
        for layer in self.layers:
            layer.bias.data = torch.from_numpy(initial_lstm_bias(config.dim))

    def _call_kernel(
        self, inputs: Tensor, state: NetworkState, weights: list[Tensor]
    ) -> tuple[Tensor, ...]:
        return torch.lstm(inputs, state, weights, train=self.training, **_ONE_PLAIN_LAYER)


class Gru(_Recurrent):
    """The start flag closes the reset and update gates, so the state comes from that word alone."""

    num_gates = 3  # reset, update and candidate
    num_closed_gates = 2
    states_per_layer = 1

    def _call_kernel(
        self, inputs: Tensor, state: NetworkState, weights: list[Tensor]
    ) -> tuple[Tensor, ...]:
        return torch.gru(inputs, state[0], weights, train=self.training, **_ONE_PLAIN_LAYER)


class _RecurrentWeights(nn.Module):
    """The weights of one recurrent layer, with the rows of all its gates stacked."""

    def __init__(self, num_rows: int, dim: int) -> None:
        super().__init__()
        bound = dim**-0.5
        self.input_weight = nn.Parameter(torch.empty(num_rows, dim).uniform_(-bound, bound))
        self.hidden_weight = nn.Parameter(torch.empty(num_rows, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(num_rows))


def _pack_contiguously(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return copies of the weights that lie in one block of memory, as cuDNN wants them."""
    block = torch.cat([weight.flatten() for weight in weights]).to(dtype)
    pieces = block.split([weight.numel() for weight in weights])
    return [piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True)]


class Transformer(Network):
    """A causal transformer, whose layers each attend to the last `span` positions of a history.

    Positions enter only as a penalty on distance (ALiBi). So a word's output does not depend on
    where its line lies in a window, and attention can slide over a line of any length.

    The state holds each sequence's last position in its history. Then, for each layer, it holds the
    keys and values of the last span - 1 steps.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.layers and config.span
        self.span = config.span
        self.reach = config.layers * (config.span - 1) + 1
        max_heads = config.dim // _HEAD_WIDTH + 1
        self.num_heads = max(heads for heads in range(1, max_heads + 1) if config.dim % heads == 0)
        self.layers: Any = nn.ModuleList(
            _TransformerLayer(config.dim) for _ in range(config.layers)
        )
        self.projection = zero_projection(config.dim, config.dim)

    def forward(
        self,
        vectors: Tensor,
        starts: Tensor,
        state: NetworkState,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, NetworkState]:
        dim = vectors.shape[-1]
        positions = positions_in_history(starts, state[0] if state else None)
        cached_keys_values = state[1:]
        next_state = [positions[-1]]
        residual = self._drop_inputs(_layer_norm(vectors), generator)
        for index, layer in enumerate(self.layers):
            queries, keys_values = layer.attention(_layer_norm(residual)).tensor_split([dim], -1)
            if cached_keys_values:
                keys_values = torch.cat([cached_keys_values[index], keys_values])
            next_state.append(last_steps(keys_values, self.span - 1))

            attended = layer.mixing(self._attend(queries, keys_values, positions))
            residual = residual + self._drop_outputs(attended, generator)
            transformed = layer.feed_forward(_layer_norm(residual))
            residual = residual + self._drop_outputs(transformed, generator)
        return self.projection(_layer_norm(residual)), tuple(next_state)

    def _attend(self, queries: Tensor, keys_values: Tensor, positions: Tensor) -> Tensor:
        """Return the output of attention for [window, sequences, dim] queries, in that shape.

        `keys_values` is [cached steps + window, sequences, 2 · dim], and ends at the same step as
        the queries. `positions` has each query's position in its history. A query sees the keys
        that are in its own history and less than `span` steps back, with the logits

            query · key / √(head width) - slope(head) · distance
        """
        device = keys_values.device
        num_cached = len(keys_values) - len(queries)
        key_steps = torch.arange(len(keys_values), device=device)
        query_steps = key_steps[num_cached:]
        octaves = torch.linspace(0, _SLOPE_OCTAVES, self.num_heads, device=device)
        # These two broadcast to [sequences, heads, queries, keys].
        slopes = 2 ** -octaves.view(-1, 1, 1)
        max_distances = positions.clamp(max=self.span - 1).T[:, None, :, None]

        outputs = []
        for start in range(0, len(queries), _QUERY_BLOCK):
            query_block = slice(start, start + _QUERY_BLOCK)
            first_key = max(num_cached + start - self.span + 1, 0)
            key_block = slice(first_key, num_cached + query_block.stop)
            distances = query_steps[query_block, None] - key_steps[key_block]
            is_visible = (distances >= 0) & (distances <= max_distances[:, :, query_block])
            biases = torch.where(is_visible, -slopes * distances, -math.inf).to(queries.dtype)

            block_queries = queries[query_block]
            keys, values = keys_values[key_block].chunk(2, -1)
            output = functional.scaled_dot_product_attention(
                self._split_heads(block_queries),
                self._split_heads(keys),
                self._split_heads(values),
                attn_mask=biases,
            )
            outputs.append(output.permute(2, 0, 1, 3).flatten(2))  # the heads are joined again
        return torch.cat(outputs)

    def _split_heads(self, tensor: Tensor) -> Tensor:
        """Reshape [steps, sequences, dim] to [sequences, heads, steps, head width]."""
        return torch.unflatten(tensor, -1, (self.num_heads, -1)).permute(1, 2, 0, 3)


class _TransformerLayer(nn.Module):
    """The weights of one transformer layer, by the names that they have in stored models."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attention = nn.Linear(dim, 3 * dim, bias=False)  # gives the queries, keys and values
        self.mixing = nn.Linear(dim, dim)  # the projection of the attention's output
        self.feed_forward = nn.Sequential(
            nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim)
        )


def _layer_norm(tensor: Tensor) -> Tensor:
    """Apply a layer norm that has no weights of its own."""
    return functional.layer_norm(tensor, tensor.shape[-1:])


class LogBilinear(Network):
    """Mnih and Teh's model, which multiplies each of the last `span` words by a matrix of its own.

    The state holds each sequence's last position in its history, and its last span - 1 vectors.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.dim and config.span
        self.span = config.span
        self.reach = config.span
        self.projection = zero_projection(config.span * config.dim, config.dim)

    def forward(
        self,
        vectors: Tensor,
        starts: Tensor,
        state: NetworkState,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, NetworkState]:
        num_cached = self.span - 1
        if state:
            last_positions, cached_vectors = state
        else:
            last_positions = None
            cached_vectors = vectors.new_zeros(num_cached, *vectors.shape[1:])
        positions = positions_in_history(starts, last_positions)
        all_vectors = torch.cat([cached_vectors, self._drop_inputs(vectors, generator)])

        # For each distance, the word's vector that far back, or zeros if the history is shorter.
        context = []
        for distance in range(self.span):
            shifted = all_vectors[num_cached - distance : len(all_vectors) - distance]
            is_in_history = (positions >= distance).unsqueeze(-1)
            context.append(shifted * is_in_history.to(vectors.dtype))
        hidden = self.projection(torch.cat(context, -1))
        return hidden, (positions[-1], last_steps(all_vectors, num_cached))


# The keys are the values of the setting `model.arch`.
NETWORKS: dict[str, type[Network]] = {
    "lstm": Lstm,
    "gru": Gru,
    "transformer": Transformer,
    "log-bilinear": LogBilinear,
}


def dropout(tensor: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Zero each element with probability `rate`, and scale up the others to keep the mean.

    On a CPU this is several times as fast as torch's dropout, because each random int64 is cut into
    four int16s, and so decides four elements.
    """
    if not rate:
        return tensor
    num_elements = tensor.numel()
    random_bits = torch.empty(math.ceil(num_elements / 4), dtype=torch.int64, device=tensor.device)
    random_bits.random_(torch.iinfo(torch.int64).min, None, generator=generator)
    draws = random_bits.view(torch.int16)[:num_elements].view(tensor.shape)

    # An element is dropped if its draw is among the lowest values that an int16 can have.
    num_values = 2**16
    num_dropping_values = round(rate * num_values)
    threshold = torch.iinfo(torch.int16).min + num_dropping_values
    keep_mask = draws.to(torch.float32).ge_(threshold)  # in place, so it stays float32
    scale = num_values / (num_values - num_dropping_values)
    return tensor * keep_mask.mul_(scale).to(tensor.dtype)


def zero_projection(input_dim: int, output_dim: int) -> nn.Linear:
    """Return a linear layer of zeros. Ending with one makes a new model the unigram model."""
    projection = nn.Linear(input_dim, output_dim)
    nn.init.zeros_(projection.weight)
    nn.init.zeros_(projection.bias)
    return projection


def positions_in_history(starts: Tensor, last_positions: Tensor | None) -> Tensor:
    """Return how many words of its own history come before each of [window, sequences] words.

    `last_positions` is the last row of the result for the previous window, if there was one.
    """
    steps = torch.arange(len(starts), device=starts.device).unsqueeze(1)
    # A history that goes on from the previous window started at a negative step.
    carried_start = 0 if last_positions is None else -1 - last_positions
    latest_start = torch.where(starts, steps, carried_start).cummax(0).values
    return steps - latest_start


def last_steps(tensor: Tensor, num_steps: int) -> Tensor:
    """Return the last steps of [steps, sequences, dim], detached so that they can go in a state.

    If there are too few steps, zeros are put in front.
    """
    if len(tensor) < num_steps:
        tensor = functional.pad(tensor, (0, 0, 0, 0, num_steps - len(tensor), 0))
    return tensor[len(tensor) - num_steps :].detach()
