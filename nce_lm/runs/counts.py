"""A run's n-gram counts. They are written once, before training."""

import json

import numpy as np

from nce_lm.files import atomic
from nce_lm.ngrams.counting import Counts
from nce_lm.runs.checkpoints import Stored, read_stored, refuse_changed, write_stored
from nce_lm.runs.folder import RunFolder


def save_counts(run: RunFolder, counts: Counts) -> None:
    with run.writing("the n-gram counts"), atomic(run.ngrams) as draft:
        write_stored(Stored(counts._asdict(), {}), draft, run)


def load_counts(run: RunFolder) -> Counts:
    """Mapped, so that a command starts at once, and several share the memory."""
    facts = read_stored(run, run.ngrams, facts_only=True).facts  # which also checks the layout
    with run.reading(run.ngrams), run.ngrams.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first = file.tell()
        arrays = {
            name: np.memmap(file, kind, "c", first + entry["data_offsets"][0], entry["shape"][0])
            for name, kind in zip(Counts._fields, (np.int64, np.int32), strict=True)
            for entry in [header[name]]
        }
        refuse_changed(Stored(dict(arrays), facts))
    return Counts(**arrays)
