"""What a user can ask of an export. The API imports this at start-up, so it must stay light."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.base.names import option
from nce_lm.config.schema import InputConfig
from nce_lm.io.files import Source

# "nemo" is an ARPA file whose tokens are spelt as NeMo's decoders need them.
Format = Literal["ncelm", "arpa", "nemo"]


@dataclass(frozen=True)
class ExportOptions:
    """The options that every format has."""

    max_bytes: int | None  # The largest file that is acceptable, if there is a limit.
    keep_rare: bool  # Whether to keep the words and n-grams that only one line of the corpus has.
    valid: Sequence[Source]  # The text to judge the export by, in place of the held-out text.
    input_config: InputConfig  # How to read that text.


def choose_format(out: Path, requested: str | None) -> str:
    """Return the requested format or, if there is none, the one that the file's name suggests."""
    if not requested:
        return "arpa" if ".arpa" in out.suffixes else "ncelm"
    formats = get_args(Format)
    if requested not in formats:
        raise ConfigError(
            f"{option('--format')} cannot be {requested!r}. {suggest_name(requested, formats)}"
        )
    return requested
