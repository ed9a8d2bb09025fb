"""Gives each hypothesis of an n-best list its log-probability under each model.

Usually a hypothesis is scored by itself. With `--context stream`, its history is the first
hypothesis of every earlier utterance in its file.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nce_lm.io.batches import Batch, RecordTexts
from nce_lm.io.files import Source, describe_sources
from nce_lm.io.records import read_records
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.pipelines.output.writers import Write
from nce_lm.pipelines.pipeline import LanguageModelPipeline
from nce_lm.pipelines.rescore.formats import ListFormat, naming_line


class ScoredLines(NamedTuple):
    """A batch of a list's lines. If one is bad, the scores stop before it."""

    batch: Batch
    texts: RecordTexts  # Each line's words as clean text, or None if the line was skipped.
    log_probs: list[list[float]]  # [lines, models], as natural logarithms.


def add_scores(pipeline: LanguageModelPipeline, list_format: ListFormat, write: Write) -> None:
    """Write each line's scores as soon as it arrives, in the list's format and encoding."""
    for batch, _, log_probs in score_lines(pipeline, list_format):
        output = [
            list_format.output_line(line, line_log_probs) + b"\n"
            for line, line_log_probs in zip(batch.contents(), log_probs, strict=False)
        ]
        write(batch.text_format.from_utf8(b"".join(output)))


def score_lines(pipeline: LanguageModelPipeline, list_format: ListFormat) -> Iterator[ScoredLines]:
    """Yield each batch of the list's lines with their log-probabilities."""
    if pipeline.scorer.options.context == "stream":
        return _score_with_history(pipeline, list_format)
    return _score_independently(pipeline, list_format)


def _score_independently(
    pipeline: LanguageModelPipeline, list_format: ListFormat
) -> Iterator[ScoredLines]:
    for scored in pipeline.scored(extract=list_format.words):
        by_model = [scores.log_probs for scores in (scored.scores, *scored.other_scores)]
        yield ScoredLines(scored.batch, scored.texts, np.column_stack(by_model).tolist())


def _score_with_history(
    pipeline: LanguageModelPipeline, list_format: ListFormat
) -> Iterator[ScoredLines]:
    history = None
    for batch, texts in read_records(pipeline.sources, pipeline.input_config, list_format.words):
        assert texts is not None
        if history is None or batch.source is not history.source:
            history = _History(batch.source, pipeline.scorers)
        log_probs = []
        try:
            for number, line, text in zip(
                batch.line_numbers, batch.contents(), texts, strict=False
            ):
                key = list_format.clean_key(line)
                is_hypothesis = key != "" and text is not None
                with naming_line(batch.source.name, number):
                    utterance = list_format.utterance(key) if is_hypothesis else None
                    log_probs.append(history.score(utterance, text))
        finally:  # The lines before a bad one are still yielded, and its error is raised next.
            yield ScoredLines(batch, texts, log_probs)
    pipeline.scorer.coverage.warn(describe_sources(pipeline.sources))


class _History:
    """The utterances of one file so far, each of them represented by its first hypothesis.

    A scorer for one file remembers all that it has scored, and a fork of it goes on separately from
    that point. So each hypothesis is scored by forks of the scorers from before its utterance, and
    the forks that scored the first hypothesis are kept for the next utterance.
    """

    def __init__(self, source: Source, scorers: list[Scorer]) -> None:
        self.source = source
        self._utterance = ""
        self._seen_utterances: set[str] = set()
        self._before_utterance = [scorer.as_one_document() for scorer in scorers]
        self._after_utterance = self._before_utterance

    def score(self, utterance: str | None, text: bytes | None) -> list[float]:
        """Return each model's log-probability. A blank or skipped line has no `utterance`."""
        if utterance is None or utterance == self._utterance:
            scorers = [scorer.branch() for scorer in self._before_utterance]
        else:
            self._start_utterance(utterance)
            scorers = self._after_utterance  # Scoring this first hypothesis moves them past it.
        return [scorer.score_records([text]).log_probs.item() for scorer in scorers]

    def _start_utterance(self, utterance: str) -> None:
        if utterance in self._seen_utterances:
            raise ValueError(
                f"goes back to the utterance {utterance!r:.60}. For --context stream, keep each "
                "one's hypotheses together, in the order of speaking"
            )
        self._seen_utterances.add(utterance)
        self._utterance = utterance
        self._before_utterance = self._after_utterance
        self._after_utterance = [scorer.branch() for scorer in self._before_utterance]
