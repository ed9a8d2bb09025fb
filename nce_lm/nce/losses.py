"""The losses that contrast a target word with noise words.

The notation, for one target:

    y          the target
    n_1 … n_k  the noise words, drawn from q
    s(w)       the model's score of w, which is an unnormalised log-probability
    Δ(w)       s(w) - ln(k · q(w)): the logit that w is data and not noise

The losses, where the sums are over the noise words:

    binary           softplus(-Δ(y)) + Σ softplus(Δ(n_j))
    ranking          -Δ(y) + ln(exp Δ(y) + Σ exp Δ(n_j))
    sampled-softmax  -s(y) + ln Ẑ
    negative         softplus(-s(y)) + Σ softplus(s(n_j))

    Ẑ = exp s(y) + Σ exp Δ(n_j), over the n_j ≠ y

Two things generalise the sums. A *column* of noise may stand for several draws of the same word, or
for none, and is then weighted by that count. And `binary` may have a noise ratio r other than k:
then Δ(w) = s(w) - ln(r · q(w)), and each draw is weighted by r / k.

To add a loss, write a function of a `Contrast`, list it in `LOSSES`, and add its name to
`ObjectiveConfig.name` in `config/schema.py`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nce_lm.base.properties import cached_property
from nce_lm.nce.softmax import log_sum_exp_with_shares

# Both keep the arithmetic finite for a target whose columns all have a count of zero. Such a target
# has no noise, and its loss comes out as zero.
_MIN_LOGIT = -1e30
_MIN_NUM_DRAWS = 1e-20


@dataclass(frozen=True)
class Contrast:
    """Some targets beside their noise, in the terms that the losses are written in.

    On a GPU, a loss's time goes to its passes over the large [..., columns] matrix. So the terms of
    a noise word's logit are kept apart, and each loss adds the small ones together first.
    """

    target_scores: Tensor  # [...]: s(y)
    target_logits: Tensor  # [...]: Δ(y)
    noise_products: Tensor  # [..., columns]: s(n_j), less `noise_offsets`
    noise_offsets: Tensor | float
    noise_corrections: Tensor  # ln(r · q(n_j)), or ∞ for a column whose weight is zero
    column_weights: Tensor | None  # [..., columns], which sum to k or r. None means 1 each
    # Returns where n_j = y, as [..., columns]. It is a function because only Ẑ needs the answer.
    find_hits: Callable[[], Tensor | None]

    @cached_property
    def log_z(self) -> Tensor:
        """ln Ẑ, in which the target counts exactly once and the noise stands for the others."""
        return self.target_scores + self.cross_entropy(self.target_scores, self.find_hits())

    def noise_scores(self) -> Tensor:
        """Return s(n_j), as [..., columns]."""
        return self.noise_products.to(self.target_scores.dtype) + self.noise_offsets

    def noise_logits(self) -> Tensor:
        """Return Δ(n_j), as [..., columns]."""
        return self._add_to_products(self.noise_offsets - self.noise_corrections)

    def sum_over_noise(self, terms: Tensor) -> Tensor:
        """Return the weighted sum of [..., columns] terms over their columns."""
        if self.column_weights is None:
            return terms.sum(-1)
        if self.column_weights.dim() == 1:
            return terms @ self.column_weights
        return (terms * self.column_weights).sum(-1)

    def cross_entropy(self, true_logits: Tensor, is_excluded: Tensor | None = None) -> Tensor:
        """Return the cross-entropy of a softmax over one true class and the noise words.

        With t the true class's logit, and the sums over the columns that are not excluded:

            -t + ln(exp t + Σ exp Δ(n_j))  =  softplus(ln Σ exp Δ(n_j) - t)
        """
        log_sum, shares = self._log_sum_and_shares
        if is_excluded is not None:
            kept_share = torch.where(is_excluded, 0, shares).sum(-1)
            # Adding this keeps the gradient finite at a share of zero.
            tiny = torch.finfo(kept_share.dtype).tiny
            log_sum = log_sum + (kept_share + tiny).log()
            # If every column is excluded, `tiny` times a huge sum must not pass for noise.
            log_sum = log_sum.masked_fill(kept_share == 0, -torch.inf)
        return softplus(log_sum - true_logits)

    @cached_property
    def _log_sum_and_shares(self) -> tuple[Tensor, Tensor]:
        """ln Σ exp Δ(n_j), and each column's share of that sum. The loss and Ẑ both use them."""
        addends = self.noise_offsets - self.noise_corrections
        if self.column_weights is not None:
            # A weight enters the logit as its logarithm. A column whose weight is zero is already
            # at -∞, and is raised to a finite value because a softmax of only -∞ would be NaN.
            weights = self.column_weights
            addends = addends + weights.where(weights > 0, 1).log()
            addends = addends.clamp(min=_MIN_LOGIT)
        return log_sum_exp_with_shares(self._add_to_products(addends))

    def _add_to_products(self, addends: Tensor) -> Tensor:
        return (self.noise_products + addends).to(self.target_scores.dtype)


def binary_loss(contrast: Contrast) -> Tensor:
    """Classify each word by itself, as data or as noise (Gutmann and Hyvärinen).

        -ln sigmoid(Δ(y)) - Σ ln(1 - sigmoid(Δ(n_j)))  =  softplus(-Δ(y)) + Σ softplus(Δ(n_j))

    At the optimum exp s(w) is the true probability, so this drives Z towards 1.
    """
    target_loss = softplus(-contrast.target_logits)
    return target_loss + contrast.sum_over_noise(softplus(contrast.noise_logits()))


def ranking_loss(contrast: Contrast) -> Tensor:
    """Pick the target out from among the noise words (Ma and Collins).

        -Δ(y) + ln(exp Δ(y) + Σ exp Δ(n_j))

    Adding a constant to every score changes nothing, so this leaves Z free. A noise word that
    equals the target stays in the sum, since removing it would bias the estimate.
    """
    return contrast.cross_entropy(contrast.target_logits)


def sampled_softmax_loss(contrast: Contrast) -> Tensor:
    """Maximise the likelihood, with Z estimated by importance sampling.

        -s(y) + ln(exp s(y) + Σ exp Δ(n_j)), over the n_j ≠ y

    Ẑ is unbiased but ln Ẑ is not, so the optimum is wrong at any finite k.
    """
    return contrast.cross_entropy(contrast.target_scores, is_excluded=contrast.find_hits())


def negative_loss(contrast: Contrast) -> Tensor:
    """word2vec's negative sampling (Mikolov et al.): `binary` without its correction, ln(k · q).

        softplus(-s(y)) + Σ softplus(s(n_j))

    At the optimum s(w) = ln p(w) - ln(k · q(w)), the log-ratio of the data to the noise. So the
    softmax of the scores is p / q, normalised, which equals p only if q is uniform.
    """
    target_loss = softplus(-contrast.target_scores)
    return target_loss + contrast.sum_over_noise(softplus(contrast.noise_scores()))


# The keys are the values of the setting `objective.name`, apart from "softmax", which has no noise.
LOSSES: dict[str, Callable[[Contrast], Tensor]] = {
    "binary": binary_loss,
    "ranking": ranking_loss,
    "sampled-softmax": sampled_softmax_loss,
    "negative": negative_loss,
}


def build_contrast(
    *,
    target_scores: Tensor,
    noise_products: Tensor,
    noise_offsets: Tensor | float,
    target_log_q: Tensor,
    noise_log_q: Tensor,
    counts: Tensor | None,
    find_hits: Callable[[], Tensor | None],
    noise_ratio: float | None,
) -> Contrast:
    """Turn scores into the logits Δ = s - ln(r · q), in the precision of `target_scores`.

    Args:
        target_scores: [...], s(y).
        noise_products: [..., columns].
        noise_offsets: s(n_j) is the sum of these and `noise_products`.
        target_log_q: ln q(y), which broadcasts against `target_scores`.
        noise_log_q: ln q(n_j), which broadcasts against `noise_products`.
        counts: how many draws each column stands for, which broadcasts too. None means 1 each.
            Their sum is the number of draws k, so that may differ from target to target.
        find_hits: it is passed on to the `Contrast`.
        noise_ratio: r, or None for r = k.
    """
    dtype = target_scores.dtype
    num_columns = noise_products.shape[-1]
    if counts is None and noise_ratio is None:
        weights = None
        target_corrections = target_log_q + math.log(num_columns)
        noise_corrections = noise_log_q + math.log(num_columns)
    else:
        if counts is None:
            weights = target_scores.new_ones(num_columns)
        else:
            weights = counts.to(dtype).expand(*counts.shape[:-1], num_columns)
        num_draws = weights.sum(-1, keepdim=True).clamp(min=_MIN_NUM_DRAWS)
        if noise_ratio is None:
            ratio = num_draws
        else:
            weights = weights * (noise_ratio / num_draws)
            ratio = num_draws.new_full((1,), noise_ratio)
        target_corrections = target_log_q + ratio.log().squeeze(-1)
        # An unused column gets Δ = -∞, so that a huge score there cannot swamp the rest.
        noise_corrections = torch.where(weights > 0, noise_log_q + ratio.log(), torch.inf)
    return Contrast(
        target_scores=target_scores,
        target_logits=target_scores - target_corrections,
        noise_products=noise_products,
        noise_offsets=noise_offsets,
        noise_corrections=noise_corrections,
        column_weights=weights,
        find_hits=find_hits,
    )


def compute_losses(contrast: Contrast, objective: str, log_z_penalty: float) -> Tensor:
    """Return each target's loss under the named objective, plus log_z_penalty · (ln Ẑ)²."""
    scores = contrast.target_scores
    device_type = "cpu" if scores.is_meta else scores.device.type  # "meta" has no autocast
    # Autocast would round the sum over the columns, which is a matrix product.
    with torch.autocast(device_type, enabled=False):
        losses = LOSSES[objective](contrast)
        if log_z_penalty:
            losses = losses + log_z_penalty * contrast.log_z.square()
        return losses
