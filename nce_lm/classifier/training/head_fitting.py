"""Fits a classifier's `EmbeddingHead`, and decides how far to trust it against the own features.

The head is a logistic regression, which is fitted apart from the rest of the model. Held-out
examples then give each of the two a weight. Zero is among the head's possible weights, so on those
examples the model is never worse than it would be without it.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Floats
from nce_lm.classifier.calibration import softmax
from nce_lm.classifier.embedding_head import EmbeddingHead
from nce_lm.classifier.training.lbfgs import minimise
from nce_lm.classifier.training.samples import Sample, training_examples
from nce_lm.classifier.training.training_set import TrainingSet
from nce_lm.classifier.training.trials import Fold, Trial, calibrate_and_measure, score_held_out
from nce_lm.classifier.weights import Weights
from nce_lm.io.packed import PackedTexts

_PENALTY = 0.02  # Times half of the vectors' squared norm, against the sum of the texts' losses.
_SCORER_PENALTY = 1.0  # Ratings are far noisier than labels.
_MAX_ITERATIONS = 60
_BIAS_INPUT = 0.25  # Of about the size of the largest inputs, which suits the search.
# These bound the examples that the head is fitted to, for the sake of memory and time.
_MAX_EXAMPLES = 30_000
_MAX_SCORES = 1 << 23
_MIN_EXAMPLES = 1000
# It pulls the two weights towards their defaults, as firmly as a few held-out examples would.
_WEIGHT_PRIOR = 4.0
# Embeddings fit their own training texts best, so those texts flatter the head even if they are
# held out here. On new sentences of `emobank`, the plain mean of the two parts did better than the
# fitted weights. So a scorer takes only this much of those, and the rest of that mean.
_FITTED_SHARE = 0.3
_MIN_SAVING = 0.02  # A head that saves less of the loss knows nothing of the labels.
# As `secrets.py` has marked them.
_MARKED_SECRET = re.compile(rb"\xff[^\xff]*\xff")


# It returns the summed log loss of some [texts, labels] scores, and its gradient.
_ScoreLoss = Callable[[Floats], tuple[float, Floats]]


class Blend(NamedTuple):
    """The factors on the scores of a model's own features, and on those of its head.

    The defaults are for a model that has too few examples to hold any out.
    """

    own_weight: float = 0.25
    head_weight: float = 1.0


def add_head(weights: Weights, data: TrainingSet, sample: Sample, blend: Blend) -> Weights:
    """Return the model with a head that is fitted to the sample, if the head has any weight."""
    if data.embeddings is None or blend.head_weight == 0:
        return weights
    return _with_blended_head(weights, _fit_head(data, sample, weights.is_one_vs_all), blend)


def blend_trial(trial: Trial, data: TrainingSet) -> tuple[Trial, Blend]:
    """Give each fold's model a head. Return the trial that they make, and the best blend."""
    heads = []
    for fold in trial.folds:
        is_learnt = training_examples(data.examples).is_member & ~fold.held_out.is_member
        heads.append(_fit_head(data, Sample(data.examples, is_learnt), fold.weights.is_one_vs_all))

    def blend_folds(blend: Blend) -> list[Fold]:
        return [
            Fold(_with_blended_head(fold.weights, head, blend), fold.held_out)
            for fold, head in zip(trial.folds, heads, strict=True)
        ]

    own = score_held_out(trial.folds)
    by_heads = score_held_out(blend_folds(Blend(own_weight=0, head_weight=1)))
    is_one_vs_all = trial.folds[0].weights.is_one_vs_all
    score_loss = _make_score_loss(own.truths, is_one_vs_all)
    if _is_informative(by_heads.scores, score_loss):
        blend = _fit_blend(np.stack([own.scores, by_heads.scores]), score_loss)
        if data.examples.scale:
            blend = Blend(*(_FITTED_SHARE * weight + (1 - _FITTED_SHARE) / 2 for weight in blend))
        blended = calibrate_and_measure(trial.plan, blend_folds(blend))
        if blended.cost < trial.cost:
            return blended, blend
    return trial, Blend(own_weight=1, head_weight=0)


def _with_blended_head(weights: Weights, head: EmbeddingHead, blend: Blend) -> Weights:
    factor = np.float32(blend.head_weight)
    blended = EmbeddingHead(
        head.embeddings, factor * head.vectors, factor * head.biases, blend.own_weight
    )
    return replace(weights, head=blended)


def _fit_head(data: TrainingSet, sample: Sample, is_one_vs_all: bool) -> EmbeddingHead:
    embeddings, examples = data.embeddings, data.examples
    assert embeddings
    num_labels = examples.num_labels
    max_examples = min(max(_MAX_SCORES // num_labels, _MIN_EXAMPLES), _MAX_EXAMPLES)
    indices = sample.first_shuffled(max_examples)

    inputs = np.empty((len(indices), embeddings.dim), np.float32)
    truths = np.zeros((len(indices), num_labels), np.float32)
    for row, index in enumerate(indices):
        marked_text, _ = data.marked.texts.copy_range(index, index + 1)
        text = _MARKED_SECRET.sub(b"", marked_text)
        embeddings.embed(PackedTexts.from_texts([text]), inputs[row : row + 1])
        first, end = examples.label_offsets[index : index + 2]
        truths[row, examples.label_ids[first:end]] = 1

    # The search is much quicker with centred inputs. The last column stands for the biases.
    mean = inputs.mean(0)
    inputs = np.column_stack([inputs - mean, np.full(len(inputs), _BIAS_INPUT, np.float32)])
    score_loss = _make_score_loss(truths, is_one_vs_all)
    strength = _SCORER_PENALTY if examples.scale else _PENALTY

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        loss, score_gradients = score_loss(inputs @ parameters.T)
        penalty = strength * float(np.vdot(parameters, parameters)) / 2
        return loss + penalty, score_gradients.T @ inputs + strength * parameters

    start = np.zeros((num_labels, inputs.shape[1]), np.float32)
    parameters = minimise(loss_and_gradient, start, _MAX_ITERATIONS)
    vectors = np.ascontiguousarray(parameters[:, :-1])
    return EmbeddingHead(embeddings, vectors, _BIAS_INPUT * parameters[:, -1] - vectors @ mean)


def _is_informative(scores: Floats, score_loss: _ScoreLoss) -> bool:
    """Return whether the scores, at some scale, do clearly better than their mean would."""
    mean = scores.mean(0)
    losses = [score_loss(mean + factor * (scores - mean))[0] for factor in (0, 0.25, 1)]
    return min(losses) < (1 - _MIN_SAVING) * losses[0]


def _fit_blend(scores: Floats, score_loss: _ScoreLoss) -> Blend:
    """Return the blend with the lowest loss, given [2, texts, labels] scores."""
    default = np.array(Blend(), np.float32)

    def loss_and_gradient(factors: Array) -> tuple[float, Array]:
        loss, score_gradients = score_loss(np.tensordot(factors, scores, 1))
        shift = factors - default
        gradient = np.tensordot(scores, score_gradients, 2) + _WEIGHT_PRIOR * shift
        return loss + _WEIGHT_PRIOR * float(shift @ shift) / 2, gradient

    return Blend(*minimise(loss_and_gradient, default, _MAX_ITERATIONS).clip(min=0).tolist())


def _make_score_loss(truths: Floats, is_one_vs_all: bool) -> _ScoreLoss:
    targets = truths / np.maximum(truths.sum(1, keepdims=True), 1)

    def by_softmax(scores: Floats) -> tuple[float, Floats]:
        probabilities = softmax(scores)
        log_totals = scores.max(1) - np.log(probabilities.max(1))
        loss = (log_totals - np.vecdot(targets, scores)).sum(dtype=np.float64)
        return float(loss), probabilities - targets

    def by_sigmoids(scores: Floats) -> tuple[float, Floats]:
        softplus = np.maximum(scores, 0) + np.log1p(np.exp(-np.abs(scores)))
        loss = (softplus - truths * scores).sum(dtype=np.float64)
        return float(loss), np.exp(scores - softplus) - truths

    return by_sigmoids if is_one_vs_all else by_softmax
