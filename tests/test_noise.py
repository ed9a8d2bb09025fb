import numpy as np
import pytest
import torch
from helpers import CPU, zipf

from nce_lm.config.schema import NoiseConfig
from nce_lm.noise import NOISES
from nce_lm.noise.unigram import alias_table

SIZE = 200
RANKS = np.arange(SIZE)


@pytest.mark.parametrize(
    ("name", "power", "expected"),
    [
        ("unigram", 1, zipf(SIZE)),
        ("unigram", 0.75, zipf(SIZE) ** 0.75 / (zipf(SIZE) ** 0.75).sum()),
        ("uniform", 1, np.full(SIZE, 1 / SIZE)),
        ("log-uniform", 1, np.log((RANKS + 2) / (RANKS + 1)) / np.log(SIZE + 1)),
    ],
)
def test_draws_pass_a_chi_squared_test_against_the_q_that_the_loss_uses(name, power, expected):
    noise = NOISES[name](zipf(SIZE), NoiseConfig(name, power=power), CPU.device)
    q = noise.log_prob(torch.arange(SIZE)).double().exp().numpy()
    np.testing.assert_allclose(q, expected, rtol=1e-6)
    draws = 1_000_000
    observed = np.bincount(noise.draw(draws, CPU.generator(0)).numpy(), minlength=SIZE)
    statistic = ((observed - draws * q) ** 2 / (draws * q)).sum()
    assert abs(statistic - (SIZE - 1)) < 4 * (2 * (SIZE - 1)) ** 0.5


def distributions():
    random = np.random.default_rng(0)
    yield from (np.full(size, 1 / size) for size in (1, 3, 7, 49))
    yield zipf(2_000_000)
    for _ in range(200):  # small integers make ties between the deficits and the surpluses
        counts = random.integers(1, random.integers(2, 9), random.integers(2, 17))
        yield counts / counts.sum()
        yield random.dirichlet(np.full(50, 0.5))


def test_the_alias_table_holds_exactly_the_distribution():
    for probabilities in distributions():
        keep, alias = alias_table(probabilities)
        assert -1e-6 < keep.min() <= keep.max() < 1 + 1e-6
        held = keep + np.bincount(alias, 1 - keep, len(keep))
        np.testing.assert_allclose(held / len(keep), probabilities, rtol=1e-6, atol=1e-15)
