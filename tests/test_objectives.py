import math

import pytest
import torch
from torch.nn import functional

from nce_lm.objectives import partition
from nce_lm.objectives.nce import LOSSES, binary, ranking
from nce_lm.objectives.partition import log_partition

PLAIN = {
    "binary": lambda y, n: -functional.logsigmoid(y) - functional.logsigmoid(-n).sum(1),
    "ranking": lambda y, n: -torch.cat([y[:, None], n], 1).log_softmax(1)[:, 0],
}


def value_and_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    value = function(*inputs)
    return value, torch.autograd.grad(value, inputs, torch.linspace(-1, 2, len(value)))


@pytest.mark.parametrize("k", [1, 5, 500])
def test_known_losses_when_model_data_and_noise_agree(k):
    target, noise = torch.full((1,), -math.log(k)), torch.full((1, k), -math.log(k))
    assert binary(target, noise).item() == pytest.approx(math.log(1 + k) + k * math.log(1 + 1 / k))
    assert ranking(target, noise).item() == pytest.approx(math.log(1 + k))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("scale", [1, 200])
def test_merged_draws_equal_the_plain_loss_on_every_draw(name, scale):
    target, noise = scale * torch.randn(9), scale * torch.randn(9, 5)
    counts = torch.tensor([3, 1, 0, 2, 1])
    noise[:, 2] = noise[:, 0]
    merged = value_and_gradients(lambda y, n: LOSSES[name](y, n, counts.float()), target, noise)
    for loss in (PLAIN[name], LOSSES[name]):
        plain = value_and_gradients(
            lambda y, n, loss=loss: loss(y, n.repeat_interleave(counts, 1)), target, noise
        )
        torch.testing.assert_close(merged, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [1, 30])
def test_blockwise_partition_equals_logsumexp(scale, monkeypatch):
    monkeypatch.setattr(partition, "_CPU_BLOCK", (4, 7))
    inputs = scale * torch.randn(10, 6), torch.randn(30, 6), scale * torch.randn(30)
    torch.testing.assert_close(
        value_and_gradients(log_partition, *inputs),
        value_and_gradients(lambda h, w, b: (h @ w.T + b).logsumexp(1), *inputs),
        rtol=1e-4,
        atol=1e-3 if scale > 1 else 1e-5,
    )
