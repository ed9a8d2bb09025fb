import math
from dataclasses import dataclass

from nce_lm.errors import ConfigError


@dataclass(frozen=True)
class Sampling:
    """How `generate` draws text."""

    count: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    max_tokens: int = 200
    seed: int | None = None
    no_unk: bool = False

    def __post_init__(self) -> None:
        for option, is_valid, rule in (
            ("count", self.count >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "a finite number, 0 or more"),
            ("top-p", 0 < self.top_p <= 1, "above 0, and at most 1"),
            ("max-tokens", self.max_tokens >= 1, "1 or more"),
            ("seed", (self.seed or 0) >= 0, "0 or more"),
        ):
            if not is_valid:
                raise ConfigError(f"--{option} must be {rule}.")
