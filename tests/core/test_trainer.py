"""The compiled training step against the plain one."""

import multiprocessing
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    PLAN,
    SAMPLE,
    encoded,
    random_model,
    run_cli,
    settings,
    without_tokens,
    zipf,
    zipf_ids,
)

import nce_lm
from nce_lm import core
from nce_lm.devices import runtime as device
from nce_lm.ngrams.counting import Counted, count_ngrams
from nce_lm.ngrams.counts import features_of
from nce_lm.ngrams.pruning import with_floors
from nce_lm.nn import networks
from nce_lm.nn.noise import Statistics
from nce_lm.training.batches import batches
from nce_lm.training.fused import FusedStep, can_fuse
from nce_lm.training.step import Step, batch_of, counted_of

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


def with_hashed_masks(monkeypatch):
    layers, seed = count(), [0]

    def dropout(x, rate, generator):
        if not rate:
            return x
        if not (layer := next(layers) % 2):
            seed[0] = int(torch.randint(2**31, (), generator=generator))
        draws = uniforms(seed[0], (*x.shape[:2], 2, x.shape[2]))[:, :, layer]
        return x * torch.from_numpy(draws > rate) / (1 - rate)

    monkeypatch.setattr(networks, "dropout", dropout)


def trained(case, threads, steps=4, dtype=torch.float32):
    """With no threads, by the plain step. Returns the losses and all that a checkpoint holds."""
    plan = settings(*PLAN, *USUAL, *case.removesuffix("pruned").split())
    assert can_fuse(plan, CPU)
    model, counts, most = random_model(plan.model, zipf(SIZE)), None, plan.train.counted_tokens
    model.use_gamma(plan.objective)
    for weight in model.parameters():
        weight.data *= 16 / plan.model.dim  # or a wide model's odds would go beyond e⁴¹
    if plan.model.ngrams:
        counts = count_ngrams(IDS, plan.model.ngrams, 0, SIZE, most or len(IDS))
    if case.endswith("pruned"):
        counts = with_floors(counts, 0.8 * counts.byte_count, None)
        assert counts.floors.max() > 1
    step = Step(
        model, Statistics(zipf(SIZE)), plan, replace(CPU, threads=threads or 1, dtype=dtype)
    )
    fused, losses = threads and FusedStep(step, plan, IDS, counts), []
    data = batches(encoded(IDS), 0, plan.model.context, plan.train.window, plan.train.sequences, 0)
    for factor in np.linspace(0.2, 0.1, steps):
        tokens, _ = next(data)
        batch = batch_of(tokens, counted_of(IDS, counts, plan), CPU)
        if counts:
            found = counts.look_up_places(IDS, places := tokens.places.ravel())
            included = Counted(len(IDS), most or len(IDS)).includes(places + 1 - found.length)
            expected = features_of(without_tokens(counts, found, included))
            np.testing.assert_allclose(batch.features.flatten(0, 1), expected, 1e-5, 1e-6)
        losses.append(fused(tokens, factor) if fused else step(batch, factor))
    state = step.optimizer_state() | dict(enumerate(step.state))
    return {"losses": torch.stack(losses), **model.state_dict(), **state}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_it_takes_the_plain_steps(case, threads, monkeypatch):
    with_hashed_masks(monkeypatch)
    ours, expected = trained(case, threads), trained(case, 0)
    for name, tensor in expected.items():
        tolerance = 1e-3 * float(tensor.abs().max()) if "dense" in str(name) else 2e-5
        np.testing.assert_allclose(ours[name], tensor, 1e-3, tolerance, err_msg=name)


@pytest.mark.skipif(not core.HAS_FAST_BF16, reason="the processor has no fast bf16")
@pytest.mark.parametrize("shape", ["dim=48", "dim=80 model.dropout=0.2", "dim=272"])
def test_bf16_gives_fp32s_gradients_but_for_its_rounding(shape):
    case = f"model.ngrams=3 train.window=23 noise.samples=300 model.{shape}"
    ours, expected = (trained(case, 1, 1, x) for x in (torch.bfloat16, torch.float32))
    gradients = [x for x in expected if "dense.mean" in str(x) and expected[x].dim() == 2]
    errors = [float((ours[x] - expected[x]).norm() / expected[x].norm()) for x in gradients]
    assert 1e-4 < max(errors) < 0.03


def test_threads_give_the_same_bits_every_time():
    first, second = (trained(CASES[3], 3, steps=60) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def fused_step(ids):
    plan = settings(*PLAN, *USUAL, "model.ngrams=3")
    step = Step(
        random_model(plan.model, zipf(SIZE)), Statistics(zipf(SIZE)), plan, replace(CPU, threads=3)
    )
    tokens, _ = next(batches(encoded(IDS), 0, "line", plan.train.window, plan.train.sequences, 0))
    return partial(FusedStep(step, plan, ids, count_ngrams(IDS, 3, 0, SIZE)), tokens, 0.1)


def test_a_failure_on_its_threads_reaches_the_caller():
    with pytest.raises(ValueError, match="out of range"):
        fused_step(IDS + SIZE)()


def test_a_fork_can_drop_a_trainer_whose_threads_it_lacks():
    (held := [fused_step(IDS)])[0]()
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
