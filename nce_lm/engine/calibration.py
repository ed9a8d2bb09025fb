"""What is measured on tokens as they are scored: the errors of a quick ln Z, and whether the model
has counted them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Context
from nce_lm.engine.backend import Answers, Backend, Parts, Way
from nce_lm.errors import log
from nce_lm.text.encoding import EncodedText

SHORTLIST_SIZE = 8192

_HALVINGS = 24
_FEWEST_TOKENS = 50
_LEAST_SHARE = 0.2


@dataclass
class Moments:
    """The mean and the standard deviation of values that come in batches."""

    count: int = 0
    _sum: float = 0.0
    _squares: float = 0.0

    def add(self, numbers: NDArray[Any]) -> None:
        values = numbers.astype(np.float64)
        self.count += len(values)
        self._sum += float(values.sum())
        self._squares += float(np.square(values).sum())

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count, self._sum + other._sum, self._squares + other._squares
        )

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def sd(self) -> float:
        return math.sqrt(max(self._squares / self.count - self.mean * self.mean, 0))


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


class Calibrator:
    """Tries the quick ways on a text, beside the exact one."""

    def __init__(
        self, backend: Backend, parts: Parts, text: EncodedText, context: Context, penalty: float
    ) -> None:
        self._backend, self._parts, self._size = (
            backend,
            parts,
            min(SHORTLIST_SIZE, len(parts.vocabulary)),
        )
        ways = [Way("exact", penalty)]
        if self._size < len(parts.vocabulary):
            ways.append(Way("shortlist", penalty, self._size))
        if parts.head:
            ways.append(Way("learnt", penalty))
        self._answers = {way.log_z: backend.answers(text, way, context) for way in ways}
        self._line_ends = np.flatnonzero(text.ids == parts.vocabulary.end_id)
        self._log_z, self._shortlist, self._learnt = Moments(), Moments(), Moments()
        self._lines = np.zeros(len(self._line_ends))  # the head's error in each
        self._mixed: list[NDArray[np.float32]] = []

    def exact_answers(self) -> Iterator[Answers]:
        """So that one pass can serve an evaluation too."""
        for exact in self._answers["exact"]:
            quick = {name: next(x) for name, x in self._answers.items() if name != "exact"}
            self._log_z.add(exact.log_zs)
            self._shortlist.add(quick.get("shortlist", exact).log_zs - exact.log_zs)
            if "learnt" in quick:
                self._learnt.add(errors := exact.log_probs - quick["learnt"].log_probs)
                np.add.at(self._lines, self._line_ends.searchsorted(np.r_[exact.places]), errors)
            if self._parts.counts:
                self._mixed.append(np.array([exact.log_zs, exact.reliances]))
            yield exact

    def result(self) -> Calibration:
        gather, moments = self._backend.gather, (self._log_z, self._shortlist, self._learnt)
        log_z, shortlist, learnt = (sum(gather(x), Moments()) for x in moments)
        mixed = [part for share in gather(self._mixed) for part in share]
        constant = _fair_constant(*np.hstack(mixed).astype(float)) if mixed else log_z.mean
        lines = np.sum(gather(self._lines), 0) / np.diff(self._line_ends, prepend=-1)
        return Calibration(
            *(
                log_z.count,
                log_z.mean,
                log_z.sd,
                self._size,
                shortlist.mean,
                shortlist.sd,
                constant,
            ),
            *((learnt.mean, learnt.sd, float(lines.std())) if learnt.count else ()),
        )


class Overlap:
    """Notices text that a model has counted, and so finds far more likely than new text.

    In new text, more of the longest n-grams were never counted than were counted just once.
    """

    def __init__(self) -> None:
        self._tokens = self._never = self._once = 0
        self._has_warned = False

    def add(self, tokens: int, never: int, once: int) -> None:
        self._tokens += tokens
        self._never += never
        self._once += once

    @property
    def is_large(self) -> bool:
        return self._once > max(self._never, _LEAST_SHARE * self._tokens, _FEWEST_TOKENS)

    def warn(self, name: str) -> None:
        """If there is cause, and only once."""
        if self.is_large and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"much of {name} is in the model's n-gram counts, so it seems far more likely than "
                "new text, junk too. Use text that the model has not seen or, to judge a model's "
                "own corpus, score or filter it with --leave-out."
            )


def _fair_constant(log_z: NDArray[np.float64], reliance: NDArray[np.float64]) -> float:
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
