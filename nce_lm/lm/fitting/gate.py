"""The gate of `lm/nn/model.py` in numpy, and the correction that is fitted to held-out text."""

import math

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Doubles, Floats
from nce_lm.lm.ngrams.counts import SHUT, Matches, features_of
from nce_lm.storage.tensors import Arrays

_SHARPNESSES = 1.0, 0.8, 0.5, 0.0
_ROUNDS = 10
# Imagined tokens that agree with the gate, so that a short text moves it little.
_PRIOR_TOKENS = 10


class Gate:
    """For some tokens, given their hidden vectors and what the counts say of them."""

    def __init__(self, weights: Arrays, hidden: Floats, found: Matches) -> None:
        def layer(name: str, x: Floats) -> Floats:
            return np.asarray(
                x @ weights[f"gate.{name}.weight"].T + weights.get(f"gate.{name}.bias", 0)
            )

        lengths = len(found.times)
        features, priors, self._log_counted = np.split(
            features_of(found), [3 * lengths, -2 * lengths], 1
        )
        inner = np.maximum(layer("of_counts", features) + layer("of_hidden", hidden), 0)
        self._logits, self._exists = layer("output", inner).astype(float) + priors, priors > SHUT
        self._matched = np.count_nonzero(features[:, lengths : 2 * lengths], axis=1)
        self.shares = self._shares(weights["gate.sharpness"], weights["gate.corrections"])

    def corrected(self, log_probs: Doubles) -> tuple[Arrays, Doubles]:
        """Given the softmax's: the best sharpness and corrections, and the mixture's figures.

        The gate learns on text that the network may know by heart, that may repeat itself, or that
        may differ from the text to come. A few dozen numbers make up for all three.
        """
        peaks, chances = self._chances(log_probs)
        groups = np.eye(self._log_counted.shape[1] // 2 + 1)[self._matched]
        best, fitted = np.full(len(chances), -math.inf), {}
        for sharpness in _SHARPNESSES:
            factors = np.ones((groups.shape[1], chances.shape[1]))
            shares = scaled = self._shares(np.array(sharpness), np.log(factors))
            # Each part's share is scaled until it is the share of the tokens that it accounts for.
            for _ in range(_ROUNDS):
                earned, given = groups.T @ _normalised(scaled * chances), groups.T @ scaled
                factors = (earned + _PRIOR_TOKENS) / (given / factors + _PRIOR_TOKENS)
                scaled = _normalised(shares * factors[self._matched])
            if not (mixed := np.log((scaled * chances).sum(1))).sum() > best.sum():
                break
            best, fitted = mixed, {"sharpness": np.array(sharpness), "corrections": np.log(factors)}
        return {f"gate.{name}": x.astype(np.float32) for name, x in fitted.items()}, best + peaks

    def mixed(self, log_probs: Doubles) -> Doubles:
        peaks, chances = self._chances(log_probs)
        return np.asarray(np.log((self.shares * chances).sum(1)) + peaks)

    def _chances(self, log_probs: Doubles) -> tuple[Doubles, Doubles]:
        """Under each part, against the highest, since the softmax's may be very small."""
        log_parts = np.column_stack([log_probs, self._log_counted])
        return (peaks := log_parts.max(1)), np.exp(log_parts - peaks[:, None])

    def _shares(
        self, sharpness: NDArray[np.floating], corrections: NDArray[np.floating]
    ) -> Doubles:
        logits = np.where(
            self._exists, sharpness * self._logits + corrections[self._matched], -np.inf
        )
        return _normalised(np.exp(logits - logits.max(1, keepdims=True)))


def _normalised(rows: Doubles) -> Doubles:
    return np.asarray(rows / rows.sum(1, keepdims=True))
