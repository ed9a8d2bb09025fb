"""Texts with their labels, from fastText's lines or from records."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.classifier.model import PREFIX
from nce_lm.config.schema import Config
from nce_lm.io.batches import Batch, Columns, Rows
from nce_lm.io.cleaning import clean_line
from nce_lm.io.delimited import column_of
from nce_lm.io.fields import listed, names_in, path_to, value_in
from nce_lm.io.files import Source
from nce_lm.io.raw_chunks import Damage
from nce_lm.io.records import read_records
from nce_lm.storage.layout import EXAMPLES
from nce_lm.storage.stored_model import StoredModel

_LABEL = re.compile(rb"__label__(?<!\S__label__)(\S+)")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")  # numpy's have no commas


class Example(NamedTuple):
    text: bytes
    labels: list[str]  # at least one, and none twice


def read_examples(
    sources: Sequence[Source], config: Config, tidies: bool = True
) -> Iterator[list[Example]]:
    """A batch at a time. Blank lines are passed over."""
    field, damage = config.classifier.label, Damage()
    if (field is None) != (config.input.field is None):
        raise ConfigError("records need both --field, for the text, and --label, for its labels.")
    if field is not None and field == config.input.field:
        raise ConfigError(
            "--field and --label are the same. Name the text's field, and the labels'."
        )
    for batch, texts in read_records(sources, config.input, None, True, tidies, "Reading"):
        examples, values = [], _values_of(batch, field) if field else None
        for at, text in enumerate(batch.contents() if texts is None else texts):
            if text is None:
                continue
            if values is None:
                parts = _LABEL.split(text)
                text, labels = (
                    b"".join(parts[::2]),
                    [*dict.fromkeys(map(bytes.decode, parts[1::2]))],
                )
            else:
                labels = names_of(value_in(values[at], field or ""))
            if values and "\ufffd" in "".join(labels) and config.input.errors == "strict":
                raise NceLmError(
                    f"{batch.source.name}, line {batch.numbers[at]} has a label that is not UTF-8. "
                    "Name the file's encoding with --encoding, such as cp1252."
                )
            if labels:
                examples.append(Example(text.strip(), labels))
            elif text.strip() and config.input.errors == "skip":
                damage.skipped_lines += 1
            elif text.strip():
                cure = f"Begin it with {PREFIX}NAME, or read records with --field and --label"
                if values:
                    cure = f"Give it one in {field!r}"
                if values and not path_to(values[at], field or ""):
                    cure += f". Its fields are: {listed(names_in(values[at]))}"
                raise NceLmError(
                    f"{batch.source.name}, line {batch.numbers[at]} has no label. {cure}. "
                    "--errors skip skips such lines."
                )
        yield examples
    damage.warn(sources)


def kept_examples(run: StoredModel) -> list[Example]:
    """A few of each label, without which further training would forget it. An export has none."""
    with run.reading(EXAMPLES):
        lines = run.read_text(EXAMPLES).split("\n")[:-1] if run.has(EXAMPLES) else []
        return [Example(text.encode(), labels) for text, labels in map(json.loads, lines)]


def names_of(value: Any) -> list[str]:
    """Of a label, a number, or a list of those, even as a table's cell spells it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if isinstance(value, str):
        value = clean_line(value).encode(errors="replace").decode()
        if value.startswith(PREFIX):
            return names_of(value.split(PREFIX))
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if value[:1] + value[-1:] == "[]":
                return names_of([*map(ast.literal_eval, _ITEM.findall(value[1:-1]))])
        return [re.sub(r"^(-?\d+)\.0$", r"\1", value)] if value else []
    if isinstance(value, list | tuple | set | frozenset):
        ordered = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [*dict.fromkeys(name for each in ordered for name in names_of(each))]
    if isinstance(value, float) and value % 1 > 0 and float(np.float32(value)) == value:
        return [str(float(str(np.float32(value))))]  # without the figures that widening added
    return names_of(str(value)) if isinstance(value, Number | date) and value == value else []


def _values_of(batch: Batch, field: str) -> list[Any]:
    """Each record as a mapping. In a table that has the field, it is the only key."""
    if isinstance(batch, Columns):
        rows, names = batch.table.rows, batch.table.schema.names
        wanted = [x for x in names if f"{field}.".startswith(f"{x}.")]
        if not wanted:
            return [dict.fromkeys(names)] * len(rows)
        decoded = batch.table.layout.to_utf8
        return [
            {key: decoded(x) if isinstance(x, bytes) else x for key, x in row.items()}
            for row in rows.select(wanted).to_pylist()
        ]
    if isinstance(batch, Rows):
        if (column := column_of(field, batch.header.names, batch.source.name)) is None:
            return [dict.fromkeys(batch.header.names)] * len(batch.cells)
        return [{field: b"".join(row[column:][:1])} for row in batch.cells]
    return [*map(_parsed, batch.contents())]


def _parsed(record: bytes) -> Any:
    """Reading its text has dealt with any damage."""
    with suppress(ValueError, RecursionError):
        return json.loads(record.decode("utf-8-sig", "replace"), strict=False)
    return {}
