"""A run that is stopped and resumed, or that starts from another."""

import json
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    PLAIN_CPU,
    ROOT,
    SAMPLE,
    TINY,
    Chain,
    metrics_of,
    run_cli,
    same_weights,
    stopping_after,
    with_defaults,
    write,
)

import nce_lm
from nce_lm.lm.training.learner import LanguageLearner

SMALL = "--dim", 8, "--epochs", 3, *PLAIN_CPU


def train(*options, corpus=SAMPLE, out="run"):
    options = "--set", "train.sequences=4", *with_defaults(options, SMALL)
    return run_cli("train", corpus, *options, "--out", out, "--resume", "--json")


def stop(steps, *options, **more):
    with stopping_after(steps):
        train(*options, **more).refused(143, "SIGTERM", "--resume")


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--context stream --set model.layers=2 --set model.tied=no --objective binary",
        "--arch gru --noise bigram --precision bf16",
        "--arch transformer --noise batch --context stream --precision bf16",
        "--arch log-bilinear --objective softmax --tokenizer bpe",
    ],
)
def test_a_resumed_run_ends_with_the_same_weights_and_report(options):
    options = *options.split(), "--set", "model.dropout=0.2"
    whole = train(*options, out="whole").json()
    # The second stop falls on a validation, and the last on the run's last step.
    first_validation = -(-whole["steps"] // 4)
    for steps in (1, first_validation - 1, 7, whole["steps"] - first_validation - 7):
        stop(steps, *options)
        run_cli("eval", "-m", "run").succeeded()
    resumed = train(*options).json()
    assert same_weights("whole", "run")
    for key in ("valid", "steps", "best_step", "tokens_trained", "config"):
        assert resumed[key] == whole[key]
    curves = (
        [(row["step"], row.get("valid_perplexity")) for row in metrics_of(run)]
        for run in ("whole", "run")
    )
    assert next(curves) == next(curves)
    assert sorted(path.name for path in Path("run").iterdir()) == sorted(
        path.name for path in Path("whole").iterdir()
    )


def test_checkpoints_by_the_clock_change_neither_the_last_weights_nor_the_best():
    overfitting = (
        "--epochs",
        20,
        "--dim",
        64,
        "--set=model.dropout=0",
        "--set=train.row_weight_decay=0",
        "--set=train.weight_decay=0",
    )
    report = train(*overfitting, out="seldom").json()
    assert report["best_step"] < report["steps"]
    train(*overfitting, "--set", "runtime.checkpoint_every=0.000001").succeeded()
    assert same_weights("seldom", "run")


def test_settings_that_are_left_out_are_the_runs_own():
    options = "--arch", "gru", "--min-count", 1, "--valid", SAMPLE, "--lowercase"
    train(*options, out="whole").succeeded()
    stop(3, *options)
    run_cli("train", SAMPLE, "--out", "run", "--resume", *PLAIN_CPU).succeeded()
    assert same_weights("whole", "run")


def test_a_finished_run_reports_and_changes_nothing():
    report = train().json()
    before = {path: path.stat().st_mtime_ns for path in Path("run").iterdir()}
    assert train().json() == report
    assert {path: path.stat().st_mtime_ns for path in Path("run").iterdir()} == before


def test_resume_finishes_the_closing_evaluation(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "nce_lm.lm.scoring.evaluation.add_up", lambda *_: signal.raise_signal(signal.SIGINT)
        )
        train("--test", SAMPLE).refused(130, "SIGINT")
    run_cli("eval", "-m", "run").succeeded()
    resumed, whole = (train("--test", SAMPLE, out=out).json() for out in ("run", "whole"))
    for key in ("valid", "test", "calibration"):
        assert resumed[key] == whole[key] == json.loads(Path("run/report.json").read_text())[key]


def test_a_time_limit_is_summed_over_the_attempts(monkeypatch):
    now, real = 1000.0, LanguageLearner.learn

    def learn(learner, spent):
        nonlocal now
        now += 1
        return real(learner, spent)

    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(LanguageLearner, "learn", learn)
    options = "--time", "30s", "--epochs", 1000
    stop(12, *options)
    now += 5000
    report = train(*options).json()
    assert (report["steps"], report["seconds"]) == (30, 30)


def test_another_precision_or_thread_count_may_take_over():
    stop(5, "--precision", "bf16")
    outcome = train("--threads", 1)
    assert outcome.json()["precision"] == "fp32"
    assert "cpu in bf16 before" in outcome.err


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        (["--dim", 16], 2, "model.dim was 8 and is now 16"),
        (["--arch", "gru", "--seed", 1], 2, "model.arch was lstm and is now gru; train.seed"),
        (["--min-count", 1], 2, "vocabulary.min_count was 2"),
        (["--time", "1h"], 2, "train.time was not set"),
        (["--valid", SAMPLE], 2, "started without --valid"),
        (["--test", ROOT / "README.md"], 1, "--test text differs"),
        (["--init-from", "other"], 2, "started without --init-from"),
        (["--overwrite"], 2, "Give only one"),
    ],
)
def test_resume_refuses_other_settings_and_says_which(options, status, reason):
    stop(2, "--test", SAMPLE)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    train(*options).refused(status, reason)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


@pytest.mark.parametrize(
    ("corpus", "words", "reason"),
    [
        ("a b\nc a\nb\n", "a\nb\nc\n", "it had 6 tokens, and has 8"),
        ("c a\na b\n", "a\nb\nc\n", "their order"),
        ("a b\nc a\n", "a\nb\nd\n", "only one of them has 'c'"),
    ],
)
def test_resume_refuses_another_corpus_or_vocabulary_and_says_which(corpus, words, reason):
    options = "--valid", write("a\n", "v"), "--vocab", write("a\nb\nc\n", "w"), "--epochs", 500
    stop(2, *options, corpus=write("a b\nc a\n"))
    write(words, "w")
    train(*options, corpus=write(corpus)).refused(1, "cannot resume run", reason)


def test_the_corpus_may_move_and_the_cache_may_go():
    words = write(SAMPLE.read_text().replace(" ", "\n"), "words")
    train("--vocab", words, out="whole").succeeded()
    stop(4, "--vocab", words)
    shutil.rmtree("cache")
    shutil.move("run", "moved")
    train(
        "--vocab", words.rename("renamed"), corpus=shutil.copy(SAMPLE, "elsewhere.txt"), out="moved"
    ).succeeded()
    assert same_weights("whole", "moved")


def test_resume_needs_a_folder_and_spares_files_that_are_not_a_runs():
    run_cli("train", SAMPLE, "--resume").refused(2, "--out")
    write("mine", "run/valid.txt")
    train().refused(1, "not a run's file")


@pytest.mark.parametrize("keep", [None, 0.5])
@pytest.mark.parametrize("name", ["training-state-3.safetensors", "last.safetensors"])
def test_a_damaged_checkpoint_is_never_trained_over(name, keep):
    stop(3)
    path = Path("run", name)
    data = path.read_bytes()
    path.unlink()
    if keep:
        path.write_bytes(data[: int(len(data) * keep)])
    if (name, keep) == ("last.safetensors", None):  # `best` is the same checkpoint
        assert "Resuming at step 3" in train().succeeded().err
    else:
        train().refused(1, name)


def test_an_unfinished_run_without_a_state_is_told_the_way_on():
    shutil.copytree(next((ROOT / "tests" / "stored").glob("v2-*")), "run")
    Path("run/report.json").unlink()
    run_cli("train", SAMPLE, "--out", "run", "--resume").refused(1, "--init-from run")


def test_init_from_starts_with_the_runs_weights_and_words(sample_run):
    parent = sample_run("--tokenizer=bpe", "--arch=gru", "--objective=binary", "--ngrams=0")
    still = "--set", "train.learning_rate=1e-9", "--set", "train.row_learning_rate=1e-9"
    options = "--init-from", parent, "--valid", parent / "valid.txt", "--epochs", 1, *still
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


def test_a_run_that_started_from_another_resumes_without_it(sample_run):
    shutil.copytree(sample_run(), "parent")
    options = "--init-from", "parent", "--dim", 16
    corpus = write("".join(SAMPLE.read_text().splitlines(keepends=True)[30:]).upper())
    assert "outside the vocabulary" in train(*options, corpus=corpus, out="whole").succeeded().err
    stop(4, *options, corpus=corpus)
    train(*options[2:], "--init-from", "other", corpus=corpus).refused(2, "with --init-from parent")
    shutil.rmtree("parent")
    train(*options, corpus=corpus).succeeded()
    assert same_weights("whole", "run")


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
    run_cli("train", SAMPLE, "--init-from", run, *TINY[2:]).succeeded()


def test_a_fixed_gamma_wins_over_the_parents(sample_run):
    options = "--init-from", sample_run("--objective=binary"), "--set", "objective.gamma=2"
    run_cli("train", SAMPLE, *options, "--epochs", 0.2, "--out", "run").succeeded()
    assert {row["gamma"] for row in metrics_of("run")} == {2}


def test_an_adapted_model_has_a_good_ln_z_and_says_what_it_forgot(monkeypatch):
    """The new text is all of words that were rare in the old, which its shortlist passes over."""
    for name in ("scoring.calibration.SHORTLIST_SIZE", "fitting.log_z_head.QUICK_WORDS"):
        monkeypatch.setattr(f"nce_lm.lm.{name}", 100)
    random = np.random.default_rng(0)
    old = [[f"w{x}" for x in random.zipf(1.2, 10) % 1000] for _ in range(6000)]
    new = [[f"w{x}" for x in random.integers(900, 920, 10)] for _ in range(2000)]
    parent = nce_lm.train(sentences=old, out="old", settings={"model.dim": 16, "train.epochs": 1})
    corpus = write("\n".join(map(" ".join, new)))
    printed = run_cli("train", corpus, "--init-from", "old", "--epochs", 4, "--out", "new").out
    (model := nce_lm.load("new")).export("new.ncelm")
    for facts in (model.info(), nce_lm.load("new.ncelm").info()):
        assert abs(facts["calibration"]["learnt_error_mean"]) < 0.02, facts["run"]
        assert abs(facts["calibration"]["shortlist_error_mean"]) < 0.02
    before, after = (x.evaluate("old/valid.txt").perplexity for x in (parent, model))
    assert f"{before:,.2f} before, {after:,.2f} after" in printed
