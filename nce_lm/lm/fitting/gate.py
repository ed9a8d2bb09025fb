"""Fits the gate's correction to held-out text.

The gate learns on text that the network may know by heart, that may repeat itself, or that may
differ from the text to come. A few dozen numbers make up for all three:

    gate weights = softmax(sharpness · logits + corrections[number of known contexts])

A model of order N has N - 1 contexts for each token: the last word, the last two, and so on. A
context is *known* if the counts have it. The components are the softmax and two distributions for
each context and for any cache, which `nn/gate.py` defines. The logits come from a backend's
`run_gate`.
"""

import math

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Doubles
from nce_lm.lm.backends.network import GateOutput
from nce_lm.lm.nn.architectures import GateShape
from nce_lm.storage.tensors import Arrays

SHARPNESS = "gate.sharpness"
CORRECTIONS = "gate.corrections"

# They are tried in this order, until one is no better than the one before.
_SHARPNESSES = (1.0, 0.8, 0.5, 0.0)
_NUM_ITERATIONS = 10
# Imagined tokens that agree with the gate, so that a short text moves it little.
_PRIOR_TOKENS = 10


class GateFitter:
    """Holds what the gate and each component make of the tokens of one text."""

    def __init__(self, gate: GateOutput, softmax_log_probs: Doubles, shape: GateShape) -> None:
        self._num_groups = shape.num_contexts + 1  # From none of the contexts known to all of them.
        self._is_masked = np.isneginf(gate.logits)
        self._logits = np.where(self._is_masked, 0, gate.logits).astype(np.float64)
        self._num_known = gate.num_known_contexts
        # Each token's probabilities are divided by its highest, since all may be very small.
        component_log_probs = np.column_stack([softmax_log_probs, gate.observed_log_probs])
        self._log_scales = component_log_probs.max(1)
        self._scaled_probs = np.exp(component_log_probs - self._log_scales[:, None])

    def log_probs(
        self, sharpness: NDArray[np.floating], corrections: NDArray[np.floating]
    ) -> Doubles:
        """Return each token's log-probability under the whole model, with that correction."""
        return self._mix(self._gate_weights(sharpness, corrections))

    def fit(self) -> tuple[Arrays, Doubles]:
        """Return the best correction, as weights of the model, and its `log_probs`."""
        best_weights: Arrays = {}
        best_log_probs: Doubles = np.full(len(self._logits), -math.inf)
        for sharpness in _SHARPNESSES:
            corrections, gate_weights = self._fit_corrections(np.array(sharpness))
            log_probs = self._mix(gate_weights)
            is_better = log_probs.sum() > best_log_probs.sum()  # Never, if training has diverged.
            if not is_better:
                break
            best_log_probs = log_probs
            best_weights = {
                SHARPNESS: np.array(sharpness, np.float32),
                CORRECTIONS: corrections.astype(np.float32),
            }
        return best_weights, best_log_probs

    def _fit_corrections(self, sharpness: NDArray[np.floating]) -> tuple[Doubles, Doubles]:
        """Return the corrections for that sharpness, and the tokens' gate weights under them.

        Tokens are grouped by their number of known contexts. Within a group, each component's
        weight is scaled until its sum equals the sum of the component's posterior probability.
        That is where the likelihood is highest.
        """
        num_components = self._logits.shape[1]
        membership = np.eye(self._num_groups)[self._num_known]  # [tokens, groups]
        factors = np.ones((self._num_groups, num_components))
        uncorrected = self._gate_weights(sharpness, np.log(factors))
        gate_weights = uncorrected
        for _ in range(_NUM_ITERATIONS):
            posterior_sums = membership.T @ _normalise_rows(gate_weights * self._scaled_probs)
            weight_sums = membership.T @ gate_weights
            factors = (posterior_sums + _PRIOR_TOKENS) / (weight_sums / factors + _PRIOR_TOKENS)
            gate_weights = _normalise_rows(uncorrected * factors[self._num_known])
        return np.log(factors), gate_weights

    def _gate_weights(
        self, sharpness: NDArray[np.floating], corrections: NDArray[np.floating]
    ) -> Doubles:
        logits = sharpness * self._logits + corrections[self._num_known]
        logits[self._is_masked] = -np.inf
        return _normalise_rows(np.exp(logits - logits.max(1, keepdims=True)))

    def _mix(self, gate_weights: Doubles) -> Doubles:
        return np.asarray(np.log((gate_weights * self._scaled_probs).sum(1)) + self._log_scales)


def _normalise_rows(rows: Doubles) -> Doubles:
    return np.asarray(rows / rows.sum(1, keepdims=True))
