import numpy as np
import pytest
import torch
from helpers import CONTEXT_FREE, CPU, zipf

from nce_lm.config.schema import NoiseConfig
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.nce.distributions import alias_table
from nce_lm.nce.noise import BIGRAM_FRACTION, NOISES, Statistics

SIZE = 200
RANKS = np.arange(SIZE)
ORDER = np.random.default_rng(0).permutation(SIZE)  # a library's user numbers words in any order


def make(name, corpus, **settings):
    return NOISES[name](corpus, NoiseConfig(name, **settings), CPU.device)


def assert_drawn_from(q, draws):
    """A chi-squared test, within four standard deviations."""
    words, counts = draws.words.flatten(), draws.counts
    observed = np.bincount(words, counts, len(q))
    np.testing.assert_allclose(draws.log_q.flatten().exp(), q[words], rtol=1e-5)
    statistic = ((observed - observed.sum() * q) ** 2 / (observed.sum() * q)).sum()
    assert abs(statistic - (len(q) - 1)) < 4 * (2 * (len(q) - 1)) ** 0.5


@pytest.mark.parametrize(("shared", "samples"), [(True, 1_000_000), (False, 5000)])
@pytest.mark.parametrize(
    ("name", "power", "expected"),
    [
        ("unigram", 1, zipf(SIZE)),
        ("unigram", 0.75, zipf(SIZE) ** 0.75 / (zipf(SIZE) ** 0.75).sum()),
        ("uniform", 1, np.full(SIZE, 1 / SIZE)),
        ("log-uniform", 1, np.log((RANKS + 2) / (RANKS + 1)) / np.log(SIZE + 1)),
    ],
)
def test_draws_follow_the_q_that_the_loss_uses(name, power, expected, shared, samples):
    noise = make(name, Statistics(zipf(SIZE)[ORDER]), samples=samples, power=power, shared=shared)
    draws = noise(torch.arange(SIZE), None, CPU.generator(0))
    assert (draws.counts.sum() if shared else draws.words.numel()) == 1_000_000
    np.testing.assert_allclose(draws.target_log_q.exp(), expected[ORDER], rtol=1e-5)
    assert_drawn_from(expected[ORDER], draws)


@pytest.mark.parametrize("name", CONTEXT_FREE)
def test_every_noise_draws_from_the_positive_q_that_it_states(name):
    noise = make(name, Statistics(zipf(SIZE)[ORDER]), samples=1_000_000, shared=True)
    assert (noise.probabilities.sum(), noise.probabilities.min() > 0) == (pytest.approx(1), True)
    assert_drawn_from(noise.probabilities, noise(torch.arange(SIZE), None, CPU.generator(0)))


@pytest.mark.parametrize("length", [1, 2, 30_000])
@pytest.mark.parametrize("previous", [0, 7, SIZE - 2, SIZE - 1])
def test_bigram_draws_follow_the_q_that_the_loss_uses(previous, length):
    steps = np.random.default_rng(0).choice(SIZE, length, p=zipf(SIZE))
    ids = (steps.cumsum() % (SIZE - 1)).astype(np.int32)  # the last word is never seen
    followers = np.bincount(ids[1:][ids[:-1] == previous], minlength=SIZE)
    expected = BIGRAM_FRACTION * np.maximum(followers - 1, 0) / max(followers.sum(), 1)
    expected += (1 - expected.sum()) * zipf(SIZE)
    pairs = count_ngrams(ids, 2, SIZE - 1, SIZE).pairs()
    noise = make("bigram", Statistics(zipf(SIZE), pairs), samples=2000)
    draws = noise(torch.arange(SIZE), torch.full((SIZE,), previous), CPU.generator(0))
    np.testing.assert_allclose(draws.target_log_q.exp(), expected, rtol=1e-5)
    assert_drawn_from(expected, draws)


@pytest.mark.parametrize("merges", [False, True])
def test_batch_noise_is_the_other_sequences_targets(merges):
    targets = torch.from_numpy(np.random.default_rng(0).choice(SIZE, (2000, 20), p=zipf(SIZE)))
    noise = make("batch", Statistics(zipf(SIZE)))
    noise.merges = merges
    draws = noise(targets, None, None)
    for own in (0, 19):
        others = np.bincount(np.delete(targets.numpy(), own, 1).flatten(), minlength=SIZE)
        assert (np.bincount(draws.words, draws.counts[own], SIZE) == others).all()
        assert_drawn_from(zipf(SIZE), draws._replace(counts=draws.counts[own]))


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
