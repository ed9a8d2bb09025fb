"""The part of the network that weighs the n-gram counts."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.ngrams.table import Evidence

_WIDTH = 32
_FIRST_PREFERENCE = 1.5  # for the softmax, whose share starts at about a half
_SHUT = -1e4


class Mixture(NamedTuple):
    """Of each token. The parts are the softmax, and then each distribution of the counts."""

    log_probs: Tensor
    log_shares: Tensor
    log_parts: Tensor  # its log-probability under each
    logits: Tensor  # before they are corrected
    exists: Tensor
    matched: Tensor  # how many of its contexts the corpus has

    @property
    def reliance(self) -> Tensor:
        """How much of the token's probability comes from the softmax. It takes no gradient."""
        return (self.log_shares[..., 0] + self.log_parts[..., 0] - self.log_probs).detach().exp()


class Gate(nn.Module):
    """Shares out the next word's probability, from the hidden vector and from how much the corpus
    knows of the history.
    """

    sharpness: Tensor
    corrections: Tensor

    def __init__(self, dim: int, order: int) -> None:
        super().__init__()
        self.order = order
        lengths, parts = order - 1, 2 * order - 1
        self.of_counts = nn.Linear(3 * lengths, _WIDTH)
        self.of_hidden = nn.Linear(dim, _WIDTH, bias=False)
        self.output = nn.Linear(_WIDTH, parts)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        nn.init.constant_(self.output.bias[:1], _FIRST_PREFERENCE)
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer("corrections", torch.zeros(order, parts))

    def forward(self, hidden: Tensor, evidence: Evidence, softmax_log_probs: Tensor) -> Mixture:
        repeats, kinds = evidence.masses.chunk(2, -1)
        totals, matched = repeats + kinds, (kinds > 0).sum(-1)
        features = [totals.log1p() / 4, kinds.log1p() / 4, kinds / totals.clamp(min=1)]
        inner = self.of_counts(torch.cat(features, -1)) + self.of_hidden(hidden.float())
        logits = corrected = self.output(inner.relu())
        if not self.training:  # the correction is for new text
            corrected = self.sharpness * logits + self.corrections[matched]
        exists = functional.pad(evidence.masses, (1, 0), value=1) > 0
        log_shares = corrected.where(exists, _SHUT).log_softmax(-1)
        log_parts = torch.cat([softmax_log_probs.unsqueeze(-1), evidence.probabilities.log()], -1)
        log_probs = (log_shares + log_parts).logsumexp(-1)
        return Mixture(log_probs, log_shares, log_parts, logits, exists, matched)
