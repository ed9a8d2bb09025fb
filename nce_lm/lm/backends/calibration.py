"""Measures how far off each quick way of finding ln Z is, on held-out text."""

from dataclasses import replace

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import log
from nce_lm.lm.backends.base import LogZMethod, TokenScores
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import Calibration
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_sample

SHORTLIST_SIZE = 8192

# A model that was stored without a calibration is measured on this much of its held-out text.
_SAMPLE_BYTES = 50_000
_BISECTION_STEPS = 24  # As many as a float32 has bits of precision.


def get_calibration(backend: NetworkBackend) -> Calibration:
    """Return the model's stored calibration or, if it has none, measure one and remember it."""
    if backend.model.calibration:
        return backend.model.calibration
    if not backend.measured_calibration:
        backend.measured_calibration = _calibrate_on_sample(backend)
    return backend.measured_calibration


def calibrate(
    backend: NetworkBackend, text: EncodedText, exact: TokenScores, charges_spelling: bool
) -> Calibration:
    """Score the text in each quick way, and compare the results with its `exact` scores.

    `charges_spelling` must be as it was for those scores.
    """
    model = backend.model
    context = model.config.model.context
    log_zs = exact.log_zs.astype(np.float64)

    shortlist_size = min(SHORTLIST_SIZE, len(model.vocabulary))
    shortlist_errors = np.zeros(1)  # A shortlist of all the words is exact.
    if shortlist_size < len(model.vocabulary):
        method = LogZMethod("shortlist", shortlist_size=shortlist_size)
        shortlist_errors = backend.score(text, method, context).log_zs - log_zs

    if model.counts:
        constant = _find_fair_constant(log_zs, exact.softmax_posteriors.astype(np.float64))
    else:
        constant = float(log_zs.mean())
    calibration = Calibration(
        tokens=len(log_zs),
        log_z_mean=float(log_zs.mean()),
        log_z_sd=float(log_zs.std()),
        shortlist_size=shortlist_size,
        shortlist_error_mean=float(shortlist_errors.mean()),
        shortlist_error_sd=float(shortlist_errors.std()),
        log_z_constant=constant,
    )
    if not model.log_z_head:
        return calibration

    learnt = backend.score(text, LogZMethod("learnt", charges_spelling), context)
    token_errors = exact.log_probs - learnt.log_probs
    line_boundaries = np.append(0, np.flatnonzero(text.ids == model.vocabulary.end_id) + 1)
    line_errors = np.add.reduceat(token_errors, line_boundaries[:-1]) / np.diff(line_boundaries)
    return replace(
        calibration,
        learnt_error_mean=float(token_errors.mean()),
        learnt_error_sd=float(token_errors.std()),
        learnt_line_error_sd=float(line_errors.std()),
    )


def _calibrate_on_sample(backend: NetworkBackend) -> Calibration:
    model = backend.model
    log.info("Measuring ln Z on the held-out text")
    with model.source.open_text("valid") as text:
        sample = encode_sample(text, _SAMPLE_BYTES / text.size, model.tokenizer, model.vocabulary)
    exact = backend.score(sample, LogZMethod("exact"), model.config.model.context)
    calibration = calibrate(backend, sample, exact, charges_spelling=False)
    backend.refuse_non_finite(calibration.log_z_mean)
    return calibration


def _find_fair_constant(log_zs: Doubles, softmax_posteriors: Doubles) -> float:
    """Return the constant c that, used for ln Z, leaves the text's log-probability unchanged.

    If a fraction r of a token's probability came from the softmax, c multiplies that probability by
    1 - r + r · exp(ln Z - c). So c is the root of the sum of the logarithms of those factors.

    The mean of ln Z would flatter a model with counts. They make up for a softmax that reads too
    low, and nothing holds back one that reads too high.
    """
    from_counts = (1 - softmax_posteriors).clip(min=0)
    low = float(log_zs.min())
    high = float(log_zs.max())
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        with np.errstate(all="ignore"):
            gain = np.log(from_counts + softmax_posteriors * np.exp(log_zs - middle)).sum()
        if gain > 0:
            low = middle
        else:
            high = middle
    return (low + high) / 2
