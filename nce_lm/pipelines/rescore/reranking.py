"""Joins an n-best list to its scores and references, and chooses each utterance's best hypothesis.

The *weights* are an array with a weight for each model, and then the word bonus.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.properties import cached_property
from nce_lm.base.strings import format_count
from nce_lm.config.schema import InputConfig
from nce_lm.io.files import Source, describe_sources
from nce_lm.pipelines.pipeline import LanguageModelPipeline
from nce_lm.pipelines.rescore.error_counts import choose_unit, count_errors
from nce_lm.pipelines.rescore.formats import ListFormat, Moses
from nce_lm.pipelines.rescore.hypotheses import ScoredList, read_and_score_list
from nce_lm.pipelines.rescore.keyed_files import (
    Keys,
    check_keys_match,
    parse_references,
    read_lines,
    read_numbers,
)
from nce_lm.pipelines.rescore.tuning import NbestLists
from nce_lm.text.auto_tokenizer import is_unspaced

# Scores and costs seem to be swapped if there are at least so many utterances to judge by, and over
# this fraction of them start with their worst hypothesis.
_MIN_UTTERANCES_FOR_WARNING = 10
_SWAPPED_FRACTION = 0.9


@dataclass(frozen=True)
class RerankRequest:
    """What the user has given besides the list. Creating it raises ConfigError if that is wrong."""

    scores: Sequence[Source]  # Files of the decoder's log-probabilities, which add up.
    costs: Sequence[Source]  # The same, but negated.
    references: Sequence[Source]
    weights: Sequence[float]  # There are none, or one for each model.
    word_bonus: float | None
    num_models: int
    unit: str | None = None  # The unit of an error: "word" or "char", or None to choose one.

    def __post_init__(self) -> None:
        if len(self.weights) not in (0, self.num_models):
            raise ConfigError(
                f"found {format_count(len(self.weights), 'weight')} in --weight, for "
                f"{format_count(self.num_models, 'model')}. Give a weight for each model."
            )
        if not all(map(math.isfinite, [*self.weights, self.word_bonus or 0])):
            raise ConfigError("--weight and --word-bonus must be finite numbers.")

    @property
    def needs_totals(self) -> bool:
        """Whether the user has given anything that is of use only for computing totals."""
        has_files = bool(self.scores or self.costs or self.references)
        return has_files or bool(self.weights) or self.word_bonus is not None


@dataclass(frozen=True)
class Reranked:
    """An n-best list with the weights that rank it."""

    nbest: ScoredList
    lists: NbestLists
    weights: Doubles
    figures: dict[str, Any]  # What `--json` prints. This is empty unless there are references.

    @cached_property
    def best(self) -> dict[str, str]:
        """The words of each utterance's best hypothesis, as they were written."""
        best_words = {}
        for index in self.lists.best(self.weights):
            hypothesis = self.nbest.hypotheses[index]
            text = self.nbest.list_format.words(hypothesis.line).decode(errors="replace")
            best_words[hypothesis.utterance] = " ".join(text.split())
        return best_words

    def best_lines(self) -> bytes:
        """Return a line `utterance the words` for each utterance, in the list's encoding."""
        lines = [f"{utterance} {words}".rstrip() + "\n" for utterance, words in self.best.items()]
        return self.nbest.text_format.from_utf8("".join(lines).encode())

    def lines_with_totals(self) -> bytes:
        """Return the output for each line of the list, with its total, in the list's encoding."""
        totals = iter(self.lists.totals(self.weights).tolist())
        lines = []
        for entry in self.nbest.lines:
            total = next(totals) if entry.utterance else None
            output = self.nbest.list_format.output_line(entry.line, entry.log_probs, total)
            lines.append(output + b"\n")
        return self.nbest.text_format.from_utf8(b"".join(lines))


class _ScoreFile(NamedTuple):
    name: str
    sign: int  # This is 1 for a file of scores, and -1 for one of costs.
    numbers: dict[str, float]  # By their hypotheses' keys.


def rerank(
    pipeline: LanguageModelPipeline, list_format: ListFormat, request: RerankRequest
) -> Reranked:
    """Score the list in the pipeline's sources, and return it with its weights.

    If there are references, any weights that the user has not given are fitted.
    """
    # These are read first, so that a mistake in one is reported before the slow scoring.
    score_files = _read_score_files(request, pipeline.input_config)
    reference_lines: list[str] = []
    for source in request.references:
        reference_lines += [text for _, text in read_lines(source, pipeline.input_config)]

    nbest = read_and_score_list(pipeline, list_format)
    if reference_lines and not nbest.hypotheses:
        raise NceLmError(f"{nbest.name} has no hypotheses. Is it the n-best list?")
    utterances = [nbest.utterance_indices[hypothesis.utterance] for hypothesis in nbest.hypotheses]
    lists = NbestLists(
        np.array(utterances, np.intp),
        _decoder_scores(nbest, score_files),
        _features(nbest, request.num_models),
    )
    if score_files:
        _warn_if_swapped(lists)
    elif not isinstance(list_format, Moses):
        log.warning(
            "the hypotheses are ranked by the language model alone. Give the recogniser's --scores "
            "or --costs too."
        )

    if request.references:
        return _fit_to_references(nbest, lists, reference_lines, request)
    if score_files and not request.weights:
        log.warning("the weight is 1, which is seldom the best. Fit it with --references.")
    model_weights = request.weights or [1] * request.num_models
    weights = np.array([*model_weights, request.word_bonus or 0])
    return Reranked(nbest, lists, weights, figures={})


def _read_score_files(request: RerankRequest, config: InputConfig) -> list[_ScoreFile]:
    scores = [_ScoreFile(source.name, 1, read_numbers(source, config)) for source in request.scores]
    costs = [_ScoreFile(source.name, -1, read_numbers(source, config)) for source in request.costs]
    return scores + costs


def _decoder_scores(nbest: ScoredList, score_files: list[_ScoreFile]) -> Doubles:
    """Return each hypothesis's score from the decoder: the sum of its line's and the files'."""
    scores = np.array([hypothesis.decoder_score for hypothesis in nbest.hypotheses])
    keys = [hypothesis.key for hypothesis in nbest.hypotheses]
    skipped_keys = [line.key for line in nbest.lines if not line.utterance]
    for file in score_files:
        check_keys_match(Keys(nbest.name, keys), Keys(file.name, file.numbers), "key", skipped_keys)
        scores += file.sign * np.array([file.numbers[key] for key in keys])
    return scores


def _features(nbest: ScoredList, num_models: int) -> Doubles:
    """Return [hypotheses, models + 1]: each model's log-probability, and then the length.

    The length is in words, or in characters if the script has no spaces. The list alone decides
    which, and not the references, so that a bonus that is fitted here suits the next list too.
    """
    all_words = chain.from_iterable(hypothesis.words for hypothesis in nbest.hypotheses)
    counts_characters = is_unspaced(" ".join(all_words))
    rows = []
    for hypothesis in nbest.hypotheses:
        length = len("".join(hypothesis.words)) if counts_characters else len(hypothesis.words)
        rows.append([*hypothesis.log_probs, length])
    return np.reshape(rows, (len(rows), num_models + 1))


def _warn_if_swapped(lists: NbestLists) -> None:
    """Warn if the decoder's scores have the wrong sign. It lists its best hypothesis first."""
    scores = lists.decoder_scores
    first_scores = scores[lists.first()]
    best_scores = scores[lists.argmax(scores)]
    worst_scores = scores[lists.argmax(-scores)]
    scores_vary = best_scores > worst_scores
    starts_with_worst = (first_scores == worst_scores)[scores_vary]
    has_evidence = len(starts_with_worst) >= _MIN_UTTERANCES_FOR_WARNING
    if has_evidence and starts_with_worst.mean() > _SWAPPED_FRACTION:
        log.warning(
            "by the recogniser's figures, nearly every list starts with its worst hypothesis. "
            "Higher is better in --scores, and lower in --costs. Are they swapped?"
        )


def _fit_to_references(
    nbest: ScoredList, lists: NbestLists, reference_lines: list[str], request: RerankRequest
) -> Reranked:
    """Fit the weights that were not given, and measure the error rates."""
    file_name = describe_sources(request.references)
    references = _match_references(nbest, reference_lines, file_name)
    unit = request.unit or choose_unit(references.values())
    errors, num_units = count_errors(nbest.hypotheses, references, unit)
    if num_units == 0:
        raise NceLmError(f"{file_name} has no words, so it gives no error rate.")

    given_weights: Sequence[float | None] = request.weights or [None] * request.num_models
    weights = lists.fit(errors, [*given_weights, request.word_bonus])
    *model_weights, word_bonus = weights.tolist()
    figures = {
        "weight": model_weights if request.num_models > 1 else model_weights[0],
        "word_bonus": word_bonus,
        "wer": errors[lists.best(weights)].sum() / num_units,
        "wer_before": errors[lists.best(np.zeros_like(weights))].sum() / num_units,
        "wer_oracle": errors[lists.argmax(-errors)].sum() / num_units,
        "unit": unit,
        "words": num_units,
        "utterances": len(references),
    }
    return Reranked(nbest, lists, weights, figures)


def _match_references(nbest: ScoredList, lines: list[str], file_name: str) -> dict[str, list[str]]:
    """Return the reference's words for each of the list's utterances, and for no others."""
    utterances = nbest.utterance_indices
    references = parse_references(lines, file_name, utterances, nbest.list_format)
    check_keys_match(Keys(nbest.name, utterances), Keys(file_name, references), "utterance")
    return {utterance: references[utterance] for utterance in utterances}
