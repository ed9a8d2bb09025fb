"""`filter --preview` filters nothing, but shows what would happen, to help in choosing a cut-off.

It shows a histogram of the values, a few records from each end of the ranking and from each side
of every bound, and the summary that the filter would give. With several models, each has its own
histogram and examples, of the records that reach it.
"""

import math
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nce_lm.base.errors import NceLmError
from nce_lm.base.strings import cut_to_width, escape_unprintable
from nce_lm.io.files import describe_sources
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.pipelines.chain import ModelChain
from nce_lm.pipelines.filter.criteria import Criteria
from nce_lm.pipelines.filter.histogram import histogram_rows
from nce_lm.pipelines.filter.ranking import BLANK, Bounds, Column, Cut, Ranking, read_files
from nce_lm.pipelines.filter.rules import Rules
from nce_lm.pipelines.filter.summary import summary_lines
from nce_lm.pipelines.filter.values import find_bounds, values_for_ranking
from nce_lm.pipelines.output.destinations import Destination
from nce_lm.pipelines.pipeline import BasePipeline

_EXAMPLES_PER_GROUP = 3
_MAX_EXAMPLE_BYTES = 2000  # This is more than fits in a row.
_MIN_WIDTH = 60
_ABOVE_ANY_TEXT = BLANK / 2  # Only blank and repetitive records have higher values.

_UPWARDS = 1
_DOWNWARDS = -1


class _Group(NamedTuple):
    """A group of examples: the records whose values are the first from `start` in `direction`."""

    title: str
    start: float
    direction: int


def make_preview(criteria: Sequence[Criteria], destination: Destination) -> str:
    """Score and rank every record, and return the text of the preview."""
    files = destination.save_values(partial(values_for_ranking, criteria=criteria))
    chain = destination.pipeline
    assert isinstance(chain, ModelChain)
    bounds = find_bounds(chain, criteria)
    columns = [Column(number, len(criteria)) for number in range(len(criteria))]
    cuts = criteria[-1].find_cuts(Ranking(files, bounds[-1], columns[-1]))

    rows = []
    for wanted, column in zip(criteria, columns, strict=True):
        # Records are shown whatever the bounds, except for blank and repetitive ones.
        shown = Ranking(files, Bounds(high=_ABOVE_ANY_TEXT), column)
        if shown.count == 0 and column.number == 0:
            raise NceLmError(f"{describe_sources(chain.sources)} has no text to show.")
        if shown.count == 0:
            break
        if len(criteria) > 1:
            rows.append(f"Condition {column.number + 1}: {escape_unprintable(wanted.description)}")
        rows += _rows_for_model(shown, wanted, _highest_kept(wanted, cuts[-1]), chain)

    rules = Rules(bounds, cuts)
    tally = rules.empty_tally()
    for values in read_files(files, len(criteria)):
        tally.add(rules.decide(values, position=tally.num_records))
    rows += summary_lines(criteria, cuts, tally, chain.unit, is_preview=True)
    return "\n".join(rows)


def _rows_for_model(
    shown: Ranking, criteria: Criteria, highest_kept: float, chain: ModelChain
) -> list[str]:
    width = max(shutil.get_terminal_size().columns, _MIN_WIDTH)
    groups = _choose_groups(shown, criteria, highest_kept)
    return [
        *histogram_rows(shown, criteria, highest_kept, chain.unit, width),
        *_example_rows(groups, shown, chain, criteria, width),
        "",
    ]


def _highest_kept(criteria: Criteria, last_cut: Cut) -> float:
    """Return the highest value that would be kept, or infinity if no text is too high."""
    highest = criteria.high
    if criteria.keep_fraction is not None:
        highest = min(last_cut.highest, highest)
    return math.inf if highest == BLANK else highest


def _choose_groups(ranking: Ranking, criteria: Criteria, highest_kept: float) -> list[_Group]:
    if criteria.is_negated:  # The user sees the ranking upside down.
        under, over, lower = "over", "under", "upper"
    else:
        under, over, lower = "under", "over", "lower"
    has_lower_bound = math.isfinite(criteria.low)
    has_cutoff = math.isfinite(highest_kept)

    groups = [_Group("Best", -math.inf, _UPWARDS)]
    if has_lower_bound:
        too_low = math.nextafter(criteria.low, -math.inf)
        groups.append(_Group(f"Dropped, just {under} the {lower} bound", too_low, _DOWNWARDS))
        groups.append(_Group(f"Kept, just {over} it", criteria.low, _UPWARDS))
    if has_cutoff:
        too_high = math.nextafter(highest_kept, math.inf)
        groups.append(_Group(f"Kept, just {under} the cut-off", highest_kept, _DOWNWARDS))
        groups.append(_Group(f"Dropped, just {over} it", too_high, _UPWARDS))
    if not (has_lower_bound or has_cutoff):
        groups.append(_Group("In the middle", ranking.value_at(ranking.count // 2), _UPWARDS))
    groups.append(_Group("Worst", math.inf, _DOWNWARDS))
    return groups


def _example_rows(
    groups: list[_Group], ranking: Ranking, pipeline: BasePipeline, criteria: Criteria, width: int
) -> Iterator[str]:
    """Yield a blank row, a title and the examples, for each group that has any."""
    examples_by_group = [_find_examples(ranking, group) for group in groups]
    positions: set[int] = set()
    for examples in examples_by_group:
        positions.update(examples.values())
    texts = _read_texts(pipeline, positions)

    for group, examples in zip(groups, examples_by_group, strict=True):
        if examples:
            yield ""
            yield group.title
        for value, position in sorted(examples.items()):
            row = f"{criteria.as_shown(value):z10.4g}  {escape_unprintable(texts[position])}"
            yield cut_to_width(row, width)


def _find_examples(ranking: Ranking, group: _Group) -> dict[float, int]:
    """Return the group's first few distinct values, each with its first record's position."""
    positions: dict[float, int] = {}
    for block_start, block in ranking.blocks():
        # Multiplied by the direction, the wanted values are the lowest from the start upwards.
        oriented = group.direction * block
        candidates = np.flatnonzero(oriented >= group.direction * group.start)
        _, first_occurrences = np.unique(oriented[candidates], return_index=True)
        for index in candidates[first_occurrences[:_EXAMPLES_PER_GROUP]].tolist():
            positions.setdefault(float(block[index]), block_start + index)
    nearest_first = sorted(positions, reverse=group.direction == _DOWNWARDS)
    return {value: positions[value] for value in nearest_first[:_EXAMPLES_PER_GROUP]}


def _read_texts(pipeline: BasePipeline, positions: set[int]) -> dict[int, str]:
    """Read the input again, and return the start of each record at those positions, as one line."""
    texts: dict[int, str] = {}
    start = 0
    for batch in pipeline.unscored_batches("Reading", all_columns=False):
        end = start + len(batch.line_numbers)
        wanted = [position for position in positions if start <= position < end]
        if wanted:
            batch_texts = list(batch.clean_texts(pipeline.input_config, ErrorCounts()))
            for position in wanted:
                text = batch_texts[position - start] or b""
                words = text[:_MAX_EXAMPLE_BYTES].decode(errors="ignore").split()
                texts[position] = " ".join(words)
        start = end
    return texts
