"""Parquet, through pyarrow: a batch of rows at a time, in and out."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from nce_lm.base.arrays import Array, Booleans
from nce_lm.base.errors import NceLmError, needing_extra
from nce_lm.config.schema import InputConfig
from nce_lm.io.fields import lacking, listed, names_in, path_to
from nce_lm.io.files import Layout

with needing_extra("parquet", "pyarrow", "reading Parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_BUFFER_BYTES = 1 << 20
_ROW_GROUP_BYTES = 16 << 20
_MOST_ROWS = 8192  # in a batch
# pyarrow reads these by other names than it writes. Hadoop's LZ4 is "unknown" to it.
_CODECS = {"UNCOMPRESSED": "none", "LZ4_RAW": "lz4", "UNKNOWN": "lz4"}


@dataclass(frozen=True)
class Table:
    """Some rows of a file."""

    rows: Any
    path: list[str]  # to the text
    options: dict[str, Any]  # to write them as they were
    share: float  # of the file, up to their end
    layout: Layout  # of the text. Only a column of bytes can be in another encoding than UTF-8

    @property
    def schema(self) -> Any:
        return self.rows.schema

    def cells(self) -> list[bytes]:
        """A null is blank, as an empty cell is."""
        column = self.rows.column(self.path[0])
        for key in self.path[1:]:
            column = column.flatten()[column.type.get_field_index(key)]
        cells = [cell or b"" for cell in column.cast(pa.large_binary()).to_pylist()]
        return cells if self.layout.encoding == "utf-8" else [*map(self.layout.to_utf8, cells)]

    def chosen(self, wanted: Booleans) -> Any:
        try:
            return self.rows.slice(0, len(wanted)).filter(pa.array(wanted, pa.bool_()))
        except pa.ArrowNotImplementedError:  # it cannot filter every type that it can store
            edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
            runs = (self.rows[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
            return pa.concat_batches([self.rows[:0], *runs])

    def with_cells(self, cells: Mapping[int, bytes]) -> "Table":
        """In place of those rows' text."""
        cells = {at: x.decode().encode(self.layout.encoding, "replace") for at, x in cells.items()}

        def changed(column: Any, path: list[str]) -> Any:
            if not path:
                old = enumerate(column.cast(pa.large_binary()).to_pylist())
                plain = (
                    column.type.value_type if pa.types.is_dictionary(column.type) else column.type
                )
                return pa.array([cells.get(*x) for x in old], plain).cast(column.type)
            fields, parts = [*column.type], [*map(column.field, range(column.type.num_fields))]
            at = column.type.get_field_index(path[0])
            parts[at] = changed(parts[at], path[1:])
            return pa.StructArray.from_arrays(parts, fields=fields, mask=column.is_null())

        at = self.schema.get_field_index(self.path[0])
        column = changed(self.rows.column(at), self.path[1:])
        return replace(self, rows=self.rows.set_column(at, self.schema.field(at), column))

    def with_columns(self, columns: Mapping[str, Array], empty: Booleans) -> "Table":
        rows = self.rows.slice(0, len(empty))
        for name, values in columns.items():
            rows = rows.append_column(name, pa.array(values, mask=empty))
        return replace(self, rows=rows)


def read_tables(
    file: Path | IO[bytes], name: str, config: InputConfig, is_whole: bool, batch_bytes: int
) -> Iterator[Table]:
    """At least one. Unless it `is_whole`, only the text's column is read."""
    with (
        _reading(name),
        pq.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as opened,
    ):
        schema, facts = opened.schema_arrow, opened.metadata
        path, is_bytes = _path_in(schema, config.field, name)
        layout = Layout(config.encoding.removesuffix("-sig") if is_bytes else "utf-8")
        groups = [facts.row_group(index) for index in range(facts.num_row_groups)]
        codec = groups[0].column(0).compression if groups else "snappy"
        # A dictionary stores repeated text once, so the rows may be larger than this says.
        each = sum(group.total_byte_size for group in groups) / max(facts.num_rows, 1)
        size, done = int(min(batch_bytes / (each + 1) + 1, _MOST_ROWS)), 0
        # Spark's timestamps, whose years would overflow as nanoseconds.
        has_int96 = any(column.physical_type == "INT96" for column in opened.schema)
        options = {"compression": _CODECS.get(codec, codec)}
        options["use_deprecated_int96_timestamps"] = has_int96
        columns = None if is_whole else path[:1]
        for rows in opened.iter_batches(size, columns=columns, use_threads=False):
            done += len(rows)
            yield Table(
                rows.replace_schema_metadata(schema.metadata),
                path,
                options,
                done / facts.num_rows,
                layout,
            )
        if not done:
            yield Table(pa.RecordBatch.from_pylist([], schema), path, options, 1, layout)


class Writer:
    """Gathers rows into groups of a useful size."""

    def __init__(self, write: Callable[[bytes], object], like: Table) -> None:
        self._writer = pq.ParquetWriter(_Sink(write), like.schema, **like.options)
        self._waiting: list[Any] = []
        self._size = 0

    def add(self, rows: Any) -> None:
        self._waiting.append(rows)
        self._size += rows.nbytes
        if self._size > _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        with self._writer:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting, self._size = self._waiting, [], 0
        if any(map(len, waiting)):
            self._writer.write_table(pa.Table.from_batches(waiting).combine_chunks())


class _Sink(io.RawIOBase):
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(bytes(data))
        return len(data)


def _path_in(schema: Any, field: str | None, name: str) -> tuple[list[str], bool]:
    """And whether the column holds bytes."""
    fields = _types_of(schema)
    if field is None:
        raise NceLmError(
            f"{name} is a Parquet file. Name the text's column with --field. "
            f"Its fields are: {listed(names_in(fields))}."
        )
    kind: Any = fields
    for key in (path := path_to(fields, field)) or ():
        kind = kind[key]
    kind = kind.value_type if isinstance(kind, pa.DictionaryType) else kind
    texts = "string", "binary", "null"
    if not path or str(kind).removeprefix("large_").removesuffix("_view") not in texts:
        raise NceLmError(f"{name} {lacking(fields, field)}. --field applies to every file given.")
    if len(schema.get_all_field_indices(path[0])) > 1:
        raise NceLmError(f"{name} has several columns named {path[0]!r}. Rename one.")
    return path, "binary" in str(kind)


def _types_of(fields: Any) -> dict[str, Any]:
    return {x.name: _types_of(x.type) if pa.types.is_struct(x.type) else x.type for x in fields}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise NceLmError(
            f"{name} is incomplete or damaged Parquet ({cause:.200}). Download or write it again."
        ) from None
