"""Counts the n-grams of a corpus of any length, on every core and in bounded memory.

It is an external bucket sort. Each position in the text has one n-gram, which is as long as the
order and the end of its line allow. Shorter n-grams are prefixes of those, and are added up as
the trie is packed.

1. A sample of the n-grams divides dictionary order into *buckets* of about equal size.
2. One pass over the text writes each position to a temporary file, grouped by its bucket.
3. Each bucket is read back, sorted and counted by itself. The buckets in turn make the trie.

An n-gram's position is that of its second word, since its first may be the <s> before the text.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Ids, Integers
from nce_lm.base.progress import ProgressCallback, ignore_progress
from nce_lm.base.workers import map_in_threads
from nce_lm.lm.ngrams.counts import Ngrams
from nce_lm.lm.ngrams.trie import Trie, build_trie, unpruned_min_counts

# A trie's running sums of counts have 32 bits.
MAX_COUNTED_TOKENS = 4_000_000_000

# The next sizes trade memory against overhead, and were chosen by judgement.
# If only some of a corpus is counted, it is sampled from blocks of up to this many tokens.
_MAX_BLOCK_TOKENS = 1 << 16
# A thread sorts this many positions of the text into buckets at a time.
_CHUNK_TOKENS = 1 << 19
# A bucket should get about this many positions, unless that would need too many buckets.
_BUCKET_TOKENS = 1 << 17
_MAX_BUCKETS = 4096
_SAMPLES_PER_BUCKET = 32
# A bucket of more than this many times the usual size is counted in several batches.
_MAX_BATCH_IN_BUCKETS = 4
# For the progress bar: about this fraction of the time goes on the pass over the text.
_BUCKETING_TIME_FRACTION = 0.25
# The bits of an int64 that a sort key can use without turning negative.
_KEY_BITS = 63


class BlockPattern(NamedTuple):
    """The text is cut into blocks, and the first positions of each are counted. Zeros mean all."""

    block_length: int
    counted_per_block: int


class CountedPositions(NamedTuple):
    """Which positions of a corpus are counted: all, or about `max_tokens` from all over it."""

    corpus_tokens: int
    max_tokens: int

    def pattern(self) -> BlockPattern:
        if self.max_tokens >= self.corpus_tokens:
            return BlockPattern(0, 0)
        num_blocks = math.ceil(self.corpus_tokens / _MAX_BLOCK_TOKENS)
        block_length = math.ceil(self.corpus_tokens / num_blocks)
        counted_per_block = math.ceil(block_length * self.max_tokens / self.corpus_tokens)
        return BlockPattern(block_length, counted_per_block)

    def includes(self, positions: Integers) -> Booleans:
        """Return whether the n-gram whose second word is at each position is counted."""
        block_length, counted_per_block = self.pattern()
        if block_length == 0:
            return np.ones(positions.shape, bool)
        return positions % block_length < counted_per_block


def count_ngrams(
    ids: Ids,
    order: int,
    end_id: int,
    vocabulary_size: int,
    max_tokens: int = MAX_COUNTED_TOKENS,
    threads: int = 1,
    folder: Path | None = None,
    update: ProgressCallback = ignore_progress,
) -> Trie:
    """Count the n-grams of up to `order` words, at about `max_tokens` positions at most.

    Temporary files go into `folder`, and `update` is told the fraction of the work that is done.
    """
    text = _Text(np.asarray(ids), order, end_id, vocabulary_size)
    counted = CountedPositions(len(ids), max_tokens)
    first_keys = _choose_buckets(text, num_positions=min(len(ids), max_tokens))
    with tempfile.TemporaryFile(dir=folder) as file:
        buckets = _write_buckets(text, counted, first_keys, file, threads, update)

        def count_buckets() -> Iterator[Ngrams]:
            num_buckets = len(first_keys)
            results = map_in_threads(
                partial(_count_bucket, text, buckets), range(num_buckets), threads
            )
            for num_done, ngrams in enumerate(results, 1):
                yield ngrams
                counting_time = (1 - _BUCKETING_TIME_FRACTION) * num_done / num_buckets
                update(_BUCKETING_TIME_FRACTION + counting_time)

        min_counts = unpruned_min_counts(order)
        return build_trie(
            count_buckets(),
            min_counts,
            vocabulary_size,
            end_id,
            folder,
            adds_to_prefixes=True,
            threads=threads,
        )


@dataclass(frozen=True)
class _Text:
    """A corpus, seen as one n-gram at each position."""

    ids: Ids
    order: int
    end_id: int
    vocabulary_size: int

    def ngrams_at(self, positions: Integers, length: int) -> Ids:
        """Return [length, positions] words, with NONE after the end of a line."""
        return core.read_ngrams(self.ids, self.end_id, length, positions).reshape(length, -1)

    def sort_keys_at(self, positions: Integers) -> Integers:
        """Return numbers that sort as the n-grams do. Each packs as many words as will fit."""
        bits_per_word = self.vocabulary_size.bit_length()
        num_words = min(self.order, _KEY_BITS // bits_per_word)
        return core.read_sort_keys(self.ids, self.end_id, num_words, bits_per_word, positions)


class _BucketFile(NamedTuple):
    """The counted positions, on disk: chunk after chunk of the text, each grouped by bucket.

    A position is stored as an int32 offset from the start of its chunk.
    """

    file: IO[bytes]
    chunk_starts: Integers  # [chunks]: the position in the text of each chunk
    boundaries: Integers  # [chunks, buckets + 1]: the limits of each group in the file, in bytes

    def read_positions(self, chunk: int, bucket: int) -> Integers:
        """Return the positions that one chunk has in one bucket. Any thread may call this."""
        start, end = self.boundaries[chunk, bucket : bucket + 2]
        offsets = np.frombuffer(os.pread(self.file.fileno(), end - start, start), np.int32)
        positions: Integers = self.chunk_starts[chunk] + offsets.astype(np.int64)
        return positions


def _choose_buckets(text: _Text, num_positions: int) -> Integers:
    """Return the first sort key of each bucket. The first bucket also takes any lower keys."""
    num_buckets = min(math.ceil(num_positions / _BUCKET_TOKENS), _MAX_BUCKETS)
    random = np.random.default_rng(0)
    sample = random.integers(len(text.ids), size=num_buckets * _SAMPLES_PER_BUCKET)
    quantiles = np.sort(text.sort_keys_at(sample))[::_SAMPLES_PER_BUCKET]
    return np.unique(quantiles)


def _write_buckets(
    text: _Text,
    counted: CountedPositions,
    first_keys: Integers,
    file: IO[bytes],
    threads: int,
    update: ProgressCallback,
) -> _BucketFile:
    """Write every counted position to the file, grouped by its bucket."""

    def group_chunk(chunk_start: int) -> tuple[Ids, Integers]:
        positions = np.arange(chunk_start, min(chunk_start + _CHUNK_TOKENS, len(text.ids)))
        if counted.max_tokens < counted.corpus_tokens:
            positions = positions[counted.includes(positions)]
        return core.group_by_bucket(
            positions - chunk_start, text.sort_keys_at(positions), first_keys
        )

    chunk_starts = np.arange(0, len(text.ids), _CHUNK_TOKENS)
    boundaries = np.empty((len(chunk_starts), len(first_keys) + 1), np.int64)
    grouped_chunks = map_in_threads(group_chunk, chunk_starts.tolist(), threads)
    for chunk, (offsets, group_boundaries) in enumerate(grouped_chunks):
        boundaries[chunk] = file.tell() + offsets.itemsize * group_boundaries
        file.write(offsets.data)
        update(_BUCKETING_TIME_FRACTION * (chunk + 1) / len(chunk_starts))
    file.flush()
    return _BucketFile(file, chunk_starts, boundaries)


def _count_bucket(text: _Text, buckets: _BucketFile, bucket: int) -> Ngrams:
    """Return the distinct n-grams of one bucket in dictionary order, with their counts.

    All the copies of a very common phrase fall in one bucket, however many there are. So positions
    are counted in batches. Each batch is merged into the result so far, and is at least as large as
    that, so that the result is not sorted over and over.
    """
    result = Ngrams(np.zeros((text.order, 0), np.int32), np.zeros(0, np.int64))
    batch: list[Integers] = []
    batch_size = 0
    num_chunks = len(buckets.chunk_starts)
    for chunk in range(num_chunks):
        positions = buckets.read_positions(chunk, bucket)
        batch.append(positions)
        batch_size += len(positions)
        is_full = batch_size > max(_MAX_BATCH_IN_BUCKETS * _BUCKET_TOKENS, len(result.counts))
        if is_full or chunk == num_chunks - 1:
            words = text.ngrams_at(np.concatenate(batch), text.order)
            occurrences = Ngrams(words, np.ones(batch_size, np.int64))
            result = Ngrams.sort_and_merge([result, occurrences], add_counts=True)
            batch = []
            batch_size = 0
    return result
