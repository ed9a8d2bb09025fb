"""Cases that mathematics settles. Expectations are exact: fractional counts stand for the draws."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from helpers import CPU, encoded, example

from nce_lm import nce_loss
from nce_lm.config.schema import NoiseConfig, ObjectiveConfig
from nce_lm.nce.noise import NOISES, Draws, Statistics
from nce_lm.nce.objectives import by_noise
from nce_lm.training.batches import batches

densities = example("densities")
DATA = torch.tensor([0.5, 0.3, 0.15, 0.05], dtype=torch.float64)
Q = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64)
UNIFORM = torch.full_like(Q, 1 / 4)


def table_losses(scores, q, words, counts, objective):
    """For each word as the target, by the trainer's own path, with a free table of scores."""
    targets = torch.arange(len(scores))
    draws = Draws(words, q[words].log(), q.log(), counts)

    def lookup(ids):
        return scores[ids, None], torch.zeros(ids.shape, dtype=scores.dtype)

    return by_noise(torch.ones_like(scores[:, None]), targets, draws, lookup, objective).losses


def expected_binary(scores, q, k, **settings):
    """It is linear in the counts, so their expectations k·q give its own."""
    objective = ObjectiveConfig("binary", **settings)
    return DATA @ table_losses(scores, q, torch.arange(len(q)), k * q, objective)


def expected(objective, scores, data, q, k, merged=True):
    """Over every possible draw."""
    total = 0
    for draw in map(torch.tensor, itertools.product(range(len(q)), repeat=k)):
        words, counts = draw.unique(return_counts=True) if merged else (draw, None)
        total += q[draw].prod() * data @ table_losses(scores, q, words, counts, objective)
    return total


def minimum(loss, size):
    parameters = torch.zeros(size, dtype=torch.float64, requires_grad=True)
    densities.minimise(lambda: 1000 * loss(parameters), parameters)
    return parameters.detach()


@pytest.mark.parametrize("k", [1, 5, 500])
def test_the_losses_when_model_data_and_noise_agree(k):
    log_q = Q.log()
    noise = log_q[torch.randint(4, (4, k))]
    binary, ranking = (nce_loss(log_q, noise, log_q, noise, name) for name in ("binary", "ranking"))
    assert binary.tolist() == pytest.approx([math.log(1 + k) + k * math.log(1 + 1 / k)] * 4)
    assert ranking.tolist() == pytest.approx([math.log(1 + k)] * 4)


@pytest.mark.parametrize(("k", "ratio"), [(1, None), (7, None), (300, None), (7, 0.4), (2, 31.5)])
@pytest.mark.parametrize("q", [Q, UNIFORM, DATA])
def test_binary_finds_the_data_distribution_without_computing_z(q, k, ratio):
    scores = minimum(lambda s: expected_binary(s, q, k, noise_ratio=ratio), 4)
    torch.testing.assert_close(scores, DATA.log(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("k", [1, 2])
def test_ranking_is_consistent_at_any_k_and_sampled_softmax_is_not(k, merged):
    def error(name, **settings):
        objective = ObjectiveConfig(name, **settings)
        scores = minimum(lambda s: expected(objective, s, DATA, Q, k, merged), 4)
        return (scores.log_softmax(0) - DATA.log()).abs().max()

    assert max(error("ranking"), error("binary")) < 1e-4
    assert error("sampled-softmax") > 0.1
    assert error("ranking", log_z_penalty=0.5) > 0.01


@pytest.mark.parametrize("merged", [False, True])
def test_the_estimate_of_z_is_unbiased_for_every_target(merged):
    scores, total = torch.randn(4, dtype=torch.float64), 0
    for draw in map(torch.tensor, itertools.product(range(4), repeat=3)):
        words, counts = draw.unique(return_counts=True) if merged else (draw, None)
        losses = table_losses(scores, Q, words, counts, ObjectiveConfig("sampled-softmax"))
        total += Q[draw].prod() * (losses + scores).exp()
    torch.testing.assert_close(total, scores.exp().sum().expand(4))


@pytest.mark.parametrize("a", [-3, 0, 5])
def test_gamma_learns_the_normaliser_of_a_ratio_to_the_noise(a):
    def loss(gamma):
        scores = UNIFORM.log() + (DATA.log() + a) - gamma
        return expected_binary(scores, UNIFORM, 10, noise_ratio=1)

    assert minimum(loss, 1).item() == pytest.approx(a - math.log(4), abs=1e-4)


def gradient_of_binary(scores, k):
    scores = scores.clone().requires_grad_()
    return -torch.autograd.grad(expected_binary(scores, Q, k), scores)[0]


@pytest.mark.parametrize("k", [1, 3])
def test_the_expected_gradient_is_the_likelihoods_with_a_weight(k):
    scores = torch.randn(4, dtype=torch.float64, requires_grad=True)
    p = scores.detach().exp()
    formula = k * Q / (p + k * Q) * (DATA - p)
    enumerated = expected(ObjectiveConfig("binary"), scores, DATA, Q, k)
    torch.testing.assert_close(-torch.autograd.grad(enumerated, scores)[0], formula)
    torch.testing.assert_close(gradient_of_binary(scores.detach(), k), formula)


def test_the_gradient_nears_the_likelihoods_as_one_over_k():
    scores = torch.randn(4, dtype=torch.float64).log_softmax(0)
    likelihood = DATA - scores.exp()
    limit = (scores.exp() / Q * likelihood).norm().item()
    for k in (10**3, 10**4, 10**5):
        distance = (gradient_of_binary(scores, k) - likelihood).norm().item()
        assert k * distance == pytest.approx(limit, rel=0.01)


@pytest.mark.parametrize("ratio", [0.5, 2.5])
def test_the_normaliser_of_a_gaussian(ratio):
    _, c = densities.by_nce(densities.Gaussian, densities.Gaussian.sample(40_000), ratio)
    precision = (densities.MIXING @ densities.MIXING.T).inverse()
    assert abs(c - precision.logdet() / 2 + 3 / 2 * math.log(2 * math.pi)) < 0.025


def test_the_normaliser_and_the_sources_of_ica():
    unmixing, c = densities.by_nce(densities.Ica, densities.Ica.sample(40_000), 2.5)
    truth = densities.MIXING.inverse()
    assert abs(c - truth.det().abs().log() + 3 / 2 * math.log(2)) < 0.025
    torch.testing.assert_close(unmixing, truth, rtol=0, atol=0.03)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize(("name", "answer"), [("ranking", 1 / 3), ("binary", 3 / 7)])
def test_only_ranking_is_consistent_when_z_depends_on_the_history(name, answer, k):
    half = torch.full((2,), 0.5, dtype=torch.float64)
    histories = [([0, 1], half.new_tensor([1 / 4, 3 / 4])), ([1, 1], half)]

    def loss(log_thetas):  # they are free, so they include one global gamma
        objective = ObjectiveConfig(name)
        return sum(expected(objective, log_thetas[at], data, half, k) for at, data in histories)

    first, second = minimum(loss, 2).exp()
    assert first / second == pytest.approx(answer, abs=1e-4)


@pytest.mark.parametrize("name", ["binary", "ranking"])
def test_batch_noise_recovers_the_chance_of_a_repeated_word(name):
    rng, words = random.Random(0), [0]
    for _ in range(20_000):
        words.append(words[-1] if rng.random() < 0.3 else rng.randrange(50))
    noise = NOISES["batch"](Statistics(np.full(50, 1 / 50)), NoiseConfig("batch"), CPU.device)
    data = (x for x, _ in batches(encoded(words), -1, "stream", window=32, sequences=10, seed=0))
    steps = [
        [torch.from_numpy(ids).long() for ids in batch[:2]] for batch in itertools.islice(data, 62)
    ]
    steps = [(inputs, targets, noise(targets, inputs, None)) for inputs, targets in steps]
    vectors = torch.eye(50, dtype=torch.float64)

    def loss(parameters):
        bonus, offset = parameters

        def lookup(ids):
            return vectors[ids], offset.expand(ids.shape)

        return sum(
            by_noise(bonus * vectors[inputs], *rest, lookup, ObjectiveConfig(name)).losses.mean()
            for inputs, *rest in steps
        )

    odds = minimum(loss, 2)[0].exp().item()
    assert odds / (odds + 49) == pytest.approx(0.3 + 0.7 / 50, abs=0.015)
