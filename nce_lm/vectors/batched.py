"""The kernel's loss in plain torch, for an accelerator: large batches, of one shape."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nce_lm.base.arrays import Floats, Ids
from nce_lm.core import BLOCK_WORDS
from nce_lm.devices.runtime import Runtime
from nce_lm.vectors.problem import Problem, Solver, Spans

_MOST_WORDS = 1 << 15
_EPOCH_BATCHES = 1000  # at least, unless that leaves a batch under a block


class Batched(Solver):
    pieces = 1

    def __init__(self, problem: Problem, dim: int, runtime: Runtime) -> None:
        self._problem, self._runtime, device = problem, runtime, runtime.device
        counts, words = (problem.input_counts, problem.context_counts), problem.context_counts.sum()
        self.inputs, self.contexts = (torch.zeros(len(x), dim, device=device) for x in counts)
        self.size = BLOCK_WORDS * max(
            int(min(words / _EPOCH_BATCHES, _MOST_WORDS)) // BLOCK_WORDS, 1
        )
        self._bag_sizes = np.diff(problem.bags.starts)
        # Room for the rows of a batch's bags. One that has more is cut short.
        self._entries = max(round(self.size * counts[0].sum() / words), int(self._bag_sizes.max()))
        self.rates = [runtime.tensor(x[:, None]) for x in problem.rates(self.size)]
        self._starts, self._rows = (runtime.tensor(x).long() for x in problem.bags)
        self._offsets = runtime.tensor(problem.offsets)
        distances = torch.arange(-problem.window, problem.window + 1, device=device).abs()
        self._weights = (problem.window + 1 - distances) * (distances > 0) / problem.window

    def __call__(self, pieces: Sequence[Spans], rate: float) -> Tensor:
        totals, tensor = torch.zeros(2, device=self._runtime.device), self._runtime.tensor
        for piece in pieces:
            text, noise = self._problem.sample(*piece)
            blocks = np.arange(self.size // BLOCK_WORDS)
            for number, words in enumerate(self._batches(text)):
                drawn = noise.take(number * len(blocks) + blocks, 0, mode="wrap")
                totals += self.learn(tensor(words).long(), tensor(drawn).long(), rate)
        return totals[0] / totals[1].clamp(min=1)

    def shrink(self, amount: float) -> None:
        for table, factors in zip((self.inputs, self.contexts), self.rates, strict=True):
            table.mul_((-amount * factors).exp_())

    def tables(self) -> tuple[Floats, Floats]:
        return self.inputs.cpu().numpy(), self.contexts.cpu().numpy()

    def load(self, inputs: Floats, contexts: Floats) -> None:
        self.inputs.copy_(torch.from_numpy(inputs))
        self.contexts.copy_(torch.from_numpy(contexts))

    def learn(self, words: Tensor, noise: Tensor, rate: float) -> Tensor:
        """Returns the loss and the number of pairs."""
        input_rates, context_rates = self.rates
        owners, rows, is_real, sizes = self._bags(words)
        vectors = self.inputs.new_zeros(len(words), self.inputs.shape[1])
        vectors.index_add_(0, owners, self.inputs[rows] * is_real).div_(sizes)
        targets = torch.cat([words, noise.flatten()])
        contexts = self.contexts[targets].requires_grad_()
        loss, pairs = self._loss(words, noise, vectors.requires_grad_(), contexts)
        of_vectors, of_contexts = torch.autograd.grad(loss, [vectors, contexts])
        changes = of_vectors[owners].mul_(input_rates[rows] * is_real)
        self.inputs.index_add_(0, rows, changes, alpha=-rate)
        self.contexts.index_add_(0, targets, of_contexts * context_rates[targets], alpha=-rate)
        return torch.stack([loss.detach(), pairs])

    def _loss(
        self, words: Tensor, noise: Tensor, vectors: Tensor, contexts: Tensor
    ) -> tuple[Tensor, Tensor]:
        problem, offsets = self._problem, self._offsets[words]
        true, drawn = contexts.tensor_split([len(words)])
        is_end = words == problem.end_id
        lines = torch.where(is_end, -1, is_end.cumsum(0) + 1)
        weights = self._weights * ((self._windows(lines) == lines[:, None]) & ~is_end[:, None])
        pairs = weights.sum(1)
        if problem.is_cbow:
            total = (self._windows(vectors) * weights[:, None]).sum(2)
            # The mean, with the gradient of the sum.
            hidden = total + (total / pairs.clamp(min=1e-9)[:, None] - total).detach()
            pairs = (pairs > 0).float()
            loss = pairs @ functional.softplus(-(hidden * true).sum(1) - offsets)
        else:
            hidden = vectors
            scores = (hidden[:, :, None] * self._windows(true)).sum(1) + self._windows(offsets)
            loss = (weights * functional.softplus(-scores)).sum()
        scores = torch.baddbmm(
            self._offsets[noise][:, None],
            hidden.unflatten(0, (len(noise), -1)),
            drawn.unflatten(0, noise.shape).mT,
        )
        noise_loss = pairs @ functional.softplus(scores).mean(2).flatten()
        return loss + problem.ratio * noise_loss, pairs.sum()

    def _windows(self, x: Tensor) -> Tensor:
        """Each place's neighbours along a new last axis, with zeros beyond the ends."""
        window = self._problem.window
        padding = (0, 0) * (x.dim() - 1) + (window, window)
        return functional.pad(x, padding).unfold(0, 2 * window + 1, 1)

    def _bags(self, words: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each entry's word and row, and whether it is more than padding; and each bag's size."""
        sizes = self._starts[words + 1] - self._starts[words]
        ends = (sizes * (words != self._problem.end_id)).cumsum(0)
        entries = torch.arange(self._entries, device=words.device)
        owners = torch.searchsorted(ends, entries, right=True).clamp_(max=len(words) - 1)
        is_real = entries < ends[-1]
        places = (self._starts[words + 1] - ends)[owners] + entries
        return owners, self._rows[places * is_real], is_real[:, None], sizes[:, None]

    def _batches(self, words: Ids) -> Iterator[Ids]:
        end_id, start = self._problem.end_id, 0
        ends = np.append(0, (self._bag_sizes[words] * (words != end_id)).cumsum())
        while start < len(words):
            fitting = int(ends.searchsorted(ends[start] + self._entries, "right")) - 1
            batch = words[start : min(start + self.size, fitting)]
            yield np.pad(batch, (0, self.size - len(batch)), constant_values=end_id)
            start += len(batch)
