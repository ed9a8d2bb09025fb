"""The order in which a language model reads its corpus."""

from itertools import islice

import numpy as np
import pytest
from model_helpers import encoded

from nce_lm.training.batches import BatchPosition, iterate_batches

END = 0
WINDOW = 8
SEQUENCES = 4
BATCH_TOKENS = WINDOW * SEQUENCES


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("nce_lm.training.batches.BLOCK_TOKENS", 64)
    monkeypatch.setattr("nce_lm.training.batches.ROUND_BLOCKS", 32)


def numbered_corpus(size, line_length):
    """Return ids in which each word is its position plus one, with line ends at random."""
    ids = np.arange(1, size + 1)
    ids[np.random.default_rng(0).random(size) < 1 / line_length] = END
    ids[-1] = END
    return ids


def take(ids, count, context="line", seed=0, documents=(0,), rank_and_count=(0, 1)):
    """Return the inputs, targets and history resets of that many batches, as [time, sequences]."""
    text = encoded(ids, documents)
    stream = iterate_batches(text, END, context, WINDOW, SEQUENCES, seed, rank_and_count)
    taken = [batch for batch, _ in islice(stream, count)]
    for batch in taken:
        assert {array.shape for array in batch} == {(WINDOW, SEQUENCES)}
    inputs, targets, starts, positions = map(np.concatenate, zip(*taken, strict=True))
    assert (np.take(ids, positions) == targets).all()
    return inputs, targets, starts


@pytest.mark.parametrize("context", ["line", "stream"])
@pytest.mark.parametrize("line_length", [5, 100, 1e9])
def test_an_epoch_has_every_token_once_after_its_true_history(context, line_length):
    ids = numbered_corpus(BATCH_TOKENS * 300, line_length)
    inputs, targets, starts = take(ids, 300, context)
    assert sorted(targets.flat) == sorted(ids)
    is_word = targets != END
    previous_ids = np.roll(ids, 1)
    assert (inputs[is_word] == previous_ids[targets[is_word] - 1]).all()
    assert ((inputs[1:] == targets[:-1]) | starts[1:]).all()
    assert starts[0].all()


def test_lines_start_afresh_and_are_not_cut():
    inputs, _, starts = take(numbered_corpus(BATCH_TOKENS * 300, 5), 300)
    assert starts[inputs == END].all()
    assert starts[inputs != END].sum() <= SEQUENCES * 6  # where each round's sequences begin


def test_a_stream_runs_over_line_ends_but_not_into_another_file():
    ids = numbered_corpus(BATCH_TOKENS * 300, 5)
    second_file = np.flatnonzero(ids == END)[500] + 1
    inputs, targets, starts = take(ids, 300, "stream", documents=(0, second_file))
    assert starts[inputs == END].mean() < 0.1
    assert starts[targets == ids[second_file]].all()


def test_a_sorted_corpus_is_mixed_from_start_to_end():
    ids = numbered_corpus(BATCH_TOKENS * 3000, 5)
    _, targets, _ = take(ids, 3000)
    for stretch in targets.reshape(30, -1):
        words_by_quarter, _ = np.histogram(stretch[stretch != END], 4, (0, len(ids)))
        assert words_by_quarter.min() > 0.7 * words_by_quarter.max()


def test_the_order_follows_the_seed_and_changes_with_the_epoch():
    ids = numbered_corpus(BATCH_TOKENS * 100, 5)
    first, again, other = (take(ids, 200, seed=seed)[1] for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).mean() > 0.8
    first_epoch, second_epoch = np.split(first, 2)
    assert (first_epoch != second_epoch).mean() > 0.8


def test_a_corpus_smaller_than_a_batch_is_repeated():
    _, targets, _ = take([1, 2, END], 3)
    assert np.bincount(targets.flat).tolist() == [32, 32, 32]


@pytest.mark.parametrize("context", ["line", "stream"])
@pytest.mark.parametrize("rank_and_count", [(0, 1), (2, 3)])
@pytest.mark.parametrize("size", [3, 40, 700, 5000])
def test_batches_go_on_from_any_position(size, rank_and_count, context):
    text = encoded(numbered_corpus(size, 5))

    def batches_from(position, count, reads_ahead=False):
        stream = iterate_batches(
            text, END, context, WINDOW, SEQUENCES, 7, rank_and_count, position, reads_ahead
        )
        return list(islice(stream, count))

    unbroken = batches_from(BatchPosition(), 13 + size // 25, reads_ahead=True)
    positions = [BatchPosition(), *(position for _, position in unbroken[:-3])]
    for index, position in enumerate(positions):
        np.testing.assert_equal(batches_from(position, 3), unbroken[index : index + 3])


@pytest.mark.parametrize("num_ranks", [2, 3])
def test_ranks_read_disjoint_parts_that_cover_the_corpus(num_ranks):
    ids = numbered_corpus(BATCH_TOKENS * 3000, 5)
    words = []
    for rank in range(num_ranks):
        _, targets, _ = take(ids, 2900 // num_ranks, rank_and_count=(rank, num_ranks))
        words += targets[targets != END].tolist()
    assert len(set(words)) == len(words)
    assert len(words) > 0.96 * np.count_nonzero(ids)
