"""Hands a loaded model to the core, which checks that its arrays fit each other."""

import numpy as np

from nce_lm import core
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.nn.architectures import DEFAULT_GATE_DIM
from nce_lm.storage.quantisation import is_word_table, table_tiers
from nce_lm.storage.tensors import MISMATCH, Arrays


def make_core_model(model: LanguageModel, fills_cache: bool) -> core.Model:
    """Return the core's view of the model. Only the small matrices are copied.

    Raise ValueError or LookupError if an array is missing or has the wrong shape.
    """
    settings = model.config.model
    vocabulary = model.vocabulary
    weights = {
        name: array.astype(np.float32)
        for name, array in model.weights.items()
        if not is_word_table(name)
    }
    if "log_unigram" not in weights:  # An exported file leaves it out.
        weights["log_unigram"] = np.log(vocabulary.unigram()).astype(np.float32)
    if "gate.sharpness" in weights and not settings.ngrams:
        raise ValueError(MISMATCH)
    is_lstm = settings.arch == "lstm"
    output_table = "words.weight" if settings.tied else "untied_words.weight"
    return core.Model(
        weights=weights,
        input_table=_tiers_for_core(model.weights, "words.weight"),
        output_table=_tiers_for_core(model.weights, output_table),
        trie=model.counts.core if model.counts else None,
        vocab_size=len(vocabulary),
        dim=settings.dim,
        gate_dim=settings.gate_dim or DEFAULT_GATE_DIM,
        num_layers=settings.layers if is_lstm else 0,
        span=0 if is_lstm else settings.span,
        end_id=vocabulary.end_id,
        unk_id=vocabulary.unk_id,
        has_cache=settings.has_cache,
        fills_cache=fills_cache,
    )


def _tiers_for_core(weights: Arrays, table: str) -> list[tuple[object, ...]]:
    """Return each tier of a table as (rows, bits, codes, scales, mean), with () for what it lacks.

    `storage/quantisation.py` explains the tiers.
    """
    tiers: list[tuple[object, ...]] = []
    for arrays, bits in table_tiers(weights, table):
        codes = arrays["codes"]
        scales = arrays.get("scales", ())
        mean = arrays.get("mean", ())
        tiers.append((len(codes), bits, codes.view(np.uint8), scales, mean))
    return tiers
