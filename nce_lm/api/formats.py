"""The formats that a model is exported in."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from nce_lm.errors import ConfigError, suggest
from nce_lm.stored.run import Run

Format = Literal["ncelm", "arpa"]


def exporter(out: Path, format: str | None, order: int | None) -> Callable[..., dict[str, Any]]:
    """Of that format or, by default, of the one that the name suggests."""
    if _format_of(out, format) == "arpa":
        from nce_lm.arpa.converting import export_arpa

        return partial(export_arpa, path=out, order=order)
    if order is not None:
        raise ConfigError("--order is that of an ARPA file. Add --format arpa.")
    from nce_lm.engine.export import export

    return partial(export, path=out)


def learns_anything(run: Run, out: Path, format: str | None, max_size: int | None) -> bool:
    """Whether such an export needs torch, which takes longer to load than the rest does to run."""
    return bool(max_size) or not run.has_head or _format_of(out, format) == "arpa"


def _format_of(out: Path, format: str | None) -> str:
    format = format or ("arpa" if ".arpa" in out.suffixes else "ncelm")
    if format not in get_args(Format):
        raise ConfigError(f"--format cannot be {format!r}. {suggest(format, get_args(Format))}")
    return format
