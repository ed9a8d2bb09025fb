"""Refuses, before the work starts, an ARPA file that cannot be made."""

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, log
from nce_lm.base.names import option
from nce_lm.devices.limits import allowed_memory
from nce_lm.lm.export.members import exportable_members
from nce_lm.lm.model import ScoringModel

_DEFAULT_ORDER = 3
# The highest order that can be counted, and so the limit for a model that has no counts of its own.
_MAX_ORDER = 8
_KENLM_ORDERS = range(2, 7)
# Roughly what the conversion takes at its peak.
_MEMORY_BYTES_PER_NGRAM = 100
# An index has 32 bits. This leaves room for the n-grams that the conversion adds.
_MAX_NGRAMS = 1 << 30


def refuse_reversed_model(model: ScoringModel) -> None:
    """Raise ConfigError if the model predicts each token from those after it."""
    if model.config.text.reverse:
        raise ConfigError(
            f"{model.source.path} reads each line from its end, and an ARPA file is read from the "
            f"start. Export a model that was trained without {option('--reverse')}."
        )


def choose_order(model: ScoringModel, requested: int | None) -> int:
    """Return the requested order, or the default. Refuse one that the counts do not reach."""
    highest = max(member.config.model.ngrams or _MAX_ORDER for member in exportable_members(model))
    order = min(_DEFAULT_ORDER, highest) if requested is None else requested
    if not 1 <= order <= highest:
        cause = f", since {model.source.path} has no longer counts" if highest < _MAX_ORDER else ""
        raise ConfigError(f"{option('--order')} must be from 1 to {highest}{cause}.")
    if order not in _KENLM_ORDERS:
        log.warning("KenLM, as it is usually built, reads only orders from 2 to 6.")
    return order


def refuse_if_too_large(model: ScoringModel, order: int) -> None:
    """Raise ConfigError if converting the n-grams up to that order would need too much memory."""
    num_ngrams = 0
    for member in exportable_members(model):
        if member.counts:
            num_ngrams += sum(member.counts.level_sizes[:order])
    needed_bytes = _MEMORY_BYTES_PER_NGRAM * num_ngrams
    advice = (
        f"Lower {option('--order')}, or first export with a {option('--max-size')} and convert "
        "that file."
    )
    if needed_bytes > allowed_memory():
        raise ConfigError(
            f"an ARPA file of order {order} would need about {units.format_size(needed_bytes)} of "
            f"memory to make, which is more than there is. {advice}"
        )
    if num_ngrams > _MAX_NGRAMS:
        raise ConfigError(
            f"an ARPA file of order {order} would have {num_ngrams:,} n-grams, and can have at "
            f"most {_MAX_NGRAMS:,}. {advice}"
        )
