"""Reads and writes Parquet through pyarrow, a batch of rows at a time.

pyarrow is an optional extra, so this module is imported only once a Parquet file is met.
"""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from nce_lm.base.arrays import Array, Booleans
from nce_lm.base.errors import NceLmError, requiring_extra
from nce_lm.base.names import option
from nce_lm.config.schema import InputConfig
from nce_lm.io.encodings import TextFormat
from nce_lm.io.fields import (
    describe_missing_text,
    find_field_keys,
    get_field_value,
    join_texts,
    list_field_names,
    quote_names,
)
from nce_lm.io.packed import PackedTexts

with requiring_extra("parquet", "pyarrow", "reading Parquet"):
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

_BUFFER_BYTES = 1 << 20
_ROW_GROUP_BYTES = 16 << 20  # Output waits in memory until it makes a row group of this size.
# A dictionary column stores repeated text once, so rows can be far larger than the file's metadata
# says. This limit bounds a batch even then.
_MAX_BATCH_ROWS = 8192
# pyarrow reports these codecs by other names than it takes for writing. Hadoop's LZ4 is "UNKNOWN".
_WRITER_CODECS = {"UNCOMPRESSED": "none", "LZ4_RAW": "lz4", "UNKNOWN": "lz4"}
_TEXT_TYPES = ("string", "binary", "null")  # Their large_ and _view variants count too.


@dataclass(frozen=True)
class Table:
    """Some consecutive rows of a Parquet file, and what is needed to write them again."""

    rows: pa.RecordBatch
    text_keys: list[str]  # The name of the text's column, and then of any fields inside it.
    writer_options: dict[str, Any]  # With these, pq.ParquetWriter stores rows as the file did.
    fraction_read: float  # How much of the file has been read, up to the end of these rows.
    text_format: TextFormat  # The encoding is UTF-8, unless the column holds bytes.

    @property
    def schema(self) -> pa.Schema:
        return self.rows.schema

    @property
    def has_text_in_lists(self) -> bool:
        """Whether a row's text is made of several, as that of a chat is made of its messages."""
        types: Any = _nested_types(self.schema)
        for key in self.text_keys:
            if isinstance(types, list):
                return True
            types = types[key]
        return False

    def class_names(self, column: str) -> list[str] | None:
        """Return the names that a column's numbers stand for, if Hugging Face has stored any."""
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            feature = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"][column]
            if isinstance(feature, list):  # Each row has a list of classes, in one of two forms.
                feature = feature[0]
            return [str(name) for name in feature.get("feature", feature)["names"]]
        return None

    def text_cells(self) -> list[bytes]:
        """Return each row's text in UTF-8. A null is blank, as an empty cell is."""
        cells: list[bytes] = self._text_column().to_pylist()
        if self.text_format.encoding == "utf-8":
            return cells
        return list(map(self.text_format.to_utf8, cells))

    def pack_text_cells(self) -> PackedTexts:
        """Return each row's text as it is stored, followed by an LF."""
        empty, line_end = pa.array([b"", b"\n"], pa.large_binary())
        lines = pc.binary_join_element_wise(self._text_column(), empty, line_end)
        _, offsets, data = lines.buffers()
        ends = np.frombuffer(offsets, np.int64)[1 : len(lines) + 1]
        return PackedTexts(data[: ends[-1]].to_pybytes() if len(lines) else b"", ends)

    def select_rows(self, wanted: Booleans) -> pa.RecordBatch:
        """Return the rows for which `wanted` is true. It may cover only the first rows."""
        try:
            return self.rows.slice(0, len(wanted)).filter(pa.array(wanted, pa.bool_()))
        except pa.ArrowNotImplementedError:  # pyarrow cannot filter every type that it can store.
            # `wanted` changes at the start and at the end of each run of wanted rows.
            changes = np.flatnonzero(np.diff(wanted, prepend=False, append=False))
            runs = [self.rows[start:end] for start, end in changes.reshape(-1, 2).tolist()]
            no_rows = self.rows[:0]  # This gives the schema even if there are no runs.
            return pa.concat_batches([no_rows, *runs])

    def with_text_cells(self, cells: Mapping[int, bytes]) -> "Table":
        """Return a copy in which some rows have new text, given in UTF-8 by the row's index."""
        encoding = self.text_format.encoding
        encoded = {row: text.decode().encode(encoding, "replace") for row, text in cells.items()}
        index = self.schema.get_field_index(self.text_keys[0])
        column = _replace_cells(self.rows.column(index), self.text_keys[1:], encoded)
        return replace(self, rows=self.rows.set_column(index, self.schema.field(index), column))

    def with_edited_lists(self, edit: Callable[[int, Any, list[str]], Any]) -> "Table":
        """Return a copy in which the text's column has `edit(row, value, keys to its texts)`."""
        index = self.schema.get_field_index(self.text_keys[0])
        field = self.schema.field(index)
        old_values = self.rows.column(index).to_pylist()
        values = [edit(row, value, self.text_keys[1:]) for row, value in enumerate(old_values)]
        return replace(self, rows=self.rows.set_column(index, field, pa.array(values, field.type)))

    def with_columns(self, columns: Mapping[str, Array], empty: Booleans) -> "Table":
        """Return the first `len(empty)` rows with new columns, which are null where `empty` is."""
        rows = self.rows.slice(0, len(empty))
        for name, values in columns.items():
            rows = rows.append_column(name, pa.array(values, mask=empty))
        return replace(self, rows=rows)

    def _text_column(self) -> pa.Array:
        """Return the text's column as bytes, with no nulls."""
        column = self.rows.column(self.text_keys[0])
        if self.has_text_in_lists:
            texts = [join_texts(value, self.text_keys[1:]) or "" for value in column.to_pylist()]
            return pa.array(texts, pa.large_binary())
        for key in self.text_keys[1:]:
            # Unlike `field`, `flatten` makes a value null wherever its struct is null.
            column = column.flatten()[column.type.get_field_index(key)]
        return column.cast(pa.large_binary()).fill_null(b"")


def read_tables(
    file: Path | IO[bytes],
    source_name: str,
    config: InputConfig,
    all_columns: bool,
    batch_bytes: int,
) -> Iterator[Table]:
    """Yield a file's rows in tables of about `batch_bytes`. An empty file gives one empty table.

    Only the text's column is read, unless `all_columns` is set.
    """
    with (
        _explain_damage(source_name),
        # Spark's INT96 timestamps can have years that would overflow as nanoseconds.
        pq.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as reader,
    ):
        schema = reader.schema_arrow
        text_keys, holds_bytes = _find_text_column(schema, config.field, source_name)
        text_format = TextFormat(config.encoding.removesuffix("-sig") if holds_bytes else "utf-8")
        writer_options = _matching_writer_options(reader)
        batches = reader.iter_batches(
            _rows_per_batch(reader.metadata, batch_bytes),
            columns=None if all_columns else text_keys[:1],
            use_threads=False,
        )
        rows_read = 0
        for rows in batches:
            rows_read += len(rows)
            fraction_read = rows_read / reader.metadata.num_rows
            rows = rows.replace_schema_metadata(schema.metadata)
            yield Table(rows, text_keys, writer_options, fraction_read, text_format)
        if rows_read == 0:
            no_rows = pa.RecordBatch.from_pylist([], schema)
            yield Table(no_rows, text_keys, writer_options, 1.0, text_format)


class ParquetWriter:
    """Writes Parquet to a function that takes bytes, gathering rows into groups of a useful size.

    The output has the schema and the compression of the table that it is `like`.
    """

    def __init__(self, write: Callable[[bytes], object], like: Table) -> None:
        self._writer = pq.ParquetWriter(_FunctionAsFile(write), like.schema, **like.writer_options)
        self._pending_batches: list[pa.RecordBatch] = []
        self._pending_bytes = 0

    def add(self, rows: pa.RecordBatch) -> None:
        self._pending_batches.append(rows)
        self._pending_bytes += rows.nbytes
        if self._pending_bytes > _ROW_GROUP_BYTES:
            self._write_row_group()

    def close(self) -> None:
        """Write the remaining rows and the file's footer."""
        with self._writer:
            self._write_row_group()

    def _write_row_group(self) -> None:
        batches = self._pending_batches
        self._pending_batches = []
        self._pending_bytes = 0
        if any(len(batch) > 0 for batch in batches):
            self._writer.write_table(pa.Table.from_batches(batches).combine_chunks())


class _FunctionAsFile(io.RawIOBase):
    """A file that passes whatever is written to it to a function."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(bytes(data))
        return len(data)


def _replace_cells(column: pa.Array, keys: list[str], new_cells: Mapping[int, bytes]) -> pa.Array:
    """Return a column with new text in some rows. `keys` lead through its structs to the text."""
    if not keys:
        old_cells = column.cast(pa.large_binary()).to_pylist()
        cells = [new_cells.get(row, old_cell) for row, old_cell in enumerate(old_cells)]
        return pa.array(cells, _value_type(column.type)).cast(column.type)
    children = [column.field(index) for index in range(column.type.num_fields)]
    index = column.type.get_field_index(keys[0])
    children[index] = _replace_cells(children[index], keys[1:], new_cells)
    return pa.StructArray.from_arrays(children, fields=list(column.type), mask=column.is_null())


def _find_text_column(
    schema: pa.Schema, field: str | None, source_name: str
) -> tuple[list[str], bool]:
    """Return the keys that lead to the text, and whether it is stored as bytes and not strings."""
    types = _nested_types(schema)
    if field is None:
        raise NceLmError(
            f"{source_name} is a Parquet file. Name the text's column with {option('--field')}. "
            f"Its fields are: {quote_names(list_field_names(types))}."
        )
    keys = find_field_keys(types, field)
    text_type = get_field_value(types, field)
    is_in_list = isinstance(text_type, list) and len(keys or ()) > 1
    while is_in_list and isinstance(text_type, list | dict):
        text_type = text_type[0] if isinstance(text_type, list) else text_type.get("text")
    type_name = str(_value_type(text_type))
    if is_in_list and "binary" in type_name:  # Only strings are joined.
        keys = None
    if not keys or type_name.removeprefix("large_").removesuffix("_view") not in _TEXT_TYPES:
        raise NceLmError(
            f"{source_name} {describe_missing_text(types, field)}. "
            f"{option('--field')} applies to every file given."
        )
    if len(schema.get_all_field_indices(keys[0])) > 1:
        raise NceLmError(f"{source_name} has several columns named {keys[0]!r}. Rename one.")
    return keys, "binary" in type_name


def _nested_types(fields: pa.Schema | pa.StructType) -> dict[str, Any]:
    """Return each field's type by its name, with a struct as a nested dict, like a JSON record."""
    return {field.name: _nested_type(field.type) for field in fields}


def _nested_type(column_type: Any) -> Any:
    """Return a struct's type as a dict, and that of a list of structs as a list with one dict."""
    if pa.types.is_struct(column_type):
        return _nested_types(column_type)
    is_list = pa.types.is_list(column_type) or pa.types.is_large_list(column_type)
    if is_list and pa.types.is_struct(column_type.value_type):
        return [_nested_types(column_type.value_type)]
    return column_type


def _value_type(column_type: Any) -> Any:
    """Return the type of a column's values, whether or not they are stored in a dictionary."""
    return column_type.value_type if isinstance(column_type, pa.DictionaryType) else column_type


def _matching_writer_options(reader: pq.ParquetFile) -> dict[str, Any]:
    """Return the options with which a writer keeps a file's compression and kind of timestamps."""
    codec = "snappy"
    if reader.metadata.num_row_groups:
        codec = reader.metadata.row_group(0).column(0).compression
    has_int96 = any(column.physical_type == "INT96" for column in reader.schema)
    return {
        "compression": _WRITER_CODECS.get(codec, codec),
        "use_deprecated_int96_timestamps": has_int96,
    }


def _rows_per_batch(metadata: pq.FileMetaData, batch_bytes: int) -> int:
    """Return how many rows of average size make about `batch_bytes`, which is at least one."""
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    total_bytes = sum(row_group.total_byte_size for row_group in row_groups)
    bytes_per_row = total_bytes / max(metadata.num_rows, 1)
    return int(min(batch_bytes / (bytes_per_row + 1) + 1, _MAX_BATCH_ROWS))


@contextmanager
def _explain_damage(source_name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise NceLmError(
            f"{source_name} is incomplete or damaged Parquet ({cause:.200}). "
            "Download or write it again."
        ) from None
