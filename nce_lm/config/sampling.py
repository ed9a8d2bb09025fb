"""The options of `generate`. They belong to one call, so they are no part of a model's `Config`."""

import math
from dataclasses import dataclass

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option


@dataclass(frozen=True)
class SamplingOptions:
    """How `generate` draws text. A value that is out of range raises ConfigError."""

    count: int = 1  # how many texts to draw
    temperature: float = 1.0  # 0 always takes the likeliest token
    top_p: float = 1.0  # draw only from the likeliest tokens that have this much probability
    max_tokens: int = 200  # of each text
    seed: int | None = None
    no_unk: bool = False  # never draw the unknown word

    def __post_init__(self) -> None:
        _require(self.count >= 0, option("--count"), "0 or more")
        _require(
            0 <= self.temperature < math.inf, option("--temperature"), "a finite number, 0 or more"
        )
        _require(0 < self.top_p <= 1, option("--top-p"), "above 0, and at most 1")
        _require(self.max_tokens >= 1, option("--max-tokens"), "1 or more")
        _require(self.seed is None or self.seed >= 0, option("--seed"), "0 or more")


def _require(is_valid: bool, name: str, valid_range: str) -> None:
    if not is_valid:
        raise ConfigError(f"{name} must be {valid_range}.")
