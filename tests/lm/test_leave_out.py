"""Scoring a model's training text, whose lines look too good unless their counts are left out."""

import numpy as np
import pytest
from helpers import SAMPLE, run_cli, write

import nce_lm


@pytest.mark.parametrize("command", ["eval", "score"])
def test_judging_a_models_own_corpus_gets_a_warning(command, sample_run, trained, chain_files):
    def count_warnings(run, text):
        return run_cli(command, "-m", run, text).succeeded().err.count("--leave-out")

    corpus_copy = write(SAMPLE.read_text())
    assert count_warnings(sample_run(), corpus_copy) == 1
    for run in (sample_run(), sample_run("--tokenizer=char")):
        assert count_warnings(run, run / "valid.txt") == 0
    # This text is new, but has hardly a new n-gram.
    assert count_warnings(trained, chain_files / "small.txt") == 0
    assert count_warnings(sample_run("--ngrams", 0), corpus_copy) == 0


def test_leaving_out_finds_junk_in_the_models_own_corpus():
    prose = SAMPLE.read_text().splitlines()
    junk = [" ".join(np.random.default_rng(0).permutation(line.split())) for line in prose[:80:10]]
    lines = prose + junk
    corpus = write("\n".join(lines))
    valid = write("the lamp\n", "valid.txt")
    options = "--valid", valid, "--dim", 8, "--epochs", 1, "--out", "run"
    run_cli("train", corpus, *options).succeeded()

    # Left out, a line's perplexity rises, and that of a junk line is above most of the others'.
    inputs = "-m", "run", corpus, "--no-oov-penalty", "--no-memory"
    plain_outcome = run_cli("score", *inputs, "--format=perplexity").succeeded()
    left_out_outcome = run_cli("score", *inputs, "--format=perplexity", "--leave-out").succeeded()
    assert "--leave-out" in plain_outcome.err
    assert "--leave-out" not in left_out_outcome.err
    plain = np.array(plain_outcome.out.split(), float)
    left_out = np.array(left_out_outcome.out.split(), float)
    assert np.median(left_out / plain) > 1.5
    prose_perplexities, junk_perplexities = np.split(left_out, [-len(junk)])
    assert (junk_perplexities[:, None] > prose_perplexities).mean() > 0.85

    # Python gives the same figures. A line that was never counted has nothing to leave out.
    model = nce_lm.load("run")
    scores = model.score(junk, leave_out=True, oov_penalty=False, memory=False)
    assert [score.perplexity for score in scores] == pytest.approx(junk_perplexities, rel=1e-4)
    assert model.score("lamp the of", leave_out=True) == model.score("lamp the of")

    # `filter` goes by the same figures too.
    limit = np.median(left_out)
    kept = run_cli("filter", *inputs, "--leave-out", "--max", limit).out.splitlines()
    judged_lines = zip(lines, left_out, strict=True)
    assert kept == [line for line, perplexity in judged_lines if perplexity <= limit]
