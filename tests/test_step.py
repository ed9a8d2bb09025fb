"""The training step against a plain, dense one; and what it must never do."""

import copy

import numpy as np
import pytest
import torch
from helpers import CPU, random_model, settings, zipf
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nce_lm.corpus.batches import Tokens
from nce_lm.noise import NOISES
from nce_lm.optim.schedule import rate_factor
from nce_lm.runtime.device import Runtime
from nce_lm.training.step import Step

PLAN = [
    "model.dim=8",
    "noise.samples=40",
    "train.learning_rate=0.01",
    "train.row_learning_rate=0.03",
    "train.weight_decay=0.5",
    "train.row_weight_decay=0.2",
    "train.activation_penalty=0.1",
]
OBJECTIVES = ["binary", "ranking", "softmax"]
aten = torch.ops.aten


def make_step(size, *assignments, runtime=CPU):
    plan = settings(*PLAN, *assignments)
    model = random_model(plan.model, zipf(size)).to(runtime.device)
    return Step(model, zipf(size), plan, runtime)


def random_batch(size, seed):
    random = np.random.default_rng(seed)
    inputs, targets = random.choice(size, (2, 6, 4), p=zipf(size)).astype(np.int32)
    starts = random.random((6, 4)) < 0.2
    starts[0] = True
    return Tokens(inputs, targets, starts)


class PlainTrainer:
    """A dense table, all V scores, every draw in a column of its own, and torch's AdamW."""

    def __init__(self, step):
        self.model = model = copy.deepcopy(step.model)
        self.table = model.words.weight.requires_grad_()
        self.noise, self.objective = step.noise, step.objective
        self.generator = CPU.generator(0).set_state(step.generator.get_state())
        groups = [
            {
                "params": [w for w in model.parameters() if (w.dim() > 1) == decays],
                "weight_decay": 0.5 * decays,
            }
            for decays in (True, False)
        ]
        self.adam = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99))
        self.squares = [[] for _ in self.table]
        self.owed = np.zeros(len(self.table))

    def __call__(self, batch):
        inputs, targets, starts = map(torch.from_numpy, batch)
        targets, model = targets.flatten().long(), self.model
        hidden = model.network(self.table[inputs], starts, (), None)[0].flatten(0, 1)
        scores = hidden @ self.table.T + model.log_unigram - model.gamma
        touched = range(len(self.table))
        if self.objective == "softmax":
            loss = functional.cross_entropy(scores, targets)
        else:
            draws = self.noise.draw(40, self.generator)
            touched = {*inputs.flatten().tolist(), *targets.tolist(), *draws.tolist()}
            delta = scores - (40 * self.noise.log_prob(torch.arange(len(self.table))).exp()).log()
            logits = torch.cat([delta.gather(1, targets[:, None]), delta[:, draws]], 1)
            if self.objective == "ranking":
                loss = -logits.log_softmax(1)[:, 0].mean()
            else:
                labels = (torch.arange(41) == 0).float().expand_as(logits)
                loss = 41 * functional.binary_cross_entropy_with_logits(logits, labels)
        loss = loss + 0.1 * (hidden**2).mean()
        loss.backward()
        self.adam.step()
        self.adam.zero_grad()
        self.owed += 0.03 * 0.2
        for row in touched:
            gradient = self.table.grad[row]
            self.squares[row].insert(0, gradient.square().mean().item())
            mean = np.average(self.squares[row], weights=0.99 ** np.arange(len(self.squares[row])))
            self.table.data[row] *= np.exp(-self.owed[row])
            self.owed[row] = 0
            self.table.data[row] -= 0.03 * gradient / (mean**0.5 + 1e-9)
        self.table.grad = None
        return loss.detach()


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_step_equals_a_plain_dense_reference(objective, noise, fixed_shapes):
    step = make_step(120, f"objective.name={objective}", f"noise.name={noise}")
    step.fixed_shapes = fixed_shapes
    plain = PlainTrainer(step)
    for seed in range(4):
        batch = random_batch(120, seed)
        torch.testing.assert_close(step(batch, 1.0), plain(batch), rtol=1e-4, atol=1e-5)
    ours, theirs = step.model.state_dict(), plain.model.state_dict()
    assert (ours["gamma"] != make_step(120).model.gamma) == (objective == "binary")
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        self.calls.append((operator, tensors))
        return result


def whole_table_operators(step, size):
    """Those that meet a tensor as long as the vocabulary, other than to pick rows from it."""
    with Recorder() as recorder:
        step(random_batch(size, 0), 1.0)
    found = set()
    for operator, tensors in recorder.calls:
        if operator.overloadpacket in (aten.index_select, aten.index):
            tensors = tensors[1:]
        elif operator.overloadpacket is aten.index_copy_:
            tensors = tensors[1:-1]
        if any(tensor.numel() >= size for tensor in tensors if tensor.dtype != torch.uint8):
            found.add(operator)  # the bytes left out are the LSTM kernel's workspace
    return found


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("objective", ["binary", "ranking"])
def test_no_operation_reads_or_writes_a_whole_table(objective, noise, fixed_shapes):
    step = make_step(50_000, f"objective.name={objective}", f"noise.name={noise}")
    step.fixed_shapes = fixed_shapes
    assert whole_table_operators(step, 50_000) == set()


def test_that_check_catches_the_softmax():
    assert whole_table_operators(make_step(50_000, "objective.name=softmax"), 50_000)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_accelerator_step_has_fixed_shapes_and_never_reads_back(objective, noise):
    """On `meta` there are no values, so whatever would wait for one raises."""
    choices = f"objective.name={objective}", f"noise.name={noise}", "model.dropout=0.1"
    step = make_step(120, *choices, "model.layers=2", runtime=Runtime(torch.device("meta")))
    step(random_batch(120, 0), 1.0)
    traces = []
    for seed in (1, 2):
        with Recorder() as recorder:
            assert step(random_batch(120, seed), 1.0).is_meta
        traces.append([(op, [x.shape for x in tensors]) for op, tensors in recorder.calls])
        on_host = [
            op for op, tensors in recorder.calls if any(x.is_cpu and x.dim() for x in tensors)
        ]
        assert [op for op in on_host if op != aten.lift_fresh.default] == [
            aten._to_copy.default
        ] * 3
    assert traces[0] == traces[1]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_bf16_follows_fp32_and_keeps_fp32_weights(objective):
    bf16 = Runtime(CPU.device, torch.bfloat16)
    steps = [make_step(120, f"objective.name={objective}", runtime=r) for r in (CPU, bf16)]
    for seed in range(3):
        exact, rounded = (step(random_batch(120, seed), 1.0).item() for step in steps)
        assert rounded != exact
        assert rounded == pytest.approx(exact, rel=0.02)
    assert {weight.dtype for weight in steps[1].model.state_dict().values()} == {torch.float32}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_step_on_a_gpu_never_waits_for_it(objective):
    runtime = Runtime(torch.device("cuda", 0), torch.bfloat16)
    step = make_step(120, f"objective.name={objective}", "model.dropout=0.1", runtime=runtime)
    first = step(random_batch(120, 0), 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step(random_batch(120, 0), 1.0) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first


def test_the_schedule_rises_holds_and_falls_to_zero():
    factors = [rate_factor(progress) for progress in (0, 0.01, 0.2, 0.9, 1)]
    assert 0 < factors[0] < factors[1] < factors[2] == 1 > factors[3] > factors[4] == 0
