"""`nce-lm rescore`'s whole job: joins a list to its scores and references, and chooses the best."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import regex

from nce_lm.base.arrays import Doubles, Integers
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.workers import cached_property
from nce_lm.io.cleaning import clean_line
from nce_lm.io.encodings import Layout
from nce_lm.io.files import Source, name_of
from nce_lm.io.normalising import comparable
from nce_lm.io.records import read_records
from nce_lm.pipelines.nbest import ListFormat, Moses, blaming, number_in, scored_lines
from nce_lm.pipelines.pipeline import Pipeline
from nce_lm.pipelines.tuning import Lists
from nce_lm.text.auto_tokenizer import is_unspaced
from nce_lm.text.tokenizers import UNSPACED

_FEWEST_LISTS, _MOSTLY = 10, 0.9  # for the order of the lists to tell scores from costs


@dataclass(frozen=True)
class Request:
    scores: Sequence[Source]
    costs: Sequence[Source]
    references: Sequence[Source]
    weights: Sequence[float]  # none, or one for each model
    word_bonus: float | None
    models: int
    unit: str | None = None  # of an error

    def __post_init__(self) -> None:
        if len(self.weights) not in (0, self.models):
            raise ConfigError(
                f"--weight is given {len(self.weights)} times and -m {self.models}. Give a weight "
                "for each model."
            )
        if not all(map(math.isfinite, [*self.weights, self.word_bonus or 0])):
            raise ConfigError("--weight and --word-bonus must be finite numbers.")

    @property
    def weighs(self) -> bool:
        given = self.scores, self.costs, self.references, self.weights
        return any(given) or self.word_bonus is not None


class Hypothesis(NamedTuple):
    line: bytes
    key: str
    utterance: str  # empty for a line that is blank or was skipped
    words: list[str]
    own_score: float
    log_probs: list[float]


@dataclass(frozen=True)
class Reranked:
    layout: ListFormat
    encoding: Layout
    lines: list[Hypothesis]
    lists: Lists
    weights: Doubles  # of the models, and then the bonus
    figures: dict[str, Any]  # what `--json` prints, given references

    @cached_property
    def best(self) -> dict[str, str]:
        """As they were written, by utterance."""
        hypotheses = [x for x in self.lines if x.utterance]
        chosen = (hypotheses[index] for index in self.lists.best(self.weights))
        words = {x.utterance: self.layout.words(x.line).decode(errors="replace") for x in chosen}
        return {utterance: " ".join(text.split()) for utterance, text in words.items()}

    def best_lines(self) -> bytes:
        lines = (f"{utterance} {words}".rstrip() + "\n" for utterance, words in self.best.items())
        return self.encoding.from_utf8("".join(lines).encode())

    def weighed_lines(self) -> bytes:
        totals = iter(self.lists.totals(self.weights).tolist())
        lines = (
            self.layout.scored(x.line, x.log_probs, next(totals) if x.utterance else None) + b"\n"
            for x in self.lines
        )
        return self.encoding.from_utf8(b"".join(lines))


def rerank(pipeline: Pipeline, layout: ListFormat, request: Request) -> Reranked:
    """Fits the weights that are not given, if there are references."""
    # These are read first, so that a mistake in one need not wait for the scoring.
    tables = [(1, x, _scores_in(x, pipeline)) for x in request.scores]
    tables += [(-1, x, _scores_in(x, pipeline)) for x in request.costs]
    references = [text for x in request.references for _, text in _lines_in(x, pipeline)]
    lines, encoding = _read_list(pipeline, layout)
    hypotheses, name = [x for x in lines if x.utterance], name_of(pipeline.sources)
    if not hypotheses and references:
        raise NceLmError(f"{name} has no hypotheses. Is it the n-best list?")
    own_scores, keys = np.array([x.own_score for x in hypotheses]), [x.key for x in hypotheses]
    for sign, source, table in tables:
        _match(keys, name, table, source.name, "key", [x.key for x in lines])
        own_scores += sign * np.array([table[key] for key in keys])
    numbers = {key: n for n, key in enumerate(dict.fromkeys(x.utterance for x in hypotheses))}
    # The list alone decides what the bonus is for, so that a fitted one suits the next list.
    lacks_spaces = is_unspaced(" ".join(word for x in hypotheses for word in x.words))
    lengths = (len("".join(x.words) if lacks_spaces else x.words) for x in hypotheses)
    features = [[*x.log_probs, length] for x, length in zip(hypotheses, lengths, strict=True)]
    lists = Lists(
        np.array([numbers[x.utterance] for x in hypotheses], np.intp),
        own_scores,
        np.reshape(features, (len(hypotheses), request.models + 1)),
    )
    if tables:
        _warn_of_sign(lists)
    elif not isinstance(layout, Moses):
        log.warning("the model alone is choosing. Give the recogniser's --scores or --costs too.")
    if not request.references:
        if tables and not request.weights:
            log.warning("the weight is 1, which is seldom the best. Fit it with --references.")
        weights = np.array([*(request.weights or [1] * request.models), request.word_bonus or 0])
        return Reranked(layout, encoding, lines, lists, weights, {})
    truths = _by_utterance(references, numbers, name_of(request.references), layout)
    _match(numbers, name, truths, name_of(request.references), "utterance")
    truths = {key: truths[key] for key in numbers}
    letters = "".join(word for truth in truths.values() for word in truth)
    unit = request.unit or (
        "char" if 2 * len(regex.findall(UNSPACED, letters)) > len(letters) else "word"
    )
    errors, words = _errors(hypotheses, truths, unit)
    if not words:
        raise NceLmError(f"{name_of(request.references)} has no words, so it gives no error rate.")
    given: Sequence[float | None] = [*request.weights] or [None] * request.models
    *fitted, bonus = (weights := lists.fit(errors, [*given, request.word_bonus])).tolist()
    figures = {
        "weight": fitted if request.models > 1 else fitted[0],
        "word_bonus": bonus,
        "wer": errors[lists.best(weights)].sum() / words,
        "wer_before": errors[lists.best(0 * weights)].sum() / words,
        "wer_oracle": errors[lists.highest(-errors)].sum() / words,
        "unit": unit,
        "words": words,
        "utterances": len(numbers),
    }
    return Reranked(layout, encoding, lines, lists, weights, figures)


def _read_list(pipeline: Pipeline, layout: ListFormat) -> tuple[list[Hypothesis], Layout]:
    lines, seen, encoding = [], set[str](), Layout("utf-8")
    for batch, texts, rows in scored_lines(pipeline, layout):
        encoding = batch.layout
        for number, line, text, row in zip(
            batch.numbers, batch.contents(), texts, rows, strict=False
        ):
            key = clean_line(layout.key(line).decode(errors="replace"))
            if not key or text is None:
                lines.append(Hypothesis(line, key, "", [], 0, row))
                continue
            with blaming(batch.source.name, number):
                utterance, own = layout.utterance(key), layout.own_score(line)
                if key in seen and key != utterance:
                    raise ValueError(f"repeats the key {key!r:.60}. Give each hypothesis its own")
            seen.add(key)
            words = text.decode().split()
            lines.append(Hypothesis(line, key, utterance, words, own, row))
    return lines, encoding


def _lines_in(source: Source, pipeline: Pipeline) -> Iterator[tuple[int, str]]:
    """Clean, each with its number."""
    for batch, texts in read_records([source], pipeline.input, extract=bytes):
        for number, text in zip(batch.numbers, texts or (), strict=False):
            yield number, (text or b"").decode().strip()


def _scores_in(source: Source, pipeline: Pipeline) -> dict[str, float]:
    table: dict[str, float] = {}
    for number, line in _lines_in(source, pipeline):
        key, _, value = line.partition(" ")
        with blaming(source.name, number):
            if key in table:
                raise ValueError(f"repeats the key {key!r:.60}. Keep one")
            if key:
                table[key] = number_in(value, "score")
    return table


def _by_utterance(
    lines: list[str], utterances: Collection[str], name: str, layout: ListFormat
) -> dict[str, list[str]]:
    """Moses's references have no keys: line n, from 0, is that of the id n."""
    rows = [line.split() for line in lines]
    firsts = [row[0] for row in rows if row]
    has_keys = len(set(firsts)) == len(firsts) > 1 and all(map(str.isdecimal, firsts))
    if isinstance(layout, Moses) and not (has_keys or set(firsts) >= set(utterances)):
        while len(rows) > len(utterances) and not rows[-1]:
            rows.pop()
        return {str(number): row for number, row in enumerate(rows)}
    table: dict[str, list[str]] = {}
    for number, row in enumerate(rows, 1):
        words = clean_line(" ".join(row[1:])).split()
        if row and table.setdefault(row[0], words) != words:
            raise NceLmError(f"{name}, line {number} repeats the key {row[0]!r:.60}. Keep one.")
    return table


def _match(
    keys: Collection[str],
    name: str,
    table: Collection[str],
    other: str,
    what: str,
    skipped: Collection[str] = (),
) -> None:
    if missing := [key for key in keys if key not in table]:
        has = f"Its first is {next(iter(table))!r:.60}" if table else "It has none"
        raise NceLmError(
            f"{other} lacks {len(missing):,} of the {what}s in {name}, such as {missing[0]!r:.60}. "
            f"{has}. Are the two from the same decoding?"
        )
    if extra := sorted(set(table) - {*keys, *skipped}):
        log.warning(
            f"{name} lacks {len(extra):,} of the {what}s in {other}, such as {extra[0]!r:.60}. "
            "They are left out."
        )


def _errors(
    hypotheses: list[Hypothesis], truths: dict[str, list[str]], unit: str
) -> tuple[Integers, int]:
    """Each one's, and the units in the references. A space is no character."""
    from rapidfuzz.distance.Levenshtein import distance

    sides = [x.words for x in hypotheses], truths.values()
    texts = [" ".join(w for words in side for w in words if w[0] not in "<[") for side in sides]
    cases = {(text.islower(), text.isupper()) for text in texts if text.lower() != text.upper()}
    fold = str.casefold if len(cases) > 1 else str
    if len(cases) > 1:
        log.warning("the list and the references differ in letter case, so errors ignore it.")

    def compared(words: list[str]) -> list[str]:
        words = fold(comparable(" ".join(words))).split()
        return words if unit == "word" else regex.findall(r"<[^<> ]+>|\S", " ".join(words))

    folded = {key: compared(words) for key, words in truths.items()}
    errors = [distance(compared(x.words), folded[x.utterance]) for x in hypotheses]
    return np.array(errors), sum(map(len, folded.values()))


def _warn_of_sign(lists: Lists) -> None:
    """A list starts with the recogniser's best."""
    firsts, own = lists.highest(np.zeros(len(lists.own_scores))), lists.own_scores
    best, worst = own[lists.highest(own)], own[lists.highest(-own)]
    is_worst = (own[firsts] == worst)[best > worst]
    if len(is_worst) >= _FEWEST_LISTS and is_worst.mean() > _MOSTLY:
        log.warning(
            "by the recogniser's figures, nearly every list starts with its worst hypothesis. "
            "Higher is better in --scores, and lower in --costs. Are they swapped?"
        )
