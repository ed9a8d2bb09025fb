"""The torch networks, held against plain versions that read one history at a time."""

import pytest
import torch
from helpers import CPU
from model_helpers import model_config, random_model, zipf
from torch import nn
from torch.nn import functional

from nce_lm.lm.nn import networks
from nce_lm.lm.nn.architectures import ARCHITECTURES, count_network_weights
from nce_lm.lm.nn.model import TorchModel
from nce_lm.lm.nn.networks import NETWORKS, dropout
from nce_lm.nce.softmax import word_scores


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("arch", NETWORKS)
def test_an_untrained_model_is_the_unigram_model(arch, tied):
    model = TorchModel(model_config(arch, tied=tied), zipf(50), seed=0)
    hidden, _ = model.run_network(torch.arange(50)[:, None], torch.zeros(50, 1, dtype=torch.bool))
    probabilities = word_scores(hidden[:, 0], torch.arange(50), model.lookup).exp()
    torch.testing.assert_close(probabilities, torch.tensor(zipf(50)).float())
    matrix_weights = sum(weight.numel() for weight in model.parameters() if weight.dim() > 1)
    assert matrix_weights == count_network_weights(model_config(arch))


def plain_recurrent_layer(layer, inputs):
    """Run one layer a step at a time, with torch's own cells."""
    dim = inputs.shape[-1]
    is_lstm = len(layer.bias) == 4 * dim
    cell = nn.LSTMCell(dim, dim) if is_lstm else nn.GRUCell(dim, dim)
    cell.weight_ih = layer.input_weight
    cell.weight_hh = layer.hidden_weight
    cell.bias_ih = layer.bias
    cell.bias_hh = nn.Parameter(torch.zeros_like(layer.bias))

    # At a history's first word, an LSTM's state is zero and a GRU's is its candidate.
    if is_lstm:
        states = [(torch.zeros(dim), torch.zeros(dim))]
    else:
        states = [(inputs[0] @ layer.input_weight.T + layer.bias)[-dim:].tanh()]
    for vector in inputs[1:]:
        states.append(cell(vector, states[-1]))
    return torch.stack([state[0] if is_lstm else state for state in states])


def plain_recurrent(network, vectors):
    outputs = plain_recurrent_layer(network.layers[0], vectors)
    for layer in network.layers[1:]:
        outputs = outputs + plain_recurrent_layer(layer, outputs)
    return network.projection(torch.cat([vectors, outputs], -1))


def plain_log_bilinear(network, vectors):
    matrices = network.projection.weight.chunk(network.span, 1)
    outputs = []
    for position in range(len(vectors)):
        distances = range(min(position + 1, network.span))
        outputs.append(
            sum(matrices[distance] @ vectors[position - distance] for distance in distances)
        )
    return network.projection.bias + torch.stack(outputs)


def plain_transformer(network, vectors):
    """Attend with one of two heads, and from one position, at a time."""
    slopes = [1, 1 / 16]

    def norm(tensor):
        return functional.layer_norm(tensor, tensor.shape[-1:])

    def attend(queries, keys, values, slope, position):
        visible = torch.arange(max(position + 1 - network.span, 0), position + 1)
        similarities = keys[visible] @ queries[position] / keys.shape[1] ** 0.5
        return (similarities - slope * (position - visible)).softmax(0) @ values[visible]

    residual = norm(vectors)
    for layer in network.layers:
        queries, keys, values = layer.attention(norm(residual)).chunk(3, 1)
        heads = list(
            zip(queries.chunk(2, 1), keys.chunk(2, 1), values.chunk(2, 1), slopes, strict=True)
        )
        attended = [
            torch.cat([attend(*head, position) for head in heads])
            for position in range(len(vectors))
        ]
        residual = residual + layer.mixing(torch.stack(attended))
        residual = residual + layer.feed_forward(norm(residual))
    return network.projection(norm(residual))


PLAIN = {
    "lstm": plain_recurrent,
    "gru": plain_recurrent,
    "transformer": plain_transformer,
    "log-bilinear": plain_log_bilinear,
}


@pytest.mark.parametrize("arch", NETWORKS)
def test_packed_histories_equal_each_one_alone_in_a_plain_network(arch, monkeypatch):
    monkeypatch.setattr(networks, "_QUERY_BLOCK", 6)
    monkeypatch.setattr(networks, "_HEAD_WIDTH", 8)
    network = random_model(model_config(arch), zipf(9)).network
    vectors = torch.randn(20, 3, 8, requires_grad=True)
    starts = torch.rand(20, 3) < 0.15
    starts[0] = True
    packed, _ = network(vectors, starts, (), None)

    end_to_end = vectors.transpose(0, 1).flatten(0, 1)
    histories = end_to_end.tensor_split(starts.T.flatten().nonzero()[1:, 0])
    alone = torch.cat([PLAIN[arch](network, history) for history in histories])
    alone = alone.view(3, 20, 8).transpose(0, 1)

    def with_gradients(hidden):
        return hidden, torch.autograd.grad(hidden.sin().sum(), [vectors, *network.parameters()])

    torch.testing.assert_close(with_gradients(packed), with_gradients(alone), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [1, 2, 7])
@pytest.mark.parametrize("arch", NETWORKS)
def test_the_state_carries_a_history_into_the_next_window(arch, window):
    model = random_model(model_config(arch), zipf(9))
    inputs = torch.randint(9, (20, 3))
    starts = torch.rand(20, 3) < 0.1
    state = ()
    outputs = []
    for window_inputs, window_starts in zip(
        inputs.split(window), starts.split(window), strict=True
    ):
        hidden, state = model.run_network(window_inputs, window_starts, state)
        outputs.append(hidden)
    all_at_once, _ = model.run_network(inputs, starts)
    torch.testing.assert_close(torch.cat(outputs), all_at_once)


@pytest.mark.parametrize("span", [1, 3])
@pytest.mark.parametrize("arch", [arch for arch in NETWORKS if ARCHITECTURES[arch].default_span])
def test_a_network_sees_as_far_back_as_it_says(arch, span):
    network = random_model(model_config(arch, span=span), zipf(9)).network
    vectors = torch.randn(20, 1, 8, requires_grad=True)
    hidden, _ = network(vectors, torch.zeros(20, 1, dtype=torch.bool), (), None)
    hidden[15].square().sum().backward()
    influential_positions = vectors.grad.any(-1).flatten().nonzero()[:, 0].tolist()
    assert influential_positions == list(range(16 - network.reach, 16))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_fraction_and_keeps_the_mean(rate):
    dropped = dropout(torch.ones(100_001, 4), rate, CPU.generator(0))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
