"""What is measured on tokens as they are scored: the errors of a quick ln Z, and whether the model
has counted them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nce_lm.base.arrays import Doubles, Ids
from nce_lm.base.errors import log
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import Backend, LogZMethod, Parts, TokenScores, in_order
from nce_lm.text.encoded_text import EncodedText

SHORTLIST_SIZE = 8192

_WORST_ERROR = 700  # nats, whose exponential is still a number
_HALVINGS = 24
_FEWEST_TOKENS = 50
_LEAST_SHARE = 0.2


@dataclass(frozen=True)
class Calibration:
    """In nats, over held-out tokens."""

    tokens: int
    log_z_mean: float
    log_z_sd: float
    shortlist_size: int
    shortlist_error_mean: float
    shortlist_error_sd: float
    log_z_constant: float  # the one that leaves the perplexity as it is
    # For a model with a head: the error in a token's cost, and in a line's cost for each token.
    learnt_error_mean: float | None = None
    learnt_error_sd: float | None = None
    learnt_line_error_sd: float | None = None

    @classmethod
    def parsed(cls, stored: dict[str, Any]) -> "Calibration":
        """Raises ValueError or TypeError if a figure is missing, or cannot be right."""
        own = cls(**{key: value + 0 for key, value in stored.items() if value is not None})
        errors = [value or 0 for key, value in vars(own).items() if "error" in key]
        if not (range(own.shortlist_size) and all(abs(error) < _WORST_ERROR for error in errors)):
            raise ValueError("its calibration is impossible")
        return own


def calibrate(
    backend: Backend,
    parts: Parts,
    text: EncodedText,
    context: Context,
    exact: Iterable[TokenScores],
    spells: bool,
) -> Calibration:
    """Tries the quick ways on a text that has had those exact answers."""

    def by_place(answers: Iterable[TokenScores]) -> Doubles:
        """The log-probabilities, ln Z and the reliances, from all the ranks."""
        return np.array(in_order(backend, answers, len(text.ids))[1:4])

    size = min(SHORTLIST_SIZE, len(parts.vocabulary))
    log_probs, log_zs, reliances = by_place(exact)
    errors, learnt = np.zeros(1), []
    if size < len(parts.vocabulary):
        errors = (
            by_place(backend.answers(text, LogZMethod("shortlist", False, size), context))[1]
            - log_zs
        )
    if parts.head:
        each = log_probs - by_place(backend.answers(text, LogZMethod("learnt", spells), context))[0]
        edges = np.append(0, np.flatnonzero(text.ids == parts.vocabulary.end_id) + 1)
        learnt = [
            each.mean(),
            each.std(),
            (np.add.reduceat(each, edges[:-1]) / np.diff(edges)).std(),
        ]
    constant = _fair_constant(log_zs, reliances) if parts.counts else log_zs.mean()
    return Calibration(
        *(len(log_zs), float(log_zs.mean()), float(log_zs.std())),
        *(size, float(errors.mean()), float(errors.std())),
        *map(float, [constant, *learnt]),
    )


class Overlap:
    """Notices text that a model has counted, and so finds far more likely than new text.

    In new text, more of the longest n-grams were never counted than were counted just once.
    """

    def __init__(self) -> None:
        self._tokens = self._never = self._once = 0
        self._has_warned = False

    def add(self, longest: Ids) -> None:
        self._tokens += len(longest)
        self._never += int(np.count_nonzero(longest == 0))
        self._once += int(np.count_nonzero(longest == 1))

    @property
    def is_large(self) -> bool:
        return self._once > max(self._never, _LEAST_SHARE * self._tokens, _FEWEST_TOKENS)

    def warn(self, name: str) -> None:
        """If there is cause, and only once."""
        if self.is_large and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"much of {name} is in the model's n-gram counts, so it seems far more likely than "
                "new text. To measure it as new text, give `score` --leave-out."
            )


def _fair_constant(log_z: Doubles, reliance: Doubles) -> float:
    """The mean would flatter a mixture: the counts make up for a softmax that reads too low, and
    nothing holds back one that reads too high.
    """
    low, high, rest = float(log_z.min()), float(log_z.max()), (1 - reliance).clip(min=0)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        with np.errstate(all="ignore"):
            gain = np.log(rest + reliance * np.exp(log_z - middle)).sum()
        low, high = (middle, high) if gain > 0 else (low, middle)
    return (low + high) / 2
