"""The network's probabilities of listed words, against numpy."""

import numpy as np
import pytest

from nce_lm import core


def random_arguments(num_histories, dim):
    """Return the kernel's arguments for three contexts, of which the second has no words."""
    random = np.random.default_rng(0)
    return {
        "hidden": random.standard_normal((3, num_histories, dim), np.float32),
        "log_zs": random.standard_normal((3, num_histories), np.float32),
        "starts": np.array([0, 20, 20, 31]),
        "words": random.integers(50, size=31, dtype=np.int32),
        "vectors": random.standard_normal((50, dim), np.float32) / np.float32(dim**0.5),
        "offsets": random.standard_normal(50, np.float32) - 2,
    }


@pytest.mark.parametrize("num_histories", [1, 5, 16, 19])
@pytest.mark.parametrize("dim", [3, 16, 40])
def test_it_is_the_mean_over_the_histories(num_histories, dim):
    arguments = random_arguments(num_histories, dim)
    hidden, log_zs, starts, words, vectors, offsets = arguments.values()
    contexts = np.arange(3).repeat(np.diff(starts))
    scores = np.einsum("whd,wd->wh", hidden[contexts], vectors[words]) + offsets[words, None]
    expected = np.exp(scores - log_zs[contexts]).clip(max=1).mean(1)
    np.testing.assert_allclose(core.mean_word_probs(*arguments.values()), expected, rtol=1e-4)


def test_a_probability_is_never_zero_and_a_nan_is_passed_on():
    arguments = random_arguments(2, 16)
    arguments["log_zs"][0] = 1000
    arguments["hidden"][2, 0, 0] = np.nan
    probs = core.mean_word_probs(*arguments.values())
    assert (probs[:20] > 0).all()
    assert np.isnan(probs[20:]).all()


@pytest.mark.parametrize(
    "change",
    [
        {"words": np.full(31, 50, np.int32)},
        {"starts": np.array([0, 20, 20, 32])},
        {"starts": np.array([0, 20, 10, 31])},
        {"starts": np.array([0])},
        {"offsets": np.zeros(51, np.float32)},
    ],
)
def test_arrays_that_do_not_fit_are_refused(change):
    with pytest.raises(ValueError, match=r"do not fit|out of range"):
        core.mean_word_probs(*(random_arguments(2, 16) | change).values())
