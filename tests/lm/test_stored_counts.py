"""Which n-gram counts a training run stores, and what it tells the user about them."""

import math
import shutil
from pathlib import Path

import pytest
from helpers import SAMPLE, STORED, TINY, Chain, run_cli, write

import nce_lm
from nce_lm.lm.loading import load_counts
from nce_lm.storage.run_folder import RunFolder


def read_counts(run):
    """Return a run's counts as a dictionary, whose keys are tuples of word ids."""
    counts = {}
    for chunk in load_counts(RunFolder(Path(run))).iterate():
        for ngram, count in zip(chunk.words.T.tolist(), chunk.counts, strict=True):
            counts[tuple(ngram)] = count
    return counts


def test_a_model_trained_further_keeps_its_parents_counts(trained):
    other = write(Chain(log_linear=True).text(500, 0))
    run_cli("train", other, "--init-from", trained, "--epochs", 0.1, "--out", "run").succeeded()
    old = read_counts(trained)
    new = read_counts("run")
    assert old.keys() < new.keys()
    assert all(new[ngram] >= count for ngram, count in old.items())
    run_cli("train", other, "--init-from", trained, "--ngrams", 0).refused(2, "model.ngrams")


def test_a_format_4_parent_passes_its_counts_on():
    parent = STORED / "v4-counts"
    run_cli("train", SAMPLE, "--init-from", parent, "--epochs", 0.1, "--out", "run").succeeded()
    assert read_counts(parent).keys() < read_counts("run").keys()


def test_without_counts_none_are_stored(trained):
    shutil.copytree(trained, "run")
    run_cli("train", SAMPLE, *TINY, "--ngrams", 0, "--out", "run", "--overwrite").succeeded()
    assert not Path("run/ngrams.safetensors").exists()
    assert math.isfinite(nce_lm.load("run").score("the lamp").log_prob)


@pytest.mark.parametrize("order", [1, 9, -1])
def test_an_impossible_order_is_refused(order):
    run_cli("train", SAMPLE, "--ngrams", order).refused(2, "2 to 8")


def test_counts_that_outgrow_the_memory_are_pruned_with_a_notice(trained, chain_files, monkeypatch):
    monkeypatch.setattr("nce_lm.lm.training.counts.allowed_memory", lambda: 15_000)
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    outcome = run_cli("train", *files, "--dim", 8, "--epochs", 1, "--out", "run", "--json")
    assert "The lowest counts that are kept: 2-grams" in outcome.err
    pruned_bytes = Path("run/ngrams.safetensors").stat().st_size
    assert pruned_bytes < (trained / "ngrams.safetensors").stat().st_size
    assert read_counts("run").items() < read_counts(trained).items()
    unpruned_perplexity = nce_lm.load(trained).info()["valid"]["perplexity"]
    assert outcome.json()["valid"]["perplexity"] < 1.05 * unpruned_perplexity


def test_counting_only_part_of_a_corpus_gets_a_notice():
    outcome = run_cli("train", SAMPLE, *TINY, "--set", "train.counted_tokens=300").succeeded()
    assert "% of the corpus, in stretches" in outcome.err
