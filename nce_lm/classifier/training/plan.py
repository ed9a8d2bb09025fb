"""Fills in the settings that the user has left open, by rule. `tuning.py` starts from these."""

import math
from collections.abc import Mapping

from nce_lm import core
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.classifier.training.examples import Examples
from nce_lm.classifier.training.training_set import are_labels_exclusive
from nce_lm.classifier.weights import Weights
from nce_lm.config.keys import fill_open_settings, with_settings
from nce_lm.config.schema import Config
from nce_lm.training.rules import PowerLaw, round_to_three_figures

FEW_LABELS = 1024  # With more, NCE is quicker than scoring them all.
_NOISE_LABELS = 256

# The sizes of text up to which it is small, and from which it is large.
SMALL_TEXT_BYTES = 4 << 20
_LARGE_TEXT_BYTES = 32 << 20

# The model has a dimension for each label, up to a limit. Training takes time in proportion to both
# the width and the text, so the limit is lower for more text.
_MAX_DIM_FOR_SMALL_TEXT = 256
_MAX_DIM_FOR_MEDIUM_TEXT = 128
_MAX_DIM_FOR_LARGE_TEXT = 64
_DIM_FOR_MANY_LABELS = 128  # More than FEW_LABELS get at least this, whatever the text.
_MAX_GIVEN_DIM = 1024  # A user may ask for no more.

# That is 4 · (examples / 10,000) ^ -0.35, and from 1 to 30.
_EPOCHS = PowerLaw(4, {"examples": (1e4, -0.35)}, low=1, high=30)
_LARGE_TEXT_DROPOUT = 0.5  # On much text, dropout costs nothing and saves time.

# From this many labels for each text on, the first trial has a sigmoid for each label. With fewer,
# the softmax ranks better, as on `banking77` with second labels added.
_ONE_VS_ALL_LABELS_PER_TEXT = 1.25
ONE_VS_ALL_RATE = 3  # The learning rate for such sigmoids, where that for a softmax is 1.
# Ratings are noisy, so a scorer of sentences must learn slowly. One of documents has many more
# features to share each step. This was chosen by cross-validation on `emobank` and `quality`.
_SCORER_RATE = PowerLaw(1, {"text_bytes": (100, 0.5)}, low=1, high=9)


def first_plan(
    config: Config, given_settings: Mapping[str, object], examples: Examples, parent: Weights | None
) -> Config:
    """Return `config` with every open setting filled in. The user gave the `given_settings`."""
    _check_dim(config)
    if "objective.name" not in given_settings:
        default_objective = _choose_objective(config, examples, parent)
        config = with_settings(config, {"objective.name": default_objective})
    objective = config.objective.name
    if objective == "negative":
        raise ConfigError(
            "negative sampling does not learn probabilities, which a classifier needs. Choose "
            f"{option('--objective', 'binary')}, which is the same loss with NCE's correction.",
            setting="objective.name",
        )
    if examples.may_lack_labels and objective != "binary":
        cause = "a scorer" if examples.scale else "a text with none of the labels"
        raise ConfigError(
            f"{cause} needs {option('--objective', 'binary')}, which is then the default.",
            setting="objective.name",
        )
    if objective == "softmax" and config.noise.samples:
        raise ConfigError(
            f"softmax meets every label and draws no noise. Leave out {option('-k')}.",
            setting="noise.samples",
        )

    is_one_vs_all = objective == "binary" and not are_labels_exclusive(examples, parent)
    has_few_labels = examples.num_labels <= FEW_LABELS
    scores_every_label = objective == "softmax" or (is_one_vs_all and has_few_labels)
    is_large = examples.training_bytes > _LARGE_TEXT_BYTES
    schedule = {
        "train.epochs": _EPOCHS(examples=examples.num_training),
        "train.row_learning_rate": ONE_VS_ALL_RATE if is_one_vs_all else 1,
    }
    if examples.scale:
        text_bytes = examples.training_bytes / examples.num_training
        schedule["train.row_learning_rate"] = _SCORER_RATE(text_bytes=text_bytes)
    model = {
        "model.dim": _choose_dim(examples, parent),
        "model.dropout": _LARGE_TEXT_DROPOUT if is_large else 0.0,
        "noise.samples": None if scores_every_label else _NOISE_LABELS,
        "classifier.pairs": True,
        "classifier.characters": "3-6" if examples.scale else "2-4",
    }
    return fill_open_settings(config, round_to_three_figures(schedule) | model)


def competing_objective(config: Config, num_labels: int) -> str:
    """Return the objective in which labels compete: the softmax, or NCE's ranking loss."""
    needs_noise = num_labels > FEW_LABELS or config.noise.samples
    return "ranking" if needs_noise else "softmax"


def _check_dim(config: Config) -> None:
    dim = config.model.dim
    if dim and (dim % core.CACHE_LINE_FLOATS != 0 or dim > _MAX_GIVEN_DIM):
        raise ConfigError(
            f"{option('--dim')} must be a multiple of {core.CACHE_LINE_FLOATS}, "
            f"up to {_MAX_GIVEN_DIM:,}.",
            setting="model.dim",
        )


def _choose_objective(config: Config, examples: Examples, parent: Weights | None) -> str:
    num_labels_given = examples.label_counts.sum()
    often_have_several = num_labels_given >= _ONE_VS_ALL_LABELS_PER_TEXT * examples.num_training
    if often_have_several or examples.may_lack_labels or (parent and parent.is_one_vs_all):
        return "binary"
    return competing_objective(config, examples.num_labels)


def _choose_dim(examples: Examples, parent: Weights | None) -> int:
    if examples.training_bytes < SMALL_TEXT_BYTES:
        max_dim = _MAX_DIM_FOR_SMALL_TEXT
    elif examples.training_bytes < _LARGE_TEXT_BYTES:
        max_dim = _MAX_DIM_FOR_MEDIUM_TEXT
    else:
        max_dim = _MAX_DIM_FOR_LARGE_TEXT
    if examples.num_labels > FEW_LABELS:
        max_dim = max(max_dim, _DIM_FOR_MANY_LABELS)
    # The core needs rows that fill whole cache lines.
    num_cache_lines = math.ceil(examples.num_labels / core.CACHE_LINE_FLOATS)
    dim = min(num_cache_lines * core.CACHE_LINE_FLOATS, max_dim)
    return max(dim, parent.dim) if parent else dim
