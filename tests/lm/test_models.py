import pytest
import torch
from helpers import CPU, model_config, random_model, zipf
from torch import nn
from torch.nn import functional

from nce_lm.lm.nn import networks
from nce_lm.lm.nn.model import TorchModel
from nce_lm.lm.nn.networks import NETWORKS, dropout
from nce_lm.lm.nn.shapes import SHAPES, network_weights
from nce_lm.nce.softmax import word_scores


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("arch", NETWORKS)
def test_an_untrained_model_is_the_unigram_model(arch, tied):
    model = TorchModel(model_config(arch, tied=tied), zipf(50), seed=0)
    hidden, _ = model.read(torch.arange(50)[:, None], torch.zeros(50, 1, dtype=torch.bool))
    probabilities = word_scores(hidden[:, 0], torch.arange(50), model.lookup).exp()
    torch.testing.assert_close(probabilities, torch.tensor(zipf(50)).float())
    matrices = sum(weight.numel() for weight in model.parameters() if weight.dim() > 1)
    assert matrices == network_weights(model_config(arch))


def plain_recurrent(network, x):
    """With torch's own cells."""
    y, dim = x, x.shape[-1]
    for index, layer in enumerate(network.layers):
        is_lstm = len(layer.bias) == 4 * dim
        cell = (nn.LSTMCell if is_lstm else nn.GRUCell)(dim, dim)
        cell.weight_ih, cell.weight_hh = layer.input_weight, layer.hidden_weight
        cell.bias_ih, cell.bias_hh = layer.bias, nn.Parameter(torch.zeros_like(layer.bias))
        zero = torch.zeros(dim)
        states = [(zero, zero) if is_lstm else (y[0] @ cell.weight_ih.T + layer.bias)[-dim:].tanh()]
        for vector in y[1:]:
            states.append(cell(vector, states[-1]))
        y = torch.stack([state[0] if is_lstm else state for state in states]) + (y if index else 0)
    return network.projection(torch.cat([x, y], -1))


def plain_log_bilinear(network, x):
    matrices = network.projection.weight.chunk(network.span, 1)
    return network.projection.bias + torch.stack(
        [
            sum(matrix @ x[at - back] for back, matrix in enumerate(matrices[: at + 1]))
            for at in range(len(x))
        ]
    )


def plain_transformer(network, x):
    """A head and a position at a time."""

    def norm(x):
        return functional.layer_norm(x, x.shape[-1:])

    def attend(queries, keys, values, slope, at):
        seen = torch.arange(max(at + 1 - network.span, 0), at + 1)
        logits = keys[seen] @ queries[at] / keys.shape[1] ** 0.5 - slope * (at - seen)
        return logits.softmax(0) @ values[seen]

    x = norm(x)
    for layer in network.layers:
        parts = [part.chunk(2, 1) for part in layer.attention(norm(x)).chunk(3, 1)]
        heads = list(zip(*parts, [1, 1 / 16], strict=True))
        rows = [torch.cat([attend(*head, at) for head in heads]) for at in range(len(x))]
        x = x + layer.mixing(torch.stack(rows))
        x = x + layer.feed_forward(norm(x))
    return network.projection(norm(x))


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
    x, starts = torch.randn(20, 3, 8, requires_grad=True), torch.rand(20, 3) < 0.15
    starts[0], plain = True, PLAIN[arch]
    histories = x.transpose(0, 1).flatten(0, 1).tensor_split(starts.T.flatten().nonzero()[1:, 0])
    alone = torch.cat([plain(network, history) for history in histories])
    results = [
        (hidden, torch.autograd.grad(hidden.sin().sum(), [x, *network.parameters()]))
        for hidden in (network(x, starts, (), None)[0], alone.view(3, 20, 8).transpose(0, 1))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [1, 2, 7])
@pytest.mark.parametrize("arch", NETWORKS)
def test_the_state_carries_a_history_into_the_next_window(arch, window):
    model = random_model(model_config(arch), zipf(9))
    inputs, starts = torch.randint(9, (20, 3)), torch.rand(20, 3) < 0.1
    state, parts = (), []
    for part in zip(inputs.split(window), starts.split(window), strict=True):
        hidden, state = model.read(*part, state)
        parts.append(hidden)
    torch.testing.assert_close(torch.cat(parts), model.read(inputs, starts)[0])


@pytest.mark.parametrize("span", [1, 3])
@pytest.mark.parametrize("arch", [x for x in NETWORKS if SHAPES[x].span])
def test_a_network_sees_as_far_back_as_it_says(arch, span):
    network = random_model(model_config(arch, span=span), zipf(9)).network
    x = torch.randn(20, 1, 8, requires_grad=True)
    network(x, torch.zeros(20, 1, dtype=torch.bool), (), None)[0][15].square().sum().backward()
    assert x.grad.any(-1).flatten().nonzero()[:, 0].tolist() == [*range(16 - network.reach, 16)]


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    dropped = dropout(torch.ones(100_001, 4), rate, CPU.generator(0))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
