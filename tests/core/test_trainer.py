"""The compiled training step against the plain one."""

import multiprocessing
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CPU, SAMPLE, run_cli, settings
from model_helpers import PLAN, encoded, random_model, without_tokens, zipf, zipf_ids
from numpy.linalg import norm

import nce_lm
from nce_lm import core
from nce_lm.devices import torch_setup as device
from nce_lm.devices.runtime import CoreRuntime
from nce_lm.lm.ngrams.counting import CountedPositions, count_ngrams
from nce_lm.lm.ngrams.pruning import prune_by_count
from nce_lm.lm.nn import networks
from nce_lm.lm.nn.gate import gate_features
from nce_lm.lm.training.core_learner import CoreLearner, can_train_in_core
from nce_lm.lm.training.learner import counted_corpus
from nce_lm.lm.training.step import make_torch_batch
from nce_lm.lm.training.torch_learner import TorchLearner
from nce_lm.training.batches import iterate_batches

SIZE = 60
IDS = zipf_ids(SIZE)
USUAL = "model.dim=16", "train.window=7", "train.sequences=13", "noise.samples=40"
CASES = [
    "model.ngrams=0",
    "model.ngrams=5 model.context=stream model.dim=80 train.window=24",
    "model.ngrams=8 model.tied=no noise.name=uniform noise.samples=1",
    "model.ngrams=3 model.dropout=0.3 train.activation_penalty=0.5 train.counted_tokens=2000",
    "model.ngrams=0 model.dropout=0.1 model.input_dropout=0.5",
    "model.ngrams=2 objective.name=binary objective.noise_ratio=2.5 noise.name=log-uniform",
    "model.ngrams=0 objective.name=binary objective.gamma=2 model.dim=32",
    "model.ngrams=4 objective.name=sampled-softmax objective.log_z_penalty=0.1 pruned",
    "model.ngrams=3 objective.name=ranking objective.log_z_penalty=0.1 noise.power=0.75",
]


def uniforms(first, shape):
    bits = (first + np.arange(np.prod(shape))).astype(np.uint32).reshape(shape)
    for factor in (0x45D9F3B, 0x2C1B3C6D, 0x297A2D39):
        bits = (bits ^ bits >> 16) * np.uint32(factor)
    return (bits >> 8) / 2**24


def with_the_cores_draws(learner, monkeypatch):
    """Its noise, and its masks, which are hashes."""
    steps, layers, draws = count(1), count(), CoreLearner(*corpus_and(learner.plan), CPU).draws

    def dropout(x, rate, generator):
        if not rate:
            return x
        step, layer = divmod(next(layers), 2)
        masks = uniforms(draws(step + 1)[1], (*x.shape[:2], 2, x.shape[2]))[:, :, layer]
        return x * torch.from_numpy(masks > rate) / (1 - rate)

    monkeypatch.setattr(networks, "dropout", dropout)
    learner.torch_step.noise.draw = lambda *_: torch.from_numpy(draws(next(steps))[0])


def corpus_and(plan):
    vocabulary = SimpleNamespace(unigram=lambda: zipf(SIZE), end_id=0)
    return SimpleNamespace(text=encoded(IDS), vocabulary=vocabulary, unigram=zipf(SIZE)), plan


def learner_of(case, threads, in_bf16=False):
    """With no threads, the plain one."""
    plan = settings(*PLAN, *USUAL, *case.removesuffix("pruned").split())
    assert can_train_in_core(plan, CPU)
    kind, runtime = (CoreLearner, CoreRuntime(threads, in_bf16)) if threads else (TorchLearner, CPU)
    learner, model = kind(*corpus_and(plan), runtime), random_model(plan.model, zipf(SIZE))
    for weight in model.parameters():
        weight.data *= 16 / plan.model.dim  # or a wide model's odds would go beyond e⁴¹
    learner.load_weights({name: x.numpy() for name, x in model.state_dict().items()})
    if plan.model.ngrams:
        most = plan.train.counted_tokens or len(IDS)
        learner.counts = count_ngrams(IDS, plan.model.ngrams, 0, SIZE, most)
    if case.endswith("pruned"):
        learner.counts = prune_by_count(learner.counts, 0.8 * learner.counts.num_bytes, None)
        assert learner.counts.min_counts.max() > 1
    return learner


def trained(learner, steps=4):
    """The losses and all that a checkpoint holds."""
    losses = [float(learner.learn(spent)) for spent in np.linspace(0.88, 0.94, steps)]
    return {"losses": np.array(losses), **learner.weights(), **learner.state()}


@pytest.mark.parametrize("case", [x for x in CASES if "ngrams=0" not in x])
def test_batches_have_the_counts_without_their_own_tokens(case):
    plan, counts = (learner := learner_of(case, 0)).plan, learner.counts
    data = iterate_batches(
        encoded(IDS), 0, plan.model.context, plan.train.window, plan.train.sequences, 0
    )
    for tokens, _ in islice(data, 4):
        batch = make_torch_batch(tokens, counted_corpus(IDS, counts, plan), CPU)
        found = counts.look_up_at(IDS, places := tokens.positions.ravel())
        counted = CountedPositions(len(IDS), plan.train.counted_tokens or len(IDS))
        expected = without_tokens(
            counts, found, counted.includes(places + 1 - found.context_length)
        )
        np.testing.assert_allclose(
            batch.gate_features.flatten(0, 1), gate_features(expected, CPU.device), 1e-5, 1e-6
        )


def test_both_learners_start_alike():
    plan = settings(*PLAN, *USUAL, "model.ngrams=8", "model.tied=no", "model.dim=64")
    ours, plain = (x(*corpus_and(plan), CPU) for x in (CoreLearner, TorchLearner))
    assert ours.parameters == plain.parameters and ours.weights().keys() == plain.weights().keys()
    for name, expected in plain.weights().items():
        assert ours.weights()[name].shape == expected.shape
        assert np.ptp(ours.weights()[name]) == pytest.approx(np.ptp(expected), rel=0.15), name


def test_its_noise_follows_q():
    learner = learner_of("model.ngrams=0 noise.power=0.5 noise.samples=1000", 1)
    draws = np.concatenate([learner.draws(step)[0] for step in range(200)])
    q = zipf(SIZE) ** 0.5
    np.testing.assert_allclose(np.bincount(draws) / len(draws), q / q.sum(), 0.08)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_it_takes_the_plain_steps(case, threads, monkeypatch):
    with_the_cores_draws(plain := learner_of(case, 0), monkeypatch)
    ours, expected = trained(learner_of(case, threads)), trained(plain)
    assert ours.keys() == expected.keys() - {"rank0.random"}
    for name, array in ours.items():
        tolerance = 1e-3 * float(abs(expected[name]).max()) if "dense" in name else 2e-5
        np.testing.assert_allclose(array, expected[name], 1e-3, tolerance, err_msg=name)


@pytest.mark.skipif(not core.HAS_FAST_BF16, reason="the processor has no fast bf16")
@pytest.mark.parametrize("shape", ["dim=48", "dim=80 model.dropout=0.2", "dim=272"])
def test_bf16_gives_fp32s_gradients_but_for_its_rounding(shape):
    case = f"model.ngrams=3 train.window=23 noise.samples=300 model.{shape}"
    ours, expected = (trained(learner_of(case, 1, x), 1) for x in (True, False))
    gradients = [x for x in expected if "dense.mean" in x and expected[x].ndim == 2]
    errors = [norm(ours[x] - expected[x]) / norm(expected[x]) for x in gradients]
    assert 1e-4 < max(errors) < 0.03


def test_threads_give_the_same_bits_every_time():
    first, second = (trained(learner_of(CASES[3], 3), steps=60) for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_a_failure_on_its_threads_reaches_the_caller():
    learner = learner_of("model.ngrams=3", 3)
    tokens, _ = next(iterate_batches(encoded(IDS), 0, "line", 7, 13, 0))
    with pytest.raises(ValueError, match="do not fit"):
        learner.step(tokens._replace(positions=tokens.positions + len(IDS)), 0.1)


def test_a_fork_can_drop_a_trainer_whose_threads_it_lacks():
    (held := [learner_of("model.ngrams=3", 3)])[0].learn(0.5)
    (child := multiprocessing.get_context("fork").Process(target=held.clear, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_masks_are_even_and_independent():
    draws = uniforms(2**31 - 5000, (4000, 64))
    assert abs((draws < 0.3).mean(0) - 0.3).max() < 0.03
    assert abs(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(128)).max() < 0.08


def test_a_callers_default_precision_does_not_reach_the_machine_code():
    torch.set_default_dtype(torch.float16)
    try:
        model = nce_lm.train(SAMPLE, settings={"model.dim": 16, "train.epochs": 1})
        assert torch.get_default_dtype() == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)
    assert model.evaluate().perplexity_known < model.info()["vocabulary_size"]


@pytest.mark.parametrize(("dim", "precision"), [(16, "fp32"), (272, "fp32"), (24, "bf16")])
def test_a_core_without_bf16_still_trains_what_it_can(dim, precision, monkeypatch):
    monkeypatch.setattr(device, "_is_fast_at_bf16", lambda _: True)
    monkeypatch.setattr(core, "HAS_FAST_BF16", False)
    options = "--dim", dim, "--epochs", 0.01, "--device", "cpu", "--set", "train.sequences=1"
    assert run_cli("train", SAMPLE, *options, "--json").json()["precision"] == precision
