"""Describing, mixing and plotting stored models, for `nce-lm info`, `interpolate` and `plot`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nce_lm.api.loading import open_if_classifier
from nce_lm.api.model import open_model
from nce_lm.base.errors import log, requiring_extra
from nce_lm.base.names import command
from nce_lm.classifier.loading import load_stored as load_stored_classifier
from nce_lm.config.kinds import CLASSIFIER, MIXTURE, TEXT_EMBEDDINGS, WORD_VECTORS
from nce_lm.config.schema import Config, RuntimeConfig
from nce_lm.io.files import Source
from nce_lm.lm.scoring.summary import describe_mixture
from nce_lm.storage.finding import find_stored
from nce_lm.storage.layout import REPORT
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.verification import verify_files


@dataclass(frozen=True)
class Description:
    """The facts about a model that `--json` prints, and the model that they are about."""

    facts: dict[str, Any]
    stored: StoredModel | None  # None for fastText's classifier.

    def reading_facts(self) -> AbstractContextManager[None]:
        """Return a context in which a missing or malformed fact is reported as a damaged report."""
        assert self.stored
        return self.stored.reading(REPORT)


def describe_model(path: Path | None, config: RuntimeConfig, verify: bool) -> Description:
    """Describe a model of any kind. With `verify`, first check every byte of its files."""
    classifier = open_if_classifier(path)
    if classifier and not classifier.stored:
        labels = classifier.labels
        facts = {"kind": CLASSIFIER.name, "labels": len(labels), "label_names": labels}
        return Description(facts, None)
    stored = find_stored(path)
    if verify:
        verify_files(stored)
        log.info(f"Checked {stored.path}, and found no change.")
    if stored.kind is CLASSIFIER:
        classifier = classifier or load_stored_classifier(stored)
        labels = [] if classifier.is_scorer else classifier.labels
        facts = {"kind": CLASSIFIER.name, "run": str(stored.path), "label_names": labels}
        return Description(stored.report | facts, stored)
    if stored.kind is TEXT_EMBEDDINGS:
        facts = {"kind": stored.kind.name, "run": str(stored.path), "finished": bool(stored.report)}
        return Description(stored.report | facts, stored)
    if stored.kind is WORD_VECTORS:
        return Description(stored.describe(), stored)
    if stored.kind is MIXTURE:
        return Description(describe_mixture(stored), stored)
    with open_model(stored, config, is_light_work=True) as model:
        return Description(model.info(), stored)


def interpolate(
    members: Sequence[Path],
    out: Path,
    *,
    valid: Sequence[Source],
    weights: Sequence[float],
    config: Config,
    overwrite: bool,
) -> Description:
    """Store a mixture of the models in `out`. With no weights, fit them to the `valid` text."""
    from nce_lm.lm.mixing import interpolation

    report = interpolation.interpolate(
        members, out, valid=valid, weights=weights, config=config, overwrite=overwrite
    )
    return Description(report, RunFolder(out))


def plot_curves(runs: Sequence[Path], x_axis: str, out: Path, overwrite: bool) -> None:
    """Draw the runs' learning curves against "seconds" or "tokens", in the picture `out`."""
    with requiring_extra("plot", "matplotlib", command("plot")):
        from nce_lm.training.charts import plot
    plot(runs, x_axis, out, overwrite)
