"""Corrects the gate on held-out text.

The gate learns on text that the network may know by heart, that may repeat itself, or that may
differ from the text to come. A few dozen numbers make up for all three.
"""

import math

import torch
from torch import Tensor

from nce_lm.models.gate import Gate, Mixture
from nce_lm.runtime.ranks import Ranks
from nce_lm.scoring.overlap import Overlap

_SHARPNESSES = 1.0, 0.8, 0.5, 0.0
_ROUNDS = 10
# Imagined tokens that agree with the gate, so that a short text moves it little.
_PRIOR_TOKENS = 10


def correct(gate: Gate, mixtures: list[Mixture], ranks: Ranks) -> float:
    """Fits the gate's sharpness and corrections to all ranks' tokens. Returns the nats saved."""
    own = [[tensor.cpu() for tensor in mixture] for mixture in mixtures]
    batches = [batch for share in ranks.gather(own) for batch in share]
    mixture = Mixture._make(map(torch.cat, zip(*batches, strict=True)))
    overlap = Overlap()
    overlap.add(mixture)
    if overlap.is_large:  # such text would teach it to trust the counts alone
        return 0.0
    groups = torch.eye(len(gate.corrections), dtype=torch.float64)[mixture.matched]
    # Against the present probabilities, so that the likelihood is the gain.
    ratios = (mixture.log_parts.double() - mixture.log_probs.unsqueeze(1)).exp()
    best = -math.inf
    for sharpness in _SHARPNESSES:
        logits = (sharpness * mixture.logits.double()).where(mixture.exists, -math.inf)
        gain, factors = _fitted(logits.softmax(1), ratios, groups)
        if not gain > best:
            break
        best = gain
        gate.sharpness.fill_(sharpness)
        gate.corrections.copy_(factors.log())
    return best


def _fitted(shares: Tensor, ratios: Tensor, groups: Tensor) -> tuple[float, Tensor]:
    """Scales each part's share until it is the share of the tokens that the part accounts for."""
    factors, scaled = shares.new_ones(groups.shape[1], shares.shape[1]), shares
    for _ in range(_ROUNDS):
        earned, given = groups.T @ _normalised(scaled * ratios), groups.T @ scaled
        factors = (earned + _PRIOR_TOKENS) / (given / factors + _PRIOR_TOKENS)
        scaled = _normalised(shares * (groups @ factors))
    return float((scaled * ratios).sum(1).log().sum()), factors


def _normalised(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True)
