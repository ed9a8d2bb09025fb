"""Reads texts with their labels or scores, from fastText's lines or from records.

In a line, each word that begins with `__label__` is a label, and the rest is the text. A record has
its text in one field, and its labels or its score in another.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.names import option
from nce_lm.classifier.example import Example
from nce_lm.classifier.label_names import parse_labels
from nce_lm.classifier.label_sets import LabelMatcher
from nce_lm.classifier.label_words import LabelWords
from nce_lm.classifier.model import ClassifierModel
from nce_lm.classifier.numbers import ScoreParser, is_number, marks_missing_number
from nce_lm.classifier.packed_examples import ExampleBatch, PackedExamples, distinct_labels
from nce_lm.config.schema import Config
from nce_lm.io.batch_workers import map_batches_in_processes
from nce_lm.io.batches import Batch
from nce_lm.io.fields import find_field_keys, get_field_value, list_field_names, quote_names
from nce_lm.io.files import Source, describe_sources
from nce_lm.io.other_fields import class_names, records_as_mappings
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.io.records import read_batches

_REPLACEMENT_CHARACTER = "\ufffd"  # Decoding puts it in the place of bytes that are not valid.
_UNLABELLED = "-1"  # As the number of a class, in a data set from Hugging Face.

_Batch = TypeVar("_Batch", bound=ExampleBatch)


def read_examples(
    sources: Sequence[Source], config: Config, known_labels: Sequence[str] = ()
) -> Iterator[list[Example]]:
    """Yield examples to train on, a batch at a time. A batch may be empty.

    The labels are named as the files have them. `known_labels` are those of a model that is being
    trained further.
    """
    label_words = _choose_label_words(config, known_labels)
    return _read(sources, _ExampleParser(config, label_words, known_labels, should_clean=True))


def read_packed_examples(
    sources: Sequence[Source], config: Config, known_labels: Sequence[str], workers: int
) -> Iterator[PackedExamples]:
    """Yield the examples that `read_examples` would, packed. So many processes may parse them."""
    label_words = _choose_label_words(config, known_labels)
    parser = _ExampleParser(config, label_words, known_labels, should_clean=True)
    batches = read_batches(sources, config.input, "Reading")
    total = _Notes()
    for examples, notes in map_batches_in_processes(partial(_pack, parser), batches, workers):
        total.add(notes)
        yield examples
    total.report(sources, config)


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
        label_words = LabelWords.as_fasttext(model.label_words)
        parser = _ExampleParser(config, label_words, model.labels, should_clean=False)
        batches = _read(sources, parser)
    matcher = LabelMatcher(model.labels)
    for batch in without_missing_numbers(batches, model.labels):
        yield [Example(example.text, matcher.match(example.labels)) for example in batch]


def without_missing_numbers(
    batches: Iterable[_Batch], known_labels: Sequence[str] = ()
) -> Iterator[_Batch | list[Example]]:
    """Leave out the examples with a label such as `n/a`, if all the other labels are numbers."""
    are_numbers = all(map(is_number, known_labels))  # That is, so far.
    has_number = bool(known_labels)
    doubtful: list[Example] = []
    for batch in batches:
        if are_numbers:
            names = distinct_labels(batch)
            marks = set(filter(marks_missing_number, names))
            are_numbers = all(map(is_number, names - marks))
            has_number |= bool(names - marks)
        if not are_numbers and doubtful:  # They have proved to be ordinary labels.
            yield doubtful
            doubtful = []
        if are_numbers and marks:
            examples = list(batch)
            doubtful += [example for example in examples if marks.intersection(example.labels)]
            yield [example for example in examples if marks.isdisjoint(example.labels)]
        else:
            yield batch
    if not has_number:
        yield doubtful
    elif doubtful:
        warn_of_missing_values(len(doubtful), f"a label such as {doubtful[0].labels[0]!r}")


def warn_of_missing_values(count: int, what_they_have: str) -> None:
    log.warning(f"left out {count:,} of the texts, which have {what_they_have}: a missing value.")


def _choose_label_words(config: Config, known_labels: Sequence[str]) -> LabelWords:
    settings = config.classifier
    if settings.score is None:
        return LabelWords.as_people_write(settings.label_prefix, known_labels)
    return LabelWords.as_scores(settings.label_prefix)


def _read(sources: Sequence[Source], parser: "_ExampleParser") -> Iterator[list[Example]]:
    for batch in read_batches(sources, parser.config.input, "Reading"):
        yield parser.parse(batch)
    parser.take_notes().report(sources, parser.config)


def _pack(parser: "_ExampleParser", batches: list[Batch]) -> tuple[PackedExamples, "_Notes"]:
    """Return the examples in some batches, and the notes on them. Workers run it."""
    examples = []
    for batch in batches:
        examples += parser.parse(batch)
    return PackedExamples.from_examples(examples), parser.take_notes()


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
    answer_field = label_field if score_field is None else score_field
    if text_field is None or answer_field is None:
        raise ConfigError(
            f"records need both {option('--field')}, for the text, and {option('--label')}, for "
            f"its labels, or else {option('--score')}, for a number."
        )
    if text_field == answer_field:
        other = option("--label") if score_field is None else option("--score")
        raise ConfigError(
            f"{option('--field')} and {other} are the same. Name two different fields."
        )
    return answer_field


@dataclass
class _Notes:
    """What has been noticed while parsing, and is reported when all has been read."""

    text_errors: ErrorCounts = field(default_factory=ErrorCounts)
    label_errors: ErrorCounts = field(default_factory=ErrorCounts)
    num_missing: int = 0
    score_parser: ScoreParser = field(default_factory=ScoreParser)

    def add(self, later: "_Notes") -> None:
        """Add the notes on the next part of the input."""
        self.text_errors.add(later.text_errors)
        self.label_errors.add(later.label_errors)
        self.num_missing += later.num_missing
        self.score_parser.add(later.score_parser)

    def report(self, sources: Sequence[Source], config: Config) -> None:
        """Warn of what has been left out, and raise NceLmError if the scores are ambiguous."""
        self.text_errors.warn(sources)
        self.label_errors.warn(sources)
        if self.num_missing:
            what_they_have = "the label -1" if config.classifier.score is None else "no score"
            warn_of_missing_values(self.num_missing, what_they_have)
        self.score_parser.refuse_if_ambiguous(describe_sources(sources))


class _ExampleParser:
    """Makes examples of a batch's texts.

    For a bad example, its methods raise a ValueError that completes the sentence "line 7 …".
    """

    def __init__(
        self,
        config: Config,
        label_words: LabelWords,
        known_labels: Sequence[str],
        should_clean: bool,
    ) -> None:
        self.config = config
        self._field = _answer_field(config)
        self._label_words = label_words
        self._known_labels = set(known_labels)
        self._should_clean = should_clean
        self._has_scores = config.classifier.score is not None
        self._notes = _Notes()

    def parse(self, batch: Batch) -> list[Example]:
        """Return the examples in a batch."""
        texts = batch.clean_texts(self.config.input, self._notes.text_errors, self._should_clean)
        records = records_as_mappings(batch, self._field) if self._field else []
        names_by_number = self._names_by_number(batch)
        examples = []
        for index, text in enumerate(texts):
            if text is None:  # The record could not be read.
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

    def take_notes(self) -> _Notes:
        """Return the notes on what has been parsed since the last call."""
        notes = self._notes
        self._notes = _Notes()
        return notes

    def _skip_or_refuse(self, place: str, error: ValueError) -> None:
        if self.config.input.errors != "skip":
            raise NceLmError(
                f"{place} {error}. {option('--errors', 'skip')} skips such lines."
            ) from None
        self._notes.label_errors.skipped_lines += 1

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
        if labels and self._has_scores:
            return self._with_score(text, labels[0] if len(labels) == 1 else labels)
        if labels:
            return Example(text, labels)
        if not text:
            return None
        other = option("--score") if self._has_scores else option("--label")
        raise ValueError(
            f"has no label. Begin it with {self.config.classifier.label_prefix}"
            f"{'NUMBER' if self._has_scores else 'NAME'}, or read records with "
            f"{option('--field')} and {other}"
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
            self._notes.num_missing += 1
            return None
        if self._has_scores:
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
            noun = "score" if self._has_scores else "label"
            raise ValueError(f"has no {noun}. Give it one in {self._field!r}. {advice}")

    def _with_score(self, text: bytes, value: Any) -> Example | None:
        score = self._notes.score_parser.parse(value)
        if score is None:
            self._notes.num_missing += 1
            return None
        return Example(text, [], score)
