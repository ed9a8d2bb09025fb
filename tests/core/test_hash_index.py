"""The hash index, which must give exactly what the trie gives, and the files that hold it."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import PLAIN_CPU, run_cli
from model_helpers import core_backend
from random_models import END, METHODS, random_case, score_lines

import nce_lm
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.hash_index import LazyIndex, build_index, open_index
from nce_lm.lm.ngrams.leave_out import leave_out_records
from nce_lm.lm.ngrams.pruning import NgramRanking
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.exported import ExportedFile
from nce_lm.storage.layout import NGRAM_INDEX

SEEDS_WITH_COUNTS = [seed for seed in range(30) if random_case(seed)[0].counts]


def indexed(trie, change=lambda arrays: None):
    """Return a copy of the trie with an index, whose arrays `change` may damage."""
    arrays = build_index(trie.core, trie.level_sizes)
    change(arrays)
    index = open_index(arrays, trie.core, trie.order)
    copy = Trie(trie.arrays, trie.end_id)
    copy.index = LazyIndex(lambda: index)
    return copy


def step_through(backend, method, lines):
    """Return the log-probability and the n-gram's length of each token, a step at a time."""
    step = backend.step_function(method)
    state = backend.start_state
    results = []
    for token_id in np.concatenate(lines).tolist():
        log_prob, state, ngram_length = step(state, token_id)
        results.append((log_prob, ngram_length))
    return results


@pytest.mark.parametrize("seed", SEEDS_WITH_COUNTS)
def test_scores_and_steps_are_the_same_to_the_bit(seed):
    model, lines = random_case(seed)
    method = METHODS[seed % 4]
    plain = core_backend(model)
    quick = core_backend(replace(model, counts=indexed(model.counts)))
    expected = score_lines(plain, lines, method)
    actual = score_lines(quick, lines, method)
    np.testing.assert_array_equal(actual.log_probs, expected.log_probs)
    np.testing.assert_array_equal(actual.longest_ngram_counts, expected.longest_ngram_counts)

    steps = step_through(quick, method, lines)
    assert steps == step_through(plain, method, lines)
    assert [log_prob for log_prob, _ in steps] == expected.log_probs.tolist()


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize(("size", "order"), [(3, 8), (300, 5), (50_000, 4), (300_000, 3)])
def test_every_ngram_is_found_and_no_other(size, order, is_pruned):
    rng = np.random.default_rng(size)
    corpus, new_text = (rng.zipf(1.2, (2, 150_000)) % size).astype(np.int32)
    trie = count_ngrams(corpus, order, END, size)
    if is_pruned:
        trie = NgramRanking(trie).keep_best(trie.num_ngrams / 2)
    with_index = indexed(trie)
    for text in (corpus, new_text):
        line_ends = np.append(np.flatnonzero(text[:-1] == END) + 1, len(text))
        expected, _ = leave_out_records(trie, text, line_ends)
        actual, _ = leave_out_records(with_index, text, line_ends, threads=3)
        np.testing.assert_array_equal(actual.array, expected.array)


@pytest.mark.parametrize("seed", SEEDS_WITH_COUNTS[:8])
def test_an_index_of_random_bytes_is_read_within_its_bounds(seed):
    model, lines = random_case(seed)
    rng = np.random.default_rng(seed)

    def scramble(arrays):
        for array in arrays.values():
            raw = array.view(np.uint8)
            raw[:] = rng.integers(256, size=len(raw))

    backend = core_backend(replace(model, counts=indexed(model.counts, scramble)))
    expected = score_lines(core_backend(model), lines, METHODS[0]).log_probs
    with np.errstate(all="ignore"):
        assert (score_lines(backend, lines, METHODS[0]).log_probs != expected).any()
    assert len(step_through(backend, METHODS[0], lines)) == len(expected)


def test_counts_whose_keys_leave_no_room_for_their_codes_get_no_index():
    size = 5_000_000
    corpus = (np.random.default_rng(0).zipf(1.2, 150_000) % size).astype(np.int32)
    trie = count_ngrams(corpus, 3, END, size)
    assert build_index(trie.core, trie.level_sizes) == {}


def test_an_index_of_other_counts_is_refused():
    ids = np.int32([2, 3, 4, END])
    trie = count_ngrams(ids, 3, END, 5)
    arrays = build_index(trie.core, trie.level_sizes)
    with pytest.raises(ValueError):
        open_index(arrays, count_ngrams(ids, 3, END, 50).core, 3)
    with pytest.raises(ValueError):
        open_index(arrays, count_ngrams(ids, 4, END, 5).core, 3)


def test_an_index_is_loaded_once_when_enough_tokens_have_been_scored():
    loads = []
    index = LazyIndex(lambda: loads.append(1) or "the index", after_tokens=100)
    assert [index.for_scoring(60) for _ in range(3)] == [None, "the index", "the index"]
    assert loads == [1]


@pytest.fixture(scope="module")
def fast_run(tmp_path_factory):
    """A `fast` model with enough n-grams for an index, even once it is exported, and some lines."""
    folder = tmp_path_factory.mktemp("fast")
    words = np.random.default_rng(0).integers(40, size=(12_000, 15))
    lines = [" ".join(f"w{word}" for word in row) for row in words]
    (folder / "corpus.txt").write_text("\n".join(lines[300:]))
    options = "--config", "fast", "--tokenizer", "whitespace", "--epochs", 0.2, *PLAIN_CPU
    run_cli("train", folder / "corpus.txt", *options, "--out", folder / "run").succeeded()
    return folder / "run", lines[:300]


def scores_and_index(model, lines):
    log_probs = [score.log_prob for score in model.score(lines)]
    return log_probs, model._backend.model.counts.index.for_scoring(math.inf)


def test_a_run_scores_the_same_if_its_index_goes_while_it_is_loaded(fast_run):
    run, lines = fast_run
    expected, index = scores_and_index(nce_lm.load(run), lines)
    assert index is not None

    shutil.copytree(run, "copy")
    model = nce_lm.load("copy")
    Path("copy", NGRAM_INDEX).unlink()
    assert scores_and_index(model, lines) == (expected, None)
    assert scores_and_index(nce_lm.load("copy"), lines) == (expected, None)


def test_a_damaged_index_is_not_used_and_verifying_finds_it(fast_run):
    run, lines = fast_run
    expected, _ = scores_and_index(nce_lm.load(run), lines)
    shutil.copytree(run, "copy")
    file = Path("copy", NGRAM_INDEX)
    file.write_bytes(file.read_bytes()[:-5000] + b"\1" * 5000)
    assert scores_and_index(nce_lm.load("copy"), lines) == (expected, None)
    run_cli("info", "-m", "copy", "--verify").refused(1, NGRAM_INDEX)


def test_a_limit_on_an_exports_size_takes_the_index_before_any_quality(fast_run):
    run, lines = fast_run
    full_size = run_cli("export", "-m", run, "--out", "full.ncelm", "--json").json()["bytes"]
    limit = full_size - 1000
    options = "--out", "small.ncelm", "--max-size", f"{limit}B", "--json"
    assert run_cli("export", "-m", run, *options).json()["bytes"] < limit
    assert not ExportedFile(Path("small.ncelm")).has(NGRAM_INDEX)

    expected, index = scores_and_index(nce_lm.load("full.ncelm"), lines)
    assert index is not None
    assert scores_and_index(nce_lm.load("small.ncelm"), lines) == (expected, None)
