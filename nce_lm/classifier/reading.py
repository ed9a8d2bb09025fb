"""Reads texts with their labels or scores, from fastText's lines or from records.

In a line, each word that begins with `__label__` is a label, and the rest is the text. A record has
its text in one field, and its labels or its score in another.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.names import option
from nce_lm.classifier.label_names import parse_labels
from nce_lm.classifier.label_sets import LabelMatcher
from nce_lm.classifier.label_words import LabelWords
from nce_lm.classifier.model import ClassifierModel
from nce_lm.classifier.numbers import ScoreParser, is_number, marks_missing_number
from nce_lm.config.schema import Config
from nce_lm.io.batches import Batch
from nce_lm.io.fields import find_field_keys, get_field_value, list_field_names, quote_names
from nce_lm.io.files import Source, describe_sources
from nce_lm.io.other_fields import class_names, records_as_mappings
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.io.records import read_records

_REPLACEMENT_CHARACTER = "\ufffd"  # Decoding puts it in the place of bytes that are not valid.
_UNLABELLED = "-1"  # As the number of a class, in a data set from Hugging Face.


class Example(NamedTuple):
    """A text, with its true labels or its true score."""

    text: bytes  # UTF-8
    labels: list[str]  # None comes twice. If there are none, the text is "none of these".
    score: float | None = None


def read_examples(
    sources: Sequence[Source], config: Config, known_labels: Sequence[str] = ()
) -> Iterator[list[Example]]:
    """Yield examples to train on, a batch at a time. A batch may be empty.

    The labels are named as the files have them. `known_labels` are those of a model that is being
    trained further.
    """
    settings = config.classifier
    if settings.score is None:
        label_words = LabelWords.as_people_write(settings.label_prefix, known_labels)
    else:
        label_words = LabelWords.as_scores(settings.label_prefix)
    return _read(sources, _ExampleParser(config, label_words, known_labels), should_clean=True)


def read_examples_for(
    model: ClassifierModel, sources: Sequence[Source], config: Config
) -> Iterator[list[Example]]:
    """Yield examples to measure a model on. The labels that it has are named as it names them."""
    config = model.reading_config(config)
    if model.is_scorer:
        yield from read_examples(sources, config)
        return
    if model.stored:
        batches = read_examples(sources, config, model.labels)
    else:
        parser = _ExampleParser(config, LabelWords.as_fasttext(model.label_words), model.labels)
        batches = _read(sources, parser, should_clean=False)
    matcher = LabelMatcher(model.labels)
    for batch in without_missing_numbers(batches, model.labels):
        yield [Example(example.text, matcher.match(example.labels)) for example in batch]


def without_missing_numbers(
    batches: Iterable[list[Example]], known_labels: Sequence[str] = ()
) -> Iterator[list[Example]]:
    """Leave out the examples with a label such as `n/a`, if all the other labels are numbers."""
    are_numbers = all(map(is_number, known_labels))  # That is, so far.
    has_number = bool(known_labels)
    doubtful: list[Example] = []
    for batch in batches:
        if are_numbers:
            names = {name for example in batch for name in example.labels}
            marks = set(filter(marks_missing_number, names))
            are_numbers = all(map(is_number, names - marks))
            has_number |= bool(names - marks)
        if not are_numbers:
            yield doubtful + batch
            doubtful = []
            continue
        doubtful += [example for example in batch if marks.intersection(example.labels)]
        yield [example for example in batch if marks.isdisjoint(example.labels)]
    if not has_number:
        yield doubtful
    elif doubtful:
        warn_of_missing_values(len(doubtful), f"a label such as {doubtful[0].labels[0]!r}")


def warn_of_missing_values(count: int, what_they_have: str) -> None:
    log.warning(f"left out {count:,} of the texts, which have {what_they_have}: a missing value.")


def _read(
    sources: Sequence[Source], parser: "_ExampleParser", should_clean: bool
) -> Iterator[list[Example]]:
    batches = read_records(
        sources, parser.config.input, all_columns=True, should_clean=should_clean, label="Reading"
    )
    for batch, clean_texts in batches:
        yield parser.parse(batch, batch.contents() if clean_texts is None else clean_texts)
    parser.finish(sources)


def _answer_field(config: Config) -> str | None:
    """Return the field of a record's labels or its score, or None if the examples are lines."""
    text_field = config.input.field
    label_field, score_field = config.classifier.label, config.classifier.score
    if label_field is not None and score_field is not None:
        raise ConfigError(
            f"{option('--label')} learns classes, and {option('--score')} a number. Give only one."
        )
    if text_field is None and label_field is None:
        return None
    field = label_field if score_field is None else score_field
    if text_field is None or field is None:
        raise ConfigError(
            f"records need both {option('--field')}, for the text, and {option('--label')}, for "
            f"its labels, or else {option('--score')}, for a number."
        )
    if text_field == field:
        other = option("--label") if score_field is None else option("--score")
        raise ConfigError(
            f"{option('--field')} and {other} are the same. Name two different fields."
        )
    return field


class _ExampleParser:
    """Makes examples of a batch's texts.

    For a bad example, its methods raise a ValueError that completes the sentence "line 7 …".
    """

    def __init__(
        self, config: Config, label_words: LabelWords, known_labels: Sequence[str]
    ) -> None:
        self.config = config
        self._field = _answer_field(config)
        self._label_words = label_words
        self._known_labels = set(known_labels)
        self._scores = None if config.classifier.score is None else ScoreParser()
        self._error_counts = ErrorCounts()
        self._num_missing = 0

    def parse(self, batch: Batch, texts: Sequence[bytes | None]) -> list[Example]:
        """Return the examples in a batch. A text is None if its record could not be read."""
        records = records_as_mappings(batch, self._field) if self._field else []
        names_by_number = self._names_by_number(batch)
        examples = []
        for index, text in enumerate(texts):
            if text is None:
                continue
            try:
                if self._field:
                    example = self._parse_record(text.strip(), records[index], names_by_number)
                else:
                    example = self._parse_line(text)
            except ValueError as error:
                self._skip_or_refuse(
                    f"{batch.source.name}, line {batch.line_numbers[index]}", error
                )
                continue
            if example:
                examples.append(example)
        return examples

    def finish(self, sources: Sequence[Source]) -> None:
        """Warn of what has been left out, and raise NceLmError if the scores are ambiguous."""
        self._error_counts.warn(sources)
        if self._num_missing:
            warn_of_missing_values(
                self._num_missing, "no score" if self._scores else "the label -1"
            )
        if self._scores:
            self._scores.refuse_if_ambiguous(describe_sources(sources))

    def _skip_or_refuse(self, place: str, error: ValueError) -> None:
        if self.config.input.errors != "skip":
            raise NceLmError(
                f"{place} {error}. {option('--errors', 'skip')} skips such lines."
            ) from None
        self._error_counts.skipped_lines += 1

    def _names_by_number(self, batch: Batch) -> dict[str, str] | None:
        """Return the names of the classes, if the file has numbers in their place."""
        names = class_names(batch, self._field) if self._field else None
        if names is None:
            return None
        numbers = list(map(str, range(len(names))))
        known = self._known_labels
        model_has_numbers = known.isdisjoint(names) and not known.isdisjoint(numbers)
        return dict(zip(numbers, numbers if model_has_numbers else names, strict=True))

    def _parse_line(self, line: bytes) -> Example | None:
        text, labels = self._label_words.split(line)
        if labels and self._scores:
            return self._with_score(text, labels[0] if len(labels) == 1 else labels)
        if labels:
            return Example(text, labels)
        if not text:
            return None
        other = option("--score") if self._scores else option("--label")
        raise ValueError(
            f"has no label. Begin it with {self.config.classifier.label_prefix}"
            f"{'NUMBER' if self._scores else 'NAME'}, or read records with {option('--field')} and "
            f"{other}"
        )

    def _parse_record(
        self, text: bytes, record: Any, names_by_number: dict[str, str] | None
    ) -> Example | None:
        assert self._field
        value = get_field_value(record, self._field)
        if value is None and not find_field_keys(record, self._field):
            fields = quote_names(list_field_names(record))
            self._refuse_unless_blank(text, f"Its fields are: {fields}")
            return None
        if names_by_number and str(value) == _UNLABELLED:
            self._num_missing += 1
            return None
        if self._scores:
            return self._with_score(text, value)

        labels = parse_labels(value)
        if labels is None:
            self._refuse_unless_blank(text, "For a text with none of the labels, write []")
            return None
        if self.config.input.errors == "strict" and _REPLACEMENT_CHARACTER in "".join(labels):
            raise ValueError(
                f"has a label that is not UTF-8. Name the file's encoding with "
                f"{option('--encoding')}, such as cp1252"
            )
        if names_by_number:
            labels = [names_by_number.get(name, name) for name in labels if name != _UNLABELLED]
        return Example(text, labels)

    def _refuse_unless_blank(self, text: bytes, advice: str) -> None:
        if text:
            noun = "score" if self._scores else "label"
            raise ValueError(f"has no {noun}. Give it one in {self._field!r}. {advice}")

    def _with_score(self, text: bytes, value: Any) -> Example | None:
        assert self._scores
        score = self._scores.parse(value)
        if score is None:
            self._num_missing += 1
            return None
        return Example(text, [], score)
