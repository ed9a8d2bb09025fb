"""Reads texts with their labels, from fastText's lines or from records.

In a line, each word that begins with `__label__` is a label, and the rest is the text. A record has
its text in one field and its labels in another.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import option
from nce_lm.classifier.label_names import parse_labels
from nce_lm.classifier.model import LABEL_PREFIX
from nce_lm.config.schema import Config
from nce_lm.io.batches import Batch
from nce_lm.io.fields import find_field_keys, get_field_value, list_field_names, quote_names
from nce_lm.io.files import Source
from nce_lm.io.other_fields import records_as_mappings
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.io.records import read_records

# A word that begins with the prefix. The look-behind checks that it is the start of a word. It
# comes second, so that the pattern starts with a literal, which is quick to search for.
_LABEL_WORD = re.compile(rb"__label__(?<!\S__label__)(\S+)")
_REPLACEMENT_CHARACTER = "\ufffd"  # Decoding puts it in the place of bytes that are not valid.


class Example(NamedTuple):
    """A text and its true labels."""

    text: bytes  # UTF-8
    labels: list[str]  # At least one, and none twice.


def read_examples(
    sources: Sequence[Source], config: Config, should_clean: bool = True
) -> Iterator[list[Example]]:
    """Yield the examples a batch at a time. Blank lines are skipped, so a batch may be empty.

    Unless `should_clean`, the texts are left as they are written, and are not normalised.
    """
    _check_field_settings(config)
    parser = _ExampleParser(config.input.errors)
    label_field = config.classifier.label
    batches = read_records(
        sources, config.input, all_columns=True, should_clean=should_clean, label="Reading"
    )
    for batch, clean_texts in batches:
        texts = batch.contents() if clean_texts is None else clean_texts
        if label_field:
            yield parser.parse_records(batch, texts, label_field)
        else:
            yield parser.parse_lines(batch, texts)
    parser.error_counts.warn(sources)


def _check_field_settings(config: Config) -> None:
    text_field = config.input.field
    label_field = config.classifier.label
    if text_field is None and label_field is None:
        return
    if text_field is None or label_field is None:
        raise ConfigError(
            f"records need both {option('--field')}, for the text, and {option('--label')}, for "
            "its labels."
        )
    if text_field == label_field:
        raise ConfigError(
            f"{option('--field')} and {option('--label')} are the same. Name the text's field, and "
            "the labels'."
        )


class _ExampleParser:
    """Makes examples of a batch's texts. A text is None if its record could not be read."""

    def __init__(self, on_errors: str) -> None:
        """`on_errors` is the setting input.errors."""
        self._on_errors = on_errors
        self.error_counts = ErrorCounts()

    def parse_lines(self, batch: Batch, lines: Sequence[bytes | None]) -> list[Example]:
        """Return the examples in lines that have their labels among their words."""
        examples = []
        for index, line in enumerate(lines):
            if line is None:
                continue
            pieces = _LABEL_WORD.split(line)  # Stretches of text alternate with the labels' names.
            text = b"".join(pieces[::2]).strip()
            labels = list(dict.fromkeys(map(bytes.decode, pieces[1::2])))
            if labels:
                examples.append(Example(text, labels))
            elif text and self._on_errors == "skip":
                self.error_counts.skipped_lines += 1
            elif text:
                advice = (
                    f"Begin it with {LABEL_PREFIX}NAME, or read records with {option('--field')} "
                    f"and {option('--label')}"
                )
                raise _no_label_error(batch, index, advice)
        return examples

    def parse_records(
        self, batch: Batch, texts: Sequence[bytes | None], label_field: str
    ) -> list[Example]:
        """Return the examples in records, whose texts have been extracted already."""
        records = records_as_mappings(batch, label_field)
        examples = []
        for index, text in enumerate(texts):
            if text is None:
                continue
            text = text.strip()
            labels = parse_labels(get_field_value(records[index], label_field))
            if self._on_errors == "strict" and _REPLACEMENT_CHARACTER in "".join(labels):
                raise NceLmError(
                    f"{_place(batch, index)} has a label that is not UTF-8. Name the file's "
                    f"encoding with {option('--encoding')}, such as cp1252."
                )
            if labels:
                examples.append(Example(text, labels))
            elif text and self._on_errors == "skip":
                self.error_counts.skipped_lines += 1
            elif text:
                advice = f"Give it one in {label_field!r}"
                if not find_field_keys(records[index], label_field):
                    advice += f". Its fields are: {quote_names(list_field_names(records[index]))}"
                raise _no_label_error(batch, index, advice)
        return examples


def _no_label_error(batch: Batch, index: int, advice: str) -> NceLmError:
    return NceLmError(
        f"{_place(batch, index)} has no label. {advice}. {option('--errors', 'skip')} skips such "
        "lines."
    )


def _place(batch: Batch, index: int) -> str:
    return f"{batch.source.name}, line {batch.line_numbers[index]}"
