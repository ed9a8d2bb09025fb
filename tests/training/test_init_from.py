"""A run that starts from another model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, Chain, metrics_of, run_cli, with_defaults, write

import nce_lm


def test_init_from_starts_with_the_runs_weights_and_words(sample_run):
    parent = sample_run("--tokenizer=bpe", "--arch=gru", "--objective=binary", "--ngrams=0")
    frozen = "--set", "train.learning_rate=1e-9", "--set", "train.row_learning_rate=1e-9"
    options = "--init-from", parent, "--valid", parent / "valid.txt", "--epochs", 1, *frozen
    report = run_cli("train", write("Other words ☃\n"), *options, "--out", "run", "--json").json()
    before = json.loads((parent / "report.json").read_text())
    assert report["valid"] == pytest.approx(before["valid"], rel=1e-4, abs=1e-4)
    assert report["config"]["objective"]["name"] == "binary"
    for name in ("vocabulary.tsv", "tokenizer.json"):
        assert Path("run", name).read_bytes() == (parent / name).read_bytes()
    assert nce_lm.load("run").info()["corpus_tokens"] == report["corpus_tokens"] < 20


@pytest.mark.parametrize("noise", ["unigram", "batch"])
def test_init_from_learns_the_new_text(noise, trained):
    other = Chain(log_linear=True)
    corpus, valid = write(other.text(4000, 0)), write(other.text(400, 1), "valid.txt")
    before = nce_lm.load(trained).evaluate(valid).perplexity
    settings = {"train.epochs": 3, "noise.name": noise}
    after = nce_lm.train(corpus, valid=valid, init_from=trained, settings=settings).evaluate()
    assert after.perplexity < 1.05 * other.perplexity(valid.read_text()) < 0.8 * before


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        (["--dim", 64], 2, "model.dim was 32 and is now 64"),
        (["--tokenizer", "char"], 2, "text.tokenizer was whitespace"),
        (["--out", "parent", "--overwrite"], 2, "a failure would lose"),
        (["--init-from", "nowhere"], 1, "Give --init-from a folder"),
    ],
)
def test_init_from_refuses_what_it_cannot_do(options, status, reason, trained):
    shutil.copytree(trained, "parent")
    options = with_defaults(options, ["--init-from", "parent"])
    run_cli("train", SAMPLE, *options).refused(status, reason)


@pytest.mark.parametrize("run", sorted((ROOT / "tests" / "stored").glob("v[0-9]*")))
def test_any_released_run_can_be_trained_further(run):
    run_cli("train", SAMPLE, "--init-from", run, "--epochs", 0.2).succeeded()


def test_a_fixed_gamma_wins_over_the_parents(sample_run):
    options = "--init-from", sample_run("--objective=binary"), "--set", "objective.gamma=2"
    run_cli("train", SAMPLE, *options, "--epochs", 0.2, "--out", "run").succeeded()
    assert {row["gamma"] for row in metrics_of("run")} == {2}


def test_an_adapted_model_has_a_good_ln_z_and_says_what_it_forgot(monkeypatch):
    """The new text is all of words that were rare in the old, which its shortlist passes over."""
    for name in (
        "backends.calibration.SHORTLIST_SIZE",
        "fitting.log_z_head.QUICK_WORDS",
        "fitting.quick_validation.QUICK_WORDS",
    ):
        monkeypatch.setattr(f"nce_lm.lm.{name}", 100)
    random = np.random.default_rng(0)

    def sentence(word_numbers):
        return [f"w{number}" for number in word_numbers]

    old = [sentence(random.zipf(1.2, 10) % 1000) for _ in range(6000)]
    new = [sentence(random.integers(900, 920, 10)) for _ in range(2000)]
    parent = nce_lm.train(sentences=old, out="old", settings={"model.dim": 16, "train.epochs": 1})
    corpus = write("\n".join(map(" ".join, new)))
    printed = run_cli("train", corpus, "--init-from", "old", "--epochs", 4, "--out", "new").out
    model = nce_lm.load("new")
    model.export("new.ncelm")
    for facts in (model.info(), nce_lm.load("new.ncelm").info()):
        assert abs(facts["calibration"]["learnt_error_mean"]) < 0.02, facts["run"]
        assert abs(facts["calibration"]["shortlist_error_mean"]) < 0.02
    before = parent.evaluate("old/valid.txt").perplexity
    after = model.evaluate("old/valid.txt").perplexity
    assert f"{before:,.2f} before, {after:,.2f} after" in printed
