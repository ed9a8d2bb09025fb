"""Which records the user has asked `filter` to keep, and the checks of those options."""

import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction

from nce_lm.base.errors import ConfigError
from nce_lm.lm.scoring.filter_measures import PERPLEXITY
from nce_lm.pipelines.filter.ranking import Bounds, Cut, Ranking
from nce_lm.pipelines.measures import refuse_if_incomparable

# These stand in for a measure's name when the model is a classifier or a scorer. A record's value
# is then negated, so that lower is still better.
PROBABILITY = "probability"
SCORE = "score"

_MAX_BUCKETS = 100


@dataclass(frozen=True)
class Criteria:
    """What one model asks of a record: a value within the bounds, and a good enough rank."""

    by: str  # The name of a measure, or PROBABILITY or SCORE.
    has_against: bool  # Whether the values compare two models.
    low: float
    high: float
    keep_fraction: Fraction | None  # The fraction of all the records that `--keep` asks for.
    num_buckets: int | None  # How many equal parts the records that are kept go into, by rank.
    condition: str | None = None  # The `--where` that gave its bound, if one did.

    @classmethod
    def from_options(
        cls,
        by: str,
        has_against: bool,
        bounds: tuple[float | None, float | None],
        keep: str | None,
        buckets: int | None,
        condition: str | None = None,
    ) -> "Criteria":
        """Return the criteria for the user's options, or raise ConfigError if those are wrong.

        `bounds` is `--min` and `--max`, with None for one that was not given.
        `keep` is a percentage as the user typed it.
        """
        refuse_if_incomparable(by, has_against)
        low, high = _checked_bounds(*bounds, by, condition)
        if buckets is not None and not 2 <= buckets <= _MAX_BUCKETS:
            raise ConfigError(f"--buckets must be from 2 to {_MAX_BUCKETS}.")
        if by in (PROBABILITY, SCORE):
            low, high = -high, -low
        fraction = None if keep is None else _parse_percentage(keep)
        return cls(by, has_against, low, high, fraction, buckets, condition)

    @property
    def needs_ranking(self) -> bool:
        """Whether a record's fate depends on the values of the other records."""
        return self.keep_fraction is not None or self.num_buckets is not None

    @property
    def is_negated(self) -> bool:
        """Whether the values are the negatives of the figures that the user knows."""
        return self.by in (PROBABILITY, SCORE)

    @property
    def value_name(self) -> str:
        """What the values are called in messages."""
        if self.by == PERPLEXITY and self.has_against:
            return "difference"
        return self.by

    @property
    def description(self) -> str:
        """What the summary and the rejected records call these criteria."""
        phrases = [self.condition] if self.condition else self._describe_bounds()
        if self.keep_fraction is not None:
            phrases.append(f"the best {float(100 * self.keep_fraction):g}% by {self.value_name}")
        return " and ".join(phrases) or self.value_name

    def _describe_bounds(self) -> list[str]:
        low, high = sorted(map(self.as_shown, (self.low, self.high)))
        bounds = {">=": low, "<=": high}
        return [
            f"{self.value_name}{relation}{bound:g}"
            for relation, bound in bounds.items()
            if math.isfinite(bound)
        ]

    def as_shown(self, value: float) -> float:
        """Return a value as the user knows it."""
        return -value if self.is_negated else value

    def refuse_if_unspecified(self) -> None:
        """Raise ConfigError if the user has not said what to keep."""
        has_bound = self.low > -math.inf or self.high < math.inf
        if has_bound or self.needs_ranking:
            return
        flag = "--min" if self.is_negated else "--max"
        raise ConfigError(
            f"say which lines to keep, with --keep 30% or {flag} X. --preview helps to choose."
        )

    def find_cuts(self, ranking: Ranking) -> list[Cut]:
        """Return where each bucket ends, in a ranking of the records that are within the bounds.

        The last cut takes all that is kept.
        """
        num_kept = ranking.count
        if self.keep_fraction is not None:
            # The fraction is of all the records that have a value, whatever the bounds.
            num_records = replace(ranking, bounds=Bounds()).count
            num_wanted = math.floor(self.keep_fraction * num_records + Fraction(1, 2))
            num_kept = min(num_wanted, num_kept)
        num_buckets = self.num_buckets or 1
        return [
            ranking.cut(math.ceil(Fraction(num_kept * number, num_buckets)))
            for number in range(1, num_buckets + 1)
        ]


def _checked_bounds(
    low: float | None, high: float | None, by: str, condition: str | None
) -> tuple[float, float]:
    """Return the lower and the upper bound. One that was not given is infinite."""
    for flag, bound in (("--min", low), ("--max", high)):
        if bound is not None:
            _refuse_impossible_bound(f"--where {condition}" if condition else flag, bound, by)
    low = -math.inf if low is None else low
    high = math.inf if high is None else high
    if low > high:
        raise ConfigError("the lower bound is above the upper one, so no line could pass.")
    return low, high


def _refuse_impossible_bound(flag: str, bound: float, by: str) -> None:
    if by == PROBABILITY and not 0 <= bound <= 1:
        raise ConfigError(f"{flag} bounds a probability, so it must be from 0 to 1.")
    if not math.isfinite(bound):
        raise ConfigError(f"{flag} must be a finite number.")


def _parse_percentage(keep: str) -> Fraction:
    """Return the exact fraction for a text such as "30%" or "12.5 %"."""
    match = re.fullmatch(r"(\d{1,3}(?:\.\d{1,12})?|\.\d{1,12}) ?%", keep, re.ASCII)
    if not match or Fraction(match[1]) > 100:
        raise ConfigError(f"--keep {keep}: give a share from 0% to 100%, with its % sign.")
    return Fraction(match[1]) / 100
