"""The training step in torch: that it computes the right update, and does so cheaply.

It is compared with a naive dense implementation and with finite differences. Its operators are then
watched, to see that none touches a whole table, and that a GPU would never make the host wait.
"""

import copy
from collections import defaultdict
from functools import partial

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
    record_graph_on_cpu,
    zipf,
)
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.lm.nn.networks import NETWORKS
from nce_lm.lm.training import graphs
from nce_lm.lm.training.learner import rate_factor

aten = torch.ops.aten

VOCABULARY_SIZE = 120
LARGE_VOCABULARY_SIZE = 50_000  # Only a table of words is this large.
WINDOW, SEQUENCES = 6, 4  # The shape of a `random_batch`.

OBJECTIVES = ["binary", "ranking", "sampled-softmax", "negative", "softmax"]
# Settings that the PAIRS of objective and noise leave untried.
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

# torch has no kernel on `meta` for a rate that is a tensor. It works in place, so it needs none.
torch.library.impl("aten::_fused_adamw_.tensor_lr", "Meta", lambda *_, **__: None)


# The update is right.


class NaiveStep:
    """A step with dense tables, every word's score, a column for every draw, and torch's AdamW.

    It starts from a copy of a real step. Its rates are those of `PLAN` in model_helpers.py.
    """

    DENSE_RATE = 0.01
    DENSE_DECAY = 0.5
    ROW_RATE = 0.03
    ROW_DECAY = 0.2
    ACTIVATION_PENALTY = 0.1
    MIN_SOFTMAX_WEIGHT = 0.5

    def __init__(self, step):
        self.model = copy.deepcopy(step.model)
        self.tables = [table.weight.requires_grad_() for table in self.model.tables]
        self.objective = step.objective
        self.noise = copy.copy(step.noise)
        self.noise.merges_repeats = False
        self.generator = CPU.generator(0).set_state(step.generator.get_state())
        self.recurrent_state = ()

        matrices = [weight for weight in self.model.parameters() if weight.dim() > 1]
        others = [weight for weight in self.model.parameters() if weight.dim() <= 1]
        groups = [
            {"params": matrices, "weight_decay": self.DENSE_DECAY},
            {"params": others, "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, lr=self.DENSE_RATE, betas=(0.9, 0.99))
        # By table and row: the mean square of each of its gradients, with the latest first.
        self.mean_squares = defaultdict(list)
        self.unpaid_decay = np.zeros((len(self.tables), len(self.tables[0])))

    def __call__(self, batch):
        model = self.model
        inputs, targets = batch.inputs.long(), batch.targets.long()
        hidden, self.recurrent_state = model.network(
            self.tables[0][inputs], batch.starts_history, self.recurrent_state, self.generator
        )
        scores = (hidden @ self.tables[-1].T + model.log_unigram - model.gamma).flatten(0, 1)
        if self.objective.name == "softmax":
            losses, softmax_probs, scored_words = self.softmax_losses(scores, targets)
        else:
            losses, softmax_probs, scored_words = self.nce_losses(scores, inputs, targets)
        loss = losses.mean() + self.ACTIVATION_PENALTY * (hidden**2).mean()

        training_loss = loss
        if model.gate:
            training_loss = loss + self.gate_term(hidden, batch, losses, softmax_probs)
        training_loss.backward()
        self.adam.step()
        self.adam.zero_grad()

        rows_read = [set() for _ in self.tables]
        rows_read[0].update(inputs.flatten().tolist())
        rows_read[-1].update(targets.flatten().tolist(), scored_words.flatten().tolist())
        self.update_rows(rows_read)
        return loss.detach()

    def softmax_losses(self, scores, targets):
        """Return each target's loss and its probability, and the words that were scored."""
        cross_entropies = functional.cross_entropy(scores, targets.flatten(), reduction="none")
        losses = cross_entropies + self.objective.log_z_penalty * scores.logsumexp(1).square()
        return losses, (-cross_entropies).exp(), torch.arange(scores.shape[1])

    def nce_losses(self, scores, inputs, targets):
        """Return the same as `softmax_losses`, with the probabilities estimated from the noise."""
        words, target_log_q, noise_log_q = self.draw_noise(inputs, targets)
        target_column = targets.view(-1, 1)
        target_scores = scores.gather(1, target_column)[:, 0]
        noise_scores = scores.gather(1, words)
        terms = target_scores, noise_scores, target_log_q, noise_log_q, words == target_column
        objective = self.objective
        losses = plain_loss(objective.name, objective.log_z_penalty, *terms, objective.noise_ratio)
        return losses, (-plain_loss("sampled-softmax", 0, *terms)).exp(), words

    def draw_noise(self, inputs, targets):
        """Return a row of noise words for each token, and ln q of the targets and of the noise."""
        draws = self.noise(targets, inputs, self.generator)
        words, log_q = draws.words, draws.log_q
        if self.noise.config.name == "batch":  # A sequence's noise is the others' targets.
            is_other = ~torch.eye(SEQUENCES, dtype=torch.bool)
            words = torch.stack([targets[:, columns].flatten() for columns in is_other])
            log_q = self.model.log_unigram[words]
        words = words.expand(WINDOW, SEQUENCES, -1).flatten(0, 1)
        log_q = log_q.expand(WINDOW, SEQUENCES, -1).flatten(0, 1)
        return words, draws.target_log_q.flatten(), log_q

    def gate_term(self, hidden, batch, losses, softmax_probs):
        """Return what a gate adds to the loss, written as the likelihood of the whole model.

        Only MIN_SOFTMAX_WEIGHT of the objective's loss stays as it is. The rest enters through the
        softmax's probability, which keeps its value but takes the objective's gradient.
        """
        moved = 1 - self.MIN_SOFTMAX_WEIGHT
        softmax_probs = softmax_probs.detach() * (moved * (losses.detach() - losses)).exp()
        # With trigrams, the last four features are the log-probabilities under the counts.
        observed_probs = batch.gate_features[..., -4:].exp().flatten(0, 1)
        component_probs = torch.cat([softmax_probs[:, None], observed_probs], 1)
        gate_weights = self.model.gate(hidden, batch.gate_features).log_weights.exp().flatten(0, 1)
        log_likelihood = (gate_weights * component_probs).sum(1).log().mean()
        return -moved * losses.mean() - log_likelihood

    def update_rows(self, rows_read):
        """Apply RMSProp to those rows of each table, after all the decay that they have missed."""
        self.unpaid_decay += self.ROW_RATE * self.ROW_DECAY
        for index, table in enumerate(self.tables):
            for row in rows_read[index]:
                gradient = table.grad[row]
                history = self.mean_squares[index, row]
                history.insert(0, gradient.square().mean().item())
                mean_square = np.average(history, weights=0.99 ** np.arange(len(history)))
                table.data[row] *= np.exp(-self.unpaid_decay[index, row])
                self.unpaid_decay[index, row] = 0
                table.data[row] -= self.ROW_RATE * gradient / (mean_square**0.5 + 1e-9)
            table.grad = None


@pytest.mark.parametrize("merges_repeats", [False, True])
@pytest.mark.parametrize("choices", PAIRS + VARIANTS, ids=" ".join)
def test_the_step_equals_a_naive_dense_one(choices, merges_repeats):
    step = make_step(VOCABULARY_SIZE, *choices)
    step.noise.merges_repeats = merges_repeats
    naive = NaiveStep(step)
    first_gamma = step.model.gamma.item()
    for seed in range(4):
        batch = random_batch(VOCABULARY_SIZE, seed)
        torch.testing.assert_close(step(batch, 1.0), naive(batch), rtol=1e-4, atol=1e-5)
    weights = step.model.state_dict()
    torch.testing.assert_close(weights, naive.model.state_dict(), rtol=1e-3, atol=1e-4)

    is_gamma_fixed = "objective.gamma=2" in choices
    loss_depends_on_gamma = any(
        word in " ".join(choices) for word in ("binary", "negative", "penalty")
    )
    assert (weights["gamma"] != first_gamma) == (loss_depends_on_gamma and not is_gamma_fixed)
    assert (first_gamma == 2) == is_gamma_fixed


@pytest.mark.parametrize("arch", NETWORKS)
def test_a_networks_gradient_with_a_carried_state_dropout_and_two_layers(arch):
    network = random_model(model_config(arch, dim=4, dropout=0.3), zipf(9)).network.double()
    vectors = torch.randn(10, 2, 4, dtype=torch.float64)  # Two windows, of five tokens each.
    starts_history = torch.zeros(10, 2, dtype=torch.bool)
    starts_history[7, 0] = True
    _, carried_state = network(vectors[:5], starts_history[:5], (), None)
    names, weights = zip(*network.named_parameters(), strict=True)

    def run_second_window(window, *weights, state=carried_state, seed=0):
        weights_by_name = dict(zip(names, weights, strict=True))
        arguments = window, starts_history[5:], state, CPU.generator(seed)
        hidden, _ = torch.func.functional_call(network, weights_by_name, arguments)
        return hidden

    inputs = (vectors[5:].clone().requires_grad_(), *weights)
    assert torch.autograd.gradcheck(run_second_window, inputs, fast_mode=True)
    # The carried state and the dropout masks both had an effect.
    assert not torch.allclose(run_second_window(*inputs), run_second_window(*inputs, state=()))
    assert not torch.allclose(run_second_window(*inputs), run_second_window(*inputs, seed=1))
    assert not any(tensor.requires_grad for tensor in carried_state)


def intercept_gradients(step):
    """Stop the step's optimizers from updating. Return a dict that gets each weight's gradient."""
    gradients = {}

    def record_dense(_step_constants):
        for weight in step.model.parameters():
            if weight.requires_grad:
                gradients[weight] = weight.grad
        step.model.zero_grad()

    def record_rows(table, ids, sums, _step_constants):
        gradients[table] = torch.zeros_like(table).index_add_(0, ids, sums.double())

    step.dense_optimizer.step = record_dense
    for optimizer, table in zip(step.row_optimizers, step.model.tables, strict=True):
        optimizer.step = partial(record_rows, table.weight)
    return gradients


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("tied", ["yes", "no"])
def test_the_optimizers_get_the_gradient_of_the_loss(objective, tied):
    """It is checked by finite differences, in a second window so that a state is carried."""
    choices = f"objective.name={objective}", f"model.tied={tied}"
    step = make_step(30, *choices, "model.layers=2", "model.dropout=0.3")
    step.model.double()
    gradients = intercept_gradients(step)
    step(random_batch(30, seed=0), 1.0)
    recurrent_state = step.recurrent_state
    random_state = step.generator.get_state()

    def second_loss():
        step.recurrent_state = recurrent_state
        step.generator.set_state(random_state)
        return step(random_batch(30, seed=1), 1.0).item()

    second_loss()
    for weight, gradient in list(gradients.items()):
        nudge = 1e-4 * torch.randn_like(weight)
        weight.data.add_(nudge)
        loss_above = second_loss()
        weight.data.sub_(2 * nudge)
        loss_below = second_loss()
        weight.data.add_(nudge)
        expected = (gradient * nudge).sum().item()
        assert (loss_above - loss_below) / 2 == pytest.approx(expected, rel=0.01, abs=2e-8)


@pytest.mark.parametrize("choices", PAIRS + NETWORK_CHOICES, ids=" ".join)
def test_bf16_follows_fp32_and_keeps_fp32_weights(choices):
    in_fp32 = make_step(VOCABULARY_SIZE, *choices)
    in_bf16 = make_step(VOCABULARY_SIZE, *choices, runtime=TorchRuntime(CPU.device, torch.bfloat16))
    for seed in range(3):
        exact = in_fp32(random_batch(VOCABULARY_SIZE, seed), 1.0).item()
        rounded = in_bf16(random_batch(VOCABULARY_SIZE, seed), 1.0).item()
        assert rounded != exact
        assert rounded == pytest.approx(exact, rel=0.02)
    assert {weight.dtype for weight in in_bf16.model.state_dict().values()} == {torch.float32}


def test_the_schedule_rises_holds_and_falls_to_zero():
    assert 0 < rate_factor(0) < rate_factor(0.01) < rate_factor(0.2) == 1
    assert 1 > rate_factor(0.9) > rate_factor(1) == 0


# Its cost does not grow with the vocabulary.


def whole_table_operators(step):
    """Return the operators that meet a tensor as long as the vocabulary, except to pick rows."""
    with Recorder() as recorder:
        step(random_batch(LARGE_VOCABULARY_SIZE, seed=0), 1.0)
    operators = set()
    for operator, tensors in recorder.calls:
        gathers = aten.index_select, aten.index, aten._embedding_bag_forward_only
        if operator.overloadpacket in gathers:
            tensors = tensors[1:]  # The first is the table.
        elif operator.overloadpacket is aten.index_copy_:
            tensors = tensors[1:-1]  # The table is the result too.
        # A tensor of bytes is the workspace of the LSTM's kernel.
        sizes = [tensor.numel() for tensor in tensors if tensor.dtype != torch.uint8]
        if any(size >= LARGE_VOCABULARY_SIZE for size in sizes):
            operators.add(operator)
    return operators


@pytest.mark.parametrize("merges_repeats", [False, True])
@pytest.mark.parametrize(
    "choices", [*NCE_PAIRS, ("model.tied=no",), ("model.ngrams=3",)], ids=" ".join
)
def test_no_operator_reads_or_writes_a_whole_table(choices, merges_repeats):
    step = make_step(LARGE_VOCABULARY_SIZE, *choices)
    step.noise.merges_repeats = merges_repeats
    assert whole_table_operators(step) == set()


def test_the_check_for_whole_tables_catches_the_full_softmax():
    assert whole_table_operators(make_step(LARGE_VOCABULARY_SIZE, "objective.name=softmax"))


# It suits a GPU.


def operators_on_host(recorder):
    """Return the recorded operators that use an array on the host, other than by wrapping one."""
    operators = []
    for operator, tensors in recorder.calls:
        has_host_array = any(tensor.is_cpu and tensor.dim() > 0 for tensor in tensors)
        if has_host_array and operator != aten.lift_fresh.default:
            operators.append(operator)
    return operators


def operators_and_shapes(recorder):
    trace = []
    for operator, tensors in recorder.calls:
        trace.append((operator, [tensor.shape for tensor in tensors]))
    return trace


@pytest.mark.parametrize(
    "choices",
    [*VARIANTS, *NETWORK_CHOICES, *PAIRS, *(("model.ngrams=3", *pair) for pair in PAIRS)],
    ids=" ".join,
)
def test_the_gpu_step_has_fixed_shapes_and_never_reads_back(choices):
    """The device `meta` has no values, so whatever would wait for one raises an error."""
    runtime = TorchRuntime(torch.device("meta"))
    step = make_step(VOCABULARY_SIZE, *choices, "model.dropout=0.1", runtime=runtime)
    step(random_batch(VOCABULARY_SIZE, seed=0), 1.0)
    traces = []
    for seed in (1, 2):
        batch = random_batch(VOCABULARY_SIZE, seed)
        with Recorder() as recorder:
            assert step(batch, 1.0).is_meta
        traces.append(operators_and_shapes(recorder))
        # The host only sends the batch's four tensors and the step constants.
        assert operators_on_host(recorder) == [aten._to_copy.default] * 5
    assert traces[0] == traces[1]


class LaunchCounter(TorchDispatchMode):
    """Counts the operators that would launch a kernel on a GPU. A view launches none.

    A `Recorder` would count too many. It holds on to the gradients, so autograd copies them.
    """

    num_launches = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator is not aten._unsafe_view.default:
            self.num_launches += 1
        return operator(*args, **(kwargs or {}))


def test_the_gpu_step_of_the_default_model_has_few_operators():
    """It is run on the CPU, where the LSTM is one operator each way, as it is in cuDNN."""
    step = make_step(VOCABULARY_SIZE, "model.ngrams=3", "train.activation_penalty=0")
    step.noise.merges_repeats = False
    batch = random_batch(VOCABULARY_SIZE, seed=0)
    step(batch, 1.0)
    with LaunchCounter() as counter:
        step(batch, 1.0)
    assert 100 < counter.num_launches <= 140


@pytest.mark.parametrize("choices", [*NETWORK_CHOICES, *PAIRS], ids=" ".join)
def test_a_replayed_step_equals_an_ordinary_one(choices, monkeypatch):
    monkeypatch.setattr(graphs, "record_graph", record_graph_on_cpu)

    def make_gpu_step():
        step = make_step(VOCABULARY_SIZE, *choices, "model.dropout=0.1", "model.ngrams=3")
        step.noise.merges_repeats = False
        return step

    def losses_at_falling_rates(step):
        losses = [step(random_batch(VOCABULARY_SIZE, seed), 1 / (1 + seed)) for seed in range(7)]
        return torch.stack(losses)

    ordinary = make_gpu_step()
    replayed = make_gpu_step()
    expected = losses_at_falling_rates(ordinary)
    torch.testing.assert_close(losses_at_falling_rates(graphs.GraphedStep(replayed)), expected)
    torch.testing.assert_close(replayed.model.state_dict(), ordinary.model.state_dict())
