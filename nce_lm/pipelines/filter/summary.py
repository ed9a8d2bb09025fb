"""The lines that report what a filter kept, such as:

    Kept 227 of 378 lines (60.1%), with the cut-off --by junk --max 1.358

The options at the end would keep the same records again, and can be used to judge other files.
Scripts take them from there, so nothing may follow them.
"""

import math
from collections.abc import Iterator, Sequence

from nce_lm.base.strings import escape_unprintable, format_count
from nce_lm.lm.scoring.filter_measures import PERPLEXITY
from nce_lm.pipelines.filter.criteria import Criteria
from nce_lm.pipelines.filter.ranking import Cut
from nce_lm.pipelines.filter.rules import Tally


def summary_lines(
    criteria: Sequence[Criteria], cuts: Sequence[Cut], tally: Tally, unit: str, is_preview: bool
) -> Iterator[str]:
    """Yield a line for each model if there are several, one for each bucket, and one for all.

    `unit` is what was counted: "line" or "record".
    """
    dropped, kept = ("would drop", "Would keep") if is_preview else ("dropped", "Kept")
    if len(criteria) > 1:
        num_left = tally.num_records
        steps = zip(criteria, tally.dropped.tolist(), strict=True)
        for number, (wanted, num_dropped) in enumerate(steps, 1):
            description = escape_unprintable(wanted.description)
            amount = f"{num_dropped:,} of {format_count(num_left, unit)}"
            yield f"Condition {number} ({description}) {dropped} {amount}"
            num_left -= num_dropped

    last = criteria[-1]
    if last.num_buckets:
        for number, (cut, size) in enumerate(zip(cuts, tally.bucket_sizes, strict=True), 1):
            clause = _cutoff_clause(last, cut.cutoff)
            yield f"Bucket {number} has {format_count(size, unit)}{clause}"
    num_kept = int(tally.bucket_sizes.sum())
    fraction = num_kept / max(tally.num_records, 1)
    if last.keep_fraction is not None:
        clause = _cutoff_clause(last, cuts[-1].cutoff)
    elif last.condition is None and len(criteria) == 1:
        clause = _cutoff_clause(last, math.inf)
    else:
        clause = ""
    if clause and len(criteria) > 1:
        clause = f", ranked by the last model{clause}"
    total = format_count(tally.num_records, unit)
    yield f"{kept} {num_kept:,} of {total} ({fraction:.1%}){clause}"


def _cutoff_clause(criteria: Criteria, cutoff: float) -> str:
    """Return the end of a line, with the options that keep the values up to `cutoff`, if any do."""
    if cutoff == -math.inf:  # Nothing was kept, which no bound can be relied on to repeat.
        return ""
    bounds = _bounds_by_flag(criteria, min(cutoff, criteria.high))
    options = [f"{flag} {bound!r}" for flag, bound in bounds.items() if math.isfinite(bound)]
    if not options:
        return ""
    if criteria.by != PERPLEXITY and not criteria.is_negated:
        options.insert(0, f"--by {criteria.by}")
    return f", with the cut-off {' '.join(options)}"


def _bounds_by_flag(criteria: Criteria, high: float) -> dict[str, float]:
    if criteria.is_negated:
        return {"--min": -high, "--max": -criteria.low}
    return {"--min": criteria.low, "--max": high}
