"""The formats that a model is exported in."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from nce_lm.base.errors import ConfigError, suggest
from nce_lm.base.system import COMPRESSED
from nce_lm.io.files import Source
from nce_lm.io.outputs import Target
from nce_lm.storage.exported import is_export_of
from nce_lm.storage.run import Run

Format = Literal["ncelm", "arpa", "nemo"]


def exporter(
    run: Run,
    out: Path,
    format: str | None,
    order: int | None,
    valid: Sequence[Source],
    overwrite: bool,
) -> Callable[..., dict[str, Any]]:
    """Of that format or, by default, of the one that the name suggests."""
    if (format := _format_of(out, format)) != "ncelm":
        from nce_lm.lm.export.arpa import export_arpa

        target = _target(run, out, valid, overwrite, "ARPA file")
        return partial(
            export_arpa, target=target, order=order, valid=valid, for_nemo=format == "nemo"
        )
    if order is not None:
        raise ConfigError("--order is that of an ARPA file. Add --format arpa.")
    from nce_lm.lm.export.packing import export

    return partial(export, target=model_target(run, out, valid, overwrite), valid=valid)


def model_target(run: Run, out: Path, valid: Sequence[Source], overwrite: bool) -> Target:
    if out.suffix.lower() in (*COMPRESSED, ".zip"):
        raise ConfigError(
            f"a model is mapped, so it cannot be compressed as {out.suffix}. Name it "
            f"{out.with_suffix('')}, and use --max-size for a smaller one."
        )
    target = _target(run, out, valid, overwrite, "model of this kind")
    return replace(target, is_earlier=partial(is_export_of, run.kind))


def _target(run: Run, out: Path, valid: Sequence[Source], overwrite: bool, kind: str) -> Target:
    run.refuse_if_replaced()  # An export reads files of the run that scoring has not loaded.
    if out.exists() and not out.is_file():
        raise ConfigError(f"--out {out} is a folder or a device. Name a file.")
    return Target(out, kind, [*run.files(), *(source.origin for source in valid)], overwrite)


def _format_of(out: Path, format: str | None) -> str:
    format = format or ("arpa" if ".arpa" in out.suffixes else "ncelm")
    if format not in get_args(Format):
        raise ConfigError(f"--format cannot be {format!r}. {suggest(format, get_args(Format))}")
    return format
