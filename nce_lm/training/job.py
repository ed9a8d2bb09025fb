import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nce_lm.errors import ConfigError
from nce_lm.runtime.place import ALONE, Place


@dataclass(frozen=True)
class Job:
    """What the user asked for."""

    corpus: Sequence[str]
    # Only the settings that were given: the others may come from an earlier run.
    choices: Mapping[str, object]
    valid: str | None = None
    test: str | None = None
    out: Path | None = None
    overwrite: bool = False
    resume: bool = False
    init_from: Path | None = None
    place: Place = ALONE
    started: float = field(default_factory=time.monotonic)  # a time limit runs from here

    def __post_init__(self) -> None:
        if self.resume and not self.out:
            raise ConfigError("--resume continues the run in --out. Add --out DIR.")
        if self.resume and self.overwrite:
            raise ConfigError("--resume keeps a run and --overwrite replaces it. Give only one.")
        if self.out and self.init_from and self.out.resolve() == self.init_from.resolve():
            raise ConfigError(
                f"--init-from and --out are both {self.out}, so a failure would lose that run. "
                "Choose another --out, or continue an unfinished run with --resume alone."
            )
