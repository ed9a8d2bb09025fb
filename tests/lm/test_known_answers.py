"""The losses, in cases whose answers follow from the mathematics.

Nothing here is estimated by sampling where it can be computed exactly. An expected loss is a sum
over every possible draw of the noise, or uses fractional counts to stand for the draws.
"""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from helpers import CPU, example
from model_helpers import encoded

from nce_lm import nce_loss
from nce_lm.config.schema import NoiseConfig, ObjectiveConfig
from nce_lm.nce.noise import NOISES, CorpusStatistics, Draws
from nce_lm.nce.objectives import score_against_noise
from nce_lm.training.batches import iterate_batches

densities = example("densities")
# Distributions over four words: the data's, and two for the noise.
DATA = torch.tensor([0.5, 0.3, 0.15, 0.05], dtype=torch.float64)
Q = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64)
UNIFORM = torch.full_like(Q, 1 / 4)


def losses_by_target(scores, q, noise_words, counts, objective):
    """Return the loss of each word as the target, for a model that is just a table of scores.

    It goes by the trainer's own path, with each score as a vector of one number.
    """
    targets = torch.arange(len(scores))
    draws = Draws(noise_words, q[noise_words].log(), q.log(), counts)
    hidden = torch.ones_like(scores[:, None])

    def lookup(ids):
        return scores[ids, None], torch.zeros(ids.shape, dtype=scores.dtype)

    return score_against_noise(hidden, targets, draws, lookup, objective).losses


def every_draw(q, k, merged):
    """Yield the probability, the words and the counts of each possible draw of k noise words."""
    for draw in map(torch.tensor, itertools.product(range(len(q)), repeat=k)):
        words, counts = draw.unique(return_counts=True) if merged else (draw, None)
        yield q[draw].prod(), words, counts


def expected_loss(objective, scores, data, q, k, merged=True):
    return sum(
        probability * data @ losses_by_target(scores, q, words, counts, objective)
        for probability, words, counts in every_draw(q, k, merged)
    )


def expected_binary_loss(scores, q, k, **settings):
    """The binary loss is linear in the counts, so their expectation k · q gives its expectation."""
    objective = ObjectiveConfig("binary", **settings)
    return DATA @ losses_by_target(scores, q, torch.arange(len(q)), k * q, objective)


def find_minimum(loss, num_parameters):
    parameters = torch.zeros(num_parameters, dtype=torch.float64, requires_grad=True)
    densities.minimise(lambda: 1000 * loss(parameters), parameters)  # scaled for a tighter stop
    return parameters.detach()


@pytest.mark.parametrize("k", [1, 5, 500])
def test_the_losses_when_model_data_and_noise_agree(k):
    log_q = Q.log()
    noise = log_q[torch.randint(4, (4, k))]
    binary = nce_loss(log_q, noise, log_q, noise, "binary")
    ranking = nce_loss(log_q, noise, log_q, noise, "ranking")
    assert binary.tolist() == pytest.approx([math.log(1 + k) + k * math.log(1 + 1 / k)] * 4)
    assert ranking.tolist() == pytest.approx([math.log(1 + k)] * 4)


@pytest.mark.parametrize(("k", "ratio"), [(1, None), (7, None), (300, None), (7, 0.4), (2, 31.5)])
@pytest.mark.parametrize("q", [Q, UNIFORM, DATA])
def test_binary_finds_the_data_distribution_without_computing_z(q, k, ratio):
    best = find_minimum(lambda scores: expected_binary_loss(scores, q, k, noise_ratio=ratio), 4)
    torch.testing.assert_close(best, DATA.log(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("q", [Q, UNIFORM, DATA])
def test_negative_sampling_finds_the_log_ratio_of_the_data_to_the_noise(q, k):
    objective = ObjectiveConfig("negative")
    best = find_minimum(lambda scores: expected_loss(objective, scores, DATA, q, k), 4)
    torch.testing.assert_close(best, (DATA / (k * q)).log(), rtol=0, atol=1e-4)
    finds_the_data = torch.allclose(best.softmax(0), DATA, atol=1e-3)
    assert finds_the_data == (q is UNIFORM)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("k", [1, 2])
def test_ranking_is_consistent_at_any_k_and_sampled_softmax_is_not(k, merged):
    def error_at_optimum(name, **settings):
        objective = ObjectiveConfig(name, **settings)
        best = find_minimum(lambda scores: expected_loss(objective, scores, DATA, Q, k, merged), 4)
        return (best.log_softmax(0) - DATA.log()).abs().max()

    assert error_at_optimum("ranking") < 1e-4
    assert error_at_optimum("binary") < 1e-4
    assert error_at_optimum("sampled-softmax") > 0.1
    assert error_at_optimum("ranking", log_z_penalty=0.5) > 0.01


@pytest.mark.parametrize("merged", [False, True])
def test_the_estimate_of_z_is_unbiased_for_every_target(merged):
    scores = torch.randn(4, dtype=torch.float64)
    expected_z = 0
    for probability, words, counts in every_draw(Q, 3, merged):
        losses = losses_by_target(scores, Q, words, counts, ObjectiveConfig("sampled-softmax"))
        expected_z += probability * (losses + scores).exp()  # the loss is ln Ẑ - s(y)
    torch.testing.assert_close(expected_z, scores.exp().sum().expand(4))


@pytest.mark.parametrize("shift", [-3, 0, 5])
def test_gamma_learns_the_normaliser_of_a_ratio_to_the_noise(shift):
    def loss(gamma):
        scores = UNIFORM.log() + (DATA.log() + shift) - gamma
        return expected_binary_loss(scores, UNIFORM, 10, noise_ratio=1)

    assert find_minimum(loss, 1).item() == pytest.approx(shift - math.log(4), abs=1e-4)


def binary_descent_direction(scores, k):
    """Return minus the gradient of the expected binary loss."""
    scores = scores.clone().requires_grad_()
    return -torch.autograd.grad(expected_binary_loss(scores, Q, k), scores)[0]


@pytest.mark.parametrize("k", [1, 3])
def test_the_expected_gradient_is_the_likelihoods_with_a_weight(k):
    scores = torch.randn(4, dtype=torch.float64, requires_grad=True)
    p = scores.detach().exp()
    formula = k * Q / (p + k * Q) * (DATA - p)
    enumerated = expected_loss(ObjectiveConfig("binary"), scores, DATA, Q, k)
    torch.testing.assert_close(-torch.autograd.grad(enumerated, scores)[0], formula)
    torch.testing.assert_close(binary_descent_direction(scores.detach(), k), formula)


def test_the_gradient_nears_the_likelihoods_as_one_over_k():
    scores = torch.randn(4, dtype=torch.float64).log_softmax(0)
    likelihood_gradient = DATA - scores.exp()
    limit = (scores.exp() / Q * likelihood_gradient).norm().item()
    for k in (10**3, 10**4, 10**5):
        distance = (binary_descent_direction(scores, k) - likelihood_gradient).norm().item()
        assert k * distance == pytest.approx(limit, rel=0.01)


@pytest.mark.parametrize("ratio", [0.5, 2.5])
def test_the_normaliser_of_a_gaussian(ratio):
    estimate = densities.fit_by_nce(densities.Gaussian, densities.Gaussian.sample(40_000), ratio)
    precision = (densities.MIXING @ densities.MIXING.T).inverse()
    true_normaliser = precision.logdet() / 2 - 3 / 2 * math.log(2 * math.pi)
    assert abs(estimate.normaliser - true_normaliser) < 0.025


def test_the_normaliser_and_the_sources_of_ica():
    estimate = densities.fit_by_nce(densities.Ica, densities.Ica.sample(40_000), 2.5)
    true_unmixing = densities.MIXING.inverse()
    true_normaliser = true_unmixing.det().abs().log() - 3 / 2 * math.log(2)
    assert abs(estimate.normaliser - true_normaliser) < 0.025
    torch.testing.assert_close(estimate.unmixing, true_unmixing, rtol=0, atol=0.03)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize(("name", "answer"), [("ranking", 1 / 3), ("binary", 3 / 7)])
def test_only_ranking_is_consistent_when_z_depends_on_the_history(name, answer, k):
    """Two words have the scores (a, b) after one history, and (b, b) after another.

    The data fits exactly if exp a / exp b = 1 / 3, but Z then differs between the two histories.
    """
    half = torch.full((2,), 0.5, dtype=torch.float64)
    objective = ObjectiveConfig(name)

    def loss(parameters):  # they are free, so they include one global gamma
        skewed = expected_loss(objective, parameters, half.new_tensor([1 / 4, 3 / 4]), half, k)
        even = expected_loss(objective, parameters[[1, 1]], half, half, k)
        return skewed + even

    first, second = find_minimum(loss, 2).exp()
    assert first / second == pytest.approx(answer, abs=1e-4)


@pytest.mark.parametrize("name", ["binary", "ranking"])
def test_batch_noise_recovers_the_probability_of_a_repeated_word(name):
    """It would come out too low if a token's own sequence were part of its noise."""
    rng = random.Random(0)
    words = [0]
    for _ in range(20_000):
        words.append(words[-1] if rng.random() < 0.3 else rng.randrange(50))
    noise = NOISES["batch"](CorpusStatistics(np.full(50, 1 / 50)), NoiseConfig("batch"), CPU.device)
    stream = iterate_batches(encoded(words), -1, "stream", window=32, sequences=10, seed=0)
    steps = []
    for tokens, _ in itertools.islice(stream, 62):
        inputs = torch.from_numpy(tokens.inputs).long()
        targets = torch.from_numpy(tokens.targets).long()
        steps.append((inputs, targets, noise(targets, inputs, None)))
    one_hot = torch.eye(50, dtype=torch.float64)
    objective = ObjectiveConfig(name)

    def loss(parameters):
        """Every word has the same score, plus a bonus if it repeats the previous word."""
        bonus, offset = parameters

        def lookup(ids):
            return one_hot[ids], offset.expand(ids.shape)

        return sum(
            score_against_noise(
                bonus * one_hot[inputs], targets, draws, lookup, objective
            ).losses.mean()
            for inputs, targets, draws in steps
        )

    bonus, _ = find_minimum(loss, 2)
    repeat_weight = bonus.exp().item()
    assert repeat_weight / (repeat_weight + 49) == pytest.approx(0.3 + 0.7 / 50, abs=0.015)
