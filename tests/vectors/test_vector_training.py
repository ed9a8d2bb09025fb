"""Whole runs of `vectors train`."""

import json
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CPU,
    SAMPLE,
    SMALL_VECTORS,
    TINY,
    metrics_of,
    run_cli,
    same_weights,
    stopping_after,
    topic_text,
    with_defaults,
    write,
)
from safetensors.numpy import load_file

import nce_lm
from nce_lm.text import phrases
from nce_lm.vectors import trainer
from nce_lm.vectors.batched import Batched
from nce_lm.vectors.readers import open_vectors
from nce_lm.vectors.space import unit
from nce_lm.vectors.trainer import VectorLearner


def train(corpus, *options, out="run"):
    options = with_defaults(options, SMALL_VECTORS)
    return run_cli("vectors", "train", corpus, *options, "--out", out, "--json")


def separation(run):
    """How much closer the least alike words of one topic are than the most alike of two."""
    vectors = open_vectors(Path(run))
    rows = [row for row, word in enumerate(vectors.words) if not word.startswith("the")]
    stems, matrix = np.array([vectors.words[row][:5] for row in rows]), unit(vectors.matrix[rows])
    cosines, same = matrix @ matrix.T, stems[:, None] == stems
    return cosines[same].min() - cosines[~same].max()


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--arch cbow",
        "--objective negative --noise uniform -k 2",
        "--subwords 3-5 --noise log-uniform",
        "--arch cbow --subwords 4 --window 2",
    ],
)
def test_both_paths_learn_the_topics_equally_well(options, topics, monkeypatch):
    train(topics, *options.split(), out="kernel").succeeded()
    monkeypatch.setattr(trainer, "Threaded", lambda problem, dim, _: Batched(problem, dim, CPU))
    monkeypatch.setattr("nce_lm.vectors.batched._EPOCH_BATCHES", 300)
    train(topics, *options.split(), out="batched").succeeded()
    assert separation("kernel") > 0.5
    assert separation("batched") > separation("kernel") - 0.1
    first, second = ([row["loss"] for row in metrics_of(run)] for run in ("kernel", "batched"))
    assert np.mean(second[-30:]) == pytest.approx(np.mean(first[-30:]), rel=0.03)
    assert first[-1] < first[0]


def test_several_threads_learn_too():
    train(write(topic_text(20_000)), "--threads", 3, "--epochs", 3).succeeded()
    assert separation("run") > 0.5


def test_nce_learns_normalised_probabilities():
    """Which is what sets it apart from negative sampling."""
    pairs = {"a x": 6000, "a y": 2000, "b x": 1000, "b y": 3000}
    lines = np.random.default_rng(0).permutation(np.repeat(list(pairs), list(pairs.values())))
    # With so few rows, the usual rate would leave them jittering by 5%.
    options = "--epochs", 100, "--set", "noise.power=0.3", "--set", "train.row_learning_rate=0.003"
    train(write("\n".join(lines)), *options).succeeded()
    words = Path("run/vocabulary.tsv").read_text().split()[::2]
    weights, rows = load_file("run/best.safetensors"), [words.index(word) for word in "abxy"]
    scores = weights["words.weight"][rows] @ weights["contexts.weight"][rows].T
    learnt = np.exp(scores) * np.array([8, 4, 7, 5]) / 24
    truth = [[0, 0, 3 / 4, 1 / 4], [0, 0, 1 / 4, 3 / 4], [6 / 7, 1 / 7, 0, 0], [2 / 5, 3 / 5, 0, 0]]
    np.testing.assert_allclose(learnt, truth, atol=0.04)


def test_one_thread_and_a_seed_fix_the_vectors_even_across_a_stop(topics):
    options = "--subwords", "3-4", "--subsample", 0.01, "--resume"
    report = train(topics, *options, out="whole").json()
    for steps in (1, 30):
        with stopping_after(steps, VectorLearner, signal.SIGINT):
            train(topics, *options).refused(130, "saved in run")
        run_cli("vectors", "nearest", "rivera", "-m", "run").succeeded()
    train(topics, *options, "--window", 3).refused(2, "vectors.window was 5 and is now 3")
    assert train(topics, *options).json()["steps"] == report["steps"]
    assert same_weights("whole", "run")
    assert train(topics, *options, out="whole").json() == report
    train(topics, "--config", "whole/config.yaml", "--subsample", 0.01, out="copy").succeeded()
    assert same_weights("whole", "copy")
    train(topics, *options, "--seed", 1, out="other").succeeded()
    assert not same_weights("whole", "other")


@pytest.mark.parametrize("origin", ["run", "subwords", "file"])
def test_growing_adds_a_word_beside_its_like_and_keeps_the_old_ones(origin, vector_run):
    parent = vector_run(*("--subwords", "3-5") * (origin == "subwords"))
    if origin == "file":
        old = nce_lm.load_vectors(parent).to_gensim()
        old.vectors = 0.01 * old.vectors + 0.003  # another tool's have another length and mean
        old.save_word2vec_format(parent := Path("old.bin"), binary=True)
    corpus = write(topic_text(300, 1).replace("rivera", "novel") + "rare stonea\n")
    options = corpus, "--init-from", parent, "--epochs", 30, "--resume"
    assert "Adding 1 word to" in train(*options).succeeded().err
    old, new = map(nce_lm.load_vectors, (parent, "run"))
    assert {*new.words} == {*old.words, "novel"}
    assert np.linalg.norm(new[old.words] - old.matrix) < 0.25 * np.linalg.norm(old.matrix)
    assert {word[:5] for word, _ in new.nearest("novel", count=5)} == {"river"}
    with stopping_after(20, VectorLearner):
        train(*options, out="stopped").refused(143)
    train(*options, out="stopped").succeeded()
    assert (nce_lm.load_vectors("stopped").matrix == new.matrix).all()
    unbudgeted = nce_lm.train_vectors(corpus, init_from=parent)
    assert "novel" in unbudgeted.words
    assert np.linalg.norm(unbudgeted[old.words] - old.matrix) < 0.25 * np.linalg.norm(old.matrix)
    train(SAMPLE, "--init-from", parent, "--dim", 9, out="x").refused(2, "model.dim was 20")


def test_phrases_are_joined_alike_in_training_growing_queries_and_sentences():
    text = topic_text().replace("rivera", "New York").replace("stonea", "new")
    train(write(text), "--phrases", "--lowercase").succeeded()
    vectors = nce_lm.load_vectors("run")
    assert {word for word in vectors if re.search("_|new|york", word)} == {"new_york", "new"}
    assert (vectors["New York"] == vectors["new_york"]).all()
    assert vectors.nearest("new york")[0][0].startswith("river")
    found = run_cli("vectors", "nearest", "-m", "run", "New", "York", "--json").json()
    assert found["query"] == "new_york"
    whole, listed, joined, apart = vectors.embed(
        ["New York", ["new", "york"], "new_york", "york new"]
    )
    assert whole.tolist() == listed.tolist() == joined.tolist() != apart.tolist()
    train(write("new york novel\n" * 9), "--init-from", "run", out="grown").succeeded()
    assert {*nce_lm.load_vectors("grown")} - {*vectors} == {"novel"}


def test_pairs_are_counted_across_blocks(monkeypatch):
    monkeypatch.setattr(phrases, "_BLOCK_IDS", 7)
    ids, may_join = np.random.default_rng(0).integers(6, size=500), np.arange(6) > 0
    expected = Counter(6 * a + b for a, b in pairwise(ids) if a and b)
    assert dict(zip(*phrases._count_pairs(ids, may_join), strict=True)) == expected


def test_python_trains_and_uses_vectors_without_torch(topics):
    program = f"""
import sys, nce_lm
lines = [line.replace("rivera", "u.s.").split() for line in open({str(topics)!r})]
vectors = nce_lm.train_vectors(sentences=iter(lines), settings={{"model.dim": 20}})
found = vectors.nearest("u.s.")[0][0][:5], vectors.embed("u.s. riverb").shape
print(*found, *{{"torch"}} & {{*sys.modules}})
"""
    nce_lm.train_vectors(topics, settings={"train.epochs": 0.01})  # so that it is compiled
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "river (20,)\n"


def test_the_defaults_and_the_report():
    outcome = run_cli("vectors", "train", SAMPLE, "--dim", 20).succeeded()
    (run,) = Path("runs").iterdir()
    report = json.loads((run / "report.json").read_text())
    assert report["config"]["text"]["tokenizer"] == "unicode"
    assert report["config"]["vocabulary"]["min_count"] == 5
    assert "objective" not in report["config"]
    assert f"{len(open_vectors(run).words)} vectors in {run}" in outcome.out
    assert "skipgram, 20 dimensions" in run_cli("info").succeeded().out
    assert run_cli("info", "--json").json().items() >= report.items()


def test_each_command_takes_the_latest_run_that_it_can_use(trained, vector_run):
    shutil.copytree(vector_run(), "runs/vectors", copy_function=shutil.copy)
    run_cli("eval").refused(1, "no finished run", "nce-lm train")
    shutil.copytree(trained, "runs/lm")
    assert "runs/lm" in run_cli("eval").succeeded().err
    assert "runs/vectors" in run_cli("vectors", "nearest", "rivera").succeeded().err
    run_cli("score", SAMPLE, "-m", "runs/vectors").refused(1, "holds word vectors")
    run_cli("train", SAMPLE, "--out", "runs/vectors", "--resume").refused(1, "holds word vectors")
    train(SAMPLE, "--init-from", trained).refused(1, "holds a language model")


def test_vectors_that_are_not_finite_are_never_written(topics):
    train(topics, "--set", "train.row_learning_rate=1e9").refused(1, "diverged", "Nothing was")
    assert not list(Path("run").glob("*.safetensors"))


def test_a_word_that_fills_the_text_does_not_blow_up():
    train(write("a a a a a a a a b\n" * 3000 + "c a\n" * 5), "--window", 20, "-k", 20).succeeded()
    assert np.abs(open_vectors(Path("run")).matrix).max() < 100


@pytest.mark.parametrize(
    ("text", "options", "status", "reason"),
    [
        ("", "", 1, "is empty"),
        ("a b c\n", "", 1, "lower --min-count from 5"),
        ("a\nb\n" * 9, "", 1, "no line has two words"),
        ("a b\n" * 9, "--subwords 6-3", 2, "as in 3-6"),
        ("a b\n" * 9, "--arch lstm", 2, "--arch: vectors.arch cannot be 'lstm'"),
        ("a b\n" * 9, "--subsample nan", 2, "between 0 and 1"),
        ("a b\n" * 9, "--noise bigram", 2, "for language models"),
        ("a b\n" * 9, "--phrases --tokenizer bpe", 2, "whole words"),
        ("a b\n" * 9, "--dim 5000", 2, "at most 2,048"),
        ("a b\n" * 9, "--set model.dropout=0.1", 2, "a setting of `nce-lm train`"),
    ],
)
def test_what_cannot_be_trained_is_refused(text, options, status, reason):
    train(write(text), *options.split()).refused(status, reason)
    assert not Path("run").exists()


def test_a_language_model_refuses_the_vectors_settings():
    run_cli("train", SAMPLE, *TINY, "--set", "vectors.window=3").refused(2, "vectors train")


def test_weight_decay_shrinks_a_row_as_its_penalty_says():
    """No text moves the row of a word that has a line to itself."""
    corpus = write("a b\n" * 3000 + "alone\n" * 499)
    for decay in (0, 10):
        options = "--set", f"vectors.weight_decay={decay}", "--set", "train.row_learning_rate=0.02"
        train(corpus, *options, out=str(decay)).succeeded()
    row = Path("0/vocabulary.tsv").read_text().split()[::2].index("alone")
    free, decayed = (load_file(f"{run}/best.safetensors")["words.weight"][row] for run in (0, 10))
    assert decayed / free == pytest.approx(np.exp(-10 * 0.02 / 2 * 5), rel=0.02)


@pytest.mark.parametrize("options", ["", "--arch cbow", "--window 1", "--subwords 3-6"])
def test_the_defaults_do_not_collapse_on_a_small_corpus(options):
    run_cli("vectors", "train", SAMPLE, "--dim", 20, *options.split(), "--out", "run").succeeded()
    matrix = open_vectors(Path("run")).matrix
    variances = np.linalg.svd(matrix, compute_uv=False) ** 2
    assert variances[0] < 0.5 * variances.sum()
    assert 0.3 < np.linalg.norm(matrix, axis=1).mean() < 10


def test_a_time_limit_that_is_already_spent_gets_a_warning(topics):
    assert "Allow more time" in train(topics, "--time", "0.0001s").succeeded().err
