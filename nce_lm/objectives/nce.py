"""NCE's losses on bare scores, one for each token.

Each takes Δ(w) = s(w, h) - ln(k·q(w)) of the target, [tokens], and of the noise words,
[tokens, columns]. `counts` is how many draws each column stands for, if not one; a column with
none must repeat another. A noise word that equals the target stays in: masking it would bias the
estimate.
"""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import softplus

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def binary(target: Tensor, noise: Tensor, counts: Tensor | None = None) -> Tensor:
    """Tells each word apart as data or noise (Gutmann and Hyvärinen). Drives Z towards 1."""
    return softplus(-target) + _weighted_sum(softplus(noise), counts)


def ranking(target: Tensor, noise: Tensor, counts: Tensor | None = None) -> Tensor:
    """Picks the target from among the noise (Ma and Collins). Leaves Z free."""
    # Unlike logsumexp, this leaves autograd the exponentials, so they are computed only once.
    peak = noise.detach().amax(-1)
    total = _weighted_sum((noise - peak.unsqueeze(-1)).exp_(), counts)
    return softplus(total.log() + peak - target)


def _weighted_sum(terms: Tensor, counts: Tensor | None) -> Tensor:
    return terms.sum(-1) if counts is None else terms @ counts


LOSSES: dict[str, Loss] = {"binary": binary, "ranking": ranking}
