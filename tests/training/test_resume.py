"""A run that is stopped and resumed."""

import json
import math
import shutil
import signal
import time
from pathlib import Path

import pytest
from helpers import (
    PLAIN_CPU,
    ROOT,
    SAMPLE,
    metrics_of,
    run_cli,
    same_weights,
    stopping_after,
    with_defaults,
    write,
)

from nce_lm.lm.training.learner import LanguageLearner

SMALL = "--dim", 8, "--epochs", 3, *PLAIN_CPU


def train(*options, corpus=SAMPLE, out="run"):
    """Start or resume a small run."""
    options = "--set", "train.sequences=4", *with_defaults(options, SMALL)
    return run_cli("train", corpus, *options, "--out", out, "--resume", "--json")


def stop(steps, *options, **more):
    """Start or resume a small run, and stop it by a signal after that many more steps."""
    with stopping_after(steps):
        train(*options, **more).refused(143, "SIGTERM", "--resume")


def validation_curve(run):
    return [(row["step"], row.get("valid_perplexity")) for row in metrics_of(run)]


def file_names(run):
    return sorted(path.name for path in Path(run).iterdir())


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--context stream --set model.layers=2 --set model.tied=no --objective binary",
        "--dim 16 --noise bigram",
        "--arch gru --noise bigram --precision bf16",
        "--arch transformer --noise batch --context stream --precision bf16",
        "--arch log-bilinear --objective softmax --tokenizer bpe",
    ],
)
def test_a_resumed_run_ends_with_the_same_weights_and_report(options):
    options = *options.split(), "--set", "model.dropout=0.2"
    whole = train(*options, out="whole").json()
    # The second stop falls on a validation, and the last on the run's last step.
    first_validation = math.ceil(whole["steps"] / 4)
    for steps in (1, first_validation - 1, 7, whole["steps"] - first_validation - 7):
        stop(steps, *options)
        run_cli("eval", "-m", "run").succeeded()
    resumed = train(*options).json()
    assert same_weights("whole", "run")
    for key in ("valid", "steps", "best_step", "tokens_trained", "config"):
        assert resumed[key] == whole[key]
    assert validation_curve("run") == validation_curve("whole")
    assert file_names("run") == file_names("whole")


def test_checkpoints_by_the_clock_change_neither_the_last_weights_nor_the_best():
    overfitting = (
        "--epochs=20",
        "--dim=64",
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
            "nce_lm.lm.scoring.evaluation.evaluate_scores",
            lambda *_: signal.raise_signal(signal.SIGINT),
        )
        train("--test", SAMPLE).refused(130, "SIGINT")
    run_cli("eval", "-m", "run").succeeded()
    resumed, whole = (train("--test", SAMPLE, out=out).json() for out in ("run", "whole"))
    for key in ("valid", "test", "calibration"):
        assert resumed[key] == whole[key] == json.loads(Path("run/report.json").read_text())[key]


def test_a_time_limit_is_summed_over_the_attempts(monkeypatch):
    now = 1000.0
    real_learn = LanguageLearner.learn

    def learn(learner, spent):
        nonlocal now
        now += 1  # Each step takes a second.
        return real_learn(learner, spent)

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
    moved_words = words.rename("renamed")
    moved_corpus = shutil.copy(SAMPLE, "elsewhere.txt")
    train("--vocab", moved_words, corpus=moved_corpus, out="moved").succeeded()
    assert same_weights("whole", "moved")


def test_resume_needs_a_folder_and_spares_files_that_are_not_a_runs():
    run_cli("train", SAMPLE, "--resume").refused(2, "--out")
    write("mine", "run/valid.txt")
    train().refused(1, "not a run's file")


@pytest.mark.parametrize("fraction_kept", [None, 0.5])
@pytest.mark.parametrize("name", ["training-state-3.safetensors", "last.safetensors"])
def test_a_damaged_checkpoint_is_never_trained_over(name, fraction_kept):
    stop(3)
    path = Path("run", name)
    data = path.read_bytes()
    path.unlink()
    if fraction_kept:
        path.write_bytes(data[: int(len(data) * fraction_kept)])
    if (name, fraction_kept) == ("last.safetensors", None):  # `best` is the same checkpoint
        assert "Resuming at step 3" in train().succeeded().err
    else:
        train().refused(1, name)


def test_an_unfinished_run_without_a_state_is_told_the_way_on():
    shutil.copytree(next((ROOT / "tests" / "stored").glob("v2-*")), "run")
    Path("run/report.json").unlink()
    run_cli("train", SAMPLE, "--out", "run", "--resume").refused(1, "--init-from run")


def test_a_run_that_started_from_another_resumes_without_it(sample_run):
    shutil.copytree(sample_run(), "parent")
    options = "--init-from", "parent", "--dim", 16
    corpus = write("".join(SAMPLE.read_text().splitlines(keepends=True)[30:]).upper())
    assert "outside the vocabulary" in train(*options, corpus=corpus, out="whole").succeeded().err
    stop(4, *options, corpus=corpus)
    other_parent = train("--dim", 16, "--init-from", "other", corpus=corpus)
    other_parent.refused(2, "with --init-from parent")
    shutil.rmtree("parent")
    train(*options, corpus=corpus).succeeded()
    assert same_weights("whole", "run")
