"""The training step in machine code, for the usual model on a CPU. `Step` is its reference."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import Config
from nce_lm.native import workspace
from nce_lm.native.building import TRAINER, machine_code, records_of
from nce_lm.native.layout import LANES, aligned, cell_of, padded
from nce_lm.native.workspace import Dense, Learning, Matrix, Share, Table, stride_of
from nce_lm.ngrams.counting import MOST_TOKENS, Counted
from nce_lm.ngrams.trie import Trie
from nce_lm.nn.device import Runtime
from nce_lm.nn.noise import NOISES, ContextFree
from nce_lm.text.encoding import Tokens
from nce_lm.training.step import LEAST_RELIANCE, Step
from nce_lm.workers import Crew

_FEWEST_SEQUENCES = 4  # in a share. Fewer would spend their time on reading the weights
_PARAMETERS = {
    "network.layers.0.input_weight": "input_weight",
    "network.layers.0.hidden_weight": "hidden_weight",
    "network.layers.0.bias": "bias",
    "network.projection.weight": "projection",
    "network.projection.bias": "projection_bias",
    "gamma": "gamma",
    "gate.of_counts.weight": "of_counts",
    "gate.of_counts.bias": "inner_bias",
    "gate.of_hidden.weight": "of_hidden",
    "gate.output.weight": "gate_output",
    "gate.output.bias": "gate_bias",
}


def can_fuse(config: Config, runtime: Runtime) -> bool:
    """Settings that are still open count as the plan will settle them."""
    model, noise = config.model, config.noise
    return (
        runtime.suits_machine_code
        and (model.arch, model.layers or 1, (model.dim or 0) % LANES) == ("lstm", 1, 0)
        and config.objective.name in workspace.OBJECTIVES
        and issubclass(NOISES[noise.name], ContextFree)
        and noise.shared is not False
    )


def shares_of(plan: Config, threads: int) -> int:
    return max(min(threads, (plan.train.sequences or 0) // _FEWEST_SEQUENCES), 1)


class FusedStep:
    """It works on the plain step's own weights, optimizers and state, so that a checkpoint is the
    same from either. Nothing else may change the weights meanwhile.
    """

    def __init__(
        self, step: Step, plan: Config, corpus: NDArray[np.int32], counts: Trie | None
    ) -> None:
        assert isinstance(step.noise, ContextFree)
        model, objective, train = step.model, plan.objective, plan.train
        self._step, self._noise = step, step.noise
        self._kept: list[object] = [corpus, counts]  # the machine code has their addresses
        self._learning = learning = Learning(
            dim=plan.model.dim,
            log_unigram=_cell(model.log_unigram),
            log_q=_cell(step.noise.log_q),
            window=train.window,
            sequences=train.sequences,
            samples=plan.noise.samples,
            shares=shares_of(plan, step.runtime.threads),
            objective=workspace.OBJECTIVES.index(objective.name),
            noise_ratio=objective.noise_ratio or plan.noise.samples,
            log_z_penalty=objective.log_z_penalty,
            activation_penalty=step.activation_penalty or 0,
            least_reliance=LEAST_RELIANCE,
            mean_rate=1 - step.dense.betas[0],
            square_rate=1 - step.dense.betas[1],
            row_memory=step.rows[0].beta,
            row_epsilon=step.rows[0].epsilon,
        )
        learning.input_dropout, learning.dropout = plan.model.dropouts
        tables = [Table(_cell(x.table), _cell(x.rows)) for x in step.rows]
        learning.input_table, learning.output_table = tables[0], tables[-1]
        if counts:
            learning.order, learning.end_id = counts.order, counts.end_id
            self._kept.append(floors := counts.floors.astype(np.int64))
            learning.levels, learning.floors = cell_of(counts.levels), cell_of(floors)
            counted = Counted(len(corpus), train.counted_tokens or MOST_TOKENS)
            learning.corpus = cell_of(corpus)
            learning.stretch, learning.counted = counted.pattern()
        shape = 1, learning.sequences, learning.dim
        step.state = tuple(x.contiguous().clone() for x in step.state or torch.zeros(2, *shape))
        learning.last_outputs, learning.last_cells = map(_cell, step.state)
        learning.zeros = cell_of(self._zeros(4 * learning.dim + learning.samples + LANES))
        self._copy_weights()
        self._shares, self._crew = self._make_shares(), Crew(learning.shares)
        run = machine_code(TRAINER)
        self._rounds = [
            [partial(run, *records_of(learning, share), task) for share in self._shares]
            for task in (workspace.LEARN, workspace.UPDATE)
        ]

    def __call__(self, batch: Tokens, rate_factor: float) -> Tensor:
        """As `Step`'s, but it looks the counts up itself."""
        learning, step = self._learning, self._step
        if learning.input_dropout or learning.dropout:
            learning.seed = int(torch.randint(2**31, (), generator=step.generator))
        noise = self._noise.draw((learning.samples,), step.generator).long().contiguous().numpy()
        learning.inputs, learning.targets = cell_of(batch.inputs), cell_of(batch.targets)
        learning.starts, learning.places = batch.starts.ctypes.data, cell_of(batch.places)
        learning.noise, learning.row_rate = cell_of(noise), step.rates[1] * rate_factor
        rate, steps = (adam := step.dense).advance(step.rates[0] * rate_factor)
        mean_bias, square_bias = (1 - beta**steps for beta in adam.betas)
        learning.shrinking = 1 - rate * adam.weight_decay
        learning.dense_rate = rate * square_bias**0.5 / mean_bias
        learning.dense_epsilon = adam.epsilon * square_bias**0.5
        for rows in step.rows:
            learning.decay_due = rows.advance(learning.row_rate)[-1]
        for jobs in self._rounds:
            self._crew.do(jobs)
        return torch.tensor(sum(share.loss for share in self._shares))

    def _copy_weights(self) -> None:
        learning, adam = self._learning, self._step.dense
        names, weights = zip(*self._step.model.named_parameters(), strict=True)
        matrices = [np.atleast_2d(x.detach().numpy()) for x in weights]
        learning.copies_size = sum(len(x) * stride_of(x.shape[1]) for x in matrices)
        room = self._zeros(learning.copies_size)
        learning.copies = cell_of(room)
        for index, (name, weight, matrix) in enumerate(zip(names, weights, matrices, strict=True)):
            height, width = matrix.shape
            plain, room = _filled(room, matrix), room[height * stride_of(width) :]
            flipped = _filled(self._zeros(width * stride_of(height)), matrix.T)
            cells = map(_cell, (weight, adam.means[index], adam.squares[index]))
            shape = height * weight.requires_grad, width
            dense = Dense(*cells, *shape, weight.dim() > 1, plain, flipped)
            setattr(learning, _PARAMETERS[name], dense)

    def _make_shares(self) -> list[Share]:
        learning, count = self._learning, self._learning.shares
        edges = [learning.sequences * index // count for index in range(count + 1)]
        most = -(-learning.sequences // count)
        entries = 2 * learning.window * most + learning.samples
        learning.slot_count = padded(1 << (entries * (count + 1)).bit_length())
        shapes = workspace.room_of(learning, most)
        sizes = [
            x[0] * stride_of(x[1]) if isinstance(x, tuple) else padded(x) for x in shapes.values()
        ]
        learning.distance = sum(sizes)
        cell, shares = cell_of(self._zeros(count * learning.distance)), []
        for index, (first, last) in enumerate(pairwise(edges)):
            shares.append(share := Share(index=index, first=first, sequences=last - first))
            for (name, shape), size in zip(shapes.items(), sizes, strict=True):
                place = Matrix(cell, stride_of(shape[1])) if isinstance(shape, tuple) else cell
                setattr(share, name, place)
                cell += size
        return shares

    def _zeros(self, count: int) -> NDArray[np.float32]:
        self._kept.append(zeros := aligned(count))
        return zeros


def _cell(tensor: Tensor) -> int:
    assert tensor.is_cpu and tensor.is_contiguous() and tensor.dtype == torch.float32
    return tensor.data_ptr() // 4


def _filled(room: NDArray[np.float32], matrix: NDArray[Any]) -> Matrix:
    (height, width), stride = matrix.shape, stride_of(matrix.shape[1])
    room[: height * stride].reshape(height, stride)[:, :width] = matrix
    return Matrix(cell_of(room), stride)
