"""NCE's losses on bare scores, one for each token.

Each takes Δ(w) = s(w, h) - ln(k·q(w)) of the target, [tokens], and of the noise words,
[tokens, columns]. `counts` is how many draws each column stands for, if not one. A noise word
that equals the target stays in: masking it would bias the estimate.
"""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import softplus

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def binary(target: Tensor, noise: Tensor, counts: Tensor | None = None) -> Tensor:
    """Tells each word apart as data or noise (Gutmann and Hyvärinen). Drives Z towards 1."""
    misses = softplus(noise)
    return softplus(-target) + (misses if counts is None else misses * counts).sum(-1)


def ranking(target: Tensor, noise: Tensor, counts: Tensor | None = None) -> Tensor:
    """Picks the target from among the noise (Ma and Collins). Leaves Z free."""
    if counts is not None:
        noise = noise + counts.log()
    return softplus(noise.logsumexp(-1) - target)


LOSSES: dict[str, Loss] = {"binary": binary, "ranking": ranking}
