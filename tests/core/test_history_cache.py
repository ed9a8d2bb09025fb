"""The core's history cache, held against a plain reference."""

import numpy as np
import pytest
from model_helpers import core_backend, torch_backend, zipf
from plain_cache import END_ID, history_of, plain_evidence, plain_votes
from random_models import EXACT, random_case, score_lines

from nce_lm import core

SIZE = 40
UNK_ID = 1
UNIGRAM = zipf(SIZE) ** 3 / (zipf(SIZE) ** 3).sum()  # Its frequencies span the range of rarities.
LINES = np.zeros(0, np.int64)  # With no starts of documents, each line is a history.


def make_cache(fills_cache=True):
    return core.HistoryCache(np.log(UNIGRAM).astype(np.float32), END_ID, UNK_ID, fills_cache)


def repetitive_text(seed):
    """Return short lines, and a line that is longer than the cache, with a phrase that recurs."""
    rng = np.random.default_rng(seed)
    phrase = rng.integers(1, SIZE, 25)
    long_line = [rng.integers(1, SIZE, 300), phrase, rng.integers(1, 4, 300), phrase, phrase[:5]]
    pieces = [rng.integers(0, 8, 80), *long_line, [END_ID], rng.integers(0, 5, 40)]
    return np.concatenate(pieces).astype(np.int32)


def evidence_at(ids, document_starts, positions):
    return make_cache().compute_evidence(ids, document_starts, positions).reshape(5, -1).T


@pytest.mark.parametrize("context", ["line", "stream"])
@pytest.mark.parametrize("seed", range(2))
def test_the_evidence_follows_the_definition(seed, context):
    ids = repetitive_text(seed)
    document_starts = np.array([0, 37, 38, 700]) if context == "stream" else LINES
    expected = []
    for position, word in enumerate(ids):
        start = max((start for start in document_starts if start <= position), default=0)
        history = history_of(ids[start:], position - start, context)
        expected.append(plain_evidence(UNIGRAM, history, word))
    actual = evidence_at(ids, document_starts, np.arange(len(ids)))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert context == "stream" or actual[:, 2].max() == 16  # The longest match reaches its limit.

    scattered = np.random.default_rng(seed).integers(len(ids), size=200)
    assert (evidence_at(ids, document_starts, scattered) == actual[scattered]).all()


def test_an_unknown_word_counts_as_unk():
    ids = repetitive_text(0)
    with_unknown_words = np.where(ids == UNK_ID, -5, ids)
    positions = np.arange(len(ids))
    expected = evidence_at(ids, LINES, positions)
    assert (evidence_at(with_unknown_words, LINES, positions) == expected).all()


def test_a_distribution_has_the_votes_of_both_components():
    ids = repetitive_text(0)[:730]
    word_votes, phrase_votes, _ = plain_votes(UNIGRAM, history_of(ids, len(ids), "line"))
    expected = [
        0.3 * word_votes[word] / word_votes.total()
        + 0.7 * phrase_votes[word] / phrase_votes.total()
        for word in range(SIZE)
    ]
    np.testing.assert_allclose(
        make_cache().compute_distribution(ids, 0.3, 0.7), expected, rtol=1e-4
    )
    assert not make_cache(fills_cache=False).compute_distribution(ids, 0.3, 0.7).any()


@pytest.mark.parametrize(("ids", "position"), [([2, SIZE], 1), ([2, 3], 2), ([2, 3], -1)])
def test_a_word_or_a_position_that_is_out_of_range_is_refused(ids, position):
    with pytest.raises(ValueError):
        evidence_at(np.array(ids, np.int32), LINES, np.array([position]))


def cases_with_cache(count):
    cases = map(random_case, range(100))
    return [next(case for case in cases if case[0].config.model.has_cache) for _ in range(count)]


@pytest.mark.parametrize("fills_cache", [True, False])
def test_steps_add_up_to_a_line_that_is_longer_than_the_cache(fills_cache):
    for model, lines in cases_with_cache(4):
        words = np.concatenate([line[:-1] for line in lines * 4])[: core.HISTORY_CACHE_SIZE + 90]
        line = np.append(words, np.int32(END_ID))
        assert len(line) > core.HISTORY_CACHE_SIZE + 90
        backend = core_backend(model) if fills_cache else core_backend(model).without_history_cache
        step = backend.step_function(EXACT)
        states = [backend.start_state]
        log_probs = []
        for word in line.tolist():
            log_prob, state, _ = step(states[-1], word)
            log_probs.append(log_prob)
            states.append(state)
        expected = score_lines(backend, [line] * 4, EXACT).log_probs[: len(line)]
        assert log_probs == expected.tolist()

        # States of different lengths are predicted from together.
        positions = [index for index in range(0, len(line), 59) if line[index] >= 0]
        distributions = backend.next_log_probs([states[index] for index in positions])
        np.testing.assert_allclose(np.exp(distributions).sum(1), 1, atol=1e-4)
        of_targets = distributions[np.arange(len(positions)), line[positions]]
        np.testing.assert_allclose(of_targets, expected[positions], atol=1e-4, rtol=1e-4)


def test_the_core_and_torch_leave_the_cache_empty_alike():
    for model, lines in cases_with_cache(4):
        filled = score_lines(core_backend(model), lines, EXACT).log_probs
        in_core = score_lines(core_backend(model).without_history_cache, lines, EXACT).log_probs
        in_torch = score_lines(torch_backend(model).without_history_cache, lines, EXACT).log_probs
        np.testing.assert_allclose(in_core, in_torch, atol=2e-4, rtol=2e-5)
        assert abs(in_core - filled).max() > 0.01
