"""The kinds of run: the settings that each has, which of them go together, and how they read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nce_lm.base.errors import ConfigError, log
from nce_lm.base.names import command
from nce_lm.config.schema import (
    Config,
    NoiseConfig,
    RuntimeConfig,
    VocabularyConfig,
    keys_under,
    ngram_lengths,
    value_of,
)


@dataclass(frozen=True)
class Kind:
    name: str  # as run.json has it
    label: str
    command: str
    validates: bool  # on held-out text
    defaults: Config
    keys: tuple[str, ...]
    shape_keys: tuple[str, ...]  # those that the weights depend on, besides the text's
    inherited_keys: tuple[str, ...]  # defaults for a run that starts from another
    grows: bool = False  # whether such a run always takes in its corpus's words

    def refuse_foreign(self, choices: Mapping[str, object]) -> None:
        """A setting that would be ignored is a mistake."""
        for key, value in choices.items():
            if key not in self.keys and value not in (None, value_of(self.defaults, key)):
                other = next(kind for kind in KINDS.values() if key in kind.keys)
                raise ConfigError(
                    f"{key} is a setting of {command(other.command)}, and "
                    f"{command(self.command)} has no use for it. Leave it out.",
                    setting=key,
                )

    def sections(self, config: Config) -> dict[str, dict[str, Any]]:
        """The settings that apply, as they are stored."""
        sections: dict[str, dict[str, Any]] = {}
        for key in self.keys:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value_of(config, key)
        return sections


_TOKENS = "text.tokenizer", "text.lowercase", "text.normalise", "text.unk"
_TEXT = "input.", *_TOKENS, "vocabulary."

LANGUAGE_MODEL = Kind(
    name="language-model",
    label="a language model",
    command="train",
    validates=True,
    defaults=Config(),
    keys=keys_under(
        *_TEXT, "text.reverse", "model.", "objective.", "noise.", "train.", "eval.", "runtime."
    ),
    shape_keys=tuple(f"model.{x}" for x in ("arch", "dim", "layers", "span", "tied", "ngrams")),
    inherited_keys=keys_under("model.context", "objective."),
)
WORD_VECTORS = Kind(
    name="word-vectors",
    label="word vectors",
    command="vectors train",
    validates=False,
    defaults=Config(
        vocabulary=VocabularyConfig(min_count=5),
        noise=NoiseConfig(power=0.75),
        runtime=RuntimeConfig(precision="fp32"),
    ),
    keys=keys_under(
        *(*_TEXT, "text.phrases", "vectors.", "model.dim"),
        *("noise.name", "noise.samples", "noise.power"),
        *("train.epochs", "train.time", "train.seed", "train.row_learning_rate"),
        *("runtime.device", "runtime.threads", "runtime.checkpoint_every", "runtime.tensorboard"),
    ),
    shape_keys=("model.dim", "vectors.arch", "vectors.objective", "vectors.subwords"),
    inherited_keys=(
        "vectors.window",
        "vectors.context_weight",
        "noise.samples",
        "vocabulary.min_count",
    ),
    grows=True,
)
MIXTURE = Kind(
    name="mixture",
    label="a mixture",
    command="interpolate",
    validates=True,
    defaults=Config(),
    keys=keys_under(*_TOKENS, "text.reverse", "eval."),
    shape_keys=(),
    inherited_keys=(),
)
CLASSIFIER = Kind(
    name="classifier",
    label="a classifier",
    command="classifier train",
    validates=True,
    defaults=Config(),
    keys=keys_under(
        *("input.", "classifier.", "model.dim", "model.dropout", "objective.name", "noise.samples"),
        *("train.epochs", "train.time", "train.seed", "train.row_learning_rate", "runtime.threads"),
        "train.secrets",
    ),
    shape_keys=("model.dim", "classifier.pairs", "classifier.characters"),
    inherited_keys=(),
)
KINDS = {kind.name: kind for kind in (LANGUAGE_MODEL, WORD_VECTORS, MIXTURE, CLASSIFIER)}


def refuse_contradictions(config: Config) -> None:
    vocabulary, model = config.vocabulary, config.model
    objective, noise = config.objective, config.noise
    is_binary, is_softmax = objective.name == "binary", objective.name == "softmax"
    for contradicts, reason in (
        (
            vocabulary.file and vocabulary.max_size,
            "--vocab fixes the words, so --max-vocab cannot apply. Give only one.",
        ),
        (
            vocabulary.file and config.text.tokenizer == "bpe",
            "--tokenizer bpe learns its own vocabulary, so --vocab cannot apply. To reuse another "
            "run's subwords, give its tokenizer.json to --tokenizer.",
        ),
        (
            config.text.phrases
            and config.text.tokenizer not in ("auto", "unicode", "words", "whitespace"),
            "--phrases joins whole words. Choose --tokenizer words or whitespace, or leave it out.",
        ),
        (
            config.text.reverse and model.context == "stream",
            "--reverse reads each line by itself, so --context stream cannot apply. Give only one.",
        ),
        (
            model.span and model.arch in ("lstm", "gru"),
            f"model.span limits how far back a network looks, and {model.arch} has no such limit. "
            "Set model.span to null, or choose --arch transformer or log-bilinear.",
        ),
        (
            model.arch == "log-bilinear" and (model.layers or 1) > 1,
            "log-bilinear is one linear map, so model.layers cannot apply. Set it to null, and "
            "raise model.span or --dim instead.",
        ),
        (
            objective.noise_ratio and not is_binary,
            "objective.noise_ratio is the prior odds of binary's classifier, and "
            f"{objective.name} has none. Leave it out, or choose --objective binary.",
        ),
        (
            objective.gamma is not None and not objective.sets_z,
            f"objective.gamma cancels out of {objective.name}. Leave it out, choose --objective "
            "binary, or set objective.log_z_penalty.",
        ),
        (
            objective.log_z_penalty and is_binary,
            "binary drives ln Z to zero by itself, so objective.log_z_penalty cannot apply. "
            "Leave it out, or choose another --objective.",
        ),
        (
            is_softmax and (noise.name in ("bigram", "batch") or noise.shared is False),
            "softmax sums over every word and draws no noise. Leave out --noise and noise.shared, "
            "or choose another --objective.",
        ),
        (
            noise.power != 1 and noise.name != "unigram",
            f"noise.power applies to unigram noise, not to {noise.name}. Leave it out.",
        ),
        (
            noise.name == "bigram" and noise.shared,
            "bigram noise depends on each token's previous word, so a batch cannot share it. "
            "Set noise.shared to null, or choose --noise unigram.",
        ),
        (
            noise.name == "batch" and noise.shared is False,
            "batch noise is the batch's own targets, so it cannot be drawn for each token. "
            "Set noise.shared to null, or choose --noise unigram.",
        ),
        (
            noise.name == "batch" and noise.samples,
            "batch noise is all the targets of the other sequences, so -k cannot apply. Leave it "
            "out or, over a --config file, set noise.samples to null. train.sequences and "
            "train.window set their number.",
        ),
        (
            noise.name == "batch" and config.train.sequences == 1,
            "batch noise is the targets of the other sequences, and train.sequences is 1. Raise "
            "it, or choose --noise unigram.",
        ),
    ):
        if contradicts:
            raise ConfigError(reason)
    if is_softmax and (noise.name != "unigram" or noise.power != 1 or noise.samples):
        log.warning("softmax draws no noise, so --noise, -k and noise.power have no effect.")


def describe(plan: Config, kind: Kind, parameters: int) -> tuple[str, str]:
    """The model and the loss, as people read them."""
    model, objective, noise, vectors = plan.model, plan.objective, plan.noise, plan.vectors
    if kind is WORD_VECTORS:
        subwords = f", subwords {vectors.subwords}" if vectors.subwords else ""
        return (
            f"{vectors.arch}, {model.dim} dimensions, window {vectors.window}{subwords}",
            f"{vectors.objective}, {noise.samples} {noise.name} noise words a pair, "
            f"subsample {vectors.subsample or 0:g}",
        )
    parts = [model.arch, f"{model.layers} x {model.dim}"]
    parts += [f"span {model.span}"] if model.span else []
    parts += [] if model.tied else ["untied"]
    parts += ["right to left"] if plan.text.reverse else []
    parts += [f"{model.ngrams}-gram counts"] if model.ngrams else []
    dropouts = " and ".join(f"{rate:g}" for rate in dict.fromkeys(model.dropouts))
    parts += [f"dropout {dropouts}", f"{parameters:,} parameters"]
    if objective.name == "softmax":
        loss = "the full softmax"
    elif noise.name == "batch":
        loss = f"{objective.name}, with the other sequences' words as noise"
    else:
        each = "token" if noise.shared is False else "batch"
        loss = f"{objective.name}, {noise.samples or 0:,} {noise.name} noise words a {each}"
    penalty = f", ln Z penalty {objective.log_z_penalty:g}" if objective.log_z_penalty else ""
    return ", ".join(parts), loss + penalty


def describe_classifier(plan: Config, labels: int) -> str:
    features = ["words"] + ["word pairs"] * bool(plan.classifier.pairs)
    if ngram_lengths(lengths := plan.classifier.characters):
        features.append(f"n-grams of {lengths} characters")
    noise = f" with {plan.noise.samples:,} noise labels" if plan.noise.samples else ""
    loss = f"width {plan.model.dim}, {plan.objective.name}{noise}"
    return f"{labels:,} labels, from {', '.join(features)}; {loss}"
