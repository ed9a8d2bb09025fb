"""A model inside other libraries' searches. Each class needs only its own library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nce_lm.decoders.ctc import FlashlightLM, PyctcdecodeLM
    from nce_lm.decoders.fusion import FusionProcessor

__all__ = ["FlashlightLM", "FusionProcessor", "PyctcdecodeLM"]


def __getattr__(name: str) -> Any:
    """transformers takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'fusion' if 'Fusion' in name else 'ctc'}"), name)
