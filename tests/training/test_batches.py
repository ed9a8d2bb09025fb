from itertools import islice

import numpy as np
import pytest
from helpers import encoded

from nce_lm.training import batches as order
from nce_lm.training.batches import Position, batches

END = 0


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(order, "BLOCK_TOKENS", 64)
    monkeypatch.setattr(order, "ROUND_BLOCKS", 32)


def corpus(size, line_length):
    """Each word is its own position plus one."""
    ids = np.arange(1, size + 1)
    ids[np.random.default_rng(0).random(size) < 1 / line_length] = END
    ids[-1] = END
    return ids


def take(ids, count, context="line", seed=0, documents=(0,), shape=(8, 4), share=(0, 1)):
    data = batches(encoded(ids, documents), END, context, *shape, seed, share)
    taken = [batch for batch, _ in islice(data, count)]
    assert {array.shape for batch in taken for array in batch} == {shape}
    *arrays, places = (np.concatenate(arrays) for arrays in zip(*taken, strict=True))
    assert (np.take(ids, places) == arrays[1]).all()
    return arrays


@pytest.mark.parametrize("context", ["line", "stream"])
@pytest.mark.parametrize("line_length", [5, 100, 1e9])
def test_an_epoch_has_every_token_once_after_its_true_history(context, line_length):
    ids = corpus(32 * 300, line_length)
    inputs, targets, starts = take(ids, 300, context)
    assert sorted(targets.flat) == sorted(ids)
    words = targets != END
    assert (inputs[words] == np.roll(ids, 1)[targets[words] - 1]).all()
    assert ((inputs[1:] == targets[:-1]) | starts[1:]).all()
    assert starts[0].all()


def test_lines_start_afresh_and_are_not_cut():
    inputs, _, starts = take(corpus(32 * 300, 5), 300)
    assert starts[inputs == END].all()
    assert starts[inputs != END].sum() <= 4 * 6  # where each round's sequences begin


def test_a_stream_runs_over_line_ends_but_not_into_another_file():
    ids = corpus(32 * 300, 5)
    second = np.flatnonzero(ids == END)[500] + 1
    inputs, targets, starts = take(ids, 300, "stream", documents=(0, second))
    assert starts[inputs == END].mean() < 0.1
    assert starts[targets == ids[second]].all()


def test_a_sorted_corpus_is_mixed_from_start_to_end():
    ids = corpus(32 * 3000, 5)
    targets = take(ids, 3000)[1]
    for stretch in targets.reshape(30, -1):
        shares = np.histogram(stretch[stretch != END], 4, (0, len(ids)))[0]
        assert shares.min() > 0.7 * shares.max()


def test_the_order_follows_the_seed_and_changes_with_the_epoch():
    ids = corpus(32 * 100, 5)
    first, again, other = (take(ids, 200, seed=seed)[1] for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).mean() > 0.8
    assert (first[:800] != first[800:]).mean() > 0.8


def test_a_corpus_smaller_than_a_batch_is_repeated():
    assert np.bincount(take([1, 2, END], 3)[1].flat).tolist() == [32, 32, 32]


@pytest.mark.parametrize("context", ["line", "stream"])
@pytest.mark.parametrize("share", [(0, 1), (2, 3)])
@pytest.mark.parametrize("size", [3, 40, 700, 5000])
def test_batches_go_on_from_any_position(size, share, context):
    arguments = encoded(corpus(size, 5)), END, context, 8, 4, 7, share
    whole = list(islice(batches(*arguments), 13 + size // 25))
    for index, position in enumerate([Position(), *(position for _, position in whole[:-3])]):
        np.testing.assert_equal(list(islice(batches(*arguments, position), 3)), whole[index:][:3])


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_read_disjoint_shares_that_cover_the_corpus(ranks):
    ids = corpus(32 * 3000, 5)
    shares = [take(ids, 2900 // ranks, share=(rank, ranks))[1] for rank in range(ranks)]
    words = np.concatenate([share[share != END] for share in shares])
    assert len(set(words)) == len(words) > 0.96 * np.count_nonzero(ids)
