"""The training step against a plain, dense one; and what it must never do."""

import copy
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from helpers import CPU
from model_helpers import (
    NCE_PAIRS,
    NETWORK_CHOICES,
    PAIRS,
    Recorder,
    make_step,
    model_config,
    plain_loss,
    random_batch,
    random_model,
    zipf,
)
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.lm.nn.networks import NETWORKS
from nce_lm.lm.training import graphs
from nce_lm.lm.training.learner import rate_factor

OBJECTIVES = ["binary", "ranking", "sampled-softmax", "softmax"]
VARIANTS = [
    ("model.tied=no",),
    ("model.tied=no", "objective.name=softmax"),
    ("objective.name=binary", "objective.gamma=2"),
    ("objective.name=binary", "objective.noise_ratio=2.5"),
    ("objective.name=binary", "objective.noise_ratio=1", "noise.name=batch"),
    *((f"objective.name={name}", "objective.log_z_penalty=0.1") for name in OBJECTIVES[1:]),
    *((f"objective.name={name}", "model.ngrams=3") for name in OBJECTIVES),
    ("model.layers=2", "model.dropout=0.3"),
    ("model.layers=2", "model.dropout=0.3", "model.ngrams=3"),
]
aten = torch.ops.aten
# torch has no kernel on `meta` for a rate that is a tensor. It works in place, so it needs none.
torch.library.impl("aten::_fused_adamw_.tensor_lr", "Meta", lambda *_, **__: None)


class PlainTrainer:
    """Dense tables, all V scores, every draw in a column of its own, and torch's AdamW."""

    def __init__(self, step):
        self.model = model = copy.deepcopy(step.model)
        self.tables = [table.weight.requires_grad_() for table in model.tables]
        self.noise, self.objective = copy.copy(step.noise), step.objective
        self.noise.merges_repeats = False
        self.generator = CPU.generator(0).set_state(step.generator.get_state())
        groups = [
            {
                "params": [w for w in model.parameters() if (w.dim() > 1) == decays],
                "weight_decay": 0.5 * decays,
            }
            for decays in (True, False)
        ]
        self.adam = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99))
        self.squares, self.state = defaultdict(list), ()
        self.owed = np.zeros((len(self.tables), len(self.tables[0])))

    def __call__(self, batch):
        inputs, starts, targets, features, _ = batch
        inputs, targets, model = inputs.long(), targets.long(), self.model
        hidden, self.state = model.network(
            self.tables[0][inputs], starts, self.state, self.generator
        )
        scores = (hidden @ self.tables[-1].T + model.log_unigram - model.gamma).flatten(0, 1)
        penalty, ratio = self.objective.log_z_penalty, self.objective.noise_ratio
        if self.objective.name == "softmax":
            words = torch.arange(scores.shape[1])
            losses = functional.cross_entropy(scores, targets.flatten(), reduction="none")
            chances = (-losses).exp()
            losses = losses + penalty * scores.logsumexp(1).square()
        else:
            words, target_log_q, log_q = self.draw(inputs, targets)
            target, noise = scores.gather(1, targets.view(-1, 1))[:, 0], scores.gather(1, words)
            sides = target, noise, target_log_q, log_q, words == targets.view(-1, 1)
            losses = plain_loss(self.objective.name, penalty, *sides, ratio)
            chances = (-plain_loss("sampled-softmax", 0, *sides)).exp()
        loss = losses.mean() + 0.1 * (hidden**2).mean()
        if model.gate:
            # The mixture's likelihood, with the objective's gradient for the softmax's.
            shares = model.gate(hidden, features).log_weights.exp().flatten(0, 1)
            chances = chances.detach() * (0.5 * (losses.detach() - losses)).exp()
            parts = torch.cat([chances[:, None], features[..., -4:].exp().reshape(24, 4)], 1)
            (loss - 0.5 * losses.mean() - (shares * parts).sum(1).log().mean()).backward()
        else:
            loss.backward()
        self.adam.step()
        self.adam.zero_grad()
        touched = [{*inputs.flatten().tolist()} for _ in self.tables[1:]]
        touched.append({*targets.flatten().tolist(), *words.flatten().tolist()})
        touched[0] |= {*inputs.flatten().tolist()}
        self.update_rows(touched)
        return loss.detach()

    def draw(self, inputs, targets):
        """A row of words for each token, and ln q of the targets and of those words."""
        draws = self.noise(targets, inputs, self.generator)
        words, log_q = draws.words, draws.log_q
        if self.noise.config.name == "batch":
            words = torch.stack([targets[:, torch.arange(4) != own].flatten() for own in range(4)])
            log_q = self.model.log_unigram[words]
        words, log_q = (x.expand(6, 4, -1).flatten(0, 1) for x in (words, log_q))
        return words, draws.target_log_q.flatten(), log_q

    def update_rows(self, touched):
        self.owed += 0.03 * 0.2
        for index, table in enumerate(self.tables):
            for row in touched[index]:
                gradient, squares = table.grad[row], self.squares[index, row]
                squares.insert(0, gradient.square().mean().item())
                mean = np.average(squares, weights=0.99 ** np.arange(len(squares)))
                table.data[row] *= np.exp(-self.owed[index, row])
                self.owed[index, row] = 0
                table.data[row] -= 0.03 * gradient / (mean**0.5 + 1e-9)
            table.grad = None


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("choices", PAIRS + VARIANTS, ids=" ".join)
def test_the_step_equals_a_plain_dense_reference(choices, merges):
    step = make_step(120, *choices)
    step.noise.merges_repeats = merges
    plain, gamma = PlainTrainer(step), step.model.gamma.item()
    for seed in range(4):
        batch = random_batch(120, seed)
        torch.testing.assert_close(step(batch, 1.0), plain(batch), rtol=1e-4, atol=1e-5)
    ours, theirs = step.model.state_dict(), plain.model.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    learnt = re.search("binary|penalty", str(choices)) and "objective.gamma=2" not in choices
    assert (ours["gamma"] != gamma) == bool(learnt)
    assert (gamma == 2) == ("objective.gamma=2" in choices)


@pytest.mark.parametrize("arch", NETWORKS)
def test_a_networks_gradient_with_a_carried_state_dropout_and_two_layers(arch):
    network = random_model(model_config(arch, dim=4, dropout=0.3), zipf(9)).network.double()
    x, starts = torch.randn(10, 2, 4, dtype=torch.float64), torch.zeros(10, 2, dtype=torch.bool)
    starts[7, 0] = True
    _, state = network(x[:5], starts[:5], (), None)
    names, weights = zip(*network.named_parameters(), strict=True)

    def hidden(x, *weights, state=state, seed=0):
        arguments = x, starts[5:], state, CPU.generator(seed)
        return torch.func.functional_call(
            network, dict(zip(names, weights, strict=True)), arguments
        )[0]

    inputs = x[5:].clone().requires_grad_(), *weights
    assert torch.autograd.gradcheck(hidden, inputs, fast_mode=True)
    assert not torch.allclose(hidden(*inputs), hidden(*inputs, state=()))
    assert not torch.allclose(hidden(*inputs), hidden(*inputs, seed=1))
    assert not any(tensor.requires_grad for tensor in state)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("tied", ["yes", "no"])
def test_the_optimizers_get_the_slope_of_the_loss(objective, tied):
    """By finite differences, in a second window, so with a carried state."""
    choices = (
        f"objective.name={objective}",
        f"model.tied={tied}",
        "model.layers=2",
        "model.dropout=0.3",
    )
    step = make_step(30, *choices)
    model, slopes = step.model.double(), {}
    step.dense.step = lambda _: (
        slopes.update({w: w.grad for w in model.parameters() if w.requires_grad})
        or model.zero_grad()
    )
    for rows, words in zip(step.rows, model.tables, strict=True):
        rows.step = lambda ids, sums, _, table=words.weight: slopes.update(
            {table: torch.zeros_like(table).index_add_(0, ids, sums.double())}
        )
    step(random_batch(30, 0), 1.0)
    state, random = step.state, step.generator.get_state()

    def loss():
        step.state = state
        step.generator.set_state(random)
        return step(random_batch(30, 1), 1.0).item()

    loss()
    for weight, slope in [*slopes.items()]:
        nudge = 1e-4 * torch.randn_like(weight)
        losses = [(weight.data.add_(nudge, alpha=sign), loss())[1] for sign in (1, -2, 1)]
        assert (losses[0] - losses[1]) / 2 == pytest.approx(
            (slope * nudge).sum().item(), rel=0.01, abs=2e-8
        )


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


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize(
    "choices", [*NCE_PAIRS, ("model.tied=no",), ("model.ngrams=3",)], ids=" ".join
)
def test_no_operation_reads_or_writes_a_whole_table(choices, merges):
    step = make_step(50_000, *choices)
    step.noise.merges_repeats = merges
    assert whole_table_operators(step, 50_000) == set()


def test_that_check_catches_the_softmax():
    assert whole_table_operators(make_step(50_000, "objective.name=softmax"), 50_000)


@pytest.mark.parametrize(
    "choices",
    [*VARIANTS, *NETWORK_CHOICES, *PAIRS, *(("model.ngrams=3", *pair) for pair in PAIRS)],
    ids=" ".join,
)
def test_the_accelerator_step_has_fixed_shapes_and_never_reads_back(choices):
    """On `meta` there are no values, so whatever would wait for one raises."""
    step = make_step(120, *choices, "model.dropout=0.1", runtime=TorchRuntime(torch.device("meta")))
    step(random_batch(120, 0), 1.0)
    traces = []
    for seed in (1, 2):
        batch = random_batch(120, seed)
        with Recorder() as recorder:
            assert step(batch, 1.0).is_meta
        traces.append([(op, [x.shape for x in tensors]) for op, tensors in recorder.calls])
        on_host = [
            op for op, tensors in recorder.calls if any(x.is_cpu and x.dim() for x in tensors)
        ]
        assert [op for op in on_host if op != aten.lift_fresh.default] == [
            aten._to_copy.default
        ] * 5
    assert traces[0] == traces[1]


def test_the_accelerator_step_of_the_default_model_has_few_operators():
    """Views launch nothing. The CPU's LSTM is one operator each way, as cuDNN's is."""
    step, launches = make_step(120, "model.ngrams=3", "train.activation_penalty=0"), []

    class Counting(TorchDispatchMode):  # a Recorder holds the gradients, so autograd copies them
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            launches.append(not operator.is_view and operator is not aten._unsafe_view.default)
            return operator(*args, **(kwargs or {}))

    step.noise.merges_repeats, batch = False, random_batch(120, 0)
    step(batch, 1.0)
    with Counting():
        step(batch, 1.0)
    assert 100 < sum(launches) <= 135


def recorded_on_the_cpu(work, _):
    """As a CUDA graph: numbers and addresses stay as they were recorded, and no Python runs."""
    with Recorder() as recorder:
        work()
    has_run = iter([True])  # by being recorded

    def replay():
        for operator, args, kwargs, result in [] if next(has_run, False) else recorder.whole:
            if not operator.is_view:
                with torch.set_grad_enabled(operator is aten.mkldnn_rnn_layer.default):
                    found = operator(*tree_map_only(torch.Tensor, lambda x: x.data, args), **kwargs)
                for place, new in zip(tree_leaves(result), tree_leaves(found), strict=True):
                    if place is not None and place.data_ptr() != new.data_ptr():
                        place.data.copy_(new)

    return replay


@pytest.mark.parametrize("choices", [*NETWORK_CHOICES, *PAIRS], ids=" ".join)
def test_a_replayed_step_equals_the_plain_one(choices, monkeypatch):
    monkeypatch.setattr(graphs, "recorded", recorded_on_the_cpu)
    steps = [make_step(120, *choices, "model.dropout=0.1", "model.ngrams=3") for _ in range(2)]
    steps[0].noise.merges_repeats = steps[1].noise.merges_repeats = False
    plain, replayed = (
        torch.stack([step(random_batch(120, seed), 1 / (1 + seed)) for seed in range(7)])
        for step in (steps[0], graphs.GraphedStep(steps[1]))
    )
    torch.testing.assert_close(replayed, plain)
    torch.testing.assert_close(steps[1].model.state_dict(), steps[0].model.state_dict())


@pytest.mark.parametrize("choices", PAIRS + NETWORK_CHOICES, ids=" ".join)
def test_bf16_follows_fp32_and_keeps_fp32_weights(choices):
    bf16 = TorchRuntime(CPU.device, torch.bfloat16)
    steps = [make_step(120, *choices, runtime=r) for r in (CPU, bf16)]
    for seed in range(3):
        exact, rounded = (step(random_batch(120, seed), 1.0).item() for step in steps)
        assert rounded != exact
        assert rounded == pytest.approx(exact, rel=0.02)
    assert {weight.dtype for weight in steps[1].model.state_dict().values()} == {torch.float32}


def test_the_schedule_rises_holds_and_falls_to_zero():
    factors = [rate_factor(progress) for progress in (0, 0.01, 0.2, 0.9, 1)]
    assert 0 < factors[0] < factors[1] < factors[2] == 1 > factors[3] > factors[4] == 0
