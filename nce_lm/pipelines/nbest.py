"""N-best lists, as Kaldi and Moses write and read them, and the scores of their hypotheses."""

import math
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from nce_lm.base.arrays import Indices
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.io.batches import Batch, Texts
from nce_lm.io.cleaning import clean_line
from nce_lm.io.files import Source, name_of
from nce_lm.io.records import read_records
from nce_lm.lm.scoring.scorer import Engine, Scorer, Scores
from nce_lm.pipelines.pipeline import Pipeline, Write

_SEPARATOR = b"|||"
_NUMBER = re.compile(rb"\s*[-+]?[\d.]+(?:[eE][-+]?\d+)?\s*").fullmatch
_NAMED = re.compile(rb"\s*[A-Za-z]\S*[=:]\s").match
_FEWEST_CAPITALS = 200  # bytes, for a text to be taken as written in capitals throughout


class ListFormat(ABC):
    """Lines are in UTF-8. A ValueError completes "line 7 …"."""

    @abstractmethod
    def words(self, line: bytes) -> bytes: ...

    @abstractmethod
    def key(self, line: bytes) -> bytes:
        """Empty for a blank line."""

    @abstractmethod
    def utterance(self, key: str) -> str: ...

    @abstractmethod
    def own_score(self, line: bytes) -> float:
        """The decoder's, if the list has it."""

    @abstractmethod
    def scored(self, line: bytes, log_probs: Sequence[float], total: float | None = None) -> bytes:
        """The output for a line, given each model's score, and perhaps their weighted total."""


class Kaldi(ListFormat):
    def words(self, line: bytes) -> bytes:
        if line.count(_SEPARATOR) > 1:
            raise ValueError("has ||| between its fields, so it needs --format moses")
        return self._fields(line)[1]

    def key(self, line: bytes) -> bytes:
        return self._fields(line)[0]

    def utterance(self, key: str) -> str:
        if not (match := re.fullmatch(r"(.+)-\d+", key)):
            raise ValueError(
                f"has the key {key!r:.60}. It must be the utterance's name, a hyphen and a number"
            )
        return match[1]

    def own_score(self, line: bytes) -> float:
        return 0.0

    def scored(self, line: bytes, log_probs: Sequence[float], total: float | None = None) -> bytes:
        costs = (b"%.6f" % -x for x in (log_probs if total is None else [total]))
        return b"\t".join([key, *costs]) if (key := self.key(line)) else b""

    def _fields(self, line: bytes) -> list[bytes]:
        text = line.removeprefix(BOM_UTF8).decode(errors="surrogateescape")  # for Unicode's spaces
        return [x.encode(errors="surrogateescape") for x in (*text.split(maxsplit=1), "", "")]


@dataclass(frozen=True)
class Moses(ListFormat):
    features: list[bytes]  # a name and = for each model

    @classmethod
    def with_features(cls, names: Sequence[str] | None, models: int) -> "Moses":
        names = [x.removesuffix("=") for x in names or map("NCELM{}".format, range(models))]
        if not all(re.fullmatch(r"[^\s|=]+", name) and name.isprintable() for name in names):
            raise ConfigError("--name must be one word, with no | or = in it.")
        if not len(set(names)) == len(names) == models:
            raise ConfigError("give --name once for each model, and each another name.")
        return cls([f"{name}=".encode() for name in names])

    def words(self, line: bytes) -> bytes:
        if not line.removeprefix(BOM_UTF8).strip():
            return b""
        if len(fields := self._fields(line)) < 3:
            raise ValueError(
                "is not 'id ||| words ||| features ||| total'. For 'key words', use --format kaldi"
            )
        for feature in set(self.features) & set(fields[_features_at(fields)].split()):
            raise ValueError(f"already has the feature {feature.decode()} (choose another --name)")
        return fields[1]

    def key(self, line: bytes) -> bytes:
        return self._fields(line)[0].strip()

    def utterance(self, key: str) -> str:
        return key

    def own_score(self, line: bytes) -> float:
        total = (fields := self._fields(line))[_features_at(fields) + 1 :][:1]
        return number_in(b"".join(total).decode(errors="replace"), "total")

    def scored(self, line: bytes, log_probs: Sequence[float], total: float | None = None) -> bytes:
        if len(fields := self._fields(line)) > 2:
            end = len(fields[at := _features_at(fields)].rstrip())
            added = b"".join(b" %b %.6f" % x for x in zip(self.features, log_probs, strict=True))
            fields[at] = fields[at][:end] + added + fields[at][end:]
            if total is not None:
                fields[at + 1] = b" %.6f" % total + b" " * (len(fields) > at + 2)
        return _SEPARATOR.join(fields)

    def _fields(self, line: bytes) -> list[bytes]:
        """Bars inside a word are no separator, unless the line has no others."""
        line = line.removeprefix(BOM_UTF8).removesuffix(b"\r")
        fields = re.split(rb"(?<!\S)\|\|\||\|\|\|(?!\S)", line)
        return fields if len(fields) > 2 else line.split(_SEPARATOR)


def _features_at(fields: list[bytes]) -> int:
    """Marian puts alignments and the words' scores before them, and Moses after the total."""
    places = range(2, len(fields))
    before_total = (at - 1 for at in places[1:] if _NUMBER(fields[at]))
    return next(before_total, 0) or max((at for at in places if _NAMED(fields[at])), default=2)


class MatchingCase(Scorer):
    """A recogniser's letter case is a convention, which need not be that of the model's corpus."""

    def __init__(self, engine: Engine, **options: Any) -> None:
        super().__init__(engine, **options)
        self._seen = Counter[str]()  # its copies share this

    def lines(self, text: bytes, last_lines: Indices | slice = slice(None)) -> Scores:
        run, written = self.engine.run, text.decode()
        if run.config.text.lowercase:
            return super().lines(text, last_lines)
        if not (case := run.letter_case):
            self._refuse_capitals(written)
        elif (fold := getattr(str, case))(written) != written:
            text = re.sub(r"\S+", lambda x: self._matched(x[0], fold(x[0])), written).encode()
        return super().lines(text, last_lines)

    def _matched(self, word: str, folded: str) -> str:
        run = self.engine.run
        if word == folded or word in run.vocabulary:
            return word
        if folded.lower() == run.vocabulary.unk.lower():
            return run.vocabulary.unk
        if not self._seen["warnings"] and (
            folded in run.vocabulary or not run.tokenizer.gives_words
        ):
            self._seen["warnings"] += 1
            log.warning(
                f"the list has words in another letter case than {run.path} knows, such as "
                f"{word!r:.60}. They are scored in {run.letter_case} case."
            )
        return folded

    def _refuse_capitals(self, text: str) -> None:
        run = self.engine.run
        text = re.sub(r"<\S+>", "", text)
        capitals = sum(map(str.isupper, text)) if text.isupper() else 0
        self._seen["small"] += text != text.upper()
        self._seen["capitals"] += 0 if self._seen["small"] else capitals  # a stream comes by lines
        if max(capitals, self._seen["capitals"]) >= _FEWEST_CAPITALS:
            raise NceLmError(
                f"the list is in capitals, and {run.path} tells one letter case from the other, so "
                "its scores would be nonsense. Use a model that was trained with --lowercase."
            )


def scored_lines(
    pipeline: Pipeline, layout: ListFormat
) -> Iterator[tuple[Batch, Texts, list[list[float]]]]:
    """With each model's log-probability of each line."""
    if pipeline.scorer.context == "stream":
        yield from _scored_in_turn(pipeline, layout)
        return
    for batch, texts, scores, others in pipeline.scored(layout.words):
        rows: Any = np.array([x.log_probs for x in (scores, *others)]).T.tolist()
        yield batch, texts, rows


def _scored_in_turn(
    pipeline: Pipeline, layout: ListFormat
) -> Iterator[tuple[Batch, Texts, list[list[float]]]]:
    history = None
    records = read_records(pipeline.sources, pipeline.input, layout.words)
    for batch, texts in records:
        if not history or batch.source is not history.source:
            history = _History(batch.source, [pipeline.scorer, *pipeline.others])
        rows, lines = [], zip(batch.numbers, batch.contents(), texts or (), strict=False)
        try:
            for number, line, text in lines:
                key = clean_line(layout.key(line).decode(errors="replace"))
                with blaming(batch.source.name, number):
                    utterance = layout.utterance(key) if key and text is not None else None
                    rows.append(history.log_probs(utterance, text))
        finally:
            yield batch, texts or [], rows
    pipeline.scorer.coverage.warn(name_of(pipeline.sources))


class _History:
    """A hypothesis goes on from the first hypotheses of the utterances before it in its file."""

    def __init__(self, source: Source, scorers: list[Scorer]) -> None:
        self.source, self._current, self._seen = source, "", set[str]()
        self._before = self._after = [scorer.continuing() for scorer in scorers]

    def log_probs(self, utterance: str | None, text: bytes | None) -> list[float]:
        if utterance is None or utterance == self._current:
            scorers = [*map(copy, self._before)]
        elif utterance in self._seen:
            raise ValueError(
                f"goes back to the utterance {utterance!r:.60}. For --context stream, keep each "
                "one's hypotheses together, in the order of speaking"
            )
        else:
            self._seen.add(utterance)
            self._current, self._before = utterance, self._after
            scorers = self._after = [*map(copy, self._before)]
        return [scorer([text]).log_probs.item() for scorer in scorers]


def add_scores(pipeline: Pipeline, layout: ListFormat, write: Write) -> None:
    for batch, _, rows in scored_lines(pipeline, layout):
        lines = (layout.scored(*x) + b"\n" for x in zip(batch.contents(), rows, strict=False))
        write(batch.layout.from_utf8(b"".join(lines)))


@contextmanager
def blaming(name: str, line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise NceLmError(f"{name}, line {line} {error}.") from None


def number_in(text: str, name: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError(f"has {text.strip()!r:.60} as its {name}, which is not a finite number")
