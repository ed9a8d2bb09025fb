"""A mixture's weights: either the user gives them, or they are fitted to held-out text."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import ConfigError, log
from nce_lm.base.names import option
from nce_lm.base.progress import ProgressCallback, progress_task
from nce_lm.base.strings import format_count
from nce_lm.io.documents import CleanText
from nce_lm.lm.backends.base import Compute, LogZMethod, TokenScores
from nce_lm.lm.backends.choosing import make_mixture_backend
from nce_lm.lm.backends.mixture import MixtureBackend
from nce_lm.lm.model import Member, Mixture
from nce_lm.lm.scoring.evaluation import evaluate_scores
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_evaluation_text

# Given weights whose sum is this near to 1, such as three of 0.333, are scaled without a warning.
_SUM_TOLERANCE = 0.01
# Fitting stops after this many rounds, or at the first that gains less than this, in nats a token.
_MAX_ROUNDS = 1000
_MIN_GAIN = 1e-9


def normalise_weights(weights: Sequence[float], num_members: int) -> list[float]:
    """Check the weights that a user gave, and return them scaled to a sum of 1."""
    flag = option("--weights")
    if len(weights) != num_members:
        raise ConfigError(
            f"{flag} has {format_count(len(weights), 'weight')} for {num_members} models. Give one "
            "for each."
        )
    total = sum(weights)
    are_valid = min(weights) >= 0 and 0 < total < math.inf  # This is false if any is NaN.
    if not are_valid:
        raise ConfigError(f"{flag} must be finite numbers, 0 or more, and not all 0.")
    if abs(total - 1) > _SUM_TOLERANCE:
        log.warning(f"the weights add up to {total:g}, so they are scaled to add up to 1.")
    return [weight / total for weight in weights]


def fit_weights(log_probs: Doubles) -> list[float]:
    """Return the weights that make a text likeliest, given its [members, tokens] log-probabilities.

    Each round of expectation-maximisation sets a weight to its member's mean posterior probability:

        weight_i ← the mean over tokens of weight_i · p_i / Σ_j weight_j · p_j

    The log-likelihood is concave in the weights, so this leads to the global maximum.
    """
    # Each token's probabilities are divided by its highest, since all may be very small.
    probs = np.exp(log_probs - log_probs.max(0))
    weights = np.full(len(probs), 1 / len(probs))
    previous_log_likelihood = -math.inf
    for _ in range(_MAX_ROUNDS):
        mixed_probs = weights @ probs
        log_likelihood = np.log(mixed_probs).mean()
        if log_likelihood < previous_log_likelihood + _MIN_GAIN:
            break
        weights = weights * (probs / mixed_probs).mean(1)
        previous_log_likelihood = log_likelihood
    return [float(weight) for weight in weights / weights.sum()]


def fit_and_evaluate(
    mixture: Mixture, compute: Compute, held_out: CleanText, text_name: str, *, keeps_weights: bool
) -> tuple[Mixture, dict[str, Any]]:
    """Fit the weights to the text, unless told to keep them, and evaluate the mixture on it.

    Return the mixture and the figures for its report, which include each member's perplexity. The
    members score the text only once for all of this.
    """
    text = encode_evaluation_text(held_out, text_name, mixture.tokenizer, mixture.vocabulary)
    with progress_task("Evaluating", len(text.ids)) as update:
        backend = make_mixture_backend(mixture, compute)
        batches = _score_members(backend, text, update)
        if not keeps_weights:
            log_probs = np.hstack([[scores.log_probs for scores in batch] for batch in batches])
            backend = _with_weights(backend, fit_weights(log_probs))
        perplexities = [
            evaluate_scores(backend, text, batches_of_member, text_name).perplexity
            for batches_of_member in zip(*batches, strict=True)
        ]
        evaluation = evaluate_scores(backend, text, map(backend.mix_scores, batches))
    return backend.model, {"valid": asdict(evaluation), "perplexities": perplexities}


def _score_members(
    backend: MixtureBackend, text: EncodedText, update: ProgressCallback
) -> list[list[TokenScores]]:
    """Return the text's exact scores, in batches. Each batch has an item for each member."""
    method = LogZMethod("exact", backend.model.config.eval.oov_penalty)
    batches = []
    num_scored = 0
    for batch in backend.score_members(text, method):
        batches.append(batch)
        num_scored += len(batch[0].log_probs)
        update(num_scored)
    return batches


def _with_weights(backend: MixtureBackend, weights: Sequence[float]) -> MixtureBackend:
    """Return a backend that mixes the same members' backends by other weights."""
    mixture = backend.model
    pairs = zip(mixture.members, weights, strict=True)
    mixture = replace(mixture, members=[Member(member.model, weight) for member, weight in pairs])
    return MixtureBackend(mixture, backend.compute, [member.backend for member in backend.members])
