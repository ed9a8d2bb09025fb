import pytest
import torch
from helpers import CPU, random_model, zipf
from torch import nn

from nce_lm.config.schema import ModelConfig
from nce_lm.models.dropout import dropout
from nce_lm.models.language_model import LanguageModel


def test_an_untrained_model_is_the_unigram_model():
    model = LanguageModel.untrained(ModelConfig(dim=8), zipf(50), seed=0)
    hidden, _ = model(torch.arange(50)[:, None], torch.zeros(50, 1, dtype=torch.bool))
    probabilities = model.scores(hidden[:, 0], torch.arange(50)).exp()
    torch.testing.assert_close(probabilities, torch.tensor(zipf(50)).float())


def stepwise(network, x, starts):
    """The same network with torch's LSTM cell, and the state set to zero by hand."""
    y = x
    for index, layer in enumerate(network.layers):
        cell = nn.LSTMCell(x.shape[-1], x.shape[-1])
        cell.weight_ih, cell.weight_hh = layer.input_weight, layer.hidden_weight
        cell.bias_ih, cell.bias_hh = layer.bias, nn.Parameter(torch.zeros_like(layer.bias))
        state, outputs = None, []
        for vectors, start in zip(y, starts, strict=True):
            state = [part * ~start[:, None] for part in cell(vectors, state)]
            outputs.append(state[0])
        y = torch.stack(outputs) + (y if index else 0)
    return network.projection(torch.cat([x, y], -1))


@pytest.mark.parametrize("layers", [1, 2])
def test_the_fused_lstm_resets_exactly(layers):
    network = random_model(ModelConfig(dim=6, layers=layers), zipf(9)).network
    x, starts = torch.randn(20, 3, 6, requires_grad=True), torch.rand(20, 3) < 0.2
    results = []
    for hidden in (network(x, starts, (), None)[0], stepwise(network, x, starts)):
        gradients = torch.autograd.grad(hidden.sin().sum(), [x, *network.parameters()])
        results.append((hidden, gradients))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_state_carries_a_history_into_the_next_window():
    model = random_model(ModelConfig(dim=6, layers=2), zipf(9))
    inputs, starts = torch.randint(9, (20, 3)), torch.rand(20, 3) < 0.1
    first, state = model(inputs[:7], starts[:7])
    second, _ = model(inputs[7:], starts[7:], state)
    torch.testing.assert_close(torch.cat([first, second]), model(inputs, starts)[0])


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    dropped = dropout(torch.ones(100_001, 4), rate, CPU.generator(0))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
