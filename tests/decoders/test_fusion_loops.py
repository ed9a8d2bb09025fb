"""The penalties on a decoder that repeats itself, on made-up token ids."""

import random

import pytest

from nce_lm.decoders.fusion.loops import Transcript, loop_penalties


def assert_never_penalised(tokens, characters_per_token):
    transcript = Transcript()
    for token in tokens:
        transcript = transcript.extended(token, characters_per_token)
        assert transcript.text_penalty() == 0


def test_a_sentence_may_be_said_twice():
    sentence = list(range(30))
    assert_never_penalised(sentence * 2, characters_per_token=5)


def test_letters_of_several_tokens_may_recur():
    tokens = []
    for last_byte in random.Random(0).choices(range(2, 22), k=140):
        tokens += [0, 1, last_byte]  # The letters of one script share their first bytes.
    assert_never_penalised(tokens, characters_per_token=1 / 3)


@pytest.mark.parametrize("period", [1, 2, 3, 7, 40])
def test_a_loop_of_any_period_costs_more_and_more(period):
    loop = list(range(period)) * 20
    other_token = 99
    # A phrase may be said twice, and a short one may go on for four more tokens.
    num_free = max(2 * period, period + 4)
    for length in range(num_free):
        assert loop_penalties([other_token, *loop[:length]]) == {}
    for excess in range(6):
        length = num_free + excess
        assert loop_penalties([other_token, *loop[:length]]) == {loop[length]: 2**excess}


def test_a_phrase_that_recurs_among_other_words_is_no_loop():
    phrase = list(range(12))
    tokens = []
    for other_token in range(20, 26):
        tokens += [other_token, *phrase]
    for length in range(len(tokens)):
        assert loop_penalties(tokens[:length]) == {}
