"""The loss of each token, for a model that scores a word as hidden · vector + offset."""

from collections.abc import Callable

import torch
from torch import Tensor

from nce_lm.config.schema import ObjectiveConfig
from nce_lm.noise import Draws
from nce_lm.objectives.nce import nce_loss
from nce_lm.objectives.partition import log_partition

# From words to their vectors and their offsets.
Lookup = Callable[[Tensor], tuple[Tensor, Tensor]]


def word_scores(hidden: Tensor, words: Tensor, lookup: Lookup) -> Tensor:
    """s for each hidden vector and the word beside it."""
    vectors, offsets = lookup(words)
    return (hidden * vectors).sum(-1) + offsets


def sampled_losses(
    hidden: Tensor, targets: Tensor, draws: Draws, lookup: Lookup, objective: ObjectiveConfig
) -> Tensor:
    vectors, offsets = lookup(draws.words)
    if draws.words.dim() == 1:
        products = hidden @ vectors.to(hidden.dtype).T
    else:
        products = (hidden.unsqueeze(-2) * vectors).sum(-1)
    estimates_z = objective.name == "sampled-softmax" or objective.log_z_penalty
    return nce_loss(
        word_scores(hidden, targets, lookup),
        # Of the noise only s - ln q counts, so the offsets go with ln q: one pass fewer.
        products,
        draws.target_log_q,
        draws.log_q - offsets,
        objective.name,
        counts=draws.counts,
        hits=draws.words == targets.unsqueeze(-1) if estimates_z else None,
        noise_ratio=objective.noise_ratio,
        log_z_penalty=objective.log_z_penalty,
    )


def softmax_losses(
    hidden: Tensor, targets: Tensor, size: int, lookup: Lookup, log_z_penalty: float = 0.0
) -> Tensor:
    """Exact, over all `size` words. Products are taken in the hidden vectors' precision."""
    vectors, offsets = lookup(torch.arange(size, device=hidden.device))
    log_z = log_partition(hidden.reshape(-1, hidden.shape[-1]), vectors, offsets, hidden.dtype)
    log_z = log_z.view_as(targets)
    return log_z - word_scores(hidden, targets, lookup) + log_z_penalty * log_z.square()
