"""The kernel and the accelerator's batches, against plain references and against each other."""

from itertools import product

import numpy as np
import pytest
import torch
from helpers import CPU, Recorder, settings, zipf

from nce_lm.core import BLOCK_WORDS
from nce_lm.devices.runtime import Runtime
from nce_lm.training import batches as order
from nce_lm.vectors import subwords, threaded
from nce_lm.vectors.batched import Batched
from nce_lm.vectors.problem import Problem, keep_probabilities
from nce_lm.vectors.subwords import Subwords
from nce_lm.vectors.threaded import Threaded
from nce_lm.vectors.trainer import plan_vectors

END, UNK, SIZE, DIM = 0, 1, 40, 20
WORDS = [f"{index * 7919:x}"[: 1 + index % 5] + "é" * (index % 3) for index in range(SIZE)]
MODELS = [
    (f"vectors.arch={arch}", f"vectors.objective={objective}", f"vectors.window={window}", lengths)
    for arch, (objective, window, lengths) in product(
        ["skipgram", "cbow"],
        [("binary", 5, range(0)), ("negative", 2, range(2, 4)), ("binary", 31, range(0))],
    )
]


CORPUS = np.random.default_rng(0).integers(SIZE, size=300_000).astype(np.int32)
COUNTS = (zipf(SIZE) * 200_000).astype(np.int64)


def make(engine, *choices, runtime=CPU, dim=DIM):
    *assignments, lengths = choices
    config = settings("noise.power=0.5", "vectors.subsample=0", *assignments)
    bags = Subwords.of(WORDS, lengths).bags(WORDS, own_rows=True)
    problem = Problem(plan_vectors(config, COUNTS, CPU), CORPUS, COUNTS, (END, UNK), bags)
    made, random = (
        engine(problem, dim, runtime if engine is Batched else 1),
        np.random.default_rng(0),
    )
    sizes = len(problem.input_counts), SIZE
    made.load(
        *(random.normal(0, 0.4 * (DIM / dim) ** 0.5, (x, dim)).astype(np.float32) for x in sizes)
    )
    return problem, made


def random_text(problem, length, seed=0):
    random = np.random.default_rng(seed)
    words = np.where(random.random(length) < 0.15, END, random.integers(2, SIZE, length))
    noise = random.integers(SIZE, size=(-(-length // BLOCK_WORDS), problem.draws))
    return words.astype(np.int32), noise.astype(np.int32)


def tables_of(engine):
    return [table.astype(np.float64) for table in engine.tables()]


def window_of(problem, words, place):
    """Each neighbour in the line, and the chance that a window of random size reaches it."""
    reaches = range(1, problem.window + 1)
    return {
        other: np.mean([abs(other - place) <= reach for reach in reaches])
        for other in range(
            max(place - problem.window, 0), min(place + problem.window + 1, len(words))
        )
        if other != place and END not in words[min(place, other) : max(place, other) + 1]
    }


def plain_update(problem, inputs, contexts, words, noise, rate, batch=BLOCK_WORDS):
    """One pair at a time. A block reads the rows as they were before it."""
    (input_rates, context_rates), (starts, rows) = problem.rates(batch), problem.bags

    def chance(hidden, word, table):
        return 1 / (1 + np.exp(-(hidden @ table[word] + problem.offsets[word])))

    for block, drawn in enumerate(noise):
        old_inputs, old_contexts, examples = inputs.copy(), contexts.copy(), []
        for place in range(block * BLOCK_WORDS, min((block + 1) * BLOCK_WORDS, len(words))):
            if window := window_of(problem, words, place):
                sources, targets = (window, {place: 1})[:: 1 if problem.is_cbow else -1]
                bags = [rows[starts[words[at]] : starts[words[at] + 1]] for at in sources]
                vectors = [old_inputs[bag].mean(0) for bag in bags]
                hidden = np.average(vectors, 0, list(sources.values()))
                change = np.zeros_like(hidden)
                for word in drawn:
                    weight = sum(targets.values()) * problem.ratio / len(drawn)
                    error = -rate * weight * chance(hidden, word, old_contexts)
                    change += error * old_contexts[word]
                    contexts[word] += context_rates[word] * error * hidden
                examples.append((hidden, change, targets, zip(bags, sources.values(), strict=True)))
        for hidden, change, targets, sources in examples:
            for at, weight in targets.items():
                error = rate * weight * (1 - chance(hidden, words[at], old_contexts))
                change += error * old_contexts[words[at]]
                contexts[words[at]] += context_rates[words[at]] * error * hidden
            for bag, weight in sources:
                for row in bag:
                    inputs[row] += input_rates[row] * weight * change


@pytest.mark.parametrize(("length", "dim"), [(1, 1), (48, 300), (150, DIM)])
@pytest.mark.parametrize("choices", MODELS, ids=str)
def test_the_kernels_update_equals_a_plain_references(choices, length, dim, monkeypatch):
    monkeypatch.setattr(threaded, "_LONGEST_PERIOD", 1)
    problem, engine = make(Threaded, *choices, dim=dim)
    words, noise = random_text(problem, length)
    before, expected = tables_of(engine), tables_of(engine)
    plain_update(problem, *expected, words, noise, 0.05)
    engine.learn(words, noise, 0.05)
    for ours, theirs, old in zip(tables_of(engine), expected, before, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
        assert (np.abs(ours - old).max() > 0.001) == (length > 1)


@pytest.mark.parametrize("arch", ["skipgram", "cbow"])
def test_frequent_words_pass_on_to_their_ngrams_all_that_they_owe(arch):
    problem, engine = make(Threaded, f"vectors.arch={arch}", range(2, 4))
    words, noise = random_text(problem, 2000)
    before, expected = tables_of(engine), tables_of(engine)
    plain_update(problem, *expected, words, noise, 1e-4)
    engine.learn(words, noise, 1e-4)
    assert engine.state()["memos"][1::2].any()
    engine.learn(words, noise, 0)
    for ours, theirs, old in zip(tables_of(engine), expected, before, strict=True):
        assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs - old)


@pytest.mark.parametrize("choices", MODELS, ids=str)
def test_at_a_small_rate_a_batch_follows_the_same_gradient_and_has_the_same_loss(choices):
    problem, engine = make(Batched, *choices)
    words, noise = random_text(problem, engine.size)
    words[BLOCK_WORDS - 1 : BLOCK_WORDS + 1] = words[-engine.size // 3 :] = END
    before, expected = tables_of(engine), tables_of(engine)
    plain_update(problem, *expected, words, noise, 3e-4, engine.size)
    engine.learn(torch.from_numpy(words).long(), torch.from_numpy(noise).long(), 3e-4)
    for ours, theirs, old in zip(tables_of(engine), expected, before, strict=True):
        assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs - old)
    words[BLOCK_WORDS:] = END  # the kernel measures only its first block
    losses = (
        make(Threaded, *choices)[1].learn(words, noise, 0.0),
        make(Batched, *choices)[1].learn(
            *(torch.from_numpy(x).long() for x in (words, noise)), 0.0
        ),
    )
    assert losses[0] == pytest.approx(losses[1].tolist(), rel=1e-4)


@pytest.mark.parametrize("choices", MODELS, ids=str)
def test_batches_have_one_shape_read_nothing_back_and_drop_no_word(choices):
    problem, engine = make(Batched, *choices, runtime=Runtime(torch.device("meta")))
    traces = []
    for length in (5, 30):
        with Recorder() as recorder:
            assert engine([(np.array([[0, length]]), 0)], 0.1).is_meta
        traces.append([(op, [x.shape for x in tensors]) for op, tensors in recorder.calls])
        on_host = [
            op for op, tensors in recorder.calls if any(x.is_cpu and x.dim() for x in tensors)
        ]
        assert len(on_host) == 4  # the words and the noise, and their copies to the device
    assert traces[0] == traces[1]
    longest = np.full(1000, np.diff(problem.bags.starts).argmax() or 2, np.int32)
    assert sum(np.count_nonzero(batch) for batch in engine._batches(longest)) == 1000


def test_subsampling_keeps_word2vecs_share_of_each_word_and_noise_follows_q():
    keep = keep_probabilities(np.array([9000, 900, 100]), 0.01)
    assert keep == pytest.approx([(90**0.5 + 1) / 90, (9**0.5 + 1) / 9, 1])
    problem, _ = make(Threaded, "vectors.subsample=0.01", range(0))
    words, noise = problem.sample(np.array([[0, 100_000], [100_000, 300_000]]), 5)
    kept, given = np.bincount(words), np.bincount(CORPUS)
    assert (kept[END], kept[UNK]) == (given[END] + 2, 0)
    assert kept[2:] / given[2:] == pytest.approx(keep_probabilities(COUNTS[2:], 0.01), rel=0.06)
    q = problem.context_counts[2:] ** 0.5
    assert np.bincount(noise.ravel())[2:] / noise.size == pytest.approx(q / q.sum(), rel=0.1)


@pytest.mark.parametrize("objective", ["binary", "negative"])
def test_only_nce_corrects_for_its_noise(objective):
    problem, _ = make(Threaded, f"vectors.objective={objective}", "noise.samples=7", range(0))
    unigram, noise = (zipf(SIZE)[2:] ** power for power in (1, 0.5))
    odds = unigram / unigram.sum() / (7 * noise / noise.sum()) if objective == "binary" else 1
    assert np.exp(problem.offsets[2:]) == pytest.approx(odds, rel=0.01)


@pytest.mark.parametrize("tokens", [1, 63, 64, 5000])
def test_a_walk_takes_each_token_once_an_epoch_and_goes_on_from_its_place(tokens, monkeypatch):
    monkeypatch.setattr(order, "BLOCK_TOKENS", 64)
    monkeypatch.setattr(order, "ROUND_BLOCKS", 8)
    walk, places = order.Walk(tokens, seed=3), []
    while len(places) < 2 * tokens:
        other = order.Walk(tokens, seed=3)
        other.taken = walk.taken
        spans = walk.take(37)
        assert (spans == other.take(37)).all()
        places += [place for span in spans for place in range(*span)]
    assert sorted(places[:tokens]) == sorted(places[tokens : 2 * tokens]) == list(range(tokens))


def test_a_bag_has_a_row_for_each_ngram_and_none_is_shared_by_two():
    words = ["where", "here", "né😀", "a", "aaaaa"]
    known = Subwords.of(words, range(3, 5))
    starts, rows = known.bags([*words, "there", "zz"], own_rows=False)
    row_of = {}
    for index, word in enumerate(f"<{word}>" for word in words):
        ngrams = [word[at : at + n] for n in (3, 4) for at in range(len(word) - n + 1)]
        for ngram, row in zip(ngrams, rows[starts[index] : starts[index + 1]], strict=True):
            assert row_of.setdefault(ngram, row) == row
    assert sorted(row_of.values()) == list(range(len(known.keys)))
    assert list(rows[starts[5] :]) == [row_of[x] for x in ("her", "ere", "re>", "here", "ere>")]
    assert 0xAF63DC4C8601EC8C in Subwords.of(["a"], range(1, 2)).keys.tolist()  # FNV-1a of "a"


def test_of_too_many_ngrams_the_commonest_are_kept(monkeypatch):
    monkeypatch.setattr(subwords, "MAX_NGRAMS", 2)
    known = Subwords.of(["sing", "ring", "king"], range(3, 4))
    assert np.diff(known.bags(["ping", "sin"], own_rows=False).starts).tolist() == [2, 0]
