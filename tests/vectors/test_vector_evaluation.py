"""`vectors eval`, checked against gensim."""

import json

import numpy as np
import pytest
from helpers import write
from vector_helpers import grid_vectors, run_vectors

from nce_lm.vectors import evaluation

QUESTIONS_PER_SECTION = 300


def write_grid_sets():
    """Write the files "analogies" and "pairs" for `grid_vectors`. Row or column 12 is unknown."""
    random = np.random.default_rng(1)
    questions = []
    for section in ("one", "two"):
        questions.append(f": {section}")
        for _ in range(QUESTIONS_PER_SECTION):
            row1, row2 = random.choice(13, 2, replace=False)
            col1, col2 = random.choice(13, 2, replace=False)
            questions.append(f"wé{row1}_{col1} WÉ{row1}_{col2} wé{row2}_{col1} Wé{row2}_{col2}")
    write("\n".join(questions), "analogies")

    pairs = []
    for row1, row2, col1, col2 in random.integers(9, 13, size=(200, 4)):
        if (row1, col1) != (row2, col2):
            score = 2 * int(row1 == row2) + int(col1 == col2)
            pairs.append(f"wé{row1}_{col1}\tWé{row2}_{col2}\t{score}")
    write("\n".join(pairs), "pairs")


def test_eval_gives_gensims_results(monkeypatch):
    monkeypatch.setattr(evaluation, "ANALOGY_WORDS", 170)
    monkeypatch.setattr(evaluation, "_BLOCK_QUESTIONS", 64)
    write_grid_sets()
    gensim_vectors = grid_vectors()
    gensim_vectors.save_word2vec_format("v", binary=True)

    outcome = run_vectors("eval", "analogies", "pairs", "-m", "v", "--json").succeeded()
    analogies, similarities = map(json.loads, outcome.out.splitlines())

    accuracy, sections = gensim_vectors.evaluate_word_analogies("analogies", restrict_vocab=170)
    assert 0.2 < accuracy < 0.95
    assert analogies["accuracy"] == accuracy
    # gensim's list ends with a total.
    for theirs, ours in zip(sections[:-1], analogies["sections"].values(), strict=True):
        num_covered = len(theirs["correct"]) + len(theirs["incorrect"])
        assert ours["accuracy"] == len(theirs["correct"]) / num_covered
        assert ours["coverage"] == num_covered / QUESTIONS_PER_SECTION
    assert f"accuracy {accuracy:6.1%}" in run_vectors("eval", "analogies", "-m", "v").out

    _, spearman, percent_missing = gensim_vectors.evaluate_word_pairs("pairs")
    assert similarities["spearman"] == pytest.approx(spearman[0], abs=1e-4)
    assert similarities["coverage"] == pytest.approx(1 - percent_missing / 100)


@pytest.mark.parametrize(("stored", "asked"), [("it\u2019s", "it's"), ("cafe\u0301", "café")])
def test_analogies_find_words_with_curly_apostrophes_or_combining_accents(stored, asked):
    model = write(f"a 1 0\nb 1 1\nc -1 0\n{stored} -1 1\nd 0 -1\n", "v")
    results = run_vectors("eval", write(f"a b c {asked}\n"), "-m", model, "--json").json()
    assert results["coverage"] == 1
    assert results["accuracy"] == 1


@pytest.mark.parametrize("separator", ["\t", ",", " ", ", ", ";"])
@pytest.mark.parametrize(
    "header", ["", "# a comment\n", "Word 1,Word 2,Human (mean)\n", "a b c d\n"]
)
def test_similarities_may_be_written_in_any_of_the_usual_ways(header, separator):
    model = write("a 1 0\nb 1 1\nc 0 1\nd -1 0\n", "v")
    text = header + "a b 9\nA c 5\n\na d 5\na zebra 1\n".replace(" ", separator)
    results = run_vectors("eval", write(text), "-m", model, "--json").json()
    assert results["spearman"] == pytest.approx(0.75**0.5)
    assert results["coverage"] == 0.75


@pytest.mark.parametrize(("text", "measure"), [("x y 1\n", "spearman"), ("w x y z\n", "accuracy")])
def test_a_set_that_is_not_covered_has_no_result(text, measure):
    outcome = run_vectors("eval", write(text), "-m", write("a 1 0\n", "v"), "--json")
    assert outcome.json()[measure] is None
    assert outcome.json()["coverage"] == 0
    assert "cover only 0%" in outcome.err


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("# no\n", "empty"),
        ("a b 1\na b\n", "line 2"),
        ("a b 1.5 checked\n", "no other columns"),
        (": s\na b c d\na b c\n", "line 3"),
    ],
)
def test_a_bad_set_gets_a_message(text, reason, vector_run):
    run_vectors("eval", write(text), "-m", vector_run()).refused(1, reason)
