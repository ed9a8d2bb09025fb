"""Chooses how a backend finds ln Z, the logarithm of the softmax's normaliser.

Exactly, ln Z takes a score for every word of the vocabulary, which is nearly all the work. The
quicker ways are a sum over a shortlist of words, the ln Z head ("learnt"), and a constant ("mean").
A model's calibration says how far off each of them was on its held-out text.
"""

import math
from typing import cast, get_args

from nce_lm.base.errors import ConfigError, log, suggest_name
from nce_lm.base.names import command, option
from nce_lm.config.schema import LogZ
from nce_lm.lm.backends.base import Backend, LogZMethod
from nce_lm.lm.backends.calibration import SHORTLIST_SIZE, get_calibration
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import LanguageModel, Mixture, ScoringModel

# A quick way is not the default, and is warned of, if its mean error is more nats than this. That
# is about 3% in perplexity. Both limits were chosen by judgement.
_MAX_BIAS = 0.03
# A model counts as self-normalised if the standard deviation of its ln Z is at most this.
_MAX_SELF_NORMALISED_SD = 0.5
# A shortlist is worth its error only if the vocabulary is over this many times as large.
_MIN_SAVING_FACTOR = 1.5


def default_log_z(model: ScoringModel) -> LogZ:
    """Return the quickest way to find ln Z that was not far off on the held-out text."""
    if isinstance(model, Mixture):
        return "learnt"  # Each member then uses its own default.
    bias = model.calibration.learnt_error_mean if model.calibration else None
    if model.log_z_head and not _is_too_biased(bias):
        return "learnt"
    return careful_log_z(model)


def careful_log_z(model: ScoringModel) -> LogZ:
    """Return the way to find ln Z when each token's own figure matters, and not just their sum."""
    return "exact" if len(model.vocabulary) <= _MIN_SAVING_FACTOR * SHORTLIST_SIZE else "shortlist"


def choose_log_z(backend: Backend, name: str, oov_penalty: bool) -> LogZMethod:
    """Return the method that a user has named, and log a warning if it is far off for this model.

    `oov_penalty` says whether an unknown word pays for its spelling.
    """
    if name not in get_args(LogZ):
        choices = suggest_name(name, get_args(LogZ))
        raise ConfigError(f"{option('--log-z')} cannot be {name!r}. {choices}")
    method = LogZMethod(cast(LogZ, name), charges_spelling=oov_penalty)
    if name == "exact" or not isinstance(backend, NetworkBackend):
        return method  # A mixture passes the name on to each of its members.
    if name == "shortlist":
        return method._replace(shortlist_size=_checked_shortlist_size(backend.model))
    if name == "mean":
        return method._replace(constant=_checked_constant(backend))
    _check_log_z_head(backend.model)
    return method


def _checked_shortlist_size(model: LanguageModel) -> int:
    if not model.calibration:
        return SHORTLIST_SIZE
    _warn_if_biased(model, "the shortlist", model.calibration.shortlist_error_mean)
    return model.calibration.shortlist_size


def _checked_constant(backend: NetworkBackend) -> float:
    model = backend.model
    calibration = get_calibration(backend)
    if (
        calibration.log_z_sd > _MAX_SELF_NORMALISED_SD
        or not model.config.objective.is_self_normalising
    ):
        log.warning(
            f"{model.source.path} is not self-normalised: with {option('--log-z', 'mean')}, each "
            f"token's score may be off by about {calibration.log_z_sd:.2f} nats. Use "
            f"{option('--log-z', 'shortlist')}, or train with {option('--objective', 'binary')}."
        )
    return calibration.log_z_constant


def _check_log_z_head(model: LanguageModel) -> None:
    if not model.log_z_head:
        raise ConfigError(
            f"{model.source.path} has no ln Z head for {option('--log-z', 'learnt')}, since it is "
            f"unfinished or from an earlier release. {command('export')} fits one. Or use "
            f"{option('--log-z', 'shortlist')}."
        )
    if model.calibration:
        _warn_if_biased(model, "its learnt ln Z", model.calibration.learnt_error_mean)


def _is_too_biased(bias: float | None) -> bool:
    return abs(bias or 0) > _MAX_BIAS


def _warn_if_biased(model: LanguageModel, description: str, bias: float | None) -> None:
    if bias and _is_too_biased(bias):
        log.warning(
            f"with {description}, the held-out perplexity of {model.source.path} may be off by "
            f"{math.expm1(bias):+.1%}. If that matters, use {option('--log-z', 'exact')}."
        )
