"""The losses against their plain formulas."""

import pytest
import torch
from model_helpers import plain_loss

from nce_lm import ConfigError, nce_loss
from nce_lm.nce import softmax
from nce_lm.nce.losses import LOSSES
from nce_lm.nce.softmax import log_partition

LOSSES_AND_PENALTIES = [(name, 0) for name in LOSSES] + [("ranking", 0.3), ("sampled-softmax", 0.3)]


def value_and_gradients(function, *inputs):
    """Return the function's values, and the gradients of an unevenly weighted sum of them."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    value = function(*inputs)
    return value, torch.autograd.grad(value, inputs, torch.linspace(-1, 2, len(value)))


@pytest.mark.parametrize(("name", "penalty"), LOSSES_AND_PENALTIES)
@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.parametrize("for_each_target", [False, True])
def test_merged_draws_equal_the_plain_loss_on_every_draw(name, penalty, scale, for_each_target):
    targets = scale * torch.randn(9)
    noise = scale * torch.randn(9, 5)
    target_log_q = -torch.rand(9)
    log_q = -torch.rand(5)
    hits = torch.rand(9, 5) < 0.3
    hits[0] = True  # so this target has no noise left in Ẑ
    noise[1, 2] = 1e4  # a huge score, in the column whose count is zero
    counts = torch.tensor([3, 1, 0, 2, 1])
    draws = torch.arange(5).repeat_interleave(counts)  # the column of each draw

    def merged(targets, noise):
        settings = {"hits": hits, "log_z_penalty": penalty}
        settings["counts"] = counts.expand(9, 5) if for_each_target else counts
        return nce_loss(targets, noise, target_log_q, log_q, name, **settings)

    def unmerged(targets, noise):
        settings = {"hits": hits[:, draws], "log_z_penalty": penalty}
        return nce_loss(targets, noise[:, draws], target_log_q, log_q[draws], name, **settings)

    def plain(targets, noise):
        return plain_loss(
            name, penalty, targets, noise[:, draws], target_log_q, log_q[draws], hits[:, draws]
        )

    expected = value_and_gradients(plain, targets, noise)
    for loss in (merged, unmerged):
        actual = value_and_gradients(loss, targets, noise)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * scale)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_fp32_under_autocast_and_for_bf16_scores(name):
    inputs = [torch.randn(shape).bfloat16() for shape in [(9,), (9, 500), (9,), (500,)]]
    counts = torch.randint(1, 4, (500,))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = nce_loss(*inputs, name, counts=counts)
    torch.testing.assert_close(
        mixed, nce_loss(*(tensor.float() for tensor in inputs), name, counts=counts)
    )


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_second_derivatives(name):
    hits = torch.rand(3, 4) < 0.3
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [3, (3, 4)]]
    assert torch.autograd.gradgradcheck(
        lambda *scores: nce_loss(*scores, -1.0, -2.0, name, hits=hits), inputs
    )


def test_negative_sampling_ignores_ln_q():
    scores = torch.randn(3), torch.randn(3, 4)
    expected = nce_loss(*scores, 0.0, 0.0, "negative")
    torch.testing.assert_close(nce_loss(*scores, -torch.inf, torch.randn(4), "negative"), expected)


# Without any noise, negative sampling still pays for its target.
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "negative"])
def test_ln_q_may_be_a_number_or_fp64_and_a_target_may_have_no_noise(name):
    target = torch.randn(3)
    noise = torch.randn(3, 4)
    counts = torch.tensor([[1], [2], [0]])
    log_q = torch.full((3, 4), -2.0, dtype=torch.float64)
    loss = nce_loss(target, noise, -2.0, -2.0, name, counts=counts)
    torch.testing.assert_close(
        loss, nce_loss(target, noise, log_q[:, 0], log_q, name, counts=counts)
    )
    assert (loss.abs() < 1e-6).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("shapes", "settings", "message"),
    [
        ([(9, 1), (9, 5), (9, 1), (5,)], {}, "noise_scores should be"),
        ([(9,), (9, 5), (9, 1), (5,)], {}, "target_log_q"),
        ([(9,), (9, 0), (9,), (0,)], {}, "noise_scores should be"),
        ([(9,), (9, 5), (9,), (9,)], {}, "noise_log_q"),
        ([(9,), (5,), (9,), (5, 1)], {}, "noise_log_q"),
        ([(9,), (9, 5), (9,), (5,)], {"objective": "rankin"}, "Did you mean 'ranking'"),
        ([(9,), (9, 5), (9,), (5,)], {"objective": "softmax"}, "takes no noise"),
        ([(9,), (9, 5), (9,), (5,)], {"noise_ratio": 0}, "`noise_ratio` cannot be"),
        ([(9,), (9, 5), (9,), (5,)], {"log_z_penalty": 1}, "by itself"),
        ([(9,), (9, 5), (9,), (5,)], {"objective": "negative", "log_z_penalty": 1}, "a ratio"),
        (
            [(9,), (9, 5), (9,), (5,)],
            {"objective": "negative", "noise_ratio": 2},
            "applies to the objective binary",
        ),
    ],
)
def test_a_call_that_makes_no_sense_is_refused(shapes, settings, message):
    with pytest.raises(ConfigError, match=message):
        nce_loss(*map(torch.zeros, shapes), **settings)


@pytest.mark.parametrize("scale", [1, 30])
def test_blockwise_partition_equals_logsumexp(scale, monkeypatch):
    monkeypatch.setattr(softmax, "_CPU_BLOCK", (4, 7))
    inputs = scale * torch.randn(10, 6), torch.randn(30, 6), scale * torch.randn(30)

    def plain(hidden, vectors, offsets):
        return (hidden @ vectors.T + offsets).logsumexp(1)

    torch.testing.assert_close(
        value_and_gradients(log_partition, *inputs),
        value_and_gradients(plain, *inputs),
        rtol=1e-4,
        atol=1e-3 if scale > 1 else 1e-5,
    )
