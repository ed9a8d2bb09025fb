"""Refuses settings that are valid one by one, but make no sense together."""

from nce_lm.base.errors import ConfigError, log
from nce_lm.base.names import null, option, setting_name
from nce_lm.config.schema import Config, ModelConfig, NoiseConfig, ObjectiveConfig

# `text.phrases` works with these values of `text.tokenizer`.
_WHOLE_WORD_TOKENIZERS = ("auto", "unicode", "words", "whitespace")


def refuse_contradictions(config: Config) -> None:
    """Raise ConfigError at the first setting that could not have the effect that it asks for."""
    _check_text(config)
    _check_network(config.model)
    _check_objective(config.objective)
    if config.objective.name == "softmax":
        _refuse_noise_for_softmax(config.noise)
    _check_noise(config.noise)
    if config.noise.name == "batch":
        _check_batch_noise(config)
    if config.objective.name == "softmax":
        _warn_of_unused_noise(config.noise)


def _check_text(config: Config) -> None:
    text, vocabulary = config.text, config.vocabulary
    if vocabulary.file and vocabulary.max_size:
        raise ConfigError(
            f"{option('--vocab')} fixes the words, so {option('--max-vocab')} cannot apply. "
            "Give only one.",
            setting="vocabulary.max_size",
        )
    if vocabulary.file and text.tokenizer == "bpe":
        raise ConfigError(
            f"{option('--tokenizer', 'bpe')} learns its own vocabulary, so {option('--vocab')} "
            "cannot apply. To reuse another run's subwords, give its tokenizer.json to "
            f"{option('--tokenizer')}.",
            setting="vocabulary.file",
        )
    if text.phrases and text.tokenizer not in _WHOLE_WORD_TOKENIZERS:
        raise ConfigError(
            f"{option('--phrases')} joins whole words. Choose {option('--tokenizer', 'words')} or "
            "whitespace, or leave it out.",
            setting="text.phrases",
        )
    if text.reverse and config.model.context == "stream":
        raise ConfigError(
            f"{option('--reverse')} reads each line by itself, so {option('--context', 'stream')} "
            "cannot apply. Give only one.",
            setting="model.context",
        )


def _check_network(model: ModelConfig) -> None:
    span = setting_name("model.span")
    if model.span and model.arch in ("lstm", "gru"):
        raise ConfigError(
            f"{span} limits how far back a network looks, and {model.arch} has no such limit. Set "
            f"{span} to {null()}, or choose {option('--arch', 'transformer')} or log-bilinear.",
            setting="model.span",
        )
    if model.arch == "log-bilinear" and model.layers and model.layers > 1:
        raise ConfigError(
            f"log-bilinear is one linear map, so {setting_name('model.layers')} cannot apply. "
            f"Set it to {null()}, and raise {span} or {option('--dim')} instead.",
            setting="model.layers",
        )


def _check_objective(objective: ObjectiveConfig) -> None:
    log_z_penalty = setting_name("objective.log_z_penalty")
    if objective.noise_ratio and objective.name != "binary":
        raise ConfigError(
            f"{setting_name('objective.noise_ratio')} applies to the objective binary, not to "
            f"{objective.name}. Leave it out, or choose {option('--objective', 'binary')}.",
            setting="objective.noise_ratio",
        )
    if objective.gamma is not None and not objective.depends_on_gamma:
        raise ConfigError(
            f"{setting_name('objective.gamma')} cancels out of {objective.name}. Leave it out, "
            f"choose {option('--objective', 'binary')}, or set {log_z_penalty}.",
            setting="objective.gamma",
        )
    if objective.log_z_penalty and objective.name == "binary":
        raise ConfigError(
            f"the objective binary drives ln Z to zero by itself, so {log_z_penalty} cannot "
            f"apply. Leave it out, or choose another {option('--objective')}.",
            setting="objective.log_z_penalty",
        )
    if objective.log_z_penalty and objective.name == "negative":
        raise ConfigError(
            "the objective negative learns a ratio to the noise, which has no reason to sum to 1, "
            f"so {log_z_penalty} cannot apply. Leave it out, or choose another "
            f"{option('--objective')}.",
            setting="objective.log_z_penalty",
        )


def _refuse_noise_for_softmax(noise: NoiseConfig) -> None:
    if noise.name in ("bigram", "batch") or noise.shared is False:
        raise ConfigError(
            f"softmax sums over every word and draws no noise. Leave out {option('--noise')} and "
            f"{setting_name('noise.shared')}, or choose another {option('--objective')}.",
            setting="objective.name",
        )


def _check_noise(noise: NoiseConfig) -> None:
    if noise.power != 1 and noise.name != "unigram":
        raise ConfigError(
            f"{setting_name('noise.power')} applies to unigram noise, not to {noise.name}. "
            "Leave it out.",
            setting="noise.power",
        )
    if noise.name == "bigram" and noise.shared:
        raise ConfigError(
            "bigram noise depends on each token's previous word, so a batch cannot share it. "
            + _advice_on_sharing(),
            setting="noise.shared",
        )


def _check_batch_noise(config: Config) -> None:
    sequences = setting_name("train.sequences")
    if config.noise.shared is False:
        raise ConfigError(
            "batch noise is the batch's own targets, so it cannot be drawn for each token. "
            + _advice_on_sharing(),
            setting="noise.shared",
        )
    if config.noise.samples:
        raise ConfigError(
            f"batch noise is all the targets of the other sequences, so {option('-k')} cannot "
            f"apply. Leave it out or, if it comes from a {option('--config')} file, set "
            f"{setting_name('noise.samples')} to {null()}. {sequences} and "
            f"{setting_name('train.window')} set their number.",
            setting="noise.samples",
        )
    if config.train.sequences == 1:
        raise ConfigError(
            f"batch noise is the targets of the other sequences, and {sequences} is 1. Raise it, "
            f"or choose {option('--noise', 'unigram')}.",
            setting="train.sequences",
        )


def _warn_of_unused_noise(noise: NoiseConfig) -> None:
    if noise.name != "unigram" or noise.power != 1 or noise.samples:
        log.warning(
            f"softmax draws no noise, so {option('--noise')}, {option('-k')} and "
            f"{setting_name('noise.power')} have no effect."
        )


def _advice_on_sharing() -> str:
    shared = setting_name("noise.shared")
    return f"Set {shared} to {null()}, or choose {option('--noise', 'unigram')}."
