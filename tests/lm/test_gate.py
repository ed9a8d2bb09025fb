"""The model that takes the counts as features."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, PLAIN_CPU, ROOT, SAMPLE, TINY, Chain, run_cli, write
from safetensors.numpy import load_file

import nce_lm
from nce_lm.lm.backends.network import GateOutput
from nce_lm.lm.fitting.gate import GateFitter
from nce_lm.lm.loading import load_counts
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.lm.nn.gate import Gate, gate_features
from nce_lm.storage.run_folder import RunFolder


def listed(run):
    parts = load_counts(RunFolder(Path(run))).iterate()
    return {
        (*row,): count
        for x in parts
        for row, count in zip(x.words.T.tolist(), x.counts, strict=True)
    }


@pytest.mark.parametrize("prompt", ["", "w1", "w2 w1 w3", "w1 oops w4 w4 w4 w6"])
def test_the_whole_models_probabilities_sum_to_one(prompt, trained):
    words = [*(f"w{index}" for index in range(1, 7)), "<unk>", ""]
    text = write("".join(f"{prompt} {word}\n" for word in words))
    rows = run_cli("score", "-m", trained, text, "--format", "surprisal").out.splitlines()[1:]
    place = str(len(prompt.split()) + 1)
    bits = [float(row.split("\t")[3]) for row in rows if row.split("\t")[1] == place]
    assert sum(2**-x for x in bits) == pytest.approx(1, abs=1e-3)


def test_a_constant_normaliser_leaves_the_held_out_perplexity_as_it_is(sample_run):
    run = sample_run("--epochs", 20)
    model, text = nce_lm.load(run), (run / "valid.txt").read_text()
    exact, quick = (model.score(text, log_z=name).perplexity for name in ("exact", "mean"))
    assert quick == pytest.approx(exact, rel=1e-4)
    measured = model.info()["calibration"]
    assert abs(measured["log_z_constant"] - measured["log_z_mean"]) > 0.01


def test_the_correction_finds_the_shares_that_made_the_text():
    random, gate = np.random.default_rng(0), Gate(4, 2)
    weights = {f"gate.{name}": x.numpy() for name, x in gate.state_dict().items()}
    # Each token could come from only one part: the softmax, the counts, or the kinds.
    times = random.choice([0, 10**6, 1], (1, 20_000), p=[0.1, 0.6, 0.3])
    found = Matches(times, *(np.full_like(times, x) for x in (2 * 10**6, 10**6, 0, 1, 0, 0)))
    hidden, log_probs = random.normal(size=(20_000, 4)).astype("f"), np.full(20_000, -30.0)
    features = gate_features(found, CPU.device)
    with torch.no_grad():
        uncorrected = gate.eval()(torch.tensor(hidden), features)
    output = GateOutput(
        logits=uncorrected.logits.where(uncorrected.is_unmasked, -math.inf).numpy(),
        count_log_probs=uncorrected.features.count_log_probs.numpy(),
        num_known_contexts=uncorrected.num_known_contexts.int().numpy(),
    )
    corrections, mixed = GateFitter(output, log_probs).fit()
    gate.load_state_dict({x[5:]: torch.tensor(y) for x, y in (weights | corrections).items()})
    with torch.no_grad():
        mixture = gate.eval().mix(
            *map(torch.tensor, (hidden, features.numpy(), log_probs.astype("f")))
        )
    assert mixture.gate_weights.log_weights[0].exp().tolist() == pytest.approx(
        [0.1, 0.6, 0.3], abs=0.01
    )
    np.testing.assert_allclose(mixed, mixture.log_probs, atol=1e-4)


def test_counts_reach_a_chains_entropy_long_before_the_network_can(chain, chain_files):
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    test = write(chain.text(600, 9))
    options = "--test", test, "--dim", 4, "--epochs", 0.5, "--json"
    counted, bare = (
        run_cli("train", *files, *options, *more).json()["test"]["perplexity"]
        for more in ([], ["--ngrams", 0])
    )
    entropy = chain.perplexity(test.read_text())
    assert 0.995 * entropy < counted < 1.03 * entropy < 0.9 * bare


def test_a_corpus_that_repeats_itself_does_not_fool_the_gate():
    lines = SAMPLE.read_text().splitlines(keepends=True)
    corpus, valid = write("".join(lines[:60]) * 5), write("".join(lines[60:]), "valid.txt")
    options = "--valid", valid, "--dim", 16, "--epochs", 1, "--json", *PLAIN_CPU
    options += "--set", "train.repeats=keep"
    counted, bare = (
        run_cli("train", corpus, *options, *more).json()["valid"]["perplexity"]
        for more in ([], ["--ngrams", 0])
    )
    assert counted < 1.05 * bare


def test_a_model_trained_further_keeps_its_parents_counts(trained):
    other = write(Chain(log_linear=True).text(500, 0))
    run_cli("train", other, "--init-from", trained, "--epochs", 0.1, "--out", "run").succeeded()
    old, new = listed(trained), listed("run")
    assert old.keys() < new.keys() and all(new[key] >= count for key, count in old.items())
    run_cli("train", other, "--init-from", trained, "--ngrams", 0).refused(2, "model.ngrams")


def test_a_format_4_parent_passes_its_counts_on():
    parent = ROOT / "tests/stored/v4-counts"
    run_cli("train", SAMPLE, "--init-from", parent, "--epochs", 0.1, "--out", "run").succeeded()
    assert listed(parent).keys() < listed("run").keys()


def test_without_counts_none_are_stored(trained):
    shutil.copytree(trained, "run")
    run_cli("train", SAMPLE, *TINY, "--ngrams", 0, "--out", "run", "--overwrite").succeeded()
    assert not Path("run/ngrams.safetensors").exists()
    assert math.isfinite(nce_lm.load("run").score("the lamp").log_prob)


@pytest.mark.parametrize("order", [1, 9, -1])
def test_an_impossible_order_is_refused(order):
    run_cli("train", SAMPLE, "--ngrams", order).refused(2, "2 to 8")


@pytest.mark.parametrize("command", [["eval"], ["score"]])
def test_judging_a_models_own_corpus_gets_a_warning(command, sample_run, trained, chain_files):
    copy = write(SAMPLE.read_text())
    for run, text, warns in (
        (sample_run(), copy, True),
        (sample_run(), sample_run() / "valid.txt", False),
        (sample_run("--tokenizer=char"), sample_run("--tokenizer=char") / "valid.txt", False),
        (trained, chain_files / "small.txt", False),  # new text, with hardly a new n-gram
        (sample_run("--ngrams", 0), copy, False),
    ):
        outcome = run_cli(*command, "-m", run, text).succeeded()
        assert outcome.err.count("--leave-out") == warns


def test_held_out_text_that_a_parent_counted_does_not_correct_the_gate():
    run_cli("train", SAMPLE, "--valid", write("new words\n"), *TINY, "--out", "old").succeeded()
    outcome = run_cli("train", SAMPLE, "--init-from", "old", "--out", "new").succeeded()
    assert "much of the held-out text is in the model's n-gram counts" in outcome.err
    old, new = (load_file(f"{run}/best.safetensors") for run in ("old", "new"))
    np.testing.assert_array_equal(old["gate.corrections"], new["gate.corrections"])


def test_counts_that_outgrow_the_memory_are_pruned_aloud(trained, chain_files, monkeypatch):
    monkeypatch.setattr("nce_lm.lm.training.trainer.allowed_memory", lambda: 15_000)
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    outcome = run_cli("train", *files, "--dim", 8, "--epochs", 1, "--out", "run", "--json")
    assert "The lowest counts that are kept: 2-grams" in outcome.err
    assert (
        Path("run/ngrams.safetensors").stat().st_size
        < (trained / "ngrams.safetensors").stat().st_size
    )
    assert listed("run").items() < listed(trained).items()
    whole = nce_lm.load(trained).info()["valid"]["perplexity"]
    assert outcome.json()["valid"]["perplexity"] < 1.05 * whole


def test_a_part_of_a_corpus_is_counted_aloud():
    outcome = run_cli("train", SAMPLE, *TINY, "--set", "train.counted_tokens=300").succeeded()
    assert "% of the corpus, in stretches" in outcome.err


def test_leaving_out_finds_junk_in_the_models_own_corpus():
    lines = SAMPLE.read_text().splitlines()
    junk = [" ".join(np.random.default_rng(0).permutation(x.split())) for x in lines[:80:10]]
    corpus, valid = write("\n".join(lines + junk)), write("the lamp\n", "valid.txt")
    run_cli(
        "train", corpus, "--valid", valid, "--dim", 8, "--epochs", 1, "--out", "run"
    ).succeeded()

    def scores(*more):
        outcome = run_cli(
            "score", "-m", "run", corpus, "--format=perplexity", "--no-oov-penalty", *more
        )
        assert ("--leave-out" in outcome.succeeded().err) != bool(more)
        return np.array(outcome.out.split(), float)

    plain, left = scores(), scores("--leave-out")
    assert np.median(left / plain) > 1.5
    assert (left[-8:, None] > left[:-8]).mean() > 0.85
    model = nce_lm.load("run")
    assert [
        x.perplexity for x in model.score(junk, leave_out=True, oov_penalty=False)
    ] == pytest.approx(left[-8:], 1e-4)
    assert model.score("lamp the of", leave_out=True) == model.score("lamp the of")
    kept = run_cli(
        "filter",
        "-m",
        "run",
        corpus,
        "--leave-out",
        "--no-oov-penalty",
        "--max",
        np.median(left),
    )
    assert kept.out.splitlines() == [
        x for x, y in zip(lines + junk, left, strict=True) if y <= np.median(left)
    ]
