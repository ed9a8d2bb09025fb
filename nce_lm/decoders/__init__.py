"""Adapters that put a language model inside other libraries' searches.

    ctc/       `PyctcdecodeLM` and `FlashlightLM`, for the beam searches of CTC recognisers
    fusion/    `FusionProcessor`, for Whisper and anything else that `transformers` generates with
    loading    the ways in which a caller may name the model
    optional   base classes from libraries that may not be installed

Each class needs only its own library, which is imported when the class is first asked for.

These adapters, `nce_lm/kenlm.py` and `nce_lm/datatrove.py` use private attributes of
`nce_lm.Model`. Those are private to the package, and not to the class. They give what the public
calls leave out, and save a call for every word.

    _backend.model          the model's data: its tokenizer, vocabulary, order and configuration
    _advance                `Model.advance`, which also returns the length of the matching n-gram
    _scorer                 the `Scorer` for some options, which scores whole lines
    _judged                 `Model.judge`, which also returns each text's `Score`
    _without_history_cache  the same model, which gives a text no credit for repeating its words
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nce_lm.decoders.ctc.flashlight_lm import FlashlightLM
    from nce_lm.decoders.ctc.pyctcdecode_lm import PyctcdecodeLM
    from nce_lm.decoders.fusion.processor import FusionProcessor

__all__ = ["FlashlightLM", "FusionProcessor", "PyctcdecodeLM"]

_MODULES = {
    "FlashlightLM": "nce_lm.decoders.ctc.flashlight_lm",
    "FusionProcessor": "nce_lm.decoders.fusion.processor",
    "PyctcdecodeLM": "nce_lm.decoders.ctc.pyctcdecode_lm",
}


def __getattr__(name: str) -> Any:
    """Import a class only when it is asked for, since `transformers` takes seconds to import."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
