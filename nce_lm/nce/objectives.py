"""The ways to compute a training loss. The formulas themselves are in `losses.py`.

`nce_loss` is public, and takes the scores of any model. The other two functions are for a model
whose score is hidden · vector(w) + offset(w), as in the language model and `NceOutput`:
`score_against_noise` uses one of the sampled losses, and `score_against_vocabulary` is the full
softmax, which they stand in for.
"""

from functools import lru_cache

import torch
from torch import Tensor

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import python_names
from nce_lm.config.contradictions import refuse_contradictions
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config, ObjectiveConfig
from nce_lm.nce.losses import LOSSES, build_contrast, compute_losses
from nce_lm.nce.noise import Draws
from nce_lm.nce.softmax import Lookup, SoftmaxOutput, log_partition, word_scores

# The setting that each argument of `nce_loss` stands for, so that errors can name the argument.
LOSS_ARGUMENT_SETTINGS = {
    "objective": "objective.name",
    "noise_ratio": "objective.noise_ratio",
    "log_z_penalty": "objective.log_z_penalty",
}


def score_against_noise(
    hidden: Tensor, targets: Tensor, draws: Draws, lookup: Lookup, objective: ObjectiveConfig
) -> SoftmaxOutput:
    """Return the targets' scores and losses, with a ln Z that is estimated from the same noise.

    `targets` may have any shape, and `hidden` is [*targets.shape, dim].
    """
    noise_vectors, noise_offsets = lookup(draws.words)
    is_noise_shared = draws.words.dim() == 1
    if is_noise_shared:
        noise_products = hidden @ noise_vectors.to(hidden.dtype).T
    else:
        noise_products = (hidden.unsqueeze(-2) * noise_vectors).sum(-1)
    target_scores = word_scores(hidden, targets, lookup)
    contrast = build_contrast(
        target_scores=target_scores,
        noise_products=noise_products,
        noise_offsets=noise_offsets,
        target_log_q=draws.target_log_q,
        noise_log_q=draws.log_q,
        counts=draws.counts,
        find_hits=lambda: draws.words == targets.unsqueeze(-1),
        noise_ratio=objective.noise_ratio,
    )
    losses = compute_losses(contrast, objective.name, objective.log_z_penalty)
    return SoftmaxOutput(target_scores, compute_log_z=lambda: contrast.log_z, losses=losses)


def score_against_vocabulary(
    hidden: Tensor,
    targets: Tensor,
    vocabulary_size: int,
    lookup: Lookup,
    log_z_penalty: float = 0.0,
) -> SoftmaxOutput:
    """Return the targets' scores, the exact ln Z, and the losses of the full softmax.

        loss = -s(y) + ln Z + log_z_penalty · (ln Z)²

    This costs O(V) for each token. The products are taken in the precision of `hidden`.
    """
    vectors, offsets = lookup(torch.arange(vocabulary_size, device=hidden.device))
    flat_hidden = hidden.reshape(-1, hidden.shape[-1])
    log_z = log_partition(flat_hidden, vectors, offsets, hidden.dtype).view_as(targets)
    target_scores = word_scores(hidden, targets, lookup)
    log_probs = target_scores - log_z
    losses = log_z_penalty * log_z.square() - log_probs
    return SoftmaxOutput(target_scores, compute_log_z=lambda: log_z, losses=losses)


def nce_loss(
    target_scores: Tensor,
    noise_scores: Tensor,
    target_log_q: Tensor | float,
    noise_log_q: Tensor | float,
    objective: str = "binary",
    *,
    counts: Tensor | None = None,
    hits: Tensor | None = None,
    noise_ratio: float | None = None,
    log_z_penalty: float = 0.0,
) -> Tensor:
    """Return each target's loss, in at least fp32, from any unnormalised log-probabilities.

    Args:
        target_scores: the model's scores of the data, of any shape.
        noise_scores: its scores of the noise, with one more axis at the end: k draws from q.
            Other axes broadcast, so a model with no context can give just [k]. One draw for each
            of N targets is [N, 1].
        target_log_q: ln q of the data.
        noise_log_q: ln q of the noise. It broadcasts against `noise_scores`.
        objective: "binary", "ranking", "sampled-softmax" or "negative". The last is word2vec's
            negative sampling, which ignores ln q.
        counts: how many draws each column stands for, if not one. Zero leaves out a column,
            whose score must still be a number.
        hits: where a draw equals its target. It is used only for Ẑ, in "sampled-softmax" and the
            penalty, and discrete data needs it there. NCE itself keeps such draws.
        noise_ratio: for "binary", the noise samples for each target, if not k. Any positive
            number will do: the draws are weighted to stand for that many.
        log_z_penalty: the loss gains this times (ln Ẑ)². Not for "binary" or "negative".
    """
    _check_settings(objective, noise_ratio, log_z_penalty)
    dtype = torch.promote_types(target_scores.dtype, torch.float32)
    target_log_q = _as_tensor(target_log_q, dtype, target_scores.device)
    noise_log_q = _as_tensor(noise_log_q, dtype, target_scores.device)
    _check_shapes(target_scores, noise_scores, target_log_q, noise_log_q, counts, hits)
    contrast = build_contrast(
        target_scores=target_scores.to(dtype),
        noise_products=noise_scores,
        noise_offsets=0.0,
        target_log_q=target_log_q,
        noise_log_q=noise_log_q,
        counts=counts,
        find_hits=lambda: hits,
        noise_ratio=noise_ratio,
    )
    return compute_losses(contrast, objective, log_z_penalty)


def _as_tensor(value: Tensor | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype)
    return torch.full((), value, dtype=dtype, device=device)


@lru_cache
def _check_settings(objective: str, noise_ratio: float | None, log_z_penalty: float) -> None:
    """Refuse what a training run would refuse. It is cached, since every step calls it."""
    settings = {
        "objective.name": objective,
        "objective.noise_ratio": noise_ratio,
        "objective.log_z_penalty": log_z_penalty,
    }
    with python_names(**LOSS_ARGUMENT_SETTINGS):
        refuse_contradictions(with_settings(Config(), settings))
    if objective not in LOSSES:
        raise ConfigError(
            f"{objective} takes no noise. Choose from: {', '.join(LOSSES)}.",
            setting="objective.name",
        )


def _check_shapes(
    target_scores: Tensor,
    noise_scores: Tensor,
    target_log_q: Tensor,
    noise_log_q: Tensor,
    counts: Tensor | None,
    hits: Tensor | None,
) -> None:
    """Refuse shapes that do not fit, since broadcasting would silently give a wrong loss."""
    num_columns = noise_scores.shape[-1] if noise_scores.dim() else 0
    target_shape = list(target_scores.shape)
    noise_shape = [*target_shape, num_columns]
    for name, tensor, expected_shape in (
        ("noise_scores", noise_scores, noise_shape),
        ("target_log_q", target_log_q, target_shape),
        ("noise_log_q", noise_log_q, noise_shape),
        ("counts", counts, noise_shape),
        ("hits", hits, noise_shape),
    ):
        if tensor is None:
            continue
        if num_columns == 0 or not _broadcasts_to(tensor, expected_shape):
            raise ConfigError(
                f"target_scores is {target_shape} with k = {num_columns}, so {name} "
                f"should be {expected_shape} or broadcast to that, and k at least 1. It is "
                f"{list(tensor.shape)}."
            )


def _broadcasts_to(tensor: Tensor, shape: list[int]) -> bool:
    if tensor.dim() > len(shape):
        return False
    trailing_axes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return all(actual in (1, expected) for actual, expected in trailing_axes)
