"""`vectors nearest`: its sums, and its unknown words."""

import pytest
from helpers import write
from vector_helpers import SUBWORDS, nearest, run_vectors, topics_of


def test_a_sum_may_be_spelt_in_several_ways(vector_run):
    expected = nearest(vector_run(), "rivera", "-", "riverb", "+", "stonea")
    assert topics_of(expected) == {"stone"}
    for spelling in ("rivera - riverb + stonea", "rivera-riverb+stonea", "rivera -riverb +stonea"):
        assert nearest(vector_run(), spelling) == expected


def test_subtracted_words_are_told_from_short_options():
    model = write("king 1 1\nman 1 0\nnun 0 1\nqueen -1 1\n", "v")
    assert nearest(model, "king", "-man", "-nun") == nearest(model, "king - man - nun")
    assert "queen" in run_vectors("nearest", "king", "-mv", "-n3").out


@pytest.mark.parametrize(
    "spelling", ["-man+woman", "-man +woman", "- man + woman", "−man+woman", "+woman -man"]
)
def test_a_sum_may_start_with_a_sign(spelling):
    model = write("man 1 0\nwoman 0 1\nqueen -1 1\nking 1 1\n- 1 -1\n", "v")
    expected = nearest(model, "woman - man")
    assert next(iter(expected)) == "queen"
    assert nearest(model, spelling) == expected
    assert nearest(model, *spelling.split()) == expected


def test_a_minus_at_the_start_negates_a_word_unless_it_is_part_of_a_known_one():
    model = write("man 1 0\nwoman -1 0\n-ish 0 1\nish 1 1\n- 0 2\n", "v")
    assert nearest(model, "-man", "-n1") == {"woman": 1}
    assert nearest(model, "-ish", "-n1") == {"-": 1}
    assert nearest(model, "-", "-n1") == {"-ish": 1}
    assert list(nearest(model, "- + man", "-n1")) == ["ish"]


def test_a_sum_cannot_end_in_a_sign(vector_run):
    run_vectors("nearest", "rivera", "+", "-m", vector_run()).refused(2, "needs a word after")


def test_subwords_give_a_word_that_was_never_seen_a_vector(vector_run):
    run = vector_run(*SUBWORDS)
    assert topics_of(nearest(run, "riverside")) == {"river"}
    run_vectors("nearest", "東京", "-m", run).refused(1, "None of its character n-grams")


def test_an_unknown_word_gets_close_spellings_and_the_others_their_answers(vector_run):
    outcome = run_vectors("nearest", "RIVERA", "stonea", "clouda1", "-n", 3, "-m", vector_run())
    assert outcome.status == 1
    assert outcome.out.count("\tstone") == 3
    assert "Did you mean 'rivera'" in outcome.err
    assert "Did you mean 'clouda'" in outcome.err


def test_a_frequent_word_is_suggested_before_a_rare_one_that_is_a_little_closer():
    words = ["king", *(f"w{number}" for number in range(999)), "kim"]
    model = write("".join(f"{word} 1 0\n" for word in words), "v")
    run_vectors("nearest", "kimg", "-m", model).refused(1, "Did you mean 'king' or 'kim'?")


def test_words_are_not_taken_for_sums_or_markup():
    model = write("c++ 1 0\n[red]\x1b[2J 1 1\n- 0 0\n", "v")
    assert run_vectors("nearest", "c++", "-m", model).out == "0.707\t[red]\x1b[2J\n0.000\t-\n"
