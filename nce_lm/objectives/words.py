"""The loss of each token, for a model that scores a word as hidden · vector + offset."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nce_lm.config.schema import ObjectiveConfig
from nce_lm.noise import Draws
from nce_lm.objectives.nce import contrast_of, loss_of
from nce_lm.objectives.partition import log_partition

# From words to their vectors and their offsets.
Lookup = Callable[[Tensor], tuple[Tensor, Tensor]]


class Losses(NamedTuple):
    each: Tensor
    # The targets' log-probabilities, as nearly as the noise tells them, if they are asked for.
    log_probs: Callable[[], Tensor]


def word_scores(hidden: Tensor, words: Tensor, lookup: Lookup) -> Tensor:
    """s for each hidden vector and the word beside it."""
    vectors, offsets = lookup(words)
    return (hidden * vectors).sum(-1) + offsets


def sampled_losses(
    hidden: Tensor, targets: Tensor, draws: Draws, lookup: Lookup, objective: ObjectiveConfig
) -> Losses:
    vectors, offsets = lookup(draws.words)
    if draws.words.dim() == 1:
        products = hidden @ vectors.to(hidden.dtype).T
    else:
        products = (hidden.unsqueeze(-2) * vectors).sum(-1)
    scores = word_scores(hidden, targets, lookup)
    contrast = contrast_of(
        scores,
        # Of the noise only s - ln q counts, so the offsets go with ln q: one pass fewer.
        products,
        draws.target_log_q,
        draws.log_q - offsets,
        draws.counts,
        lambda: draws.words.int() == targets.int().unsqueeze(-1),
        objective.noise_ratio,
    )
    losses = loss_of(contrast, objective.name, objective.log_z_penalty)
    return Losses(losses, torch.no_grad()(lambda: scores - contrast.log_z))


def softmax_losses(
    hidden: Tensor, targets: Tensor, size: int, lookup: Lookup, log_z_penalty: float = 0.0
) -> Losses:
    """Exact, over all `size` words. Products are taken in the hidden vectors' precision."""
    vectors, offsets = lookup(torch.arange(size, device=hidden.device))
    log_z = log_partition(hidden.reshape(-1, hidden.shape[-1]), vectors, offsets, hidden.dtype)
    log_z = log_z.view_as(targets)
    log_probs = word_scores(hidden, targets, lookup) - log_z
    return Losses(log_z_penalty * log_z.square() - log_probs, log_probs.detach)
