"""The lines that report what a filter kept, such as:

    Kept 227 of 378 lines (60.1%), with the cut-off --by junk --max 1.358

The options at the end would keep the same records again, and can be used to judge other files.
"""

import math
from collections.abc import Iterator, Sequence

from nce_lm.lm.scoring.filter_measures import PERPLEXITY
from nce_lm.pipelines.filter.criteria import PROBABILITY, Criteria
from nce_lm.pipelines.filter.ranking import Cut


def summary_lines(
    criteria: Criteria,
    cuts: Sequence[Cut],
    bucket_sizes: Sequence[int],
    num_records: int,
    verb: str,
) -> Iterator[str]:
    """Yield a line for each bucket, if there are any, and then one that starts with `verb`."""
    if criteria.num_buckets:
        for number, (cut, size) in enumerate(zip(cuts, bucket_sizes, strict=True), 1):
            yield f"Bucket {number} has {size:,} lines{_cutoff_clause(criteria, cut.cutoff)}"
    num_kept = sum(bucket_sizes)
    fraction = num_kept / max(num_records, 1)
    cutoff = math.inf if criteria.keep_fraction is None else cuts[-1].cutoff
    clause = _cutoff_clause(criteria, cutoff)
    yield f"{verb} {num_kept:,} of {num_records:,} lines ({fraction:.1%}){clause}"


def _cutoff_clause(criteria: Criteria, cutoff: float) -> str:
    """Return the end of a line, with the options that keep the values up to `cutoff`, if any do."""
    if cutoff == -math.inf:  # Nothing was kept, which no bound can be relied on to repeat.
        return ""
    bounds = _bounds_by_flag(criteria, min(cutoff, criteria.high))
    options = [f"{flag} {bound!r}" for flag, bound in bounds.items() if math.isfinite(bound)]
    if not options:
        return ""
    if criteria.by not in (PERPLEXITY, PROBABILITY):
        options.insert(0, f"--by {criteria.by}")
    return f", with the cut-off {' '.join(options)}"


def _bounds_by_flag(criteria: Criteria, high: float) -> dict[str, float]:
    if criteria.is_negated:
        return {"--min": -high, "--max": -criteria.low}
    return {"--min": criteria.low, "--max": high}
