"""`nce-lm filter`: passes on, as they were, the records that a model likes."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.base.errors import ConfigError, log
from nce_lm.io.batches import Batch
from nce_lm.io.files import changed_while_read
from nce_lm.lm.scoring.filter_measures import are_repetitive
from nce_lm.lm.scoring.own_corpus import OwnCorpusGuard
from nce_lm.pipelines.labelling import Labelling
from nce_lm.pipelines.measures import are_blank, measured, refuse_if_incomparable, value_of_blank
from nce_lm.pipelines.pipeline import Pipeline, Reader, Scored, Write
from nce_lm.pipelines.ranking import BLANK, Cut, Ranking
from nce_lm.pipelines.shards import Destination
from nce_lm.pipelines.writers import Output

MOST_BUCKETS = 100
PROBABILITY = "probability"  # of a label. It is ranked negated, so that lower is always better

Bound = float | None


@dataclass(frozen=True)
class Criteria:
    by: str
    has_against: bool
    low: float
    high: float
    share: Fraction | None
    buckets: int | None

    @classmethod
    def from_options(
        cls,
        by: str,
        has_against: bool,
        bounds: dict[str, Bound],
        keep: str | None,
        buckets: int | None,
    ) -> "Criteria":
        """`bounds` are by their options."""
        refuse_if_incomparable(by, has_against)
        given = {option: x for option, x in bounds.items() if x is not None}
        for option, bound in given.items():
            _refuse_bad_bound(option, bound, by, has_against)
        lows, highs = ([x for name, x in given.items() if end in name] for end in ("-min", "-max"))
        low, high = max(lows, default=-math.inf), min(highs, default=math.inf)
        if low > high:
            raise ConfigError("the lower bound is above the upper one, so no line could pass.")
        if buckets is not None and not 2 <= buckets <= MOST_BUCKETS:
            raise ConfigError(f"--buckets must be from 2 to {MOST_BUCKETS}.")
        if by == PROBABILITY:
            low, high = -high, -low
        return cls(by, has_against, low, high, None if keep is None else _share(keep), buckets)

    @property
    def ranks(self) -> bool:
        return self.share is not None or self.buckets is not None

    @property
    def measure(self) -> str:
        return "difference" if self.has_against and self.by == "perplexity" else self.by

    @property
    def sign(self) -> int:
        """From a value to the figure that is shown."""
        return -1 if self.by == PROBABILITY else 1

    def refuse_if_open(self) -> None:
        if not self.ranks and (self.low, self.high) == (-math.inf, math.inf):
            bound = (
                f"--max-{self.measure}"
                if self.by == "perplexity"
                else "--max"
                if self.sign > 0
                else "--min"
            )
            raise ConfigError(
                f"say which lines to keep, with --keep 30% or {bound} X. --preview helps to choose."
            )

    def as_options(self, high: float) -> str:
        """That keep the same records again. No number would mean "keep nothing"."""
        ending = f"-{self.measure}" if self.by == "perplexity" else ""
        lower = "--min" if self.has_against else f"--min{ending}"
        bounds = {lower: self.low, f"--max{ending}": min(high, self.high)}
        if self.by == PROBABILITY:
            bounds = {"--min": -min(high, self.high), "--max": -self.low}
        options = " ".join(f"{name} {x!r}" for name, x in bounds.items() if math.isfinite(x))
        return (
            f"--by {self.by} " * (not ending and self.sign > 0) + options
            if options and high > -math.inf
            else ""
        )

    def ranking(self, files: Sequence[Path], pipeline: Reader) -> Ranking:
        if isinstance(pipeline, Labelling):
            return Ranking(files, self.low, self.high, -pipeline.chance_of_blank)
        assert isinstance(pipeline, Pipeline)
        return Ranking(files, self.low, self.high, value_of_blank(pipeline, self.by))

    def cuts(self, ranking: Ranking) -> list[Cut]:
        """Where each bucket ends. The last takes all that is kept."""
        kept, buckets = ranking.count, self.buckets or 1
        if self.share is not None:
            kept = min(int(self.share * Ranking(ranking.files).count + Fraction(1, 2)), kept)
        return [ranking.cut(-(-kept * number // buckets)) for number in range(1, buckets + 1)]


def filter_records(criteria: Criteria, destination: Destination) -> None:
    """The destination's outputs are the buckets, and then the one for what is rejected."""
    files = destination.values(partial(ranked_values, criteria.by)) if criteria.ranks else []
    ranking = criteria.ranking(files, destination.pipeline)
    cuts = criteria.cuts(ranking) if files else []
    sizes = [file.stat().st_size // 8 for file in files]
    starts = zip(accumulate([0, *sizes]), sizes, strict=False)
    own_cuts = [[cut.within(*place) for cut in cuts] for place in starts]

    def sort_out(pipeline: Reader, shard: int, writes: Sequence[Write | None]) -> list[int]:
        start, batches = 0, measured_batches(pipeline, criteria.by, files[shard] if files else None)
        with ExitStack() as stack:
            outputs = [stack.enter_context(closing(Output(write))) for write in writes]
            for batch, values in batches:
                values = ranking.bounded(values)
                takers = [x.takes(values, start) for x in own_cuts[shard]] if files else []
                places = np.logical_not(takers or [~np.isnan(values)]).sum(0)
                for place, output in enumerate(outputs):
                    output.add(batch, places == place)
                start += len(values)
        return [output.count for output in outputs]

    decided = [[cut[:2] for cut in each] for each in own_cuts]
    *counts, rejected = np.sum(destination.write(sort_out, decided), 0).tolist()
    for line in summary(criteria, counts, sum(counts) + rejected, cuts, "Kept"):
        log.info(line)


def summary(
    criteria: Criteria, counts: Sequence[int], total: int, cuts: Sequence[Cut], verb: str
) -> Iterator[str]:
    """`counts` are the buckets'."""
    for number, cut in enumerate(cuts if criteria.buckets else ()):
        yield f"Bucket {number + 1} has {counts[number]:,} lines{_cutoff(criteria, cut.cutoff)}"
    kept, high = sum(counts), cuts[-1].cutoff if criteria.share is not None else math.inf
    share = kept / max(total, 1)
    yield f"{verb} {kept:,} of {total:,} lines ({share:.1%}){_cutoff(criteria, high)}"


def ranked_values(by: str, pipeline: Reader) -> Iterator[Doubles]:
    """A blank record comes last."""
    return (np.where(blank, BLANK, values) for _, values, blank in _judged(pipeline, by, False))


def measured_batches(
    pipeline: Reader, by: str, file: Path | None
) -> Iterator[tuple[Batch, Doubles]]:
    """With the values that are in that file, or else with new ones."""
    if not file:
        yield from (x[:2] for x in _judged(pipeline, by, True))
        return
    with file.open("rb") as stored:
        for batch in pipeline.batches("Writing"):
            values = np.frombuffer(stored.read(8 * len(batch.numbers)))
            if len(values) < len(batch.numbers):
                raise changed_while_read(batch.source)
            yield batch, values


def _judged(pipeline: Reader, by: str, is_whole: bool) -> Iterator[tuple[Batch, Doubles, Booleans]]:
    """With which ones are blank."""
    if isinstance(pipeline, Labelling):
        yield from ((batch, -x, blank) for batch, x, blank in pipeline.chances(is_whole))
        return
    assert isinstance(pipeline, Pipeline)
    count = 0
    for scored, values in measured(_guarded(pipeline, is_whole), by):
        count += int((repeats := are_repetitive(scored.scores)).sum())
        yield scored.batch, np.where(repeats, np.inf, values), are_blank(scored.scores)
    if count:
        log.info(f"{count:,} ranked last for repeating themselves")


def _guarded(pipeline: Pipeline, is_whole: bool) -> Iterator[Scored]:
    """Yield the scored batches, but stop at a training file that a model would favour."""
    way_out = "To filter it all the same, add --no-leave-out."
    guards = [OwnCorpusGuard(scorer, way_out) for scorer in (pipeline.scorer, *pipeline.others)]
    for scored in pipeline.scored(is_whole=is_whole):
        for guard, scores in zip(guards, (scored.scores, *scored.others), strict=True):
            guard.check(scores, scored.batch.source.name)
        yield scored


def _cutoff(criteria: Criteria, high: float) -> str:
    options = criteria.as_options(high)
    return options and f", with the cut-off {options}"


def _refuse_bad_bound(option: str, bound: float, by: str, has_against: bool) -> None:
    is_perplexity = option.endswith("perplexity")
    if is_perplexity and (has_against or by != "perplexity"):
        other = (
            "--against, give --keep or --max-difference"
            if has_against
            else f"{'--label' if by == PROBABILITY else '--by ' + by}, give --keep, --max or --min"
        )
        raise ConfigError(
            f"with {other}. For bounds on the perplexity too, pipe the lines through "
            "a second filter."
        )
    if option == "--max-difference" and not has_against:
        raise ConfigError("--max-difference compares two models. Name the other with --against.")
    if is_perplexity and not 0 <= bound < math.inf:
        raise ConfigError("a bound on the perplexity must be a finite number, 0 or more.")
    if by == PROBABILITY and not 0 <= bound <= 1:
        raise ConfigError(f"{option} bounds a probability, so it must be from 0 to 1.")
    if not math.isfinite(bound):
        raise ConfigError(f"{option} must be a finite number.")


def _share(keep: str) -> Fraction:
    match = re.fullmatch(r"(\d{1,3}(?:\.\d{1,12})?|\.\d{1,12}) ?%", keep, re.ASCII)
    if not match or Fraction(match[1]) > 100:
        raise ConfigError(f"--keep {keep}: give a share from 0% to 100%, with its % sign.")
    return Fraction(match[1]) / 100
