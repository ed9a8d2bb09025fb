"""The softmax of a model that scores each word by a dot product.

s(w) = hidden · vector(w) + offset(w)
p(w) = exp s(w) / Z,  where Z = Σ exp s(w) over all V words
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nce_lm.base.properties import cached_property

# A function from word ids to their [..., dim] vectors and their [...] offsets.
Lookup = Callable[[Tensor], tuple[Tensor, Tensor]]

# The (tokens, words) that are scored at once. On a CPU, a block of scores should fit in the cache.
_CPU_BLOCK = 512, 1024
_ACCELERATOR_BLOCK = 4096, 16384


@dataclass(frozen=True)
class SoftmaxOutput:
    """The scores of some targets, with their ln Z, which is computed only if it is asked for."""

    target_scores: Tensor  # s(y)
    compute_log_z: Callable[[], Tensor]  # exactly, or as an estimate
    losses: Tensor | None = None  # in training, each target's loss under the objective

    @cached_property
    def log_z(self) -> Tensor:
        with torch.no_grad():
            return self.compute_log_z().detach()

    @property
    def log_probs(self) -> Tensor:
        """s(y) - ln Z. It carries no gradient: the softmax learns only through `losses`."""
        return self.target_scores.detach() - self.log_z


def word_scores(hidden: Tensor, words: Tensor, lookup: Lookup) -> Tensor:
    """Return s(w) for [...] words, each with its own hidden vector from [..., dim]."""
    vectors, offsets = lookup(words)
    return (hidden * vectors).sum(-1) + offsets


def log_sum_exp_with_shares(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `logsumexp` and the `softmax` of [..., columns] logits, over their columns.

    torch's `logsumexp` makes four passes over the logits, and its backward pass three more. This
    makes two and one, because the softmax is a single kernel and is also the gradient.
    """
    apply: Callable[..., tuple[Tensor, Tensor]] = _LogSumExpWithShares.apply
    return apply(logits)


class _LogSumExpWithShares(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor) -> tuple[Tensor, Tensor]:
        shares = logits.softmax(-1)
        # Any column gives the result as logit - ln share. The largest share cannot underflow.
        largest_shares, columns = shares.max(-1, keepdim=True)
        log_sums = logits.gather(-1, columns) - largest_shares.log()
        return log_sums.squeeze(-1), shares

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        _, shares = output
        ctx.save_for_backward(shares)
        ctx.set_materialize_grads(False)  # An output that was not used gets None, and not zeros.

    @staticmethod
    def backward(ctx: Any, log_sums_grad: Tensor | None, shares_grad: Tensor | None) -> Tensor:
        shares: Tensor = ctx.saved_tensors[0]
        factors: Tensor | int = 0
        if log_sums_grad is not None:
            factors = log_sums_grad.unsqueeze(-1)
        if shares_grad is not None:
            factors = factors - (shares_grad * shares).sum(-1, keepdim=True) + shares_grad
        return shares * factors


def log_partition(
    hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return ln Σ_w exp(hidden · vectors[w] + offsets[w]) for each token, with gradients.

    `hidden` is [tokens, dim], `vectors` is [words, dim] and `offsets` is [words]. The scores are
    computed in blocks, so no [tokens, words] matrix ever exists. Products are taken in `dtype`,
    and sums in at least fp32.
    """
    apply: Callable[..., Tensor] = _LogPartition.apply
    return apply(hidden.to(vectors.dtype), vectors, offsets, dtype)


class _LogPartition(torch.autograd.Function):
    """`log_partition`, with a backward pass that recomputes the scores instead of storing them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        log_z = hidden.new_full((len(hidden),), -math.inf, dtype=torch.float64)
        for tokens, _, scores in _score_blocks(hidden, vectors, offsets, dtype):
            # This is logsumexp, done in place so that the block is never copied.
            peak = scores.amax(1, keepdim=True)
            shifted_sum = scores.sub_(peak).exp_().sum(1)
            block_log_sum = shifted_sum.log_().add_(peak.squeeze(1))
            log_z[tokens] = log_z[tokens].logaddexp(block_log_sum.double())
        log_z = log_z.to(hidden.dtype)
        ctx.save_for_backward(hidden, vectors, offsets, log_z)
        ctx.dtype = dtype
        return log_z

    @staticmethod
    def backward(ctx: Any, log_z_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Apply the chain rule with ∂ ln Z / ∂ s(w) = p(w) = exp(s(w) - ln Z)."""
        hidden, vectors, offsets, log_z = ctx.saved_tensors
        dtype = ctx.dtype
        hidden_grad = torch.zeros_like(hidden)
        vectors_grad = torch.zeros_like(vectors)
        offsets_grad = torch.zeros_like(offsets)
        for tokens, words, scores in _score_blocks(hidden, vectors, offsets, dtype):
            probabilities = scores.sub_(log_z[tokens, None]).exp_()
            scores_grad = probabilities.mul_(log_z_grad[tokens, None])
            offsets_grad[words] += scores_grad.sum(0)
            scores_grad = scores_grad.to(dtype)
            hidden_grad[tokens] += scores_grad @ vectors[words].to(dtype)
            vectors_grad[words] += scores_grad.T @ hidden[tokens].to(dtype)
        return hidden_grad, vectors_grad, offsets_grad, None


def _score_blocks(
    hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each block of the [tokens, words] scores as its tokens, its words and its values."""
    tokens_per_block, words_per_block = _CPU_BLOCK if hidden.is_cpu else _ACCELERATOR_BLOCK
    hidden = hidden.to(dtype)
    for first_word in range(0, len(vectors), words_per_block):
        words = slice(first_word, first_word + words_per_block)
        word_columns = vectors[words].to(dtype).T
        for first_token in range(0, len(hidden), tokens_per_block):
            tokens = slice(first_token, first_token + tokens_per_block)
            scores = (hidden[tokens] @ word_columns).to(offsets.dtype).add_(offsets[words])
            yield tokens, words, scores
