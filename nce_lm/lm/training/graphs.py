"""The step as a CUDA graph, which the host launches with one call, not one for each operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from nce_lm.lm.nn.model import Batch
from nce_lm.lm.training.step import TorchStep

_PLAIN_STEPS = 3  # first, so that the libraries have set themselves up and the state has its shape


class GraphedStep:
    """A graph reads and writes fixed addresses. So each batch is copied to where the recorded one
    was, and each state to where the one before it was.
    """

    _batch: Batch
    _figures: Tensor
    _loss: Tensor

    def __init__(self, step: TorchStep) -> None:
        self._step, self._steps = step, 0
        self._replay: Callable[[], None] | None = None

    def __call__(self, batch: Batch, rate_factor: float) -> Tensor:
        step = self._step
        self._steps += 1
        if self._steps <= _PLAIN_STEPS:
            return step(batch, rate_factor)
        figures = step.advance(rate_factor)
        if self._replay:
            for place, tensor in zip((*self._batch, self._figures), (*batch, figures), strict=True):
                if place is not None and tensor is not None:
                    place.copy_(tensor, non_blocking=True)
        else:
            self._batch, self._figures = batch.to(step.runtime.device), figures
            step.state = tuple(tensor.clone() for tensor in step.state)
            self._replay = recorded(self._learn, step.generator)
        self._replay()
        return self._loss.clone()

    def _learn(self) -> None:
        places = self._step.state
        self._loss = self._step.learn(self._batch, self._figures)
        for place, tensor in zip(places, self._step.state, strict=True):
            place.copy_(tensor)
        self._step.state = places


def recorded(work: Callable[[], None], generator: torch.Generator | None) -> Callable[[], None]:
    """Returns what does the work's operators. Recording them does not."""
    assert generator
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(generator)
    # Another thread goes on pinning batches meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph.replay
