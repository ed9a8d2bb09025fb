"""Which classifier a command means."""

from pathlib import Path

from nce_lm.classifier.fasttext import read_labeller
from nce_lm.classifier.model import Labeller, labeller_of
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.io.files import find_sources, unpack
from nce_lm.storage.exported import is_exported
from nce_lm.storage.fasttext_file import MAGIC
from nce_lm.storage.finding import find_stored


def find_labeller(path: Path | None) -> Labeller:
    """A run, an exported file or fastText's; by default, the latest run."""
    return _of_fasttext(path) or labeller_of(find_stored(path, CLASSIFIER))


def labeller_at(path: Path | None) -> Labeller | None:
    """None if that is anything else."""
    if (theirs := _of_fasttext(path)) or not path:
        return theirs
    return labeller_of(run) if (run := find_stored(path)).kind is CLASSIFIER else None


def _of_fasttext(path: Path | None) -> Labeller | None:
    if not (path and path.is_file()) or is_exported(path):
        return None
    (source,) = find_sources([path])
    head, blocks = unpack(source, source.blocks())
    return read_labeller(path, source, blocks) if head.startswith(MAGIC) else None
