"""Thins out a corpus that repeats itself.

A copy of a line teaches a model that long contexts never fail, and a held-out line whose copy is
trained on measures nothing. But `yes` comes again by nature. So a line stays only once unless it
is plain enough to have been written twice, or is one of the very commonest. Those lines keep
their share: where the whole corpus comes four times over, they keep a quarter of their copies.
A line that differs from an earlier one by a word or two does the same harm, and is dropped.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from nce_lm import core
from nce_lm.base.arrays import Doubles, Ids, Integers
from nce_lm.base.progress import task
from nce_lm.io.clean import Chunk, CleanText, Span, split_chunks

LEAST_SHARE = 0.02  # of the bytes. Fewer copies than that are left alone
LEAST_NEAR = 0.05  # the same for near copies: news and dictionaries have 3% by nature
LEAST_NEW = 0.02  # With less, the corpus is made of templates, and so new text will be too
PLAIN_BITS = 96  # about 28 letters of English
COMMON_SHARE, COMMON_COPIES = 0.05, 10
FEWEST_BYTES = 1000  # a corpus is kept whole rather than cut to less
COPIED_SHARE = 0.6  # of a near copy's bytes

# Of a run that is looked up, of one that is compared, and the least that a near copy shares. Being
# in bits, they suit any script, and logs as well as prose.
_RUN_BITS = np.array([64, 28, PLAIN_BITS])
_MOST_SLOTS = 1 << 27
_CHUNK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 21
_KEYS_AT_ONCE = 1 << 20
_LENGTH_BITS = 12  # a line's key is its hash, and then its length


class _Census(NamedTuple):
    keys: Integers  # of the lines that come more than once, rising
    copies: Integers
    distinct: int  # lines
    usual_copies: int  # the median, over the bytes of the distinct lines
    share: float  # of the bytes, in lines that have come before


@contextmanager
def thinned(
    text: CleanText, folder: Path | None = None, near: bool = True
) -> Iterator[tuple[CleanText, float]]:
    """Yields what is left, and the share of the text that repeats an earlier line."""
    with ExitStack() as stack:
        keys, file, last = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in "123")
        size = text.size
        with task("Finding repeats", text.size) as update:
            for done, chunk_keys in _keys_of(text):
                keys.write(chunk_keys.data)
                update(done)
            counter = _census(keys, folder)
        if counter.share > LEAST_SHARE:
            with task("Thinning repeats"):
                kept = _write_thinned(text, keys, counter, file)
            if FEWEST_BYTES <= kept.size < (1 - LEAST_SHARE) * text.size:
                text = kept
        share = counter.share
        if near:
            kept = _without_near_copies(text, counter.distinct, last, folder)
            text, share = kept, share + (text.size - kept.size) / size
        yield text, round(min(share, 1), 4)


def _without_near_copies(
    text: CleanText, lines: int, file: BinaryIO, folder: Path | None
) -> CleanText:
    """The first of each kind stays."""
    stretches, done, starts = [], 0, {span.start for span in text.spans}
    with tempfile.TemporaryFile(dir=folder) as holes:
        with task("Finding near copies", text.size) as update:
            for stretch, found in _near_copies(text, lines, folder):
                stretches.append((stretch, found.nbytes, int(np.diff(found).sum())))
                holes.write(found.data)
                update(done := done + stretch.end - stretch.start)
        left = text.size - sum(dropped for _, _, dropped in stretches)
        if not max(FEWEST_BYTES, LEAST_NEW * text.size) <= left < (1 - LEAST_NEAR) * text.size:
            return text
        holes.seek(0)
        edges, is_open = [], False
        for (start, end), size, _ in stretches:
            edges += [file.tell()] * (start in starts)
            data, cuts = text.read(start, end - start), np.frombuffer(holes.read(size), np.int64)
            for index, (a, b) in enumerate(pairwise([0, *(cuts - start).tolist(), len(data)])):
                if index % 2 == 0 and a < b:
                    is_open = file.write(data[a:b]) > 0 and data[b - 1] != ord("\n")
                elif is_open and a < b and data[b - 1] == ord("\n"):  # a long line lost its end
                    file.seek(-1, 1)
                    is_open = not file.write(b"\n")
    return CleanText(file, [Span(a, b) for a, b in pairwise([*edges, file.tell()]) if a < b])


def _near_copies(
    text: CleanText, lines: int, folder: Path | None
) -> Iterator[tuple[Span, Integers]]:
    """Each document a stretch at a time, with where each near copy in it starts and ends.

    A few hashes of each line, chosen as MinHash chooses them, say where it may have come before.
    The line is then compared with that place, so chance and common phrases drop nothing.
    """
    lengths = np.ceil(_RUN_BITS / max(_byte_costs(text)[1], 0.5)).astype(np.int64)
    text.file.flush()
    data = np.asarray(np.memmap(text.file, np.uint8, "r"))
    with tempfile.TemporaryFile(dir=folder) as file:  # mapped, as memory may not hold it
        slots = np.memmap(
            file, np.uint64, "w+", shape=min(8 * lines + text.size // 32, _MOST_SLOTS)
        )
    for start, end in text.spans:
        while start < end:
            stop = min(start + 4 * _CHUNK_BYTES, end)
            found, stop = core.near_copies(data[:end], start, stop, slots, lengths, COPIED_SHARE)
            yield Span(start, start := stop), found.reshape(-1, 2)


def _chunks(document: Iterator[bytes]) -> Iterator[tuple[Chunk, list[bytes]]]:
    """Each with its lines, or with itself if it is a piece of one."""
    for chunk in split_chunks(document, _CHUNK_BYTES):
        yield chunk, chunk.data.split(b"\n")[: -1 if chunk.closes_line else None]


def _keys_of(text: CleanText) -> Iterator[tuple[int, Integers]]:
    """Of the lines that end in each chunk, with the bytes that have been read."""
    done, longest = 0, (1 << _LENGTH_BITS) - 1
    for document in text.documents():
        for chunk, lines in _chunks(document):
            done += len(chunk.data)
            hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, lines), np.uint64, len(lines))
            lengths = np.fromiter(map(len, lines), np.int64, len(lines)) + 1
            if chunk.opens_line:
                earlier = 0
            else:
                earlier, lengths[0] = xxhash.xxh3_64_intdigest(lines[0], earlier), longest
                hashes[0] = earlier
            if chunk.closes_line:
                yield done, hashes.view(np.int64) << _LENGTH_BITS | lengths.clip(max=longest)
            else:
                earlier = int(hashes[0])


def _census(file: BinaryIO, folder: Path | None) -> _Census:
    file.flush()
    lines = np.memmap(file, np.int64, "r")
    with tempfile.TemporaryFile(dir=folder) as copy:  # mapped, as memory may not hold them all
        copy.write(lines.data)
        copy.flush()
        keys = np.asarray(np.memmap(copy, np.int64, "r+"))
    keys.sort()
    repeated, counts, start, distinct, single_bytes = [], [], 0, 0, 0
    while start < len(keys):
        stop = keys.searchsorted(keys[start : start + _KEYS_AT_ONCE][-1], "right")
        part = keys[start : start + _KEYS_AT_ONCE]
        firsts = np.flatnonzero(np.append(True, part[1:] != part[:-1]))
        copies = np.diff(firsts, append=stop - start)
        repeated.append(part[firsts[copies > 1]])
        counts.append(copies[copies > 1])
        single_bytes += _lengths(part[firsts[copies == 1]]).sum()
        start, distinct = stop, distinct + len(firsts)
    keys, copies = np.concatenate(repeated), np.concatenate(counts)
    values, weights = np.append(1, copies), np.append(single_bytes, _lengths(keys))
    usual = int(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
    return _Census(keys, copies, distinct, usual, float(1 - weights.sum() / (values @ weights)))


def _lengths(keys: Integers) -> Integers:
    return keys & (1 << _LENGTH_BITS) - 1


def _write_thinned(text: CleanText, keys: BinaryIO, counter: _Census, file: BinaryIO) -> CleanText:
    """Of a line's copies, the first ones stay."""
    (costs, _), lines_keys = _byte_costs(text), np.memmap(keys, np.int64, "r")
    natural = np.maximum(np.rint(counter.copies / counter.usual_copies), 1)
    is_common = natural >= max(COMMON_SHARE * counter.distinct, COMMON_COPIES)
    seen, spans, first = np.zeros(len(natural), np.int64), [], 0
    for document in text.documents():
        start = file.tell()
        for chunk, lines in _chunks(document):
            chunk_keys = lines_keys[first : first + len(lines)]
            first += len(lines) * chunk.closes_line
            entries = counter.keys.searchsorted(chunk_keys).clip(max=len(natural) - 1)
            (repeated,) = np.nonzero(counter.keys[entries] == chunk_keys)
            entries, is_kept = entries[repeated], np.ones(len(lines), bool)
            earlier = seen[entries] + _earlier_equals(entries)
            is_kept[repeated] = earlier < np.where(is_common[entries], natural[entries], 1)
            doubtful = repeated[~is_kept[repeated] & (earlier < natural[entries])]
            if chunk.opens_line and chunk.closes_line:
                is_kept[doubtful] = _bits([lines[at] for at in doubtful], costs) <= PLAIN_BITS
            np.add.at(seen, entries, int(chunk.closes_line))
            if is_kept.any():
                file.write(b"\n".join(compress(lines, is_kept)) + b"\n" * chunk.closes_line)
        spans += [Span(start, file.tell())] * (file.tell() > start)
    return CleanText(file, spans)


def _earlier_equals(values: Integers) -> Integers:
    """How many equal values come before each."""
    order = values.argsort(kind="stable")
    earlier = np.empty_like(order)
    earlier[order] = np.arange(len(order)) - values[order].searchsorted(values[order])
    return earlier


def _byte_costs(text: CleanText) -> tuple[Doubles, float]:
    """The bits that each byte takes after each other, in the distinct lines of a sample, and their
    mean.
    """
    lines = set(b"".join(text.sample(_SAMPLE_BYTES, 64).blocks()).splitlines(keepends=True))
    counts = np.bincount(_byte_pairs(b"".join(lines)), minlength=1 << 16).reshape(256, 256)
    costs = np.log2((counts + 0.01).sum(1, keepdims=True) / (counts + 0.01)).ravel()
    return costs, float(costs @ counts.ravel() / counts.sum())


def _bits(lines: list[bytes], costs: Doubles) -> Doubles:
    totals = costs[_byte_pairs(b"\n".join([*lines, b""]))].cumsum()
    ends = np.cumsum([len(line) + 1 for line in lines], dtype=np.int64)
    return np.diff(totals[ends - 1], prepend=0)


def _byte_pairs(lines: bytes) -> Ids:
    data = np.frombuffer(b"\n" + lines, np.uint8).astype(np.int32)
    return data[:-1] << 8 | data[1:]
