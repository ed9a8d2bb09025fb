"""Reads sources as batches of records, as they arrive: lines, JSON Lines, or the rows of a table.

Nothing waits for a batch to fill, so a program that sends one line down a pipe gets its answer.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Indices
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import command, option
from nce_lm.base.progress import progress_task
from nce_lm.base.strings import format_count
from nce_lm.config.schema import InputConfig
from nce_lm.io.batches import Batch, LineBatch, ParquetBatch, RecordTexts
from nce_lm.io.chunks import Chunk
from nce_lm.io.cleaning import clean_record
from nce_lm.io.delimited import Header, find_header
from nce_lm.io.encodings import TextFormat
from nce_lm.io.files import Source, total_size
from nce_lm.io.lookalikes import refuse_json, warn_if_columns
from nce_lm.io.opening import open_source
from nce_lm.io.packed import PackedTexts
from nce_lm.io.raw_chunks import MAX_RECORD_BYTES, ErrorCounts, RawChunk
from nce_lm.io.rows import RowReader

BATCH_BYTES = 1 << 19  # A batch holds about this much, unless less has arrived.
MAX_LINE_BYTES = 256 << 20  # A line gets one answer, so all of it must fit in memory.

# A function that returns the part of a line that is to be scored, such as a hypothesis's words. For
# a bad line, it raises a ValueError whose message completes the sentence "line 7 …".
TextExtractor = Callable[[bytes], bytes]


def read_records(
    sources: Sequence[Source],
    config: InputConfig,
    extract: TextExtractor | None = None,
    all_columns: bool = False,
    should_clean: bool = True,
    label: str = "Scoring",
) -> Iterator[tuple[Batch, RecordTexts | None]]:
    """Yield each batch with the clean text of its records, under a progress bar with that label.

    In place of the texts comes None if the batch is lines that are clean as they stand, so that its
    `data` can be used with no copy. If a record is bad, its batch is yielded with the texts of the
    records before it, if there are any, and the error is raised afterwards.

    Args:
        extract: For an n-best list, the function that returns the words of a line's hypothesis.
        all_columns: Whether to read every column of a Parquet file, and not only the text's.
        should_clean: If false, texts are only decoded, for a model that was trained on raw text.
    """
    error_counts = ErrorCounts()
    is_nbest_list = extract is not None
    is_plain_text = not is_nbest_list and config.field is None
    for batch in read_batches(sources, config, label, all_columns, is_nbest_list):
        if extract:
            yield from _collect(batch, _extract_texts(batch, extract, config, error_counts))
            continue
        texts = batch.clean_texts(config, error_counts, should_clean)
        if not isinstance(texts, PackedTexts):
            yield from _collect(batch, texts)
        elif is_plain_text and _is_clean_as_stored(batch, texts):
            yield batch, None
        else:
            yield batch, texts
    error_counts.warn(sources)


def pack_record_texts(batch: Batch, texts: RecordTexts | None) -> tuple[PackedTexts, list[int]]:
    """Return a batch's texts, and the indices of the skipped records, whose texts are empty."""
    if texts is None:  # The lines are clean as they stand.
        assert isinstance(batch, LineBatch)
        return PackedTexts(batch.data, batch.ends), []
    if isinstance(texts, PackedTexts):
        return texts, []
    skipped = [index for index, text in enumerate(texts) if text is None]
    return PackedTexts.from_texts([text or b"" for text in texts]), skipped


def read_batches(
    sources: Sequence[Source],
    config: InputConfig,
    label: str,
    all_columns: bool = True,
    is_nbest_list: bool = False,
) -> Iterator[Batch]:
    """Yield the batches of all the sources, uncleaned, under a progress bar with that label.

    Of Parquet, only the text's column is read, unless `all_columns` is set.
    """
    finished_bytes = 0
    num_records = 0
    with progress_task(label, total_size(sources)) as update_progress:
        for source in sources:
            reader = RecordReader(source, config, is_nbest_list)
            for batch in reader.batches(all_columns):
                yield batch
                num_records += len(batch.line_numbers)
                update_progress(
                    finished_bytes + reader.progress_bytes, format_count(num_records, "line")
                )
            finished_bytes += reader.progress_bytes


class RecordReader:
    """Opens one source, works out its format, and reads its records.

    The contents can be read once: either through `batches`, or as the undecoded bytes of `blocks`.
    """

    def __init__(
        self,
        source: Source,
        config: InputConfig,
        is_nbest_list: bool = False,
        warn_of_columns: bool = True,
    ) -> None:
        """Read the start of the source, and raise NceLmError if it does not suit the settings.

        With `warn_of_columns`, there is a warning if what is to be read as plain text looks like a
        table. An n-best list gets none, since it is meant to have columns, and cannot be Parquet.
        """
        if config.plain and config.field is not None:
            raise ConfigError(
                f"{option('--plain')} reads lines of text, and {option('--field')} records. "
                "Give only one."
            )
        self.source = source
        self.config = config
        self._stored_bytes = 0  # How much has been read from the source.
        self._decompressed_bytes = 0  # How much that came to.
        self._fraction_yielded = 1.0  # How much of it has been yielded in batches.

        opened = open_source(source, config, self._count_stored, accepts_parquet=not is_nbest_list)
        self.text_format = opened.text_format
        self.blocks = map(self._count_decompressed, opened.blocks)
        self._is_parquet = opened.is_parquet
        self._header: Header | None = None
        if config.plain or self._is_parquet:
            return
        refuse_json(opened.head, source.name, config.field)
        if config.field is not None:
            self._header = find_header(opened.head, source.name, config)
        elif warn_of_columns and not is_nbest_list:
            warn_if_columns(opened.head, source.name)

    @property
    def progress_bytes(self) -> int:
        """An estimate of how many of the source's stored bytes have been yielded so far."""
        return int(self._stored_bytes * self._fraction_yielded)

    @property
    def is_table(self) -> bool:
        """Whether it is Parquet, CSV or TSV, as opposed to plain text or JSON Lines."""
        return self._is_parquet or self._header is not None

    def batches(self, all_columns: bool = False) -> Iterator[Batch]:
        """Yield the records. A table gives at least one batch, even if it has no rows.

        Of Parquet, only the text's column is read, unless `all_columns` is set.
        """
        if self._is_parquet:
            return self._read_parquet(all_columns)
        if self._header:
            rows = RowReader(self.source, self.text_format, self._header, self._read_lines())
            return rows.batches()
        return self._read_lines()

    def _count_stored(self, num_bytes: int) -> None:
        self._stored_bytes += num_bytes

    def _count_decompressed(self, block: bytes) -> bytes:
        self._decompressed_bytes += len(block)
        return block

    def _read_lines(self) -> Iterator[LineBatch]:
        max_bytes = MAX_LINE_BYTES if self.config.field is None else MAX_RECORD_BYTES
        next_number = 1
        yielded_bytes = 0
        for data, ends, open_line_bytes in _split_lines(self.blocks, self.text_format):
            if data:
                yielded_bytes += len(data)
                self._fraction_yielded = yielded_bytes / self._decompressed_bytes
                numbers = range(next_number, next_number + len(ends))
                next_number = numbers.stop
                yield LineBatch(self.source, self.text_format, numbers, data, ends)
            if open_line_bytes > max_bytes:
                raise NceLmError(
                    f"{self.source.name}, line {next_number} is over the {max_bytes >> 20} MiB "
                    "limit for a line that gets its own result. Split it, or measure it with "
                    f"{command('eval')}."
                )

    def _read_parquet(self, all_columns: bool) -> Iterator[ParquetBatch]:
        from nce_lm.io.parquet import read_tables

        source = self.source
        with ExitStack() as stack:
            file: Path | IO[bytes]
            if source.path and source.is_file and not source.compression_suffix:
                file = source.path
            else:  # Parquet's index is at its end, so it cannot be read as a stream.
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(self.blocks)
            self._stored_bytes = source.size or self._stored_bytes
            next_number = 1
            for table in read_tables(file, source.name, self.config, all_columns, BATCH_BYTES):
                self._fraction_yielded = table.fraction_read
                numbers = range(next_number, next_number + len(table.rows))
                next_number = numbers.stop
                yield ParquetBatch(source, self.text_format, numbers, table)


def _collect(batch: Batch, texts: Iterable[bytes | None]) -> Iterator[tuple[Batch, RecordTexts]]:
    """Yield the batch with its texts. If one raises an error, yield the earlier ones first."""
    collected: list[bytes | None] = []
    try:
        collected.extend(texts)
    finally:
        # After an error, `extend` has kept the texts that came before it. A batch with no records
        # is yielded too, since it carries its table's header or schema.
        if collected or not batch.line_numbers:
            yield batch, collected


def _is_clean_as_stored(batch: Batch, texts: PackedTexts) -> bool:
    """Return whether a batch is lines whose stored bytes are their clean text already."""
    return (
        isinstance(batch, LineBatch) and not texts.may_have_invisibles and batch.data == texts.data
    )


def _extract_texts(
    batch: Batch, extract: TextExtractor, config: InputConfig, error_counts: ErrorCounts
) -> Iterator[bytes | None]:
    """Yield the clean text of the part that `extract` takes from each line, or None to skip it."""
    config = replace(config, encoding=batch.text_format.encoding)
    source_name = batch.source.name
    for number, line in zip(batch.line_numbers, batch.contents(), strict=True):
        try:
            text = extract(line)
        except ValueError as error:
            if config.errors != "skip":
                raise NceLmError(
                    f"{source_name}, line {number} {error}. "
                    f"{option('--errors', 'skip')} skips such lines."
                ) from None
            error_counts.skipped_lines += 1
            yield None
        else:
            yield clean_record(RawChunk(Chunk(text), source_name, number, config), error_counts)


def _split_lines(
    blocks: Iterator[bytes], text_format: TextFormat
) -> Iterator[tuple[bytes, Indices, int]]:
    """Find the line ends in blocks of bytes, without decoding them.

    For every BATCH_BYTES or less that arrive, yield the lines that are now complete (perhaps none),
    the offset just after each of them, and the length of the unfinished line that follows.
    """
    unit_bytes = len(text_format.line_ends[0])
    pending = bytearray()
    for block in blocks:
        for start in range(0, len(block), BATCH_BYTES):
            search_start = len(pending) // unit_bytes * unit_bytes
            pending += memoryview(block)[start : start + BATCH_BYTES]
            ends = search_start + _find_line_ends(memoryview(pending)[search_start:], text_format)
            complete_bytes = ends[-1] if len(ends) else 0
            data = bytes(memoryview(pending)[:complete_bytes])
            del pending[:complete_bytes]
            yield data, ends, len(pending)
    if pending:  # The last line has no line end.
        yield bytes(pending), np.array([len(pending)]), 0


def _find_line_ends(data: memoryview, text_format: TextFormat) -> Indices:
    """Return the offset just after each line end, in data that starts at a code unit."""
    if text_format.line_ends == (b"\n",):
        return core.find_line_ends(np.frombuffer(data, np.uint8))
    # The search is by whole code units, since in UTF-16 the byte 0x0A may be half of a letter.
    unit_bytes = len(text_format.line_ends[0])
    unit_type = np.dtype(f"u{unit_bytes}")
    units = np.frombuffer(data, unit_type, count=len(data) // unit_bytes)
    line_end_units = np.frombuffer(b"".join(text_format.line_ends), unit_type)  # LF, or CR and LF.
    is_line_end = (units == line_end_units[0]) | (units == line_end_units[-1])
    return unit_bytes * (np.flatnonzero(is_line_end) + 1)
