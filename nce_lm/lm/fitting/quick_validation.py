"""Measures a model on a sample of held-out text, quickly enough to do so many times over.

Training uses it to choose the best checkpoint, and an export to compare ways of shrinking a model.
It is quick because ln Z is estimated from a shortlist of words. The gate's correction is fitted on
the way, so the perplexity is that of the model as it would be used.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.logarithms import perplexity_from_nats
from nce_lm.config.schema import Config, Context
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.network import NetworkBackend, NetworkOutput
from nce_lm.lm.fitting.gate import CORRECTIONS, SHARPNESS, GateFitter
from nce_lm.lm.nn.architectures import GateShape
from nce_lm.lm.scoring.overlap import Overlap
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.spelling import spelling_log_probs

QUICK_TOKENS = 20_000  # The size of the sample that training validates on.
QUICK_WORDS = 4096  # The size of the shortlist.


class QuickValidation(NamedTuple):
    """The result of `validate_quickly`."""

    # "valid_perplexity", "log_z_mean" and "log_z_sd", which are also keys of a run's metrics.
    metrics: dict[str, float]
    # The weights that the model must be given to have that perplexity. There may be none.
    gate_correction: Arrays


def validate_quickly(network: NetworkBackend, config: Config, text: EncodedText) -> QuickValidation:
    """Fit the gate's correction to the text, and return it with the model's figures on that text.

    If training has diverged, the figures are infinite or NaN, and the caller must explain that.
    """
    method = LogZMethod("shortlist", shortlist_size=QUICK_WORDS)
    output = network.run_network(text, method, config.model.context)
    gate_correction, log_probs = _mix_in_counts(network, text, output, config.model.context)
    nats = -log_probs.sum()
    if config.eval.oov_penalty:  # An unknown word pays for its spelling, as well as for <unk>.
        nats -= spelling_log_probs(text.ids).sum()
    with np.errstate(all="ignore"):
        log_z_mean = float(output.log_zs.mean())
        log_z_sd = float(output.log_zs.std())
    metrics = {
        "valid_perplexity": perplexity_from_nats(float(nats), len(log_probs)),
        "log_z_mean": log_z_mean,
        "log_z_sd": log_z_sd,
    }
    return QuickValidation(metrics, gate_correction)


def _mix_in_counts(
    network: NetworkBackend, text: EncodedText, output: NetworkOutput, context: Context
) -> tuple[Arrays, Doubles]:
    """Return the gate's new correction, and each token's log-probability under the whole model."""
    model = network.model
    if not model.counts:
        return {}, output.log_probs
    matches = model.counts.look_up(model.vocabulary.replace_oov(text.ids))
    overlap = Overlap()  # Of the text with the corpus.
    overlap.add(longest_ngram_counts=matches.ngram_count[-1])
    with np.errstate(all="ignore"):
        gate = network.run_gate(output.hidden, matches, network.cache_evidence(text, context))
        fitter = GateFitter(gate, output.log_probs, GateShape.of(model.config.model))
        if overlap.is_large:
            # Text that is also in the corpus would teach the gate to trust the counts alone.
            return {}, fitter.log_probs(network.weight(SHARPNESS), network.weight(CORRECTIONS))
        return fitter.fit()
