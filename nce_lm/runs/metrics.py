"""metrics.jsonl, the one file of a run that grows in place."""

import json
from contextlib import suppress

from nce_lm.files import write_text
from nce_lm.runs.folder import RunFolder


def append_metrics(run: RunFolder, row: dict[str, float]) -> None:
    with run.writing("the metrics"), run.metrics.open("a") as file:
        file.write(json.dumps(row, allow_nan=False) + "\n")


def rewind_metrics(run: RunFolder, step: int) -> float:
    """Drops the rows after that step, and any that is torn. Returns the latest time among all."""
    kept, seconds = [], 0.0
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else ():
        with suppress(ValueError, LookupError, TypeError):
            row = json.loads(line)
            seconds = max(seconds, row["seconds"])
            if row["step"] <= step:
                kept.append(line.decode() + "\n")
    with run.writing("the metrics"):
        write_text(run.metrics, "".join(kept))
    return seconds
