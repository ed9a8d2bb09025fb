"""What is measured or fitted on held-out tokens: the errors of a quick ln Z, and the gate's
correction.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.errors import log
from nce_lm.nn.device import Runtime
from nce_lm.nn.model import Batch, Gate, LanguageModel, Mixture, Prediction, Shares
from nce_lm.nn.ranks import Ranks
from nce_lm.nn.softmax import Shortlist
from nce_lm.text.vocabulary import Vocabulary

SHORTLIST_SIZE = 8192

_HALVINGS = 24
_SHARPNESSES = 1.0, 0.8, 0.5, 0.0
_ROUNDS = 10
# Imagined tokens that agree with the gate, so that a short text moves it little.
_PRIOR_TOKENS = 10
_FEWEST_TOKENS = 50
_LEAST_SHARE = 0.2


class ScoredTokens(NamedTuple):
    places: NDArray[np.intp]  # in the text
    log_probs: NDArray[np.float64]  # with any penalty for unknown words
    batch: Batch
    prediction: Prediction


@dataclass
class Moments:
    """The mean and the standard deviation of values that come in batches."""

    count: int = 0
    _sum: float = 0.0
    _squares: float = 0.0

    def add(self, tensor: Tensor) -> None:
        values = tensor.cpu().double().numpy()
        self.count += len(values)
        self._sum += float(values.sum())
        self._squares += float(np.square(values).sum())

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count, self._sum + other._sum, self._squares + other._squares
        )

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def sd(self) -> float:
        return math.sqrt(max(self._squares / self.count - self.mean * self.mean, 0))


@dataclass(frozen=True)
class Calibration:
    """In nats, over held-out tokens."""

    tokens: int
    log_z_mean: float
    log_z_sd: float
    shortlist_size: int
    shortlist_error_mean: float
    shortlist_error_sd: float
    log_z_constant: float  # the one that leaves the perplexity as it is


class Calibrator:
    """Tries the quick ways on tokens that were normalised exactly."""

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary, runtime: Runtime) -> None:
        self._size, self._ranks = min(SHORTLIST_SIZE, len(vocabulary)), runtime.ranks
        self._shortlist = None
        if self._size < len(vocabulary):
            self._shortlist = Shortlist(model, vocabulary.unigram(), self._size, runtime)
        self._log_z, self._errors = Moments(), Moments()
        self._mixed: list[Tensor] = []

    @torch.no_grad()
    def add(self, scored: ScoredTokens) -> ScoredTokens:
        """Hands them back, so that one pass can serve an evaluation too."""
        hidden, _, softmax, mixture = scored.prediction
        estimate = softmax.log_z
        if self._shortlist:
            estimate = self._shortlist.log_z(hidden, scored.batch.targets, softmax.scores)
        self._log_z.add(softmax.log_z)
        self._errors.add(estimate - softmax.log_z)
        if mixture:
            self._mixed.append(torch.stack([softmax.log_z, mixture.reliance]).cpu())
        return scored

    def result(self) -> Calibration:
        log_z, errors = (sum(self._ranks.gather(x), Moments()) for x in (self._log_z, self._errors))
        mixed = [part for share in self._ranks.gather(self._mixed) for part in share]
        constant = _fair_constant(*torch.cat(mixed, 1).double()) if mixed else log_z.mean
        shortlist = self._size, errors.mean, errors.sd
        return Calibration(log_z.count, log_z.mean, log_z.sd, *shortlist, constant)


class Overlap:
    """Notices text that a model has counted, and so finds far more likely than new text.

    In new text, more of the longest n-grams were never counted than were counted just once.
    """

    def __init__(self) -> None:
        self._tokens = self._never = self._once = 0
        self._has_warned = False

    def add(self, mixture: Mixture | None) -> None:
        if not mixture or self._has_warned:
            return
        by_count, alike = mixture.log_parts[..., 1:].isfinite().chunk(2, -1)
        is_repeated, is_known = by_count[..., -1], alike[..., -1]
        self._tokens += is_known.numel()
        self._never += int((~is_known).sum())
        self._once += int((is_known & ~is_repeated).sum())

    @property
    def is_large(self) -> bool:
        return self._once > max(self._never, _LEAST_SHARE * self._tokens, _FEWEST_TOKENS)

    def warn(self, name: str) -> None:
        """If there is cause, and only once."""
        if self.is_large and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"much of {name} is in the model's n-gram counts, so it seems far more likely than "
                "new text, junk too. Use text that the model has not seen or, to judge a model's "
                "own corpus, score or filter it with --leave-out."
            )


def correct_gate(gate: Gate, mixtures: list[Mixture], ranks: Ranks) -> float:
    """Fits the gate's sharpness and corrections to all ranks' tokens. Returns the nats saved.

    The gate learns on text that the network may know by heart, that may repeat itself, or that may
    differ from the text to come. A few dozen numbers make up for all three.
    """
    own = [[tensor.cpu() for tensor in (*mixture[:2], *mixture.shares)] for mixture in mixtures]
    batches = [batch for share in ranks.gather(own) for batch in share]
    log_probs, log_parts, *rest = map(torch.cat, zip(*batches, strict=True))
    shares, overlap = Shares._make(rest), Overlap()
    overlap.add(Mixture(log_probs, log_parts, shares))
    if overlap.is_large:  # such text would teach it to trust the counts alone
        return 0.0
    groups = torch.eye(len(gate.corrections), dtype=torch.float64)[shares.matched]
    # Against the present probabilities, so that the likelihood is the gain.
    ratios = (log_parts.double() - log_probs.unsqueeze(1)).exp()
    best = -math.inf
    for sharpness in _SHARPNESSES:
        logits = (sharpness * shares.logits.double()).where(shares.exists, -math.inf)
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


def _fair_constant(log_z: Tensor, reliance: Tensor) -> float:
    """The mean would flatter a mixture: the counts make up for a softmax that reads too low, and
    nothing holds back one that reads too high.
    """
    low, high, rest = float(log_z.min()), float(log_z.max()), (1 - reliance).clamp(min=0)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        gain = (rest + reliance * (log_z - middle).exp()).log().sum()
        low, high = (middle, high) if gain > 0 else (low, middle)
    return (low + high) / 2
