"""A plan's settings as people read them."""

from nce_lm.config.schema import Config, ModelConfig


def describe_network(model: ModelConfig, parameters: int) -> str:
    parts = [model.arch, f"{model.layers} x {model.dim}"]
    parts += [f"span {model.span}"] if model.span else []
    parts += [] if model.tied else ["untied"]
    parts += [f"{model.ngrams}-gram counts"] if model.ngrams else []
    return ", ".join([*parts, f"dropout {model.dropout or 0:g}", f"{parameters:,} parameters"])


def describe_loss(plan: Config) -> str:
    objective, noise = plan.objective, plan.noise
    penalty = f", ln Z penalty {objective.log_z_penalty:g}" if objective.log_z_penalty else ""
    if objective.name == "softmax":
        return f"the full softmax{penalty}"
    if noise.name == "batch":
        return f"{objective.name}, with the other sequences' words as noise{penalty}"
    each = "token" if noise.shared is False else "batch"
    return f"{objective.name}, {noise.samples or 0:,} {noise.name} noise words a {each}{penalty}"


def describe_vectors(plan: Config) -> str:
    settings = plan.vectors
    subwords = f", subwords {settings.subwords}" if settings.subwords else ""
    return f"{settings.arch}, {plan.model.dim} dimensions, window {settings.window}{subwords}"


def describe_vector_loss(plan: Config) -> str:
    return (
        f"{plan.vectors.objective}, {plan.noise.samples} {plan.noise.name} noise words a pair, "
        f"subsample {plan.vectors.subsample or 0:g}"
    )
