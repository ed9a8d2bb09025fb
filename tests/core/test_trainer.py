"""The core's training step for a language model, checked against the reference step in torch."""

import multiprocessing
from functools import partial
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CPU, SAMPLE, run_cli, settings
from model_helpers import PLAN, encoded, random_model, without_tokens, zipf, zipf_ids
from numpy.linalg import norm
from plain_cache import history_of, plain_evidence

import nce_lm
from nce_lm import core
from nce_lm.devices import torch_setup
from nce_lm.devices.runtime import CoreRuntime
from nce_lm.lm.ngrams.counting import CountedPositions, count_ngrams
from nce_lm.lm.ngrams.pruning import prune_by_count
from nce_lm.lm.nn import networks
from nce_lm.lm.nn.gate import gate_features
from nce_lm.lm.training.core_learner import CoreLearner, can_train_in_core
from nce_lm.lm.training.core_noise import step_seed
from nce_lm.lm.training.step import make_torch_batch
from nce_lm.lm.training.torch_learner import TorchLearner
from nce_lm.nce.noise import Draws
from nce_lm.training.batches import iterate_batches

VOCABULARY_SIZE = 60
END_ID = 0
UNIGRAM = zipf(VOCABULARY_SIZE)
IDS = zipf_ids(VOCABULARY_SIZE)
# It has as much of a `Corpus` as a learner reads.
CORPUS = SimpleNamespace(
    text=encoded(IDS),
    vocabulary=SimpleNamespace(unigram=lambda: UNIGRAM, end_id=END_ID),
    unigram=UNIGRAM,
)
BIGRAMS = count_ngrams(IDS, 2, END_ID, VOCABULARY_SIZE).bigram_counts()
DEFAULT_SIZES = "model.dim=16", "train.window=7", "train.sequences=13", "noise.samples=40"

# A case is some settings. If it ends with "pruned", the model's counts are pruned too.
WITH_DROPOUT = (
    "model.ngrams=3 model.dropout=0.3 train.activation_penalty=0.5 train.counted_tokens=2000"
)
BIGRAM_NOISE = "noise.name=bigram noise.shared=no"
BATCH_NOISE = "noise.name=batch noise.samples=null"
CASES = [
    "model.ngrams=0",
    "model.ngrams=5 model.context=stream model.dim=80 train.window=24",
    "model.ngrams=3 model.context=stream model.cache=yes model.dim=32",
    "model.ngrams=8 model.cache=yes model.tied=no model.dropout=0.2",
    "model.ngrams=8 model.tied=no noise.name=uniform noise.samples=1",
    WITH_DROPOUT,
    "model.ngrams=0 model.dropout=0.1 model.input_dropout=0.5",
    "model.ngrams=2 objective.name=binary objective.noise_ratio=2.5 noise.name=log-uniform",
    "model.ngrams=0 objective.name=binary objective.gamma=2 model.dim=32",
    "model.ngrams=4 objective.name=sampled-softmax objective.log_z_penalty=0.1 pruned",
    "model.ngrams=3 objective.name=ranking objective.log_z_penalty=0.1 noise.power=0.75",
    "model.ngrams=0 objective.name=negative",
    "model.ngrams=0 noise.shared=no noise.samples=25 model.dim=32",
    "model.ngrams=0 noise.shared=no noise.samples=16 noise.name=uniform model.tied=no",
    "model.ngrams=3 noise.shared=no noise.samples=1 objective.name=binary objective.noise_ratio=3",
    f"model.ngrams=0 {BIGRAM_NOISE}",
    f"model.ngrams=3 {BIGRAM_NOISE} objective.name=negative model.dropout=0.2",
    f"model.ngrams=0 {BIGRAM_NOISE} objective.name=sampled-softmax objective.log_z_penalty=0.1",
    f"model.ngrams=0 {BATCH_NOISE}",
    f"model.ngrams=3 {BATCH_NOISE} objective.name=negative",
    f"model.ngrams=3 {BATCH_NOISE} objective.name=binary objective.noise_ratio=7 train.sequences=2",
]
CASES_WITH_COUNTS = [case for case in CASES if "ngrams=0" not in case]


def config_for(case):
    config = settings(*PLAN, *DEFAULT_SIZES, *case.removesuffix("pruned").split())
    assert can_train_in_core(config, CPU)
    return config


def core_learner(case, threads, uses_bf16=False):
    learner = CoreLearner(CORPUS, config_for(case), CoreRuntime(threads, uses_bf16), BIGRAMS)
    return with_weights_and_counts(learner, case)


def torch_learner(case):
    return with_weights_and_counts(TorchLearner(CORPUS, config_for(case), CPU, BIGRAMS), case)


def with_weights_and_counts(learner, case):
    """Give the learner random weights and the corpus's counts, the same at every call."""
    config = learner.config
    model = random_model(config.model, UNIGRAM)
    for weight in model.parameters():
        weight.data *= 16 / config.model.dim  # Otherwise a wide model's odds would go beyond e⁴¹.
    learner.load_weights({name: tensor.numpy() for name, tensor in model.state_dict().items()})
    if config.model.ngrams:
        max_tokens = config.train.counted_tokens or len(IDS)
        learner.counts = count_ngrams(IDS, config.model.ngrams, END_ID, VOCABULARY_SIZE, max_tokens)
    if case.endswith("pruned"):
        learner.counts = prune_by_count(learner.counts, 0.8 * learner.counts.num_bytes, None)
        assert learner.counts.min_counts.max() > 1
    return learner


def train_for(learner, steps):
    """Take the steps, and return their losses together with all that a checkpoint would hold."""
    losses = [float(learner.learn(spent)) for spent in np.linspace(0.88, 0.94, steps)]
    return {"losses": np.array(losses), **learner.weights(), **learner.state()}


def batches_for(config):
    train = config.train
    context = config.model.context
    return iterate_batches(CORPUS.text, END_ID, context, train.window, train.sequences, seed=0)


def dropout_uniforms(seed, shape):
    """Return the numbers in [0, 1) behind the core's dropout masks: hashes of seed + index."""
    bits = (seed + np.arange(np.prod(shape))).astype(np.uint32).reshape(shape)
    for factor in (0x45D9F3B, 0x2C1B3C6D, 0x297A2D39):
        bits = (bits ^ (bits >> 16)) * np.uint32(factor)
    return (bits >> 8) / 2**24


def log_q(noise, words, previous):
    """Return ln q of the words, as one of torch's noises has it."""
    return noise.log_q(words, previous) if noise.config.name == "bigram" else noise.log_q[words]


def use_the_cores_draws(learner, monkeypatch):
    """Make torch's learner draw the same noise and the same dropout masks as the core would."""
    in_core = CoreLearner(CORPUS, learner.config, CPU, BIGRAMS)
    noise = learner.torch_step.noise
    step_numbers = count(1)
    dropout_calls = count()

    def draw_noise(targets, previous, generator):
        words = in_core.draw_noise(next(step_numbers), previous.int().numpy())
        words = torch.from_numpy(words).long()
        return Draws(
            words, log_q(noise, words, previous[..., None]), log_q(noise, targets, previous)
        )

    def dropout(values, rate, generator):
        if not rate:
            return values
        # Each step has two masks: one for the LSTM's input, and then one for its output.
        step_index, mask_index = divmod(next(dropout_calls), 2)
        window, sequences, dim = values.shape
        dropout_seed = step_seed(learner.config.train.seed, step_index + 1) >> 32
        uniforms = dropout_uniforms(dropout_seed, (window, sequences, 2, dim))
        is_kept = torch.from_numpy(uniforms[:, :, mask_index] > rate)
        return values * is_kept / (1 - rate)

    if learner.config.noise.name != "batch":  # That draws nothing.
        draw_noise.merges_repeats = True
        learner.torch_step.noise = draw_noise
    monkeypatch.setattr(networks, "dropout", dropout)


@pytest.mark.parametrize("case", CASES_WITH_COUNTS)
def test_a_batchs_gate_features_leave_each_token_out_of_the_counts(case):
    learner = torch_learner(case)
    config, counts = learner.config, learner.counts
    counted_positions = CountedPositions(len(IDS), config.train.counted_tokens or len(IDS))
    for tokens, _ in islice(batches_for(config), 4):
        batch = make_torch_batch(tokens, learner.counted_corpus, CPU)

        positions = tokens.positions.ravel()
        matches = counts.look_up_at(IDS, positions)
        # An n-gram is counted if the position of its second word is.
        second_word_positions = positions + 1 - matches.context_length
        is_counted = counted_positions.includes(second_word_positions)
        cache = None
        if config.model.cache:
            histories = [history_of(IDS, position, config.model.context) for position in positions]
            rows = map(partial(plain_evidence, UNIGRAM), histories, IDS[positions])
            cache = np.array(list(rows), np.float32).T
            cache[:, positions % 16 == 0] = 0  # These tokens see an empty cache.
        left_out = without_tokens(counts, matches, is_counted)
        expected = gate_features(left_out.token_counts(), CPU.device, cache)
        features = batch.gate_features.flatten(0, 1)
        np.testing.assert_allclose(features, expected, rtol=1e-5, atol=1e-6)


def test_both_learners_start_with_weights_of_the_same_shapes_and_ranges():
    config = config_for("model.ngrams=8 model.tied=no model.dim=64 model.cache=yes")
    in_core = CoreLearner(CORPUS, config, CPU)
    in_torch = TorchLearner(CORPUS, config, CPU)
    assert in_core.parameters == in_torch.parameters
    assert in_core.weights().keys() == in_torch.weights().keys()
    for name, expected in in_torch.weights().items():
        weight = in_core.weights()[name]
        assert weight.shape == expected.shape
        assert np.ptp(weight) == pytest.approx(np.ptp(expected), rel=0.15), name


def test_the_noise_follows_its_distribution():
    learner = core_learner("model.ngrams=0 noise.power=0.5 noise.samples=1000", threads=1)
    noise = np.concatenate([learner.draw_noise(step, IDS) for step in range(200)])
    weights = UNIGRAM**0.5
    np.testing.assert_allclose(np.bincount(noise) / len(noise), weights / weights.sum(), rtol=0.08)


@pytest.mark.parametrize("previous", [0, 1, 7, VOCABULARY_SIZE - 1])
def test_each_tokens_bigram_noise_follows_the_q_that_torch_states(previous):
    case = f"model.ngrams=0 {BIGRAM_NOISE} noise.samples=50"
    words = core_learner(case, threads=1).draw_noise(1, np.full((100, 40), previous, np.int32))
    noise = torch_learner(case).torch_step.noise
    q = noise.log_q(torch.arange(VOCABULARY_SIZE), torch.tensor(previous)).exp().numpy()
    expected = words.size * q
    deviations = (np.bincount(words.ravel()) - expected) / expected**0.5
    assert abs(deviations).max() < 4.5
    assert len(np.unique(words.reshape(4000, 50), axis=0)) == 4000  # No two tokens share draws.


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_the_core_takes_the_same_steps_as_torch(case, threads, monkeypatch):
    reference = torch_learner(case)
    use_the_cores_draws(reference, monkeypatch)
    actual = train_for(core_learner(case, threads), steps=4)
    expected = train_for(reference, steps=4)
    assert actual.keys() == expected.keys() - {"rank0.random"}
    for name, array in actual.items():
        is_adamw_state = "dense" in name
        tolerance = 1e-3 * float(abs(expected[name]).max()) if is_adamw_state else 2e-5
        np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=tolerance, err_msg=name)


@pytest.mark.skipif(not core.HAS_FAST_BF16, reason="the processor has no fast bf16")
@pytest.mark.parametrize(
    "shape", ["dim=48", "dim=80 model.dropout=0.2", "dim=272", f"dim=48 {BATCH_NOISE}"]
)
def test_bf16_gives_the_gradients_of_fp32_up_to_rounding(shape):
    case = f"model.ngrams=3 train.window=23 noise.samples=300 model.{shape}"
    rounded = train_for(core_learner(case, threads=1, uses_bf16=True), steps=1)
    exact = train_for(core_learner(case, threads=1), steps=1)
    # After one step, AdamW's running mean is a multiple of the gradient.
    matrices = [name for name in exact if "dense.mean" in name and exact[name].ndim == 2]
    errors = [norm(rounded[name] - exact[name]) / norm(exact[name]) for name in matrices]
    assert 1e-4 < max(errors) < 0.03


@pytest.mark.parametrize("noise", ["", BIGRAM_NOISE, BATCH_NOISE])
def test_threads_give_the_same_bits_every_time(noise):
    first = train_for(core_learner(f"{WITH_DROPOUT} {noise}", threads=3), steps=60)
    second = train_for(core_learner(f"{WITH_DROPOUT} {noise}", threads=3), steps=60)
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_a_failure_on_the_cores_threads_reaches_the_caller():
    learner = core_learner("model.ngrams=3", threads=3)
    tokens, _ = next(batches_for(learner.config))
    beyond_the_corpus = tokens._replace(positions=tokens.positions + len(IDS))
    with pytest.raises(ValueError, match="do not fit"):
        learner.step(beyond_the_corpus, 0.1)


def test_a_forked_child_can_drop_a_trainer_whose_threads_it_lacks():
    only_reference = [core_learner("model.ngrams=3", threads=3)]
    only_reference[0].learn(0.5)  # This starts the threads.
    child = multiprocessing.get_context("fork").Process(target=only_reference.clear, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_dropout_masks_are_even_and_independent():
    uniforms = dropout_uniforms(seed=2**31 - 5000, shape=(4000, 64))
    dropped_fractions = (uniforms < 0.3).mean(0)
    assert abs(dropped_fractions - 0.3).max() < 0.03
    neighbouring_rows = np.hstack([uniforms[1:], uniforms[:-1]])
    assert abs(np.corrcoef(neighbouring_rows.T) - np.eye(128)).max() < 0.08


def test_a_callers_default_dtype_does_not_reach_the_core():
    torch.set_default_dtype(torch.float16)
    try:
        model = nce_lm.train(SAMPLE, settings={"model.dim": 16, "train.epochs": 1})
        assert torch.get_default_dtype() == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)
    assert model.evaluate().perplexity_known < model.info()["vocabulary_size"]


@pytest.mark.parametrize(("dim", "precision"), [(16, "fp32"), (272, "fp32"), (24, "bf16")])
def test_a_core_without_bf16_still_trains_what_it_can(dim, precision, monkeypatch):
    """Only torch has bf16 here, and it gets only the width that is no multiple of 16."""
    monkeypatch.setattr(torch_setup, "_is_fast_at_bf16", lambda _: True)
    monkeypatch.setattr(core, "HAS_FAST_BF16", False)
    options = "--dim", dim, "--epochs", 0.01, "--device", "cpu", "--set", "train.sequences=1"
    assert run_cli("train", SAMPLE, *options, "--json").json()["precision"] == precision
