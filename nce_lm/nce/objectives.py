"""The losses: on bare scores, and for a model that scores a word as hidden · vector + offset."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import python_names
from nce_lm.base.workers import cached_property
from nce_lm.config.kinds import refuse_contradictions
from nce_lm.config.schema import Config, ObjectiveConfig, updated
from nce_lm.lm.nn.softmax import Lookup, Softmax, log_partition, word_scores
from nce_lm.nce.noise import Draws

# The keys that the arguments of `nce_loss` stand for.
ARGUMENTS = {
    "objective": "objective.name",
    "noise_ratio": "objective.noise_ratio",
    "log_z_penalty": "objective.log_z_penalty",
}

_LOWEST_PEAK = -1e30  # of a target with no noise


@dataclass(frozen=True)
class Contrast:
    """Targets beside their noise, as Δ = s - ln(ratio · q)."""

    target_scores: Tensor
    target: Tensor
    noise: Tensor  # with one more axis, the columns
    weights: Tensor | None  # of the columns, which add up to the ratio; 1 each if None
    hits: Callable[[], Tensor | None]  # only Ẑ needs them

    @cached_property
    def log_z(self) -> Tensor:
        """ln Ẑ. The target counts exactly once, and the noise stands for every other word."""
        return self.target_scores + self.surprisal(self.target_scores, self.hits())

    @cached_property
    def _exponentials(self) -> tuple[Tensor, Tensor]:
        """Of the noise less its peak. Unlike logsumexp's, autograd need not compute them again."""
        peak = self.noise.detach().amax(-1).clamp_(min=_LOWEST_PEAK)
        return (self.noise - peak.unsqueeze(-1)).exp_(), peak

    def total(self, terms: Tensor) -> Tensor:
        if self.weights is None:
            return terms.sum(-1)
        return terms @ self.weights if self.weights.dim() == 1 else (terms * self.weights).sum(-1)

    def surprisal(self, first: Tensor, left_out: Tensor | None = None) -> Tensor:
        """ln(exp first + Σ exp noise) - first"""
        terms, peak = self._exponentials
        total = self.total(terms if left_out is None else terms.masked_fill(left_out, 0))
        lead = (total + torch.finfo(total.dtype).tiny).log() + peak - first
        return softplus(lead if left_out is None else lead.masked_fill(total == 0, -torch.inf))


def binary(contrast: Contrast) -> Tensor:
    """Tells each sample apart as data or noise (Gutmann and Hyvärinen). Drives Z towards 1."""
    return softplus(-contrast.target) + contrast.total(softplus(contrast.noise))


def ranking(contrast: Contrast) -> Tensor:
    """Picks the target from among the noise (Ma and Collins). Leaves Z free."""
    return contrast.surprisal(contrast.target)


def sampled_softmax(contrast: Contrast) -> Tensor:
    """The likelihood with Z from importance sampling. Biased at any finite k."""
    return contrast.surprisal(contrast.target_scores, contrast.hits())


LOSSES: dict[str, Callable[[Contrast], Tensor]] = {
    "binary": binary,
    "ranking": ranking,
    "sampled-softmax": sampled_softmax,
}


def by_noise(
    hidden: Tensor, targets: Tensor, draws: Draws, lookup: Lookup, objective: ObjectiveConfig
) -> Softmax:
    """The targets' losses against those draws, which also estimate Z."""
    vectors, offsets = lookup(draws.words)
    if draws.words.dim() == 1:
        products = hidden @ vectors.to(hidden.dtype).T
    else:
        products = (hidden.unsqueeze(-2) * vectors).sum(-1)
    scores = word_scores(hidden, targets, lookup)
    contrast = _contrast_of(
        scores,
        # Of the noise only s - ln q counts, so the offsets go with ln q: one pass fewer.
        products,
        draws.target_log_q,
        draws.log_q - offsets,
        draws.counts,
        lambda: draws.words == targets.unsqueeze(-1),
        objective.noise_ratio,
    )
    losses = _loss_of(contrast, objective.name, objective.log_z_penalty)
    return Softmax(scores, lambda: contrast.log_z, losses)


def by_every_word(
    hidden: Tensor, targets: Tensor, size: int, lookup: Lookup, log_z_penalty: float = 0.0
) -> Softmax:
    """The full softmax, over all `size` words. Products are in the hidden vectors' precision."""
    vectors, offsets = lookup(torch.arange(size, device=hidden.device))
    log_z = log_partition(hidden.reshape(-1, hidden.shape[-1]), vectors, offsets, hidden.dtype)
    log_z = log_z.view_as(targets)
    scores = word_scores(hidden, targets, lookup)
    log_probs = scores - log_z
    return Softmax(scores, lambda: log_z, log_z_penalty * log_z.square() - log_probs)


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
    """The loss of each target, in at least fp32, from any model's unnormalised log-probabilities.

    Args:
        target_scores: the model's scores of the data, of any shape.
        noise_scores: its scores of the noise, with one more axis at the end: k draws from q.
            Other axes broadcast, so a model with no context can give just [k]. One draw for each
            of N targets is [N, 1].
        target_log_q: ln q of the data.
        noise_log_q: ln q of the noise. It broadcasts against `noise_scores`.
        objective: "binary", "ranking" or "sampled-softmax".
        counts: how many draws each column stands for, if not one. Zero leaves out a column,
            whose score must still be a number.
        hits: where a draw equals its target. It is used only for Ẑ, in "sampled-softmax" and the
            penalty, and discrete data needs it there. NCE itself keeps such draws.
        noise_ratio: for "binary", the noise samples for each target, if not k. Any positive
            number will do: the draws are weighted to stand for that many.
        log_z_penalty: the loss gains this times (ln Ẑ)². Not for "binary".
    """
    _check(objective, noise_ratio, log_z_penalty)
    dtype = torch.promote_types(target_scores.dtype, torch.float32)
    target_log_q, noise_log_q = (
        log_q.to(dtype)
        if isinstance(log_q, Tensor)
        else target_scores.new_full((), log_q, dtype=dtype)
        for log_q in (target_log_q, noise_log_q)
    )
    _check_shapes(
        target_scores,
        noise_scores=noise_scores,
        target_log_q=target_log_q,
        noise_log_q=noise_log_q,
        counts=counts,
        hits=hits,
    )
    sides = target_scores.to(dtype), noise_scores, target_log_q, noise_log_q
    contrast = _contrast_of(*sides, counts, lambda: hits, noise_ratio)
    return _loss_of(contrast, objective, log_z_penalty)


def _contrast_of(
    target_scores: Tensor,
    noise_scores: Tensor,
    target_log_q: Tensor,
    noise_log_q: Tensor,
    counts: Tensor | None,
    hits: Callable[[], Tensor | None],
    noise_ratio: float | None,
) -> Contrast:
    """From `nce_loss`'s arguments, in the precision of the targets' scores."""
    dtype, columns = target_scores.dtype, noise_scores.shape[-1]
    weights = None if counts is None else counts.to(dtype).expand(*counts.shape[:-1], columns)
    if weights is None and noise_ratio is None:
        target_shift, shift = target_log_q + math.log(columns), noise_log_q + math.log(columns)
    else:
        weights = target_scores.new_ones(columns) if weights is None else weights
        ratio = weights.sum(-1, keepdim=True).clamp(min=1e-20)  # with no noise there is no loss
        if noise_ratio is not None:
            weights, ratio = weights * (noise_ratio / ratio), ratio.new_full((1,), noise_ratio)
        target_shift = target_log_q + ratio.log().squeeze(-1)
        shift = torch.where(weights > 0, noise_log_q + ratio.log(), torch.inf)
    target, noise = target_scores - target_shift, (noise_scores - shift).to(dtype)
    return Contrast(target_scores, target, noise, weights, hits)


def _loss_of(contrast: Contrast, objective: str, log_z_penalty: float) -> Tensor:
    noise = contrast.noise
    # Autocast would round the sum over the columns, which is a matrix product.
    with torch.autocast("cpu" if noise.is_meta else noise.device.type, enabled=False):
        loss = LOSSES[objective](contrast)
        return loss + log_z_penalty * contrast.log_z.square() if log_z_penalty else loss


@lru_cache
def _check(objective: str, noise_ratio: float | None, log_z_penalty: float) -> None:
    values = {"name": objective, "noise_ratio": noise_ratio, "log_z_penalty": log_z_penalty}
    with python_names(**ARGUMENTS):
        refuse_contradictions(updated(Config(), {f"objective.{k}": v for k, v in values.items()}))
    if objective not in LOSSES:
        raise ConfigError(f"{objective} takes no noise. Choose from: {', '.join(LOSSES)}.")


def _check_shapes(target_scores: Tensor, **others: Tensor | None) -> None:
    """Broadcasting would turn a stray axis into a wrong loss, in silence."""
    noise = others["noise_scores"]
    columns = noise.shape[-1] if noise is not None and noise.dim() else 0
    for name, tensor in others.items():
        if tensor is None:
            continue
        shape = [*target_scores.shape] + [columns] * (name != "target_log_q")
        ends = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if not columns or tensor.dim() > len(shape) or any(a not in (1, b) for a, b in ends):
            raise ConfigError(
                f"target_scores is {list(target_scores.shape)} with k = {columns}, so {name} "
                f"should be {shape} or broadcast to that, and k at least 1. It is "
                f"{list(tensor.shape)}."
            )
