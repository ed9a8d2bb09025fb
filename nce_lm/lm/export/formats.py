"""The formats that a model is exported in."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.io.files import Source
from nce_lm.storage.exporting import export_target, model_target
from nce_lm.storage.stored_model import StoredModel

Format = Literal["ncelm", "arpa", "nemo"]


def exporter(
    run: StoredModel,
    out: Path,
    format: str | None,
    order: int | None,
    valid: Sequence[Source],
    overwrite: bool,
) -> Callable[..., dict[str, Any]]:
    """Of that format or, by default, of the one that the name suggests."""
    if (format := _format_of(out, format)) != "ncelm":
        from nce_lm.lm.export.arpa import export_arpa

        target = export_target(run, out, valid, overwrite, "ARPA file")
        return partial(
            export_arpa, target=target, order=order, valid=valid, for_nemo=format == "nemo"
        )
    if order is not None:
        raise ConfigError("--order is that of an ARPA file. Add --format arpa.")
    from nce_lm.lm.export.packing import export

    return partial(export, target=model_target(run, out, valid, overwrite), valid=valid)


def _format_of(out: Path, format: str | None) -> str:
    format = format or ("arpa" if ".arpa" in out.suffixes else "ncelm")
    if format not in get_args(Format):
        raise ConfigError(
            f"--format cannot be {format!r}. {suggest_name(format, get_args(Format))}"
        )
    return format
