"""A model adapts to the line that it is reading, and that does not fool `filter`."""

import pickle

import numpy as np
import pytest
from helpers import PLAIN_CPU, run_cli, write

import nce_lm

NUM_NAMES = 400


def lines_about_one_name(count, seed):
    """Return lines that each mention one name four times. Nothing else says which it will be."""
    rng = np.random.default_rng(seed)
    lines = []
    for name in rng.integers(NUM_NAMES, size=count):
        words = [f"w{word}" for word in rng.integers(30, size=24)]
        words[::6] = [f"name{name}"] * 4
        lines.append(" ".join(words))
    return lines


NEW_LINES = lines_about_one_name(100, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    corpus = write("\n".join(lines_about_one_name(3000, seed=0)), folder / "train.txt")
    options = "--dim", 16, "--epochs", 2, "--tokenizer", "whitespace", *PLAIN_CPU
    run_cli("train", corpus, *options, "--out", folder / "run").succeeded()
    return folder / "run"


def test_a_name_that_comes_back_is_cheap(run):
    model = nce_lm.load(run)
    savings = [
        model.score(line).log_prob - model.score(line, memory=False).log_prob for line in NEW_LINES
    ]
    most_that_can_be_saved = 3 * np.log(NUM_NAMES)
    assert np.mean(savings) > 0.7 * most_that_can_be_saved


def test_eval_leaves_the_cache_out_as_score_does(run):
    text = write("\n".join(NEW_LINES))
    scores = nce_lm.load(run).score(NEW_LINES, memory=False, log_z="exact")
    expected = np.exp(-sum(score.log_prob for score in scores) / (25 * len(NEW_LINES)))
    evaluation = run_cli("eval", "-m", run, text, "--no-memory", "--json").json()
    assert evaluation["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_filter_gives_no_credit_for_repeated_words(run):
    model = nce_lm.load(run)
    expected = [score.perplexity for score in model.score(NEW_LINES, memory=False)]
    assert model.judge(NEW_LINES) == pytest.approx(expected, rel=1e-5)

    text = write("\n".join(NEW_LINES))
    junk = "score", "-m", run, text, "--format", "junk"
    assert run_cli(*junk).succeeded().out == run_cli(*junk, "--no-memory").succeeded().out
    kept = run_cli("filter", "-m", run, text, "--max", np.median(expected)).succeeded().out
    assert len(kept.splitlines()) == len(NEW_LINES) // 2


def test_an_export_and_a_mixture_keep_the_cache_and_can_leave_it_out(run):
    run_cli("export", "-m", run, "--out", "model.ncelm", "--keep-rare").succeeded()
    run_cli("interpolate", run, "model.ncelm", "--weights", "0.5,0.5", "--out", "mixed").succeeded()
    for memory in (True, False):
        expected = nce_lm.load(run).score(NEW_LINES[0], memory=memory).log_prob
        for path in ("model.ncelm", "mixed"):
            score = nce_lm.load(path).score(NEW_LINES[0], memory=memory)
            assert score.log_prob == pytest.approx(expected, rel=0.02)


def test_fusions_model_has_no_cache_even_after_pickling(run):
    model = nce_lm.load(run)
    copy = pickle.loads(pickle.dumps(model._without_history_cache))
    assert copy.score(NEW_LINES[0]) == model.score(NEW_LINES[0], memory=False)


def test_a_model_that_inherits_a_cache_can_be_trained_to_have_no_memory(run):
    corpus = write("\n".join(NEW_LINES))
    run_cli("train", corpus, "--init-from", run, "--no-memory", "--out", "child").succeeded()
    child = nce_lm.load("child")
    assert child.score(NEW_LINES[0]) == child.score(NEW_LINES[0], memory=False)


def test_generated_lines_keep_to_their_name(run):
    lines = nce_lm.load(run).generate(count=30, seed=0)
    names_by_line = [[word for word in line.split() if word.startswith("name")] for line in lines]
    num_mentions = sum(map(len, names_by_line))
    num_distinct = sum(len(set(names)) for names in names_by_line)
    assert num_distinct < num_mentions / 2
