"""Sums up a model's settings in a line, for the training log and for `info`."""

from collections.abc import Sequence

from nce_lm.config.kinds import WORD_VECTORS, Kind
from nce_lm.config.schema import Config
from nce_lm.config.values import parse_ngram_lengths


def describe_model_and_loss(plan: Config, kind: Kind, parameters: int) -> tuple[str, str]:
    """Return a line on a language model or on word vectors, and a line on its loss."""
    if kind is WORD_VECTORS:
        return _describe_vectors(plan), _describe_vector_loss(plan)
    return _describe_language_model(plan, parameters), _describe_language_model_loss(plan)


def describe_embeddings(plan: Config, num_tokens: int) -> str:
    """Return a line on the table of some text embeddings, and on what it learns from."""
    source = (
        plan.embeddings.teacher or f"pairs of {plan.input.field} and {plan.embeddings.paired_with}"
    )
    return f"{num_tokens:,} tokens, {plan.model.dim} dimensions, from {source}"


def describe_classifier(plan: Config, num_labels: int, score_range: Sequence[float] | None) -> str:
    """Return a line on a classifier's features and its loss. Only a scorer has a range."""
    features = ["words"]
    if plan.classifier.pairs:
        features.append("word pairs")
    if parse_ngram_lengths(plan.classifier.characters):
        features.append(f"n-grams of {plan.classifier.characters} characters")
    loss: str = plan.objective.name
    if plan.noise.samples:
        loss += f" with {plan.noise.samples:,} noise labels"
    answers = describe_answers(num_labels, score_range)
    return f"{answers}, from {', '.join(features)}; width {plan.model.dim}, {loss}"


def describe_answers(num_labels: int, score_range: Sequence[float] | None) -> str:
    """Return what a classifier predicts, such as "77 labels" or "scores from 0 to 5"."""
    if score_range:
        return f"scores from {score_range[0]:g} to {score_range[1]:g}"
    return f"{num_labels:,} labels"


def _describe_language_model(plan: Config, parameters: int) -> str:
    model = plan.model
    phrases = [model.arch, f"{model.layers} x {model.dim}"]
    if model.span:
        phrases.append(f"span {model.span}")
    if not model.tied:
        phrases.append("untied")
    if plan.text.reverse:
        phrases.append("right to left")
    if model.ngrams:
        phrases.append(f"{model.ngrams}-gram counts")
    input_dropout, layer_dropout = model.dropouts
    if input_dropout == layer_dropout:
        phrases.append(f"dropout {input_dropout:g}")
    else:
        phrases.append(f"dropout {input_dropout:g} and {layer_dropout:g}")
    phrases.append(f"{parameters:,} parameters")
    return ", ".join(phrases)


def _describe_language_model_loss(plan: Config) -> str:
    objective, noise = plan.objective, plan.noise
    if objective.name == "softmax":
        loss = "the full softmax"
    elif noise.name == "batch":
        loss = f"{objective.name}, with the other sequences' words as noise"
    else:
        drawn_for = "token" if noise.shared is False else "batch"
        loss = f"{objective.name}, {noise.samples or 0:,} {noise.name} noise words a {drawn_for}"
    if objective.log_z_penalty:
        loss += f", ln Z penalty {objective.log_z_penalty:g}"
    return loss


def _describe_vectors(plan: Config) -> str:
    vectors = plan.vectors
    description = f"{vectors.arch}, {plan.model.dim} dimensions, window {vectors.window}"
    if vectors.subwords:
        description += f", subwords {vectors.subwords}"
    return description


def _describe_vector_loss(plan: Config) -> str:
    return (
        f"{plan.vectors.objective}, {plan.noise.samples} {plan.noise.name} noise words a pair, "
        f"subsample {plan.vectors.subsample or 0:g}"
    )
