"""What `filter` is asked to keep."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from nce_lm.errors import ConfigError


@dataclass(frozen=True)
class Criteria:
    """A record's value is its perplexity or, against another model, its difference."""

    low: float
    high: float
    share: Fraction | None

    @classmethod
    def from_options(
        cls,
        min_perplexity: float | None,
        max_perplexity: float | None,
        max_difference: float | None,
        keep: str | None,
        has_against: bool,
    ) -> "Criteria":
        perplexities = [bound for bound in (min_perplexity, max_perplexity) if bound is not None]
        if has_against and perplexities:
            raise ConfigError(
                "with --against, give --keep or --max-difference. For bounds on the perplexity "
                "too, pipe the lines through a second filter."
            )
        if max_difference is not None and not has_against:
            raise ConfigError(
                "--max-difference compares two models. Name the other with --against."
            )
        if not all(0 <= bound < math.inf for bound in perplexities):
            raise ConfigError("a bound on the perplexity must be a finite number, 0 or more.")
        if not math.isfinite(max_difference or 0):
            raise ConfigError("--max-difference must be a finite number.")
        if perplexities != sorted(perplexities):
            raise ConfigError("--min-perplexity is above --max-perplexity, so no line could pass.")
        high = max_difference if has_against else max_perplexity
        if min_perplexity is None and high is None and keep is None:
            bound = "--max-difference" if has_against else "--max-perplexity"
            raise ConfigError(f"say which lines to keep, with --keep 30% or {bound} X.")
        return cls(
            -math.inf if min_perplexity is None else min_perplexity,
            math.inf if high is None else high,
            None if keep is None else _share(keep),
        )


def _share(keep: str) -> Fraction:
    match = re.fullmatch(r"(\d{1,3}(?:\.\d{1,12})?|\.\d{1,12}) ?%", keep, re.ASCII)
    if not match or Fraction(match[1]) > 100:
        raise ConfigError(f"--keep {keep}: give a share from 0% to 100%, with its % sign.")
    return Fraction(match[1]) / 100
