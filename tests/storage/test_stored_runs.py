"""Run folders from every released format still open, and give the figures that they gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, TINY, run_cli

import nce_lm
from nce_lm.vectors.loading import open_vectors

STORED = ROOT / "tests" / "stored"


def each(*patterns):
    paths = sorted(path for pattern in patterns for path in STORED.glob(pattern))
    return pytest.mark.parametrize("run", paths, ids=lambda path: path.name)


@each("v[0-9]*")
def test_a_stored_run_gives_its_reported_figures(run):
    report = json.loads((run / "report.json").read_text())
    evaluation, facts = (run_cli(x, "-m", run, "--json").json() for x in ("eval", "info"))
    assert evaluation == pytest.approx(facts["valid"], rel=1e-4)
    known = report["valid"]["perplexity_known"]
    assert evaluation["perplexity_known"] == pytest.approx(known, rel=1e-4)
    measured = facts["calibration"]
    assert measured["log_z_sd"] == pytest.approx(report["valid"]["log_z_sd"], rel=1e-3)
    assert "the default" in run_cli("info", "-m", run).succeeded().out


@each("v[0-9]*")
def test_a_stored_run_scores_and_generates(run):
    model = nce_lm.load(run)
    score = model.score((run / "valid.txt").read_text(), log_z="exact")
    assert score.perplexity == pytest.approx(model.evaluate(context="line").perplexity)
    assert len(model.generate(count=2, max_tokens=5)) == 2


@each("v[4-9]*", "mixture-*", "exported-*.ncelm")
def test_a_stored_model_gives_the_scores_that_it_gave(run):
    """Up to format 5, an unknown word paid a flat price."""
    model, expected = (
        nce_lm.load(run),
        run / "expected.txt" if run.is_dir() else run.with_suffix(".txt"),
    )
    vocabulary, is_flat = model._backend.model.vocabulary, model.info()["format_version"] < 6
    price = is_flat * np.log10(max(vocabulary.num_folded_words, len(vocabulary)))
    scores = model.score((STORED / "corpus.txt").read_text().splitlines(), oov_penalty=not is_flat)
    ours = [score.log10_prob - price * score.oov for score in scores]
    np.testing.assert_allclose(ours, np.loadtxt(expected), rtol=1e-4)


@each("v[0-9]*")
def test_a_stored_configuration_still_trains(run):
    stored = json.loads((run / "report.json").read_text())["config"]
    report = run_cli("train", SAMPLE, "--config", run / "config.yaml", *TINY, "--json").json()
    assert stored["noise"].items() <= report["config"]["noise"].items()
    assert report["config"]["model"]["ngrams"] == stored["model"].get("ngrams", 0)


@each("vectors-*")
def test_stored_vectors_are_the_ones_that_were_exported(run):
    """The last of the words was never seen, so its vector rests on the n-grams' hashes."""
    run_cli("vectors", "export", "-m", run, "--words", run / "words.txt", "--out", "v").succeeded()
    ours, expected = open_vectors(Path("v")), open_vectors(run / "expected.txt")
    assert ours.words == expected.words
    np.testing.assert_allclose(ours.matrix, expected.matrix, atol=1e-6)


@each("unfinished-*")
def test_a_stored_checkpoint_resumes(run):
    shutil.copytree(run, "run")
    command = ["vectors"] * ("vectors" in run.name) + ["train", STORED / "corpus.txt"]
    outcome = run_cli(*command, "--out", "run", "--resume", "--device", "cpu", "--json")
    assert outcome.json()["steps"] > 5
    assert "Resuming at step 5" in outcome.err
