"""`nce-lm filter`: passes on, byte for byte, the lines that a model likes."""

import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import compress
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nce_lm.errors import ConfigError, NceLmError, log
from nce_lm.pipelines.score import Pipeline, Write
from nce_lm.text.lines import Lines, read_batches
from nce_lm.text.sources import rereadable

_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class Criteria:
    """A record's value is its perplexity or, against another model, its difference."""

    low: float
    high: float
    share: Fraction | None

    @classmethod
    def from_options(
        cls,
        min_perplexity: float | None,
        max_perplexity: float | None,
        max_difference: float | None,
        keep: str | None,
        has_against: bool,
    ) -> "Criteria":
        perplexities = [bound for bound in (min_perplexity, max_perplexity) if bound is not None]
        if has_against and perplexities:
            raise ConfigError(
                "with --against, give --keep or --max-difference. For bounds on the perplexity "
                "too, pipe the lines through a second filter."
            )
        if max_difference is not None and not has_against:
            raise ConfigError(
                "--max-difference compares two models. Name the other with --against."
            )
        if not all(0 <= bound < math.inf for bound in perplexities):
            raise ConfigError("a bound on the perplexity must be a finite number, 0 or more.")
        if not math.isfinite(max_difference or 0):
            raise ConfigError("--max-difference must be a finite number.")
        if perplexities != sorted(perplexities):
            raise ConfigError("--min-perplexity is above --max-perplexity, so no line could pass.")
        high = max_difference if has_against else max_perplexity
        if min_perplexity is None and high is None and keep is None:
            bound = "--max-difference" if has_against else "--max-perplexity"
            raise ConfigError(f"say which lines to keep, with --keep 30% or {bound} X.")
        return cls(
            -math.inf if min_perplexity is None else min_perplexity,
            math.inf if high is None else high,
            None if keep is None else _share(keep),
        )


def filter_lines(
    pipeline: Pipeline, criteria: Criteria, keep: Write, reject: Write | None = None
) -> None:
    kept, rejected = _Output(keep), _Output(reject)

    def sort_out(batch: Lines, chosen: NDArray[np.bool_]) -> None:
        kept.add(batch, list(compress(batch.lines, chosen)))
        rejected.add(batch, list(compress(batch.lines, ~chosen)))

    if criteria.share is None:
        for batch, values in _values(pipeline):
            sort_out(batch, _within_bounds(values, criteria))
        high = criteria.high
    else:
        high = min(criteria.high, _keep_share(pipeline, criteria, sort_out))
    measure = "difference" if pipeline.others else "perplexity"
    bounds = {f"--min-{measure}": criteria.low, f"--max-{measure}": high}
    cutoff = " ".join(f"{name} {x!r}" for name, x in bounds.items() if math.isfinite(x))
    if high == -math.inf:  # no number would mean "keep nothing"
        cutoff = ""
    total = kept.count + rejected.count
    log.info(
        f"Kept {kept.count:,} of {total:,} lines ({kept.count / max(total, 1):.1%})"
        + (f", with the cut-off {cutoff}" if cutoff else "")
    )


@dataclass
class Lowest:
    """Picks a given number of values as they come again in order. Of equal ones, the first."""

    highest: float  # that is picked
    ties: int  # how many of the values equal to it are still to be picked
    cutoff: float  # a short number from `highest` up to, but not at, the next value

    def pick(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        picked = values < self.highest
        tied = np.flatnonzero(values == self.highest)[: self.ties]
        picked[tied] = True
        self.ties -= len(tied)
        return picked


def lowest(file: BinaryIO, count: int) -> Lowest:
    """Of the float64 values in the file, which has at least that many that are not NaN."""
    if not count:
        return Lowest(-math.inf, 0, -math.inf)
    with tempfile.TemporaryFile() as copy:  # mapped, since there may be more than memory holds
        file.seek(0)
        shutil.copyfileobj(file, copy)
        values = np.memmap(copy, np.float64)
    values.partition(count - 1)
    highest, ties, following = float(values[count - 1]), count, math.inf
    for block in np.array_split(values, 1 + len(values) // _BLOCK_VALUES):
        ties -= int(np.count_nonzero(block < highest))
        following = block[block > highest].min(initial=following)
    return Lowest(highest, ties, _between(highest, float(following)))


def _values(pipeline: Pipeline) -> Iterator[tuple[Lines, NDArray[np.float64]]]:
    """Lower is better, and NaN is a line that was skipped."""
    encoding = None
    for batch, _, scores, against in pipeline.scored():
        if (encoding := encoding or batch.layout.encoding) != batch.layout.encoding:
            raise NceLmError(
                f"{batch.source.name} is in {batch.layout.encoding} and the lines before it in "
                f"{encoding}, so one output cannot hold both. Filter them apart."
            )
        yield batch, scores.differences(*against) if against else scores.perplexities


def _within_bounds(values: NDArray[np.float64], criteria: Criteria) -> NDArray[np.bool_]:
    return (criteria.low <= values) & (values <= criteria.high)


def _keep_share(
    pipeline: Pipeline, criteria: Criteria, sort_out: Callable[[Lines, NDArray[np.bool_]], None]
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
            sort_out(batch, best.pick(np.frombuffer(file.read(8 * len(batch.ends)))))
    return best.cutoff


class _Output:
    def __init__(self, write: Write | None) -> None:
        self.count = 0
        self._write = write
        self._owed = b""

    def add(self, batch: Lines, lines: list[bytes]) -> None:
        if lines and self._write:
            layout = batch.layout
            if not self.count and not lines[0].startswith(layout.mark):
                self._owed = layout.mark  # the line that had it has gone elsewhere
            self._write(b"".join([self._owed, *lines]))
            # A file's last line may have no end, and must not run into the next file's first.
            self._owed = b"" if lines[-1].endswith(layout.line_ends) else layout.line_ends[0]
        self.count += len(lines)


def _share(keep: str) -> Fraction:
    match = re.fullmatch(r"(\d{1,3}(?:\.\d{1,12})?|\.\d{1,12}) ?%", keep, re.ASCII)
    if not match or Fraction(match[1]) > 100:
        raise ConfigError(f"--keep {keep}: give a share from 0% to 100%, with its % sign.")
    return Fraction(match[1]) / 100


def _between(low: float, high: float) -> float:
    """Well clear of both, so that scoring the same text again cannot round a value across it."""
    gap = min(high - low, 0.01 * abs(low) + 1e-3)
    candidates = (float(f"{low + gap / 2:.{digits}g}") for digits in range(1, 18))
    return next((x for x in candidates if low + gap / 4 < x < low + 3 * gap / 4), low)
