"""Refuses settings that are each valid, and make no sense together."""

import logging

from nce_lm.config.schema import Config
from nce_lm.errors import ConfigError

log = logging.getLogger(__name__)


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
            model.span and model.arch in ("lstm", "gru"),
            f"model.span limits how far back a network looks, and {model.arch} has no such limit. "
            "Use --set model.span=null, or choose --arch transformer or log-bilinear.",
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
            "Use --set noise.shared=null, or choose --noise unigram.",
        ),
        (
            noise.name == "batch" and noise.shared is False,
            "batch noise is the batch's own targets, so it cannot be drawn for each token. "
            "Use --set noise.shared=null, or choose --noise unigram.",
        ),
        (
            noise.name == "batch" and noise.samples,
            "batch noise is all the targets of the other sequences, so -k cannot apply. Leave it "
            "out (over a --config file: --set noise.samples=null). train.sequences and "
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
