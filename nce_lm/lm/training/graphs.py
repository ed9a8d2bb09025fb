"""Replays the step as a CUDA graph, which the host launches with one call for all its operators.

A graph reads and writes the addresses that it was recorded with. So each new batch is copied into
the tensors of the recorded batch, and each new recurrent state into those of the one before.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nce_lm.config.schema import Config
from nce_lm.lm.nn.model import Batch
from nce_lm.lm.training.learner import is_on_one_gpu
from nce_lm.lm.training.step import TorchStep

# These ordinary steps come before the recording, so that the libraries have set themselves up and
# the recurrent state has its shape.
_WARM_UP_STEPS = 3


def make_step_function(step: TorchStep, config: Config) -> Callable[[Batch, float], Tensor]:
    """Return the step itself or, if the settings ask for graphs and can have them, its graph."""
    if config.runtime.cuda_graphs and is_on_one_gpu(step.runtime):
        return GraphedStep(step)
    return step


class GraphedStep:
    """Wraps a `TorchStep`, and is called in the same way."""

    # The graph's inputs and its output. They exist once it has been recorded.
    _batch: Batch
    _step_constants: Tensor
    _loss: Tensor

    def __init__(self, step: TorchStep) -> None:
        self._step = step
        self._num_calls = 0
        self._replay: Callable[[], None] | None = None

    def __call__(self, batch: Batch, rate_factor: float) -> Tensor:
        self._num_calls += 1
        if self._num_calls <= _WARM_UP_STEPS:
            return self._step(batch, rate_factor)
        step_constants = self._step.advance(rate_factor)
        if self._replay is None:
            self._replay = self._record(batch, step_constants)
        else:
            self._copy_inputs(batch, step_constants)
        self._replay()
        return self._loss.clone()  # The next replay overwrites the original.

    def _record(self, batch: Batch, step_constants: Tensor) -> Callable[[], None]:
        step = self._step
        self._batch = batch.to(step.runtime.device)
        self._step_constants = step_constants
        step.recurrent_state = tuple(tensor.clone() for tensor in step.recurrent_state)
        return record_graph(self._learn_in_place, step.generator)

    def _copy_inputs(self, batch: Batch, step_constants: Tensor) -> None:
        for recorded, new in zip(self._batch, batch, strict=True):
            if recorded is not None and new is not None:
                recorded.copy_(new, non_blocking=True)
        self._step_constants.copy_(step_constants, non_blocking=True)

    def _learn_in_place(self) -> None:
        """Take a step, and leave the new recurrent state in the tensors that held the old one."""
        step = self._step
        recorded_state = step.recurrent_state
        self._loss = step.learn(self._batch, self._step_constants)
        for recorded, new in zip(recorded_state, step.recurrent_state, strict=True):
            recorded.copy_(new)
        step.recurrent_state = recorded_state


def record_graph(work: Callable[[], None], generator: torch.Generator | None) -> Callable[[], None]:
    """Return a function that runs the operators which `work` launches. Recording runs none."""
    assert generator
    graph = torch.cuda.CUDAGraph()
    # Another thread goes on pinning batches meanwhile, which the default mode would forbid.
    with (
        _as_default_generator(generator),
        torch.cuda.graph(graph, capture_error_mode="thread_local"),
    ):
        work()
    return graph.replay


@contextmanager
def _as_default_generator(generator: torch.Generator) -> Iterator[None]:
    """Within the block, have the current GPU's default generator share that generator's state.

    Each replay must draw new random numbers. In every release of torch, a graph arranges that for
    the state that the default generator has while the graph is recorded.
    """
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    default_state = default.graphsafe_get_state()
    default.graphsafe_set_state(generator.graphsafe_get_state())
    try:
        yield
    finally:
        default.graphsafe_set_state(default_state)
