"""Whole runs: what they learn, and what they leave."""

import json
import math
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    PAIRS,
    PLAIN_CPU,
    SAMPLE,
    TINY,
    Chain,
    metrics_of,
    read_config,
    run_cli,
    settings,
    write,
)
from safetensors.torch import load_file

from nce_lm.config.kinds import LANGUAGE_MODEL, refuse_contradictions
from nce_lm.config.loading import dump_settings
from nce_lm.config.schema import KEYS, updated, value_of
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.training.plan import make_plan
from nce_lm.lm.training.step import Step
from nce_lm.training.loop import Budget

BARE = "--ngrams", 0  # where the counts alone would pass the test


@pytest.mark.parametrize("objective", ["binary", "ranking", "softmax"])
def test_perplexity_approaches_the_entropy_of_a_markov_chain(objective, chain, chain_files):
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    options = "--objective", objective, "--dim", 48, "--epochs", 4, "--out", "run", "--json"
    valid = run_cli("train", *files, *options, *BARE).json()["valid"]
    entropy = chain.perplexity((chain_files / "valid.txt").read_text())
    assert 0.995 * entropy < valid["perplexity"] < 1.04 * entropy
    last = metrics_of("run")[-1]
    assert last["gamma"] == load_file("run/last.safetensors")["gamma"]
    assert (last["gamma"] != 0) == (objective == "binary")
    assert last["log_z_mean"] == pytest.approx(valid["log_z_mean"], abs=0.01)
    if objective == "binary":
        assert abs(valid["log_z_mean"]) < 0.05


@pytest.mark.parametrize(
    "choices",
    [
        *PAIRS,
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
    report = run_cli("train", corpus, *options, *BARE, *assignments).json()
    counts = np.bincount([int(w[1:]) for w in valid.read_text().replace("\n", " w0 ").split()])
    unigram = -np.average(np.log(counts / counts.sum()), weights=counts)
    entropy = math.log(chain.perplexity(valid.read_text()))
    assert entropy - 0.005 < math.log(report["valid"]["perplexity"]) < (unigram + entropy) / 2
    assert run_cli("eval", "-m", "run", "--json").json() == pytest.approx(report["valid"])
    refuse_contradictions(read_config(Path("run/config.yaml")))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--noise bigram --set noise.shared=true", "previous word"),
        ("--noise bigram --set noise.power=0.75", "noise.power"),
        ("--noise batch -k 10", "-k cannot apply"),
        ("--noise batch --set noise.power=0.75", "noise.power"),
        ("--noise batch --set noise.shared=false", "own targets"),
        ("--noise batch --set train.sequences=1", "other sequences"),
        ("--objective softmax --noise bigram", "draws no noise"),
        ("--objective binary --set objective.log_z_penalty=0.1", "by itself"),
        ("--set objective.noise_ratio=2", "--objective binary"),
        ("--set objective.gamma=0", "cancels out"),
        ("--arch gru --set model.span=3", "no such limit"),
        ("--arch log-bilinear --set model.layers=2", "one linear map"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(options, reason):
    run_cli("train", SAMPLE, *options.split()).refused(2, reason)


@pytest.mark.parametrize("options", [[], ["--noise", "uniform"], ["-k", 5]])
def test_softmax_says_that_it_ignores_the_noise(options):
    outcome = run_cli("train", SAMPLE, *TINY, "--objective", "softmax", *options).succeeded()
    assert ("no effect" in outcome.err) == bool(options)


def test_a_sorted_corpus_trains_as_well_as_a_shuffled_one(chain, chain_files, monkeypatch):
    monkeypatch.setattr("nce_lm.training.batches.BLOCK_TOKENS", 128)
    monkeypatch.setattr("nce_lm.training.batches.ROUND_BLOCKS", 64)
    shuffled = chain_files / "train.txt"
    ordered = write("".join(sorted(shuffled.read_text().splitlines(keepends=True))))
    options = "--valid", chain_files / "valid.txt", "--dim", 32, "--epochs", 1, "--json"
    first, second = (run_cli("train", path, *options, *BARE).json() for path in (shuffled, ordered))
    assert second["valid"]["perplexity"] == pytest.approx(first["valid"]["perplexity"], rel=0.03)


def test_a_stream_model_uses_the_line_before():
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
    apart, lines = (
        run_cli("eval", *x, "--json").json() for x in (["--no-memory"], ["--context=line"])
    )
    assert apart == pytest.approx(lines, rel=1e-5)


def test_a_model_worse_than_the_unigram_gets_a_warning():
    rates = "--set", "train.learning_rate=0.5", "--set", "train.row_learning_rate=0.5"
    assert (
        "frequencies alone"
        in run_cli("train", SAMPLE, "--epochs", 3, *rates, *BARE).succeeded().err
    )
    assert "frequencies alone" not in run_cli("train", SAMPLE, "--epochs", 3).succeeded().err


@pytest.mark.parametrize("context", ["line", "stream"])
def test_one_very_long_line_is_trained_on_and_scored_whole(context):
    path = write("a b c d " * 10_000)
    report = run_cli(
        "train", path, "--context", context, "--dim", 16, "--epochs", 1, "--json"
    ).json()
    assert report["tokens_trained"] >= report["corpus_tokens"] > 37_000
    evaluation = run_cli("eval", path, "--json").json()
    assert (evaluation["tokens"], evaluation["lines"]) == (40_001, 1)
    assert evaluation["perplexity"] < 1.1


def test_the_seed_and_the_stored_configuration_fix_the_weights(chain_files):
    def weights(name, *options):
        run_cli("train", chain_files / "small.txt", "--out", name, *options).succeeded()
        return torch.cat([x.flatten() for x in load_file(f"{name}/last.safetensors").values()])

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
    gate = (12 + 32 + 1) * 32 + 33 * 9
    assert report["parameters"] == 8 * 32 + 10 * 32**2 + 5 * 32 + 1 + gate
    assert json.loads((trained / "run.json").read_text())["format_version"] == 7
    rows = metrics_of(trained)
    assert all({"step", "tokens", "seconds", "loss"} <= set(row) for row in rows)
    assert rows[-1]["tokens"] == report["tokens_trained"]
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert rows[-1]["valid_perplexity"] == pytest.approx(report["valid"]["perplexity"], rel=1e-3)
    assert not list(trained.glob(".*"))


def test_the_best_checkpoint_is_the_one_that_is_reported_and_used():
    unregularised = [
        f"--set={key}=0"
        for key in LANGUAGE_MODEL.keys
        if key.endswith(("decay", "dropout", "n_penalty"))
    ]
    options = "--epochs", 40, "--dim", 64, "--out", "run", "--json", *unregularised, *PLAIN_CPU
    report = run_cli("train", SAMPLE, *options).json()
    curve = [row["valid_perplexity"] for row in metrics_of("run") if "valid_perplexity" in row]
    assert report["best_step"] < report["steps"]
    assert report["valid"]["perplexity"] == pytest.approx(min(curve), rel=1e-4)
    assert run_cli("eval", "-m", "run", "--json").json() == pytest.approx(report["valid"])


def test_a_non_finite_loss_stops_the_run_and_is_never_saved(chain_files, monkeypatch):
    real = Step.__call__

    def diverging(step, batch, factor):
        if Path("run/last.safetensors").exists():
            step.model.words.weight[0] = math.nan
        return real(step, batch, factor)

    monkeypatch.setattr(Step, "__call__", diverging)
    outcome = run_cli("train", chain_files / "train.txt", *TINY, "--out", "run")
    outcome.refused(1, "diverged", "train.learning_rate", "earlier checkpoints")
    for name in ("best", "last"):
        assert all(x.isfinite().all() for x in load_file(f"run/{name}.safetensors").values())
    assert not Path("run/report.json").exists()


def test_an_absurd_rate_ends_in_advice(chain_files):
    rates = "--set", "train.learning_rate=1e9", "--set", "train.row_learning_rate=1e9"
    run_cli("train", chain_files / "train.txt", *TINY, *rates).refused(1, "diverged", "Nothing")
    assert {path.stem for path in Path("runs").rglob("*.safetensors")} == {"ngrams", "lone-ngrams"}


def test_a_time_limit_counts_from_the_start_and_keeps_time_for_the_last_checkpoint(monkeypatch):
    now = 104.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    plan = settings("train.time=24s", "train.epochs=1", "train.window=10", "train.sequences=1")
    budget = Budget(plan, epoch_steps=100, started=100)
    now = 109.0
    assert (budget.spent(1), budget.spent(50), budget.spent(100)) == (0.25, 0.5, 1)
    assert budget.affords_validation()
    budget.reserve(2)
    now = 122.0
    assert not budget.affords_validation()
    assert budget.spent(1) == 1


def test_a_time_limit_that_is_already_spent_still_leaves_a_model(chain_files):
    outcome = run_cli("train", chain_files / "train.txt", "--time", "0.0001s", "--json")
    assert outcome.json()["steps"] == 1
    assert "Allow more time" in outcome.err


def plan_for(*assignments, tokens=10**6, size=10**4):
    return make_plan(settings(*assignments), tokens, size, CPU)


def test_without_a_time_limit_no_timing_and_no_objective_affects_the_plan(monkeypatch):
    plans = []
    for flops, objective in ((1e9, "softmax"), (1e14, "binary")):
        monkeypatch.setattr(Runtime, "measure_flops", lambda _, flops=flops: flops)
        plan = plan_for(f"objective.name={objective}")
        plans.append(
            (
                updated(plan.config, {"objective.name": "ranking", "noise.samples": 9}),
                plan.validations,
            )
        )
    assert plans[0] == plans[1]
    assert plan_for("noise.samples=3").config.model == plans[0][0].model


def test_the_plan_suits_the_corpus_and_the_budget(monkeypatch):
    monkeypatch.setattr(Runtime, "measure_flops", lambda _: 1e11)
    small, large = (plan_for(tokens=tokens).config for tokens in (10**5, 10**9))
    assert small.model.dim < large.model.dim
    assert small.model.input_dropout > small.model.dropout > large.model.dropout == 0
    shapes = (10**5, 200_000), (10**9, 64_000), (10**9, 200_000)
    narrow = (plan_for("model.narrow=yes", tokens=x, size=y).config.model.dim for x, y in shapes)
    assert [*narrow] == [16, 16, 32]
    assert small.train.epochs > large.train.epochs == 1
    short, long = (plan_for(f"train.time={limit}", tokens=10**9) for limit in ("60s", "10h"))
    assert short.config.model.dim < long.config.model.dim
    assert 30 < short.seconds <= 60


def test_the_counts_suit_the_corpus_and_the_budget(monkeypatch):
    monkeypatch.setattr(Runtime, "measure_flops", lambda _: 1e11)
    monkeypatch.setattr(Runtime, "memory", lambda _: 16 << 30)

    def counts(tokens, *assignments):
        config = plan_for(*assignments, tokens=tokens).config
        return config.model.ngrams, config.train.counted_tokens

    assert counts(10**5) == counts(10**9) == (5, 4 * 10**9)
    assert counts(10**11) == (0, None)
    assert counts(10**11, "model.ngrams=4") == (4, 4 * 10**9)
    assert counts(10**8, "train.time=15s") == (4, 4 * 10**9)
    assert counts(10**9, "train.time=60s") == (3, pytest.approx(7 * 10**8))


@pytest.mark.parametrize("tokens", [2, 500, 10**5, 10**8, 10**12])
@pytest.mark.parametrize("budget", ["train.seed=0", "train.epochs=1e-6", "train.time=30d"])
def test_any_plan_is_complete_and_valid(tokens, budget):
    config = plan_for(budget, tokens=tokens).config
    unused = {"train.time", "model.span", "" if config.model.ngrams else "train.counted_tokens"}
    planned = [key for key in KEYS if key.startswith(("model", "noise", "train"))]
    assert {key for key in planned if value_of(config, key) is None} <= unused
    assert read_config(write(dump_settings(config))) == config


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ("--dim 65536 --set model.layers=64", "--dim"),
        ("-k 1000000 --set train.sequences=60000 --dim 2", "-k"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_training(options, setting):
    run_cli("train", SAMPLE, *options.split()).refused(1, "of memory", f"Lower {setting}")
    assert not Path("runs").exists()
