"""`nce-lm filter`: passes on, byte for byte, the lines that a model likes."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nce_lm.corpus.reading.records import Batch, read_batches
from nce_lm.corpus.reading.sources import rereadable
from nce_lm.errors import NceLmError
from nce_lm.pipelines.criteria import Criteria
from nce_lm.pipelines.pipeline import Pipeline, Write
from nce_lm.pipelines.selection import lowest

log = logging.getLogger(__name__)


def filter_lines(
    pipeline: Pipeline, criteria: Criteria, keep: Write, reject: Write | None = None
) -> None:
    kept, rejected = _Output(keep), _Output(reject)

    def sort_out(batch: Batch, chosen: NDArray[np.bool_]) -> None:
        kept.add(batch, list(compress(batch.lines, chosen)))
        rejected.add(batch, list(compress(batch.lines, ~chosen)))

    if criteria.share is None:
        for batch, values in _values(pipeline):
            sort_out(batch, _within_bounds(values, criteria))
        high = criteria.high
    else:
        high = min(criteria.high, _keep_share(pipeline, criteria, sort_out))
    measure = "difference" if pipeline.against else "perplexity"
    bounds = {f"--min-{measure}": criteria.low, f"--max-{measure}": high}
    cutoff = " ".join(f"{name} {x!r}" for name, x in bounds.items() if math.isfinite(x))
    if high == -math.inf:  # no number would mean "keep nothing"
        cutoff = ""
    total = kept.count + rejected.count
    log.info(
        f"Kept {kept.count:,} of {total:,} lines ({kept.count / max(total, 1):.1%})"
        + (f", with the cut-off {cutoff}" if cutoff else "")
    )


def _values(pipeline: Pipeline) -> Iterator[tuple[Batch, NDArray[np.float64]]]:
    """Lower is better, and NaN is a line that was skipped."""
    encoding = None
    for batch, _, scores, against in pipeline.scored():
        if (encoding := encoding or batch.layout.encoding) != batch.layout.encoding:
            raise NceLmError(
                f"{batch.source.name} is in {batch.layout.encoding} and the lines before it in "
                f"{encoding}, so one output cannot hold both. Filter them apart."
            )
        yield batch, scores.differences(against) if against else scores.perplexities


def _within_bounds(values: NDArray[np.float64], criteria: Criteria) -> NDArray[np.bool_]:
    return (criteria.low <= values) & (values <= criteria.high)


def _keep_share(
    pipeline: Pipeline, criteria: Criteria, sort_out: Callable[[Batch, NDArray[np.bool_]], None]
) -> float:
    """Scores every line, and then reads them again. Returns the cut-off."""
    assert criteria.share is not None
    with ExitStack() as stack:
        sources = [stack.enter_context(rereadable(s, pipeline.progress)) for s in pipeline.sources]
        file = stack.enter_context(tempfile.TemporaryFile())
        scored = passing = 0
        for _, values in _values(replace(pipeline, sources=sources)):
            passes = _within_bounds(values, criteria)
            scored += int(np.count_nonzero(~np.isnan(values)))
            passing += int(np.count_nonzero(passes))
            file.write(np.where(passes, values, np.nan).data)
        best = lowest(file, min(int(criteria.share * scored + Fraction(1, 2)), passing))
        file.seek(0)
        for batch in read_batches(sources, pipeline.input, "Writing", pipeline.progress):
            sort_out(batch, best.pick(np.frombuffer(file.read(8 * len(batch.lines)))))
    return best.cutoff


class _Output:
    def __init__(self, write: Write | None) -> None:
        self.count = 0
        self._write = write
        self._owed = b""

    def add(self, batch: Batch, lines: list[bytes]) -> None:
        if lines and self._write:
            layout = batch.layout
            if not self.count and not lines[0].startswith(layout.mark):
                self._owed = layout.mark  # the line that had it has gone elsewhere
            self._write(b"".join([self._owed, *lines]))
            # A file's last line may have no end, and must not run into the next file's first.
            self._owed = b"" if lines[-1].endswith(layout.line_ends) else layout.line_ends[0]
        self.count += len(lines)
