"""The drop-in output layer, and the examples."""

import copy
import re

import pytest
import torch
from helpers import example
from torch.nn import functional

from nce_lm import ConfigError, NceOutput

COUNTS = torch.tensor([5, 0, 90, 30, 1, 12])
PADDING = -100
OBJECTIVES = ["binary", "ranking", "sampled-softmax", "negative", "softmax"]


def random_layer(*arguments, **settings):
    layer = NceOutput(4, COUNTS, *arguments, **settings)
    for weight in layer.parameters():
        weight.data.normal_()
    return layer


def test_it_starts_near_the_unigram_distribution():
    probabilities = NceOutput(4, COUNTS.tolist()).log_probs(torch.zeros(4)).exp()
    torch.testing.assert_close(probabilities, COUNTS.clamp(min=0.5) / 138.5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_exact_loss_is_linear_and_cross_entropy(objective, reduction):
    layer = random_layer(objective).train(objective == "softmax")
    hidden = torch.randn(3, 5, 4, requires_grad=True)
    targets = torch.randint(6, (3, 5))
    targets[1, 2:] = PADDING
    logits = functional.linear(hidden, layer.weight, layer.bias[:, 0] + layer.log_unigram)
    plain = functional.cross_entropy(logits.mT, targets, reduction=reduction)
    results = [
        (loss, torch.autograd.grad(loss.sum(), [hidden, layer.weight, layer.bias]))
        for loss in (layer(hidden, targets, reduction), plain)
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(layer.log_probs(hidden), logits.log_softmax(-1))
    token_losses = functional.cross_entropy(logits.mT, targets, reduction="none")
    torch.testing.assert_close(layer.train().log_prob(hidden, targets), -token_losses)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_padding_changes_neither_the_loss_nor_a_gradient(objective):
    layer = random_layer(objective)
    hidden = torch.randn(9, 4)
    targets = torch.randint(6, (9,))
    hidden[6:] = torch.nan
    targets[6:] = PADDING
    results = []
    for length in (6, 9):
        torch.manual_seed(0)
        loss = layer(hidden[:length], targets[:length])
        results.append((loss, torch.autograd.grad(loss, list(layer.parameters()))))
    torch.testing.assert_close(*results)
    assert layer(hidden[6:], targets[6:]) == layer(hidden[:0], targets[:0]) == 0


@pytest.mark.parametrize(
    ("settings", "optimizer_class", "autocast"),
    [
        ({}, torch.optim.Adam, True),
        ({"objective": "binary", "noise": "log-uniform", "samples": 60}, torch.optim.Adam, False),
        ({"objective": "binary", "shared": False, "gamma": 2.0}, torch.optim.Adam, True),
        ({"objective": "sampled-softmax", "noise": "uniform"}, torch.optim.Adamax, False),
        ({"objective": "negative", "noise": "uniform", "samples": 6}, torch.optim.Adam, False),
        ({"sparse": True, "power": 0.5}, torch.optim.Adagrad, False),
        ({"sparse": True, "objective": "binary"}, torch.optim.SparseAdam, False),
    ],
)
def test_it_learns_with_ordinary_optimizers(settings, optimizer_class, autocast):
    """Four one-hot hidden vectors each have their own distribution over the six words."""
    truth = (torch.randn(4, 6) + COUNTS.clamp(min=1).log() / 2).softmax(1)
    layer = NceOutput(4, COUNTS, **settings)
    rate = 0.5 if optimizer_class is torch.optim.Adagrad else 0.1
    optimizer = optimizer_class(layer.parameters(), lr=rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
    hidden = torch.eye(4)[:, None].expand(4, 200, 4)
    for _ in range(300):
        with torch.autocast("cpu", enabled=autocast):
            loss = layer(hidden, truth.multinomial(200, replacement=True))
        optimizer.zero_grad()
        loss.backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
        schedule.step()
    assert loss.dtype == torch.float32
    assert layer.weight.grad.is_sparse == layer.sparse
    torch.testing.assert_close(layer.log_probs(torch.eye(4)).exp(), truth, rtol=0, atol=0.03)
    if "gamma" in settings:
        assert layer.gamma == 2


@pytest.mark.parametrize("destination", [torch.float64, torch.bfloat16, "meta"])
def test_it_can_be_copied_saved_and_moved(destination):
    original = random_layer("binary")
    hidden = torch.randn(7, 4)
    targets = torch.randint(6, (7,))
    original(hidden, targets)  # which builds its noise

    loaded = NceOutput(4, torch.ones(6), "binary")
    loaded.load_state_dict(original.state_dict())
    assert torch.equal(loaded.log_probs(hidden.double()), original.log_probs(hidden))
    losses = []
    for layer in (original, loaded):
        torch.manual_seed(0)
        losses.append(layer(hidden, targets))
    torch.testing.assert_close(*losses)

    moved = copy.deepcopy(original).to(destination)
    hidden = hidden.to(destination)
    moved(hidden, targets.to(hidden.device)).backward()
    assert moved.weight.grad.dtype == hidden.dtype
    assert moved.weight.grad.device == hidden.device


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NceOutput(4, 1000), "one number for each word"),
        (lambda: NceOutput(4, [1, -1]), "none negative"),
        (lambda: NceOutput(4, [0, 0]), "not all zero"),
        (lambda: NceOutput(4, COUNTS, noise="bigram"), "does not see"),
        (lambda: NceOutput(4, COUNTS, samples=0), "`samples` cannot be 0"),
        (lambda: NceOutput(4, COUNTS, gamma=9), "cancels out"),
        (lambda: NceOutput(4, COUNTS)(torch.zeros(3, 5, 4), torch.zeros(5, 3).long()), "5, 3, 4"),
        (lambda: NceOutput(4, COUNTS)(torch.zeros(4), torch.tensor(0), "avg"), "no reduction"),
    ],
)
def test_a_mistake_gets_its_reason(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def numbers_printed_by(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    example(name).main()
    return [float(number) for number in re.findall(r"-?\d+\.\d+", capsys.readouterr().out)]


def test_the_example_of_the_layer_learns_a_chain(chain, chain_files, monkeypatch, capsys):
    files = [chain_files / "train.txt", chain_files / "valid.txt"]
    untrained, _, trained = numbers_printed_by("output_layer", files, monkeypatch, capsys)
    entropy = chain.perplexity(files[1].read_text())
    assert entropy < trained < entropy + (untrained - entropy) / 3


def test_the_example_of_densities_finds_both_normalisers(monkeypatch, capsys):
    numbers = numbers_printed_by("densities", [], monkeypatch, capsys)
    assert len(numbers) == 4
    estimates, truths = numbers[::2], numbers[1::2]
    assert estimates == pytest.approx(truths, abs=0.025)
