"""Gets each record's *value*, the one number that a filter judges it by. Lower is better.

From a language model it is a measure, such as perplexity. From a classifier it is the label's
probability, negated. Three values are special:

    NaN       a record that was skipped. It is always dropped
    infinity  a record that only repeats itself. It ranks last, and any bound drops it
    BLANK     a blank record, in a file of saved values. It ranks just before those
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.base.errors import log
from nce_lm.io.batches import Batch
from nce_lm.io.files import changed_source_error
from nce_lm.lm.scoring.filter_measures import are_blank, are_repetitive, measure_values
from nce_lm.lm.scoring.own_corpus import OwnCorpusGuard
from nce_lm.pipelines.filter.ranking import BLANK, read_values
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.pipelines.measures import with_values
from nce_lm.pipelines.pipeline import BasePipeline, LanguageModelPipeline, ScoredBatch


class _JudgedBatch(NamedTuple):
    batch: Batch
    values: Doubles
    is_blank: Booleans


def with_new_values(pipeline: BasePipeline, by: str) -> Iterator[tuple[Batch, Doubles]]:
    """Score the records, and yield each batch with its values."""
    for judged in _judge(pipeline, by, all_columns=True):
        yield judged.batch, judged.values


def values_for_ranking(pipeline: BasePipeline, by: str) -> Iterator[Doubles]:
    """Score the records, and yield each batch's values to be saved, with BLANK for a blank one."""
    for judged in _judge(pipeline, by, all_columns=False):
        yield np.where(judged.is_blank, BLANK, judged.values)


def with_saved_values(pipeline: BasePipeline, path: Path) -> Iterator[tuple[Batch, Doubles]]:
    """Read the records again, and yield each batch with the values that were saved for it."""
    with path.open("rb") as file:
        for batch in pipeline.unscored_batches("Writing"):
            values = read_values(file, len(batch.line_numbers))
            if len(values) < len(batch.line_numbers):
                raise changed_source_error(batch.source)
            yield batch, values


def value_of_blank(pipeline: BasePipeline, by: str) -> float:
    """Return the value that the model gives a blank record, which the bounds judge it by."""
    if isinstance(pipeline, ClassifierPipeline):
        return -pipeline.probability_of_blank()
    assert isinstance(pipeline, LanguageModelPipeline)
    all_scores = [scorer.score_records([b""]) for scorer in pipeline.scorers]
    return float(measure_values(by, *all_scores)[0])


def _judge(pipeline: BasePipeline, by: str, all_columns: bool) -> Iterator[_JudgedBatch]:
    if isinstance(pipeline, ClassifierPipeline):
        return _judge_by_classifier(pipeline, all_columns)
    assert isinstance(pipeline, LanguageModelPipeline)
    return _judge_by_language_model(pipeline, by, all_columns)


def _judge_by_classifier(pipeline: ClassifierPipeline, all_columns: bool) -> Iterator[_JudgedBatch]:
    for batch, probabilities, is_blank in pipeline.labelled(all_columns):
        yield _JudgedBatch(batch, -probabilities, is_blank)


def _judge_by_language_model(
    pipeline: LanguageModelPipeline, by: str, all_columns: bool
) -> Iterator[_JudgedBatch]:
    num_repetitive = 0
    for scored, values in with_values(_score_refusing_training_files(pipeline, all_columns), by):
        is_repetitive = are_repetitive(scored.scores)
        num_repetitive += int(is_repetitive.sum())
        values = np.where(is_repetitive, np.inf, values)
        yield _JudgedBatch(scored.batch, values, are_blank(scored.scores))
    if num_repetitive:
        log.info(f"{num_repetitive:,} ranked last for repeating themselves")


def _score_refusing_training_files(
    pipeline: LanguageModelPipeline, all_columns: bool
) -> Iterator[ScoredBatch]:
    """Yield the scored batches, but raise NceLmError at a training file that a model favours."""
    advice = "To filter it all the same, add --no-leave-out."
    guards = [OwnCorpusGuard(scorer, advice) for scorer in pipeline.scorers]
    for scored in pipeline.scored(all_columns=all_columns):
        for guard, scores in zip(guards, [scored.scores, *scored.other_scores], strict=True):
            guard.check(scores, scored.batch.source.name)
        yield scored
