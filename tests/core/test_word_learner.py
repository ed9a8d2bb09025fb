"""The two backends that train word vectors, against a plain reference and against each other."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import CPU, settings
from model_helpers import Recorder, zipf

from nce_lm.core import BLOCK_WORDS
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.vectors.subwords import NgramVocabulary
from nce_lm.vectors.training import core_backend
from nce_lm.vectors.training.backend import TrainingSetup
from nce_lm.vectors.training.core_backend import CoreBackend
from nce_lm.vectors.training.plan import plan_vectors
from nce_lm.vectors.training.sampling import Chunk, Sampler, keep_probabilities
from nce_lm.vectors.training.torch_backend import TorchBackend

END = 0
UNK = 1
NUM_WORDS = 40
DIM = 20
# Words of one to seven characters, some of which have n-grams in common.
WORDS = [f"{index * 7919:x}"[: 1 + index % 5] + "é" * (index % 3) for index in range(NUM_WORDS)]
CORPUS = np.random.default_rng(0).integers(NUM_WORDS, size=300_000).astype(np.int32)
COUNTS = (zipf(NUM_WORDS) * 200_000).astype(np.int64)


class Variant(NamedTuple):
    arch: str = "skipgram"
    objective: str = "binary"
    window: int = 5
    ngram_lengths: range = range(0)


VARIANTS = [
    Variant(arch, *rest)
    for arch, rest in product(
        ["skipgram", "cbow"], [("binary", 5), ("negative", 2, range(2, 4)), ("binary", 31)]
    )
]


def make_setup(variant, *assignments):
    config = settings(
        "noise.power=0.5",
        "vectors.subsample=0",
        f"vectors.arch={variant.arch}",
        f"vectors.objective={variant.objective}",
        f"vectors.window={variant.window}",
        *assignments,
    )
    plan = plan_vectors(config, COUNTS, CPU)
    bags = NgramVocabulary.from_words(WORDS, variant.ngram_lengths).input_bags(WORDS)
    return TrainingSetup.from_plan(plan, Sampler(plan, CORPUS, COUNTS, END, UNK), bags)


def with_random_tables(backend, setup, dim):
    random = np.random.default_rng(0)
    deviation = 0.4 * (DIM / dim) ** 0.5
    inputs = random.normal(0, deviation, (len(setup.input_usage.counts), dim))
    contexts = random.normal(0, deviation, (NUM_WORDS, dim))
    backend.load_tables(inputs.astype(np.float32), contexts.astype(np.float32))
    return backend


def make_core_backend(setup, dim=DIM):
    return with_random_tables(CoreBackend(setup, dim, threads=1), setup, dim)


def make_torch_backend(setup, runtime=CPU):
    return with_random_tables(TorchBackend(setup, DIM, runtime), setup, DIM)


def random_words_and_noise(setup, length):
    random = np.random.default_rng(0)
    is_end = random.random(length) < 0.15
    words = np.where(is_end, END, random.integers(2, NUM_WORDS, length))
    num_blocks = math.ceil(length / BLOCK_WORDS)
    noise = random.integers(NUM_WORDS, size=(num_blocks, setup.sampler.draws_per_block))
    return words.astype(np.int32), noise.astype(np.int32)


def as_tensor(ids):
    return torch.from_numpy(ids).long()


def copy_tables(backend):
    return [table.astype(np.float64) for table in backend.tables()]


def neighbour_weights(words, position, window):
    """Map each neighbour in the line to the chance that a window of random size reaches it."""
    weights = {}
    for other in range(max(position - window, 0), min(position + window + 1, len(words))):
        between = words[min(position, other) : max(position, other) + 1]
        if other != position and END not in between:
            distance = abs(other - position)
            weights[other] = np.mean([distance <= size for size in range(1, window + 1)])
    return weights


class Reference:
    """Plain SGD in float64, one pair at a time. A block reads the rows as they were before it."""

    def __init__(self, setup, backend, batch_words=BLOCK_WORDS):
        self.objective = setup.objective
        self.max_step = setup.max_step
        self.input_factors, self.context_factors = setup.rate_factors(batch_words)
        self.inputs, self.contexts = copy_tables(backend)

    def learn(self, words, noise, rate):
        """Return the two tables after learning from the words."""
        for block, noise_words in enumerate(noise):
            # Each word of the text and each noise word sums its updates, which are then clipped.
            self.input_updates = defaultdict(float)  # by position
            self.target_updates = defaultdict(float)  # by position
            self.noise_updates = defaultdict(float)  # by draw
            for position in range(block * BLOCK_WORDS, min((block + 1) * BLOCK_WORDS, len(words))):
                self.learn_position(words, position, noise_words, rate)
            for position, update in self.input_updates.items():
                self.move(self.inputs, self.input_factors, self.bag(words[position]), update)
            for position, update in self.target_updates.items():
                self.move(self.contexts, self.context_factors, [words[position]], update)
            for draw, update in self.noise_updates.items():
                self.move(self.contexts, self.context_factors, [noise_words[draw]], update)
        return self.inputs, self.contexts

    def bag(self, word):
        starts, rows = self.objective.bags
        return rows[starts[word] : starts[word + 1]]

    def move(self, table, factors, rows, update):
        step = factors[rows].mean() * np.linalg.norm(update)
        if step > self.max_step:
            update = update * self.max_step / step
        for row in rows:
            table[row] += factors[row] * update

    def learn_position(self, words, position, noise_words, rate):
        neighbours = neighbour_weights(words, position, self.objective.window)
        if not neighbours:
            return
        # Each of these maps positions in the text to their weights.
        if self.objective.is_cbow:
            sources, targets = neighbours, {position: 1}
        else:
            sources, targets = {position: 1}, neighbours
        input_vectors = [self.inputs[self.bag(words[source])].mean(0) for source in sources]
        hidden = np.average(input_vectors, axis=0, weights=list(sources.values()))

        hidden_update = np.zeros_like(hidden)
        noise_weight = sum(targets.values()) * self.objective.noise_ratio / len(noise_words)
        for draw, word in enumerate(noise_words):
            error = rate * noise_weight * (0 - self.probability(hidden, word))
            self.noise_updates[draw] += error * hidden
            hidden_update += error * self.contexts[word]
        for target, weight in targets.items():
            error = rate * weight * (1 - self.probability(hidden, words[target]))
            self.target_updates[target] += error * hidden
            hidden_update += error * self.contexts[words[target]]
        for source, weight in sources.items():
            self.input_updates[source] += weight * hidden_update

    def probability(self, hidden, word):
        """Return the model's probability that the word is a true target, and not noise."""
        score = hidden @ self.contexts[word] + self.objective.offsets[word]
        return 1 / (1 + np.exp(-score))


def assert_nearly_same_update(backend, expected_tables, old_tables):
    for table, expected, old in zip(copy_tables(backend), expected_tables, old_tables, strict=True):
        assert np.linalg.norm(table - expected) < 0.01 * np.linalg.norm(expected - old)


@pytest.mark.parametrize(("length", "dim"), [(1, 1), (48, 300), (150, DIM)])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_cores_update_equals_the_references(variant, length, dim, monkeypatch):
    monkeypatch.setattr(core_backend, "_MAX_MEMO_PERIOD", 1)  # So no word has a memo.
    setup = make_setup(variant)
    backend = make_core_backend(setup, dim)
    words, noise = random_words_and_noise(setup, length)
    old_tables = copy_tables(backend)
    expected_tables = Reference(setup, backend).learn(words, noise, 0.05)

    backend.word_model.learn(words, noise, 0.05)

    for table, expected, old in zip(copy_tables(backend), expected_tables, old_tables, strict=True):
        np.testing.assert_allclose(table, expected, atol=2e-5)
        has_moved = np.abs(table - old).max() > 0.001
        assert has_moved == (length > 1)


@pytest.mark.parametrize("arch", ["skipgram", "cbow"])
def test_memos_pass_all_their_updates_on_to_the_ngrams(arch):
    setup = make_setup(Variant(arch, ngram_lengths=range(2, 4)))
    backend = make_core_backend(setup)
    words, noise = random_words_and_noise(setup, 2000)
    old_tables = copy_tables(backend)
    expected_tables = Reference(setup, backend).learn(words, noise, 1e-4)

    backend.word_model.learn(words, noise, 1e-4)
    pending_updates = backend.state()["memos"][1::2]
    assert pending_updates.any()
    backend.word_model.learn(words, noise, 0)  # This only synchronises the memos.

    assert_nearly_same_update(backend, expected_tables, old_tables)


def padded_batch(setup, backend):
    """Return a batch in which no window crosses the first block's end, and a third is padding."""
    words, noise = random_words_and_noise(setup, backend.batch_words)
    words[BLOCK_WORDS - 1 : BLOCK_WORDS + 1] = END
    words[-backend.batch_words // 3 :] = END
    return words, noise


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_at_a_small_rate_a_torch_batch_follows_the_references_gradient(variant):
    setup = make_setup(variant)
    backend = make_torch_backend(setup)
    words, noise = padded_batch(setup, backend)
    old_tables = copy_tables(backend)
    expected_tables = Reference(setup, backend, backend.batch_words).learn(words, noise, 3e-4)

    backend.learn_batch(as_tensor(words), as_tensor(noise), 3e-4)

    assert_nearly_same_update(backend, expected_tables, old_tables)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_both_backends_clip_long_steps(variant):
    unclipped = make_setup(variant)
    setup = replace(unclipped, max_step=0.01)
    in_core = make_core_backend(setup)
    in_torch = make_torch_backend(setup)
    words, noise = padded_batch(setup, in_torch)
    words[BLOCK_WORDS:] = END
    old_tables = copy_tables(in_core)
    for_core = Reference(setup, in_core).learn(words, noise, 0.1)
    for_torch = Reference(setup, in_torch, in_torch.batch_words).learn(words, noise, 0.1)
    without_clipping = Reference(unclipped, in_core).learn(words, noise, 0.1)
    for clipped_table, unclipped_table in zip(for_core, without_clipping, strict=True):
        assert np.abs(clipped_table - unclipped_table).max() > setup.max_step

    in_core.word_model.learn(words, noise, 0.1)
    in_core.word_model.learn(np.tile(words, 40), np.tile(noise, (40, 1)), 0)  # for the memos
    in_torch.learn_batch(as_tensor(words), as_tensor(noise), 0.1)

    assert_nearly_same_update(in_core, for_core, old_tables)
    assert_nearly_same_update(in_torch, for_torch, old_tables)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_both_backends_report_the_same_loss(variant):
    setup = make_setup(variant)
    backend = make_torch_backend(setup)
    words, noise = padded_batch(setup, backend)
    words[BLOCK_WORDS:] = END  # The core measures only its first block.

    from_core = make_core_backend(setup).word_model.learn(words, noise, 0.0)
    from_torch = backend.learn_batch(as_tensor(words), as_tensor(noise), 0.0)

    assert from_core == pytest.approx(from_torch.tolist(), rel=1e-4)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_torch_batches_have_one_shape_and_read_nothing_back(variant):
    backend = make_torch_backend(make_setup(variant), TorchRuntime(torch.device("meta")))
    traces = []
    for length in (5, 30):
        with Recorder() as recorder:
            assert backend.learn([Chunk(np.array([[0, length]]), seed=0)], 0.1).is_meta
        trace = []
        calls_on_host = 0
        for operation, tensors in recorder.calls:
            trace.append((operation, [tensor.shape for tensor in tensors]))
            if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
                calls_on_host += 1
        assert calls_on_host == 4  # The words and the noise, and their copies to the device.
        traces.append(trace)
    assert traces[0] == traces[1]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_torch_batches_drop_no_word_even_if_every_bag_is_the_largest(variant):
    setup = make_setup(variant)
    backend = make_torch_backend(setup, TorchRuntime(torch.device("meta")))
    word = setup.objective.bags.sizes.argmax()
    if word == END:  # All the bags are of one size.
        word = 2
    batches = backend._batches(np.full(1000, word, np.int32))
    assert sum(np.count_nonzero(batch != END) for batch in batches) == 1000


def test_the_probability_of_keeping_a_word_is_word2vecs():
    keep_probs = keep_probabilities(np.array([9000, 900, 100]), 0.01)
    assert keep_probs == pytest.approx([(90**0.5 + 1) / 90, (9**0.5 + 1) / 9, 1])


def test_sampled_words_and_noise_follow_their_distributions():
    sampler = make_setup(Variant(), "vectors.subsample=0.01").sampler
    words, noise = sampler.sample(Chunk(np.array([[0, 100_000], [100_000, 300_000]]), seed=5))

    kept = np.bincount(words)
    given = np.bincount(CORPUS)
    assert kept[END] == given[END] + 2  # One is added after each span.
    assert kept[UNK] == 0
    assert kept[2:] / given[2:] == pytest.approx(keep_probabilities(COUNTS[2:], 0.01), rel=0.06)

    noise_weights = sampler.kept_counts[2:] ** 0.5
    noise_frequencies = np.bincount(noise.ravel())[2:] / noise.size
    assert noise_frequencies == pytest.approx(noise_weights / noise_weights.sum(), rel=0.1)


@pytest.mark.parametrize("objective", ["binary", "negative"])
def test_only_nce_corrects_for_its_noise(objective):
    offsets = make_setup(Variant(objective=objective), "noise.samples=7").objective.offsets
    unigram = zipf(NUM_WORDS)[2:]
    noise = unigram**0.5
    expected_odds = 1
    if objective == "binary":
        expected_odds = unigram / unigram.sum() / (7 * noise / noise.sum())
    assert np.exp(offsets[2:]) == pytest.approx(expected_odds, rel=0.01)
