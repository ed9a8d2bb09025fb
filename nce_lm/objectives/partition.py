"""ln Z, summed over a table in blocks, so that no tokens-by-vocabulary matrix ever exists."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# (tokens, words). On a CPU a block of scores should stay in the cache.
_CPU_BLOCK = 512, 1024
_ACCELERATOR_BLOCK = 4096, 16384


def log_partition(
    hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """ln Σ_w exp(hidden · vectors[w] + offsets[w]) for each row of `hidden`, with gradients.

    Products are taken in `dtype`, and sums in at least fp32.
    """
    apply: Callable[..., Tensor] = _LogPartition.apply
    return apply(hidden.to(vectors.dtype), vectors, offsets, dtype)


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        log_z = hidden.new_full((len(hidden),), -math.inf, dtype=torch.float64)
        for tokens, _, scores in _blocks(hidden, vectors, offsets, dtype):
            peak = scores.amax(1, keepdim=True)
            total = scores.sub_(peak).exp_().sum(1)
            log_z[tokens] = log_z[tokens].logaddexp(total.log_().add_(peak.squeeze(1)).double())
        log_z = log_z.to(hidden.dtype)
        ctx.save_for_backward(hidden, vectors, offsets, log_z)
        ctx.dtype = dtype
        return log_z

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        hidden, vectors, offsets, log_z = ctx.saved_tensors
        dtype = ctx.dtype
        of_hidden, of_vectors, of_offsets = map(torch.zeros_like, (hidden, vectors, offsets))
        for tokens, words, scores in _blocks(hidden, vectors, offsets, dtype):
            weights = scores.sub_(log_z[tokens, None]).exp_().mul_(gradient[tokens, None])
            of_offsets[words] += weights.sum(0)
            weights = weights.to(dtype)
            of_hidden[tokens] += weights @ vectors[words].to(dtype)
            of_vectors[words] += weights.T @ hidden[tokens].to(dtype)
        return of_hidden, of_vectors, of_offsets, None


def _blocks(
    hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Tensor]]:
    height, width = _CPU_BLOCK if hidden.is_cpu else _ACCELERATOR_BLOCK
    hidden = hidden.to(dtype)
    for first_word in range(0, len(vectors), width):
        words = slice(first_word, first_word + width)
        columns = vectors[words].to(dtype).T
        for first_token in range(0, len(hidden), height):
            tokens = slice(first_token, first_token + height)
            yield tokens, words, (hidden[tokens] @ columns).to(offsets.dtype).add_(offsets[words])
