"""Writes a language model or a classifier as one file.

Each function returns the facts that `nce-lm export --json` prints.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from nce_lm.api.loading import find_language_models, open_for_command, open_if_classifier
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.classifier.model import ClassifierModel
from nce_lm.config.schema import Config
from nce_lm.io.files import Source
from nce_lm.lm.backends.base import Backend
from nce_lm.lm.export.options import ExportOptions, Format, choose_format
from nce_lm.storage.exporting import export_target, model_target

FORMATS = get_args(Format)


@dataclass(frozen=True)
class ExportRequest:
    """What the user asked of an export."""

    out: Path
    format: str | None = None  # By default, the one that the name of `out` suggests.
    order: int | None = None  # Of an ARPA file.
    max_bytes: int | None = None
    valid: Sequence[Source] = ()  # The text to judge the export by, in place of the held-out text.
    keep_rare: bool = False
    overwrite: bool = False
    config: Config = field(default_factory=Config)  # How to read `valid`, and where to compute.


def export_stored(path: Path | None, request: ExportRequest) -> dict[str, Any]:
    """Load the model at that path for a command, and export it, whichever kind it is."""
    classifier = open_if_classifier(path)
    if classifier:
        is_arpa = request.format not in (None, "ncelm") or ".arpa" in request.out.suffixes
        if is_arpa or request.order:
            raise ConfigError(f"{path} is a classifier, and ARPA is for language models.")
        return export_classifier(classifier, request)
    with open_for_command(find_language_models([path]), request.config.runtime) as (backend,):
        return export_language_model(backend, request)


def export_language_model(backend: Backend, request: ExportRequest) -> dict[str, Any]:
    """Export a language model or a mixture, as a `.ncelm` file or as an ARPA file."""
    stored = backend.model.source
    file_format = choose_format(request.out, request.format)
    options = ExportOptions(
        max_bytes=request.max_bytes,
        keep_rare=request.keep_rare,
        valid=request.valid,
        input_config=request.config.input,
    )
    if file_format == "ncelm":
        if request.order is not None:
            raise ConfigError(
                f"{option('--order')} applies only to an ARPA file. Add "
                f"{option('--format', 'arpa')}."
            )
        from nce_lm.lm.export.ncelm.exporting import export_ncelm

        target = model_target(stored, request.out, request.valid, request.overwrite)
        return export_ncelm(backend, target, options)

    from nce_lm.lm.export.arpa.exporting import export_arpa

    target = export_target(stored, request.out, request.valid, request.overwrite, "ARPA file")
    for_nemo = file_format == "nemo"
    return export_arpa(
        backend.model, backend.compute, target, options, order=request.order, for_nemo=for_nemo
    )


def export_classifier(classifier: ClassifierModel, request: ExportRequest) -> dict[str, Any]:
    """Export a classifier as a `.ncelm` file."""
    from nce_lm.classifier.export import export

    return export(
        classifier,
        request.out,
        request.max_bytes,
        request.valid,
        request.config,
        request.keep_rare,
        request.overwrite,
    )
