"""Whole runs of `vectors train`, and the order in which they read the corpus."""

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
from vector_helpers import SUBWORDS, run_vectors, topics_of, vocabulary_words

import nce_lm
from nce_lm.text import phrases
from nce_lm.training import batches
from nce_lm.vectors.loading import open_vectors
from nce_lm.vectors.training import learner, torch_backend
from nce_lm.vectors.training.learner import VectorLearner
from nce_lm.vectors.training.torch_backend import TorchBackend
from nce_lm.vectors.word_vectors import unit_rows


def train(corpus, *options, out="run"):
    options = with_defaults(options, SMALL_VECTORS)
    return run_vectors("train", corpus, *options, "--out", out, "--json")


def topic_separation(run):
    """Return the lowest cosine within a topic, less the highest cosine between two topics."""
    vectors = open_vectors(Path(run))
    rows = [row for row, word in enumerate(vectors.words) if not word.startswith("the")]
    topics = np.array([vectors.words[row][:5] for row in rows])
    matrix = unit_rows(vectors.matrix[rows])
    cosines = matrix @ matrix.T
    is_same_topic = topics[:, None] == topics
    return cosines[is_same_topic].min() - cosines[~is_same_topic].max()


def losses_of(run):
    return [row["loss"] for row in metrics_of(run)]


def assert_old_words_hardly_moved(old, new):
    assert np.linalg.norm(new[old.words] - old.matrix) < 0.25 * np.linalg.norm(old.matrix)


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
def test_both_backends_learn_the_topics_equally_well(options, topics, monkeypatch):
    train(topics, *options.split(), out="core").succeeded()
    monkeypatch.setattr(learner, "CoreBackend", lambda setup, dim, _: TorchBackend(setup, dim, CPU))
    monkeypatch.setattr(torch_backend, "_MIN_BATCHES_PER_EPOCH", 300)
    train(topics, *options.split(), out="torch").succeeded()

    assert topic_separation("core") > 0.5
    assert topic_separation("torch") > topic_separation("core") - 0.1
    core_losses = losses_of("core")
    assert np.mean(losses_of("torch")[-30:]) == pytest.approx(np.mean(core_losses[-30:]), rel=0.03)
    assert core_losses[-1] < core_losses[0]


def test_several_threads_learn_too():
    train(write(topic_text(20_000)), "--threads", 3, "--epochs", 3).succeeded()
    assert topic_separation("run") > 0.5


def test_nce_learns_normalised_probabilities():
    """That is what sets it apart from negative sampling."""
    line_counts = {"a x": 6000, "a y": 2000, "b x": 1000, "b y": 3000}
    lines = np.repeat(list(line_counts), list(line_counts.values()))
    corpus = write("\n".join(np.random.default_rng(0).permutation(lines)))
    # With so few rows, the usual rate would leave them jittering by 5%.
    low_rate = ("--set", "train.row_learning_rate=0.003")
    train(corpus, "--epochs", 100, "--set", "noise.power=0.3", *low_rate).succeeded()

    rows = [vocabulary_words(Path("run")).index(word) for word in "abxy"]
    weights = load_file("run/best.safetensors")
    scores = weights["words.weight"][rows] @ weights["contexts.weight"][rows].T
    unigram = np.array([8, 4, 7, 5]) / 24
    true_neighbour_probs = [
        [0, 0, 3 / 4, 1 / 4],
        [0, 0, 1 / 4, 3 / 4],
        [6 / 7, 1 / 7, 0, 0],
        [2 / 5, 3 / 5, 0, 0],
    ]
    np.testing.assert_allclose(np.exp(scores) * unigram, true_neighbour_probs, atol=0.04)


def test_one_thread_and_a_seed_fix_the_vectors_even_across_a_stop(topics):
    options = ("--subwords", "3-4", "--subsample", 0.01, "--resume")
    report = train(topics, *options, out="whole").json()

    for steps in (1, 30):
        with stopping_after(steps, VectorLearner, signal.SIGINT):
            train(topics, *options).refused(130, "saved in run")
        run_vectors("nearest", "rivera", "-m", "run").succeeded()
    train(topics, *options, "--window", 3).refused(2, "vectors.window was 5 and is now 3")
    assert train(topics, *options).json()["steps"] == report["steps"]
    assert same_weights("whole", "run")

    # Resuming a finished run only repeats its report.
    assert train(topics, *options, out="whole").json() == report

    train(topics, "--config", "whole/config.yaml", "--subsample", 0.01, out="copy").succeeded()
    assert same_weights("whole", "copy")
    train(topics, *options, "--seed", 1, out="other").succeeded()
    assert not same_weights("whole", "other")


@pytest.fixture(params=["run", "subwords", "file"])
def origin(request, vector_run):
    """Something for --init-from."""
    if request.param == "run":
        return vector_run()
    if request.param == "subwords":
        return vector_run(*SUBWORDS)
    gensim_vectors = nce_lm.load_vectors(vector_run()).to_gensim()
    # Another tool's vectors have another length and another mean.
    gensim_vectors.vectors = 0.01 * gensim_vectors.vectors + 0.003
    gensim_vectors.save_word2vec_format("old.bin", binary=True)
    return Path("old.bin")


def write_corpus_with_new_word():
    """Write text in which "novel" takes the place of "rivera", and "rare" is under --min-count."""
    return write(topic_text(300, 1).replace("rivera", "novel") + "rare stonea\n")


def test_growing_adds_a_word_beside_its_like_and_keeps_the_old_ones_even_across_a_stop(origin):
    arguments = (write_corpus_with_new_word(), "--init-from", origin, "--epochs", 30, "--resume")
    assert "Adding 1 word to" in train(*arguments).succeeded().err
    old = nce_lm.load_vectors(origin)
    new = nce_lm.load_vectors("run")
    assert set(new.words) == {*old.words, "novel"}
    assert_old_words_hardly_moved(old, new)
    assert topics_of(word for word, _ in new.nearest("novel", count=5)) == {"river"}

    with stopping_after(20, VectorLearner):
        train(*arguments, out="stopped").refused(143)
    train(*arguments, out="stopped").succeeded()
    assert (nce_lm.load_vectors("stopped").matrix == new.matrix).all()


def test_growing_with_the_default_budget_keeps_the_old_words(origin):
    new = nce_lm.train_vectors(write_corpus_with_new_word(), init_from=origin)
    assert "novel" in new.words
    assert_old_words_hardly_moved(nce_lm.load_vectors(origin), new)


def test_growing_cannot_change_the_dimensions(origin):
    train(SAMPLE, "--init-from", origin, "--dim", 9).refused(2, "model.dim was 20")


def test_phrases_are_joined_alike_in_training_queries_sentences_and_growing():
    text = topic_text().replace("rivera", "New York").replace("stonea", "new")
    train(write(text), "--phrases", "--lowercase").succeeded()
    vectors = nce_lm.load_vectors("run")
    assert {word for word in vectors if re.search("_|new|york", word)} == {"new_york", "new"}

    assert (vectors["New York"] == vectors["new_york"]).all()
    nearest_word, _ = vectors.nearest("new york")[0]
    assert nearest_word.startswith("river")
    answer = run_vectors("nearest", "-m", "run", "New", "York", "--json").json()
    assert answer["query"] == "new_york"

    sentences = ["New York", ["new", "york"], "new_york", "york new"]
    from_text, from_list, from_phrase, reversed_order = vectors.embed(sentences).tolist()
    assert from_text == from_list == from_phrase
    assert from_phrase != reversed_order

    train(write("new york novel\n" * 9), "--init-from", "run", out="grown").succeeded()
    assert set(nce_lm.load_vectors("grown")) - set(vectors) == {"novel"}


def test_pairs_for_phrases_are_counted_across_blocks(monkeypatch):
    monkeypatch.setattr(phrases, "_BLOCK_IDS", 7)
    ids = np.random.default_rng(0).integers(6, size=500)
    may_join = np.arange(6) > 0
    expected = Counter(6 * first + second for first, second in pairwise(ids) if first and second)
    pair_codes, counts = phrases._count_pairs(ids, may_join)
    assert dict(zip(pair_codes, counts, strict=True)) == expected


@pytest.mark.parametrize("num_tokens", [1, 63, 64, 5000])
def test_a_walk_takes_each_token_once_an_epoch_and_resumes_anywhere(num_tokens, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_TOKENS", 64)
    monkeypatch.setattr(batches, "ROUND_BLOCKS", 8)
    walk = batches.TokenStream(num_tokens, seed=3)
    positions = []
    while len(positions) < 2 * num_tokens:
        resumed = batches.TokenStream(num_tokens, seed=3)
        resumed.taken = walk.taken
        spans = walk.take(37)
        assert (spans == resumed.take(37)).all()
        for start, stop in spans:
            positions += range(start, stop)
    assert sorted(positions[:num_tokens]) == list(range(num_tokens))
    assert sorted(positions[num_tokens : 2 * num_tokens]) == list(range(num_tokens))


def test_python_trains_and_uses_vectors_without_torch(topics):
    program = f"""
import sys, nce_lm
lines = [line.replace("rivera", "u.s.").split() for line in open({str(topics)!r})]
vectors = nce_lm.train_vectors(sentences=iter(lines), settings={{"model.dim": 20}})
nearest_word, _ = vectors.nearest("u.s.")[0]
print(nearest_word[:5], vectors.embed("u.s. riverb").shape, "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "river (20,) False\n"


def test_the_defaults_and_the_report():
    outcome = run_vectors("train", SAMPLE, "--dim", 20).succeeded()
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
    assert "runs/vectors" in run_vectors("nearest", "rivera").succeeded().err


def test_a_run_of_the_wrong_kind_is_refused(trained, vector_run):
    shutil.copytree(vector_run(), "runs/vectors")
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
    """No text moves the row of a word that has a line to itself, and this one's factor is 1."""
    corpus = write("a b\n" * 3000 + "alone\n" * 499)
    rate = 0.02
    epochs = 5
    options = ("--epochs", epochs, "--set", f"train.row_learning_rate={rate}")
    train(corpus, *options, "--set", "vectors.weight_decay=0", out="free").succeeded()
    train(corpus, *options, "--set", "vectors.weight_decay=10", out="decayed").succeeded()

    row = vocabulary_words(Path("free")).index("alone")
    free = load_file("free/best.safetensors")["words.weight"][row]
    decayed = load_file("decayed/best.safetensors")["words.weight"][row]
    mean_rate = rate / 2
    assert decayed / free == pytest.approx(np.exp(-10 * mean_rate * epochs), rel=0.02)


@pytest.mark.parametrize("options", ["", "--arch cbow", "--window 1", "--subwords 3-6"])
def test_the_defaults_do_not_collapse_on_a_small_corpus(options):
    run_vectors("train", SAMPLE, "--dim", 20, *options.split(), "--out", "run").succeeded()
    matrix = open_vectors(Path("run")).matrix
    variances = np.linalg.svd(matrix, compute_uv=False) ** 2
    assert variances[0] < 0.5 * variances.sum()
    assert 0.3 < np.linalg.norm(matrix, axis=1).mean() < 10


@pytest.mark.parametrize("arch", ["skipgram", "cbow"])
@pytest.mark.parametrize(
    "options", ["", "--window 20", "-k 20", "--objective negative", "--subwords 3-6"]
)
def test_a_small_corpus_that_repeats_itself_does_not_diverge(arch, options):
    corpus = write("".join(SAMPLE.read_text().splitlines(keepends=True)[:10]) * 10)
    command = ("train", corpus, "--arch", arch, "--threads", 1, *options.split())
    run_vectors(*command, "--out", "run").succeeded()
    losses = losses_of("run")
    assert np.mean(losses[-20:]) < losses[0]
    assert np.linalg.norm(open_vectors(Path("run")).matrix, axis=1).max() < 100


def test_a_time_limit_that_is_already_spent_gets_a_warning(topics):
    assert "Allow more time" in train(topics, "--time", "0.0001s").succeeded().err
