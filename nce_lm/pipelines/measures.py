"""The figures of a stream of records, where `junk` also needs each line's neighbours."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.base.errors import ConfigError
from nce_lm.lm.scoring.filter_measures import LINE_BITS, are_repetitive, figures_of
from nce_lm.lm.scoring.scorer import Scores
from nce_lm.pipelines.inner_lines import InnerLines
from nce_lm.pipelines.pipeline import Pipeline, Scored

MEASURES = "perplexity", "bits-per-byte", "junk"

# Of `junk`. They were chosen on English web lines that people had labelled.
_REACH = 4  # lines on each side, each with half the weight of the one before
_NEIGHBOURS_SHARE = 0.7
# Good neighbours cannot vouch for gibberish: a line is no better than its own bits, over its bytes
# and these.
_SPARE_BYTES = 12


def measured(batches: Iterable[Scored], by: str) -> Iterator[tuple[Scored, Doubles]]:
    if by == "junk":
        for _, of_source in groupby(batches, lambda scored: id(scored.batch.source)):
            yield from _junk(of_source)
        return
    for scored in batches:
        yield scored, figures_of(by, scored.scores, *scored.others)


def value_of_blank(pipeline: Pipeline, by: str) -> float:
    return float(figures_of(by, *(x([b""]) for x in (pipeline.scorer, *pipeline.others)))[0])


def refuse_if_incomparable(by: str, has_against: bool) -> None:
    if by == "junk" and has_against:
        raise ConfigError("junk is measured by one model. With --against, choose bits-per-byte.")


def are_blank(scores: Scores) -> Booleans:
    blank: Booleans = (scores.byte_counts == 1) & ~np.isnan(scores.log_probs)
    return blank


def _junk(batches: Iterable[Scored]) -> Iterator[tuple[Scored, Doubles]]:
    """A geometric mean of a line's bits per byte and of those of the lines around it, since menus
    and listings come in runs. Blank, skipped and repetitive lines are nobody's neighbours, and
    nor are those inside another record.
    """
    nothing = before = np.zeros((3, _REACH))
    waiting: deque[tuple[Scored, Doubles, Booleans]] = deque()
    for latest in chain(batches, [None]):
        if latest:
            sizes = latest.scores.byte_counts
            is_text = (sizes > 1) & ~are_repetitive(latest.scores)
            pages: Any = latest.batch.numbers if isinstance(latest.batch, InnerLines) else 0 * sizes
            waiting.append(
                (latest, np.array([latest.scores.bits + LINE_BITS, sizes, pages]), is_text)
            )
        while waiting and (not latest or sum(x[2].sum() for x in [*waiting][1:]) >= _REACH):
            lines = np.hstack([before, *(x[:, is_text] for _, x, is_text in waiting), nothing])
            scored, (bits, sizes, pages), is_text = waiting.popleft()
            values, count = bits / sizes, int(is_text.sum())
            near: Any = sum(
                0.5 ** abs(shift - _REACH)
                * lines[:2, shift : shift + count]
                * (lines[2, shift : shift + count] == pages[is_text])
                for shift in range(2 * _REACH + 1)
            )
            values[is_text] *= (np.divide(*near) / values[is_text]) ** _NEIGHBOURS_SHARE
            values = np.maximum(values, (bits - LINE_BITS) / (sizes + _SPARE_BYTES))
            before = lines[:, count : count + _REACH]
            yield scored, values
