"""Each noise draws words from the same q that it reports to the loss."""

import numpy as np
import pytest
import torch
from helpers import CPU
from model_helpers import CONTEXT_FREE, zipf

from nce_lm.config.schema import NoiseConfig
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.nce.alias import alias_table
from nce_lm.nce.bigrams import BIGRAM_FRACTION
from nce_lm.nce.noise import NOISES, CorpusStatistics

SIZE = 200
FREQUENCY_RANKS = np.arange(SIZE)
# A user of the library may number the words in any order.
SHUFFLE = np.random.default_rng(0).permutation(SIZE)


def make_noise(name, corpus, **settings):
    return NOISES[name](corpus, NoiseConfig(name, **settings), CPU.device)


def assert_drawn_from(q, draws):
    """Check the draws' ln q, and that their chi-squared statistic is within four deviations."""
    words = draws.words.flatten()
    np.testing.assert_allclose(draws.log_q.flatten().exp(), q[words], rtol=1e-5)
    observed = np.bincount(words, draws.counts, len(q))
    expected = observed.sum() * q
    statistic = ((observed - expected) ** 2 / expected).sum()
    degrees_of_freedom = len(q) - 1
    assert abs(statistic - degrees_of_freedom) < 4 * (2 * degrees_of_freedom) ** 0.5


@pytest.mark.parametrize(("shared", "samples"), [(True, 1_000_000), (False, 5000)])
@pytest.mark.parametrize(
    ("name", "power", "expected"),
    [
        ("unigram", 1, zipf(SIZE)),
        ("unigram", 0.75, zipf(SIZE) ** 0.75 / (zipf(SIZE) ** 0.75).sum()),
        ("uniform", 1, np.full(SIZE, 1 / SIZE)),
        (
            "log-uniform",
            1,
            np.log((FREQUENCY_RANKS + 2) / (FREQUENCY_RANKS + 1)) / np.log(SIZE + 1),
        ),
    ],
)
def test_draws_follow_the_q_that_the_loss_uses(name, power, expected, shared, samples):
    noise = make_noise(
        name, CorpusStatistics(zipf(SIZE)[SHUFFLE]), samples=samples, power=power, shared=shared
    )
    draws = noise(torch.arange(SIZE), None, CPU.generator(0))
    num_draws = draws.counts.sum() if shared else draws.words.numel()
    assert num_draws == 1_000_000
    np.testing.assert_allclose(draws.target_log_q.exp(), expected[SHUFFLE], rtol=1e-5)
    assert_drawn_from(expected[SHUFFLE], draws)


@pytest.mark.parametrize("name", CONTEXT_FREE)
def test_every_noise_draws_from_the_positive_q_that_it_states(name):
    noise = make_noise(name, CorpusStatistics(zipf(SIZE)[SHUFFLE]), samples=1_000_000, shared=True)
    assert noise.probabilities.sum() == pytest.approx(1)
    assert noise.probabilities.min() > 0
    assert_drawn_from(noise.probabilities, noise(torch.arange(SIZE), None, CPU.generator(0)))


@pytest.mark.parametrize("length", [1, 2, 30_000])
@pytest.mark.parametrize("previous", [0, 7, SIZE - 2, SIZE - 1])
def test_bigram_draws_follow_the_q_that_the_loss_uses(previous, length):
    steps = np.random.default_rng(0).choice(SIZE, length, p=zipf(SIZE))
    ids = (steps.cumsum() % (SIZE - 1)).astype(np.int32)  # the last word is never seen
    successor_counts = np.bincount(ids[1:][ids[:-1] == previous], minlength=SIZE)
    expected = (
        BIGRAM_FRACTION * np.maximum(successor_counts - 1, 0) / max(successor_counts.sum(), 1)
    )
    expected += (1 - expected.sum()) * zipf(SIZE)
    pairs = count_ngrams(ids, 2, SIZE - 1, SIZE).bigram_counts()
    noise = make_noise("bigram", CorpusStatistics(zipf(SIZE), pairs), samples=2000)
    draws = noise(torch.arange(SIZE), torch.full((SIZE,), previous), CPU.generator(0))
    np.testing.assert_allclose(draws.target_log_q.exp(), expected, rtol=1e-5)
    assert_drawn_from(expected, draws)


@pytest.mark.parametrize("merges", [False, True])
def test_batch_noise_is_the_other_sequences_targets(merges):
    targets = torch.from_numpy(np.random.default_rng(0).choice(SIZE, (2000, 20), p=zipf(SIZE)))
    noise = make_noise("batch", CorpusStatistics(zipf(SIZE)))
    noise.merges_repeats = merges
    draws = noise(targets, None, None)
    for sequence in (0, 19):
        others = np.bincount(np.delete(targets.numpy(), sequence, 1).flatten(), minlength=SIZE)
        assert (np.bincount(draws.words, draws.counts[sequence], SIZE) == others).all()
        assert_drawn_from(zipf(SIZE), draws._replace(counts=draws.counts[sequence]))


def awkward_distributions():
    random = np.random.default_rng(0)
    yield from (np.full(size, 1 / size) for size in (1, 3, 7, 49))
    yield zipf(2_000_000)
    for _ in range(200):  # small integers make ties between the deficits and the surpluses
        counts = random.integers(1, random.integers(2, 9), random.integers(2, 17))
        yield counts / counts.sum()
        yield random.dirichlet(np.full(50, 0.5))


def test_the_alias_table_holds_exactly_the_distribution():
    for probabilities in awkward_distributions():
        keep_probs, aliases = alias_table(probabilities)
        assert -1e-6 < keep_probs.min() <= keep_probs.max() < 1 + 1e-6
        size = len(probabilities)
        cells_by_word = keep_probs + np.bincount(aliases, 1 - keep_probs, size)
        np.testing.assert_allclose(cells_by_word / size, probabilities, rtol=1e-6, atol=1e-15)
