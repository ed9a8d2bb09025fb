"""Whole runs of a language model: what they learn, and what they leave in their folder."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PLAIN_CPU, SAMPLE, TINY, Chain, metrics_of, read_config, run_cli, write
from model_helpers import PAIRS
from safetensors.torch import load_file

from nce_lm.config.contradictions import refuse_contradictions
from nce_lm.config.kinds import LANGUAGE_MODEL
from nce_lm.lm.training.step import TorchStep

# This is for the tests that n-gram counts would pass by themselves, whatever the network learnt.
NO_COUNTS = "--ngrams", 0


@pytest.mark.parametrize("objective", ["binary", "ranking", "softmax"])
def test_perplexity_approaches_the_entropy_of_a_markov_chain(objective, chain, chain_files):
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    options = "--objective", objective, "--dim", 48, "--epochs", 4, "--out", "run", "--json"
    valid = run_cli("train", *files, *options, *NO_COUNTS).json()["valid"]
    best_possible = chain.perplexity((chain_files / "valid.txt").read_text())
    assert 0.995 * best_possible < valid["perplexity"] < 1.04 * best_possible
    last = metrics_of("run")[-1]
    assert last["gamma"] == load_file("run/last.safetensors")["gamma"]
    assert (last["gamma"] != 0) == (objective == "binary")
    assert last["log_z_mean"] == pytest.approx(valid["log_z_mean"], abs=0.01)
    if objective == "binary":
        assert abs(valid["log_z_mean"]) < 0.05


@pytest.mark.parametrize("noise", ["uniform", "unigram"])
def test_negative_sampling_learns_the_chain_only_from_uniform_noise(noise, chain, chain_files):
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    options = "--objective", "negative", "--noise", noise, "-k", 25, "--set", "noise.shared=false"
    report = run_cli("train", *files, *options, "--dim", 48, "--epochs", 4, *NO_COUNTS, "--json")
    best_possible = chain.perplexity((chain_files / "valid.txt").read_text())
    is_close = report.json()["valid"]["perplexity"] < 1.04 * best_possible
    assert is_close == (noise == "uniform")


@pytest.mark.parametrize(
    "choices",
    [
        *(pair for pair in PAIRS if "objective.name=negative" not in pair),
        *((f"model.arch={arch}",) for arch in ("gru", "transformer", "log-bilinear")),
        ("model.tied=no",),
        ("objective.name=binary", "objective.noise_ratio=1"),
    ],
    ids=" ".join,
)
def test_every_choice_closes_half_the_gap_from_the_unigram_to_the_entropy(
    choices, chain, chain_files
):
    corpus, valid = chain_files / "train.txt", chain_files / "valid.txt"
    if "model.arch=log-bilinear" in choices:
        chain = Chain(log_linear=True)
        corpus, valid = write(chain.text(6000, 0)), write(chain.text(600, 1), "valid.txt")
    options = "--valid", valid, "--dim", 24, "--epochs", 1, "--out", "run", "--json"
    assignments = (f"--set={choice}" for choice in (*choices, "train.sequences=16"))
    report = run_cli("train", corpus, *options, *NO_COUNTS, *assignments).json()
    words = valid.read_text().replace("\n", " w0 ").split()  # The chain's state 0 ends a line.
    counts = np.bincount([int(word.removeprefix("w")) for word in words])
    unigram_entropy = -np.average(np.log(counts / counts.sum()), weights=counts)
    entropy = math.log(chain.perplexity(valid.read_text()))
    cross_entropy = math.log(report["valid"]["perplexity"])
    assert entropy - 0.005 < cross_entropy < (unigram_entropy + entropy) / 2
    assert run_cli("eval", "-m", "run", "--json").json() == pytest.approx(report["valid"])
    refuse_contradictions(read_config(Path("run/config.yaml")))


def test_a_sorted_corpus_trains_as_well_as_a_shuffled_one(chain, chain_files, monkeypatch):
    monkeypatch.setattr("nce_lm.training.batches.BLOCK_TOKENS", 128)
    monkeypatch.setattr("nce_lm.training.batches.ROUND_BLOCKS", 64)
    shuffled = chain_files / "train.txt"
    ordered = write("".join(sorted(shuffled.read_text().splitlines(keepends=True))))
    options = "--valid", chain_files / "valid.txt", "--dim", 32, "--epochs", 1, "--json"

    def perplexity_after(corpus):
        return run_cli("train", corpus, *options, *NO_COUNTS).json()["valid"]["perplexity"]

    assert perplexity_after(ordered) == pytest.approx(perplexity_after(shuffled), rel=0.03)


def test_a_stream_model_uses_the_line_before():
    """Each line is one of 8 words, or one of 2 given the line before, and then a certain end."""
    rng = random.Random(0)
    topics = [0]
    for _ in range(8000):
        topics.append((topics[-1] + rng.choice([1, 2])) % 8)
    path = write("".join(f"w{topic}\n" for topic in topics))
    options = "--dim", 32, "--epochs", 6, "--json"
    line = run_cli("train", path, *options).json()["valid"]["perplexity"]
    stream = run_cli("train", path, *options, "--context", "stream").json()["valid"]["perplexity"]
    assert line == pytest.approx(8**0.5, rel=0.05)
    assert stream == pytest.approx(2**0.5, rel=0.1)
    assert run_cli("eval", "--json").json()["perplexity"] == pytest.approx(stream)
    assert run_cli("eval", "--json", "--context", "line").json()["perplexity"] > 0.95 * line


def test_a_copied_text_keeps_its_files_apart():
    for index, line in enumerate(SAMPLE.read_text().splitlines()[:20]):
        write(line, f"valid/{index}")
    options = "--context", "stream", "--valid", "valid", "--epochs", 3, "--json"
    report = run_cli("train", SAMPLE, *options).json()
    for text in ([], ["valid"]):
        assert run_cli("eval", *text, "--json").json() == pytest.approx(report["valid"], rel=1e-5)
    # Each file is one line, so a stream that keeps them apart scores as lines do.
    as_stream = run_cli("eval", "--no-memory", "--json").json()
    as_lines = run_cli("eval", "--context=line", "--no-memory", "--json").json()
    assert as_stream == pytest.approx(as_lines, rel=1e-5)


def test_a_model_worse_than_the_unigram_gets_a_warning():
    rates = "--set", "train.learning_rate=0.5", "--set", "train.row_learning_rate=0.5"
    ruined = run_cli("train", SAMPLE, "--epochs", 3, *rates, *NO_COUNTS).succeeded()
    assert "frequencies alone" in ruined.err
    assert "frequencies alone" not in run_cli("train", SAMPLE, "--epochs", 3).succeeded().err


@pytest.mark.parametrize("context", ["line", "stream"])
def test_one_very_long_line_is_trained_on_and_scored_whole(context):
    path = write("a b c d " * 10_000)
    options = "--context", context, "--dim", 16, "--epochs", 1, "--json"
    report = run_cli("train", path, *options).json()
    assert report["tokens_trained"] >= report["corpus_tokens"] > 37_000
    evaluation = run_cli("eval", path, "--json").json()
    assert (evaluation["tokens"], evaluation["lines"]) == (40_001, 1)
    assert evaluation["perplexity"] < 1.1


def test_the_seed_and_the_stored_configuration_fix_the_weights(chain_files):
    def weights(name, *options):
        run_cli("train", chain_files / "small.txt", "--out", name, *options).succeeded()
        tensors = load_file(f"{name}/last.safetensors").values()
        return torch.cat([tensor.flatten() for tensor in tensors])

    options = "--dim", 16, "--epochs", 3, "--set", "model.dropout=0.2", "--device", "cpu"
    first = weights("first", *options)
    assert torch.equal(first, weights("again", *options))
    assert torch.equal(first, weights("copy", "--config", "first/config.yaml"))
    assert not torch.equal(first, weights("other", *options, "--seed", 1))


def test_the_run_folder_holds_what_it_promises(trained):
    report = json.loads((trained / "report.json").read_text())
    promised = "valid test vocabulary_size parameters tokens_trained tokens_per_second seconds"
    assert {*promised.split(), "device", "precision", "config"} <= set(report)
    assert report["vocabulary_size"] == len((trained / "vocabulary.tsv").read_text().splitlines())
    word_vectors = 8 * 32
    network = 10 * 32**2 + 5 * 32
    gamma = 1
    gate = (15 + 32 + 1) * 32 + 33 * 11
    assert report["parameters"] == word_vectors + network + gamma + gate
    assert json.loads((trained / "run.json").read_text())["format_version"] == 7
    assert not list(trained.glob(".*"))


def test_the_metrics_lead_up_to_the_report(trained):
    report = json.loads((trained / "report.json").read_text())
    rows = metrics_of(trained)
    assert all({"step", "tokens", "seconds", "loss"} <= set(row) for row in rows)
    assert rows[-1]["tokens"] == report["tokens_trained"]
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert rows[-1]["valid_perplexity"] == pytest.approx(report["valid"]["perplexity"], rel=1e-3)


def test_the_best_checkpoint_is_the_one_that_is_reported_and_used():
    unregularised = [
        f"--set={key}=0"
        for key in LANGUAGE_MODEL.keys
        if key.endswith(("decay", "dropout", "activation_penalty"))
    ]
    options = "--epochs", 40, "--dim", 64, "--out", "run", "--json", *unregularised, *PLAIN_CPU
    report = run_cli("train", SAMPLE, *options).json()
    curve = [row["valid_perplexity"] for row in metrics_of("run") if "valid_perplexity" in row]
    assert report["best_step"] < report["steps"]
    assert report["valid"]["perplexity"] == pytest.approx(min(curve), rel=1e-4)
    assert run_cli("eval", "-m", "run", "--json").json() == pytest.approx(report["valid"])


def test_a_non_finite_loss_stops_the_run_and_is_never_saved(chain_files, monkeypatch):
    real_step = TorchStep.__call__

    def diverging(step, batch, factor):
        if Path("run/last.safetensors").exists():
            step.model.words.weight[0] = math.nan
        return real_step(step, batch, factor)

    monkeypatch.setattr(TorchStep, "__call__", diverging)
    outcome = run_cli("train", chain_files / "train.txt", *TINY, "--out", "run")
    outcome.refused(1, "diverged", "train.learning_rate", "earlier checkpoints")
    for name in ("best", "last"):
        for tensor in load_file(f"run/{name}.safetensors").values():
            assert tensor.isfinite().all()
    assert not Path("run/report.json").exists()


def test_an_absurd_rate_ends_in_advice(chain_files):
    rates = "--set", "train.learning_rate=1e9", "--set", "train.row_learning_rate=1e9"
    run_cli("train", chain_files / "train.txt", *TINY, *rates).refused(1, "diverged", "Nothing")
    assert {path.stem for path in Path("runs").rglob("*.safetensors")} == {"ngrams", "lone-ngrams"}
