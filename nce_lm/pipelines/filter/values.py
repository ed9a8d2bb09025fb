"""Gets each record's *value*, the one number that a filter judges it by. Lower is better.

From a language model it is a measure, such as perplexity. From a classifier it is the label's
probability or the score, negated. A record has a value from each model, so the arrays have the
shape [records, models]. Three values are special:

    NaN       a record that was skipped, or that an earlier model dropped. It is always dropped
    infinity  a record that only repeats itself. It ranks last, and any bound drops it
    BLANK     a blank record, in a file of saved values. It ranks just before those
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.base.errors import log
from nce_lm.base.strings import format_count
from nce_lm.io.batches import Batch
from nce_lm.io.files import changed_source_error
from nce_lm.lm.scoring.filter_measures import (
    are_blank,
    are_repetitive,
    are_within_bounds,
    measure_values,
)
from nce_lm.lm.scoring.own_corpus import OwnCorpusGuard
from nce_lm.pipelines.chain import ModelChain, ModelPipeline, Step
from nce_lm.pipelines.filter.criteria import Criteria
from nce_lm.pipelines.filter.ranking import BLANK, Bounds, read_values
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.pipelines.measures import with_values
from nce_lm.pipelines.pipeline import LanguageModelPipeline, ScoredBatch


class _Judgement(NamedTuple):
    """What one model says of the records that it is shown."""

    values: Doubles
    is_blank: Booleans


def with_new_values(
    chain: ModelChain, criteria: Sequence[Criteria]
) -> Iterator[tuple[Batch, Doubles]]:
    """Score the records, and yield each batch with its values."""
    return _judge_by_all(chain, criteria, is_for_ranking=False)


def values_for_ranking(chain: ModelChain, criteria: Sequence[Criteria]) -> Iterator[Doubles]:
    """Score the records, and yield each batch's values to be saved, with BLANK for a blank one."""
    for _, values in _judge_by_all(chain, criteria, is_for_ranking=True):
        yield values


def with_saved_values(chain: ModelChain, path: Path) -> Iterator[tuple[Batch, Doubles]]:
    """Read the records again, and yield each batch with the values that were saved for it."""
    with path.open("rb") as file:
        for batch in chain.unscored_batches("Writing"):
            values = read_values(file, len(batch.line_numbers), len(chain.members))
            if len(values) < len(batch.line_numbers):
                raise changed_source_error(batch.source)
            yield batch, values


def find_bounds(chain: ModelChain, criteria: Sequence[Criteria]) -> list[Bounds]:
    """Return the bounds on each model's values."""
    return [
        Bounds(wanted.low, wanted.high, _value_of_blank(member, wanted.by))
        for member, wanted in zip(chain.members, criteria, strict=True)
    ]


def _value_of_blank(pipeline: ModelPipeline, by: str) -> float:
    """Return the value that the model gives a blank record, which the bounds judge it by."""
    if isinstance(pipeline, ClassifierPipeline):
        return -pipeline.figure_of_blank()
    all_scores = [scorer.score_records([b""]) for scorer in pipeline.scorers]
    return float(measure_values(by, *all_scores)[0])


def _judge_by_all(
    chain: ModelChain, criteria: Sequence[Criteria], is_for_ranking: bool
) -> Iterator[tuple[Batch, Doubles]]:
    steps = [
        Step(partial(_judge, by=wanted.by), partial(_are_within_bounds, wanted))
        for wanted in criteria
    ]
    for chained in chain.run(steps, all_columns=not is_for_ranking):
        values = np.full((chained.size, len(steps)), np.nan)
        for model, (indices, judgement) in enumerate(chained.results):
            values[indices, model] = judgement.values
            if is_for_ranking:
                values[indices[judgement.is_blank], model] = BLANK
        yield chained.batch, values


def _are_within_bounds(criteria: Criteria, judgement: _Judgement) -> Booleans:
    return are_within_bounds(judgement.values, criteria.low, criteria.high)


def _judge(pipeline: ModelPipeline, by: str) -> Iterator[_Judgement]:
    if isinstance(pipeline, ClassifierPipeline):
        return (_Judgement(-batch.figures, batch.is_blank) for batch in pipeline.labelled())
    return _judge_by_language_model(pipeline, by)


def _judge_by_language_model(pipeline: LanguageModelPipeline, by: str) -> Iterator[_Judgement]:
    num_repetitive = 0
    for scored, values in with_values(_score_refusing_training_files(pipeline), by):
        is_repetitive = are_repetitive(scored.scores)
        num_repetitive += int(is_repetitive.sum())
        values = np.where(is_repetitive, np.inf, values)
        yield _Judgement(values, are_blank(scored.scores))
    if num_repetitive:
        log.info(f"Ranked {format_count(num_repetitive, 'repetitive text')} last")


def _score_refusing_training_files(pipeline: LanguageModelPipeline) -> Iterator[ScoredBatch]:
    """Yield the scored batches, but raise NceLmError at a training file that a model favours."""
    advice = "To filter it all the same, add --no-leave-out."
    guards = [OwnCorpusGuard(scorer, advice) for scorer in pipeline.scorers]
    for scored in pipeline.scored():
        for guard, scores in zip(guards, [scored.scores, *scored.other_scores], strict=True):
            guard.check(scores, scored.batch.source.name)
        yield scored
