"""Run folders from every released format still open, and give the figures that they gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLE, STORED, TINY, run_cli

import nce_lm
from nce_lm.lm.loading import load_language_model
from nce_lm.storage.exported import ExportedFile
from nce_lm.vectors.loading import open_vectors


def for_each_stored(*patterns):
    """Parametrise a test's `run` over the stored models whose names match a pattern."""
    paths = sorted(path for pattern in patterns for path in STORED.glob(pattern))
    return pytest.mark.parametrize("run", paths, ids=lambda path: path.name)


@for_each_stored("v[0-9]*")
def test_a_stored_run_gives_its_reported_figures(run):
    report = json.loads((run / "report.json").read_text())
    reported = report["valid"]
    evaluation = run_cli("eval", "-m", run, "--json").json()
    info = run_cli("info", "-m", run, "--json").json()
    assert evaluation == pytest.approx(info["valid"], rel=1e-4)
    assert evaluation["perplexity_known"] == pytest.approx(reported["perplexity_known"], rel=1e-4)
    assert info["calibration"]["log_z_sd"] == pytest.approx(reported["log_z_sd"], rel=1e-3)
    assert "the default" in run_cli("info", "-m", run).succeeded().out


@for_each_stored("v[0-9]*")
def test_a_stored_run_scores_and_generates(run):
    model = nce_lm.load(run)
    score = model.score((run / "valid.txt").read_text(), log_z="exact")
    assert score.perplexity == pytest.approx(model.evaluate(context="line").perplexity)
    assert len(model.generate(count=2, max_tokens=5)) == 2


@for_each_stored("v[4-9]*", "mixture-*", "exported-*.ncelm")
def test_a_stored_model_gives_the_scores_that_it_gave(run):
    model = nce_lm.load(run)
    lines = (STORED / "corpus.txt").read_text().splitlines()
    if model.info()["format_version"] >= 6:
        log10_probs = [score.log10_prob for score in model.score(lines, oov_penalty=True)]
    else:  # When these scores were recorded, an unknown word paid a flat price.
        vocabulary = model._backend.model.vocabulary
        price = np.log10(max(vocabulary.num_folded_words, len(vocabulary)))
        scores = model.score(lines, oov_penalty=False)
        log10_probs = [score.log10_prob - price * score.oov for score in scores]
    expected_path = run / "expected.txt" if run.is_dir() else run.with_suffix(".txt")
    np.testing.assert_allclose(log10_probs, np.loadtxt(expected_path), rtol=1e-4)


@for_each_stored("v[0-9]*")
def test_a_stored_configuration_still_trains(run):
    stored = json.loads((run / "report.json").read_text())["config"]
    report = run_cli("train", SAMPLE, "--config", run / "config.yaml", *TINY, "--json").json()
    assert stored["noise"].items() <= report["config"]["noise"].items()
    assert report["config"]["model"]["ngrams"] == stored["model"].get("ngrams", 0)


@for_each_stored("vectors-*")
def test_stored_vectors_are_the_ones_that_were_exported(run):
    """The last of the words was never seen, so its vector rests on the n-grams' hashes."""
    run_cli("vectors", "export", "-m", run, "--words", run / "words.txt", "--out", "v").succeeded()
    exported = open_vectors(Path("v"))
    expected = open_vectors(run / "expected.txt")
    assert exported.words == expected.words
    np.testing.assert_allclose(exported.matrix, expected.matrix, atol=1e-6)


def test_stored_word_vectors_embed_texts_as_they_did():
    run = STORED / "vectors-v7"
    lines = (STORED / "corpus.txt").read_text().splitlines()
    embeddings = nce_lm.load_vectors(run).embed(lines[:3])
    np.testing.assert_allclose(embeddings, np.loadtxt(run / "embedded.txt"), atol=1e-5)


def test_a_stored_classifier_on_embeddings_says_what_it_said():
    path = STORED / "classifier-v7-embeddings.ncelm"
    expected = json.loads(path.with_suffix(".json").read_text())
    probabilities = nce_lm.load_classifier(path).probabilities(expected, "river")
    assert probabilities == pytest.approx(list(expected.values()), rel=1e-3)


def test_a_stored_index_of_ngrams_still_opens():
    """An index that cannot be read is passed over in silence, so the scores would not tell."""
    model = load_language_model(ExportedFile(STORED / "exported-v7.ncelm"))
    assert model.counts.index.for_scoring(num_tokens=1) is not None


@for_each_stored("unfinished-*")
def test_a_stored_checkpoint_resumes(run):
    shutil.copytree(run, "run")
    command = ["vectors", "train"] if "vectors" in run.name else ["train"]
    options = "--out", "run", "--resume", "--device", "cpu", "--json"
    outcome = run_cli(*command, STORED / "corpus.txt", *options)
    assert outcome.json()["steps"] > 5
    assert "Resuming at step 5" in outcome.err
