"""metrics.jsonl, which grows in place."""

import json
import math
from contextlib import suppress

from nce_lm.files import write_text
from nce_lm.runs.folder import RunFolder

Row = dict[str, float]


def append_metrics(run: RunFolder, row: Row) -> None:
    with run.writing("the metrics"), run.metrics.open("a") as file:
        file.write(_line(row))


def read_metrics(run: RunFolder) -> list[Row]:
    """But for any row that is torn."""
    rows = []
    with run.reading(run.metrics):
        lines = run.metrics.read_bytes().splitlines() if run.metrics.exists() else []
    for line in lines:
        with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            row = json.loads(line)
            is_whole = {"step", "tokens", "seconds", "loss"} <= row.keys()
            if is_whole and all(map(math.isfinite, row.values())):
                rows.append(row)
    return rows


def rewind_metrics(run: RunFolder, step: int) -> float:
    """Drops the rows after that step. Returns the latest time among all."""
    rows = read_metrics(run)
    with run.writing("the metrics"):
        write_text(run.metrics, "".join(_line(row) for row in rows if row["step"] <= step))
    return max((row["seconds"] for row in rows), default=0.0)


def _line(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
