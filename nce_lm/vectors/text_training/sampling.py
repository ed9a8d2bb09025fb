"""Reads the texts or the pairs that a table is learnt from, in bounded memory.

Each record gets a hash of its text, and those with the lowest hashes are kept, in that order. So
the sample is random, has no copies, and is the same however the files are ordered.
"""

import heapq
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.names import option
from nce_lm.config.schema import Config
from nce_lm.io.batches import Batch
from nce_lm.io.cleaning import clean_string
from nce_lm.io.documents import CleanText, Span
from nce_lm.io.fields import (
    find_field_keys,
    get_field_text,
    get_field_value,
    list_field_names,
    quote_names,
)
from nce_lm.io.files import Source
from nce_lm.io.other_fields import records_as_mappings
from nce_lm.io.packed import PackedTexts
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.io.records import read_records
from nce_lm.text.secrets.replacing import replace_secrets

_MAX_TEXT_BYTES = 4000  # A longer text is cut. A teacher would not read the rest either.

Record = tuple[bytes, ...]  # A text, or the two of a pair. Each is one line, with no line end.


class Sample(NamedTuple):
    """Some of a corpus's records, in a random order."""

    columns: list[PackedTexts]  # The texts or, for pairs, the first texts and then their partners.
    num_records: int  # In the whole corpus, counting copies.

    @property
    def size(self) -> int:
        return len(self.columns[0])

    def checksum(self) -> str:
        return checksum_bytes([column.data for column in self.columns])


def read_sample(
    sources: Sequence[Source], config: Config, max_records: int, max_bytes: int, threads: int
) -> Sample:
    """Return as many distinct records as the two limits allow, with their secrets replaced."""
    heap: list[tuple[int, Record]] = []  # The hashes are negated, so the highest is on top.
    kept_hashes: set[int] = set()
    hash_limit = 1 << 64  # No record with this hash or a higher one can be kept any more.
    num_bytes = 0
    num_records = 0
    for record in _read_records(sources, config):
        num_records += 1
        record_hash = xxhash.xxh3_64_intdigest(b"\n".join(record), seed=config.train.seed)
        if record_hash >= hash_limit or record_hash in kept_hashes:
            continue
        heapq.heappush(heap, (-record_hash, record))
        kept_hashes.add(record_hash)
        num_bytes += sum(map(len, record))
        while len(heap) > max_records or num_bytes > max_bytes:
            negated_hash, dropped = heapq.heappop(heap)
            hash_limit = -negated_hash
            kept_hashes.remove(hash_limit)
            num_bytes -= sum(map(len, dropped))

    records = [record for _, record in sorted(heap, reverse=True)]
    if records and config.train.secrets == "replace":
        records = _without_secrets(records, threads)
    num_columns = 2 if config.embeddings.paired_with else 1
    columns = [[record[index] for record in records] for index in range(num_columns)]
    return Sample(list(map(PackedTexts.from_unended, columns)), num_records)


def _without_secrets(records: list[Record], threads: int) -> list[Record]:
    """Replace the keys and passwords that only one record has. A substitute is of the same size."""
    with tempfile.TemporaryFile() as file:
        file.writelines(b" ".join(record) + b"\n" for record in records)
        replace_secrets(CleanText(file, [Span(0, file.tell())]), threads)
        file.flush()  # which also drops what it has read ahead
        file.seek(0)
        # A substitute may run across the two texts of a pair, and so cut a character in two.
        return [tuple(_as_line(file.read(len(text) + 1)) for text in record) for record in records]


def _read_records(sources: Sequence[Source], config: Config) -> Iterator[Record]:
    """Yield each record that has text."""
    partner_field = config.embeddings.paired_with
    if partner_field and config.input.field in (None, partner_field):
        raise ConfigError(
            f"{option('--paired-with')} names the field of each pair's second text. Name the field "
            f"of its first text, which must be another, with {option('--field')}."
        )
    error_counts = ErrorCounts()
    num_halves = 0
    batches = read_records(sources, config.input, all_columns=bool(partner_field), label="Reading")
    for batch, clean_texts in batches:
        texts = batch.contents() if clean_texts is None else clean_texts
        if not partner_field:
            yield from ((_as_line(text),) for text in texts if text)
            continue
        partners = _read_partners(batch, texts, partner_field, config, error_counts)
        for text, partner in zip(texts, partners, strict=True):
            if text and partner:
                yield _as_line(text), _as_line(partner)
            elif partner is not None and (text or partner):
                num_halves += 1
    error_counts.warn(sources)
    if num_halves:
        log.warning(f"left out {num_halves:,} of the pairs, because one text is blank.")


def _read_partners(
    batch: Batch,
    texts: Sequence[bytes | None],
    field: str,
    config: Config,
    error_counts: ErrorCounts,
) -> Iterator[bytes | None]:
    """Yield the clean text that each record has in that field, or None if it is to be skipped."""
    records = records_as_mappings(batch, field)
    for number, text, record in zip(batch.line_numbers, texts, records, strict=False):
        place = f"{batch.source.name}, line {number}"
        value = get_field_text(record, field) or get_field_value(record, field)
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        is_blank_line = not text and not record
        if text is None or is_blank_line:
            yield None
        elif isinstance(value, str):
            yield clean_string(value, place)
        elif config.input.errors == "skip":
            error_counts.skipped_lines += 1
            yield None
        else:
            message = f"{place} has no text in {field!r} to be paired with."
            if not find_field_keys(record, field):
                message += f" Its fields are: {quote_names(list_field_names(record))}."
            raise NceLmError(f"{message} {option('--errors', 'skip')} skips such records.")


def _as_line(text: bytes) -> bytes:
    """Return the start of a clean text as one line, with no line end."""
    line = text[:_MAX_TEXT_BYTES].replace(b"\n", b" ").strip()
    return line if line.isascii() else line.decode(errors="ignore").encode()
