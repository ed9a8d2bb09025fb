"""`train --init-from --add-words`, which gives a trained model the words of a new corpus."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLE, TINY, run_cli, same_weights, stopping_after, write

import nce_lm


@pytest.fixture
def train_further(chain, trained):
    """The command that trains further on a corpus with two new words, and one too rare to add."""
    text = chain.text(300, 4).replace("w1", "new").replace("w2", "newer")
    corpus = write(text + "once\n")
    first_lines, _, _ = text[:300].rpartition("\n")
    valid = write(first_lines, "valid.txt")
    return "train", corpus, "--valid", valid, "--init-from", trained, "--json"


def test_the_old_words_keep_their_vectors_and_counts(train_further, trained):
    no_learning = "--set", "train.learning_rate=1e-9", "--set", "train.row_learning_rate=1e-9"
    outcome = run_cli(*train_further, "--add-words", *no_learning, "--out", "grown")
    assert "Added 2 words" in outcome.succeeded().err
    old = nce_lm.load(trained)._backend.model
    new = nce_lm.load("grown")._backend.model
    assert set(new.vocabulary.words) - set(old.vocabulary.words) == {"new", "newer"}
    assert (np.diff(new.vocabulary.counts) <= 0).all()  # The commonest words still come first.

    new_ids = old.vocabulary.map_ids_to(new.vocabulary)
    old_vectors = old.weights["words.weight"]
    np.testing.assert_allclose(old_vectors, new.weights["words.weight"][new_ids], atol=1e-5)

    line = old.vocabulary.encode(["w1", "w3", "w2", "w1", "w4", "\n"])
    old_counts = old.counts.look_up(line).ngram_count
    new_counts = new.counts.look_up(new_ids[line]).ngram_count
    assert old_counts.any()
    assert (old_counts == new_counts).all()


def test_added_words_are_learnt(train_further):
    with_new_words = run_cli(*train_further, "--add-words").json()["valid"]
    without = run_cli(*train_further).json()["valid"]
    assert with_new_words["oov"] == 0
    assert with_new_words["perplexity"] < without["perplexity"]


def test_a_run_with_added_words_resumes(train_further, trained):
    command = *train_further, "--add-words", "--epochs", 2, "--max-vocab", 9
    assert run_cli(*command, "--out", "whole").json()["vocabulary_size"] == 9
    with stopping_after(3):
        run_cli(*command, "--out", "cut")
    assert "Resuming" in run_cli(*command, "--out", "cut", "--resume").succeeded().err
    assert same_weights("whole", "cut")
    assert json.loads(Path("cut/run.json").read_text())["init_from"] == str(trained)


def test_adding_words_needs_a_model():
    run_cli("train", SAMPLE, "--add-words", *TINY).refused(2, "--init-from")


def test_subwords_are_left_as_they_are(sample_run):
    parent = sample_run("--tokenizer=bpe")
    report = run_cli("train", SAMPLE, "--add-words", "--init-from", parent, "--json").json()
    assert report["vocabulary_size"] == nce_lm.load(parent).info()["vocabulary_size"]
