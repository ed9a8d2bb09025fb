"""The core's quick ways with the next word, held against whole distributions and fresh steppers."""

import math
from dataclasses import replace

import numpy as np
import pytest
from model_helpers import core_backend, torch_backend
from random_models import LEARNT, random_case


def states_along(backend, lines):
    """Return the state before each token of the lines."""
    step = backend.step_function(LEARNT)
    states = [backend.start_state]
    for token_id in np.concatenate(lines)[:-1].tolist():
        states.append(step(states[-1], token_id)[1])
    return states


@pytest.mark.parametrize("seed", range(16))
def test_the_probability_of_a_set_is_the_sum_over_its_words(seed):
    model, lines = random_case(seed)
    is_member = np.random.default_rng(seed).random(len(model.vocabulary)) < 0.5
    is_member[0] = True
    results = []
    for backend in (core_backend(model), torch_backend(model)):
        states = states_along(backend, lines[:6])[:40]
        results.append(backend.next_set_function(is_member)(states))
    np.testing.assert_allclose(*results, atol=2e-4)


@pytest.mark.parametrize("seed", range(16))
def test_evenly_spaced_draws_fall_on_each_word_in_proportion(seed):
    num_draws = 20_000
    model, lines = random_case(seed)
    backend = core_backend(model)
    state = states_along(backend, lines[:6])[-2]
    hidden, latest_words = backend._read_states([state])
    uniforms = (np.arange(num_draws) + 0.5) / num_draws
    words = backend.sample_next_words(
        hidden.repeat(num_draws, axis=0), latest_words.repeat(num_draws, axis=0), uniforms
    )
    expected = num_draws * np.exp(backend.next_log_probs([state])[0])
    # A word has a stretch in each component, and each stretch can gain or lose one draw.
    num_components = 2 * model.order - 1
    counts = np.bincount(words, minlength=len(expected))
    np.testing.assert_allclose(counts, expected, atol=num_components + 0.1)


def test_a_model_that_is_no_number_draws_no_word():
    model, _ = random_case(0)
    weights = model.weights | {
        "network.projection.bias": model.weights["network.projection.bias"] * math.nan
    }
    backend = core_backend(replace(model, weights=weights))
    hidden, latest_words = backend._read_states([backend.start_state] * 3)
    assert (
        backend.sample_next_words(hidden, latest_words, np.array([0, 0.5, 0.99])).tolist()
        == [-1] * 3
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_step_does_not_depend_on_the_steps_before_it(seed):
    model, lines = random_case(seed)
    backend = core_backend(model)
    states = states_along(backend, lines)  # They outnumber the histories that a stepper keeps.
    rng = np.random.default_rng(seed)
    picked = rng.integers(len(states), size=1500).repeat(2).tolist()
    words = rng.integers(len(model.vocabulary), size=len(picked)).tolist()
    step = backend.step_function(LEARNT)
    results = [step(states[index], word) for index, word in zip(picked, words, strict=True)]
    for turn in range(0, len(picked), 23):
        fresh_step = backend.step_function(LEARNT)
        assert fresh_step(states[picked[turn]], words[turn]) == results[turn]
