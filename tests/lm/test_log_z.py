"""The ways to get the log normaliser ln Z, and which of them is the default."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, SAMPLE, STORED, run_cli
from model_helpers import random_model, torch_backend, zipf

import nce_lm
from nce_lm.config.schema import ModelConfig
from nce_lm.lm.loading import load_language_model
from nce_lm.lm.nn.normalisers import ExactNormaliser, ShortlistNormaliser
from nce_lm.nce.shortlist import inclusion_probabilities, shortlist_weights
from nce_lm.storage.run_folder import RunFolder

SIZE = 40
MODEL = random_model(ModelConfig(dim=8, layers=2, dropout=0.5), zipf(SIZE)).eval()


def test_exact_probabilities_of_a_trained_model_sum_to_one(trained):
    model = torch_backend(load_language_model(RunFolder(trained))).module
    words = torch.arange(len(model.log_unigram))
    inputs = torch.randint(len(words), (30, 1))
    hidden, _ = model.run_network(inputs, torch.zeros(30, 1, dtype=torch.bool))
    for vector in hidden:
        vectors = vector.expand(len(words), -1)
        total = ExactNormaliser(model, CPU)(vectors, words).log_probs.exp().sum()
        assert total.item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("length", [10, SIZE])
def test_the_shortlist_follows_its_formula(length):
    # A word is included with probability min(1, scale · unigram), and these sum to the length.
    unigram = zipf(SIZE)
    inclusion = inclusion_probabilities(unigram, length)
    assert inclusion.sum() == pytest.approx(length)
    scale = inclusion[-1] / unigram[-1]
    np.testing.assert_allclose(inclusion, np.minimum(1, scale * unigram))
    shortlist = ShortlistNormaliser(MODEL, shortlist_weights(unigram, length), CPU)
    assert len(shortlist.words) == length

    # In Z, the target counts once, and any other listed word counts 1 / its inclusion probability.
    hidden = torch.randn(SIZE, 8)
    targets = torch.arange(SIZE)
    scores = hidden @ MODEL.words.weight.T + MODEL.log_unigram - MODEL.gamma
    weights = torch.zeros(SIZE, SIZE)  # [targets, words]
    weights[:, shortlist.words] = torch.tensor(1 / inclusion).float()[shortlist.words]
    weights.fill_diagonal_(1)
    expected = (weights * scores.exp()).sum(1).log()
    torch.testing.assert_close(shortlist(hidden, targets).log_z, expected)


def test_a_constant_normaliser_leaves_the_held_out_perplexity_as_it_is(sample_run):
    run = sample_run("--epochs", 20)
    model = nce_lm.load(run)
    text = (run / "valid.txt").read_text()
    exact = model.score(text, log_z="exact").perplexity
    assert model.score(text, log_z="mean").perplexity == pytest.approx(exact, rel=1e-4)
    calibration = model.info()["calibration"]
    assert abs(calibration["log_z_constant"] - calibration["log_z_mean"]) > 0.01


def score_sample(run, *options):
    return run_cli("score", "-m", run, SAMPLE, *options).succeeded().out


def test_learnt_is_the_default_where_there_is_a_head_but_not_for_surprisal(sample_run):
    run = sample_run()
    learnt = score_sample(run, "--log-z=learnt")
    assert score_sample(run) == learnt
    assert learnt != score_sample(run, "--log-z=exact")
    surprisals = score_sample(run, "--format=surprisal")
    assert surprisals == score_sample(run, "--format=surprisal", "--log-z=exact")
    assert "a line's perplexity is off by" in run_cli("info", "-m", run).out


def test_a_model_without_a_head_is_scored_exactly_until_export_fits_one():
    old = STORED / "v4-counts"
    assert score_sample(old) == score_sample(old, "--log-z=exact")
    run_cli("score", "-m", old, SAMPLE, "--log-z=learnt").refused(2, "`nce-lm export` fits one")
    nce_lm.load(old).export("old.ncelm")
    assert score_sample("old.ncelm") == score_sample("old.ncelm", "--log-z=learnt")


def test_a_run_that_has_lost_its_head_is_refused(sample_run):
    run = shutil.copytree(sample_run(), Path("run"))
    (run / "log-z.safetensors").unlink()
    run_cli("score", "-m", run, SAMPLE).refused(1, "log-z.safetensors is missing")


def test_a_learnt_ln_z_that_is_far_off_is_not_the_default(trained, monkeypatch):
    assert nce_lm.load(trained).info()["default_log_z"] == "learnt"
    monkeypatch.setattr("nce_lm.lm.backends.log_z._MAX_BIAS", -1)
    model = nce_lm.load(trained)
    assert model.score("w1 w2").log_prob == model.score("w1 w2", log_z="exact").log_prob
    assert model.info()["default_log_z"] == "exact"
