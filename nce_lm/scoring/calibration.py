"""Measures, for one model, how far the quick ways to find ln Z are from the exact one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nce_lm.models.gate import Mixture
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.device import Runtime
from nce_lm.scoring.moments import Moments
from nce_lm.scoring.normalisers import Exact, Shortlist

SHORTLIST_SIZE = 8192

_HALVINGS = 24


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
    """An exact normaliser that also tries the shortlist, so that one evaluation serves both."""

    def __init__(self, trained: TrainedModel, runtime: Runtime) -> None:
        self._size = min(SHORTLIST_SIZE, len(trained.vocabulary))
        self._ranks = runtime.ranks
        self._exact = Exact(trained.model, runtime)
        self._shortlist = None
        if self._size < len(trained.vocabulary):
            unigram = trained.vocabulary.unigram()
            self._shortlist = Shortlist(trained.model, unigram, self._size, runtime)
        self._log_z, self._errors = Moments(), Moments()
        self._latest_log_z = torch.empty(0)
        self._mixed: list[Tensor] = []

    def __call__(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        log_z = self._exact(hidden, targets, target_scores)
        estimate = self._shortlist(hidden, targets, target_scores) if self._shortlist else log_z
        self._latest_log_z = log_z
        self._log_z.add(log_z.cpu().double().numpy())
        self._errors.add((estimate - log_z).cpu().double().numpy())
        return log_z

    def observe(self, mixture: Mixture) -> None:
        """Of the tokens that were normalised last."""
        self._mixed.append(torch.stack([self._latest_log_z, mixture.reliance]).cpu())

    def result(self) -> Calibration:
        log_z, errors = (sum(self._ranks.gather(x), Moments()) for x in (self._log_z, self._errors))
        mixed = [part for share in self._ranks.gather(self._mixed) for part in share]
        constant = _fair_constant(*torch.cat(mixed, 1).double()) if mixed else log_z.mean
        shortlist = self._size, errors.mean, errors.sd
        return Calibration(log_z.count, log_z.mean, log_z.sd, *shortlist, constant)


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
