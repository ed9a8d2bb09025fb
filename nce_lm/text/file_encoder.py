"""Tokenises clean text, on every core, into a file of 32-bit ids.

The text is cut into segments, and batches of those go to workers. Passing every token back as a
string would be slow, so each worker numbers the tokens in a table of its own. It returns these
*local ids*, and the text of only those tokens that are new to its table. The main thread keeps an
array for each worker that maps its local ids to the ids that are written.
"""

import itertools
import re
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids, Indices
from nce_lm.base.progress import progress_task
from nce_lm.base.workers import batched_by_size, map_in_processes, map_in_threads
from nce_lm.io.chunks import split_chunks
from nce_lm.io.documents import CleanText
from nce_lm.io.symbols import LINE_END
from nce_lm.text.coverage import OovCounter
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.tokenizers import Tokenizer, WhitespaceTokenizer, WordTokenizer
from nce_lm.text.vocabulary import LONG_WORD_PREFIX, MAX_WORD_LENGTH, Vocabulary

# A longer line reaches the tokenizer in several segments. Subword tokens can depend on where it is
# cut, so this value is part of what a stored model means.
SEGMENT_BYTES = 1 << 15
# The size of the batch of segments that a worker gets at once.
WORKER_BATCH_BYTES = 1 << 20
# A worker starts a new table at either of these sizes, so that many workers need little RAM.
MAX_WORKER_TOKENS = 300_000
_MAX_WORKER_TABLE_BYTES = 1 << 22

# No more than about this much of one word of a corpus is held in RAM.
_MAX_KEPT_WORD_BYTES = 2 * SEGMENT_BYTES
# Lines are reversed this many ids at a time.
_BLOCK_IDS = 1 << 20
# A sample is taken from this many spans of the text.
_SAMPLE_BLOCKS = 20

# Returns an id for each token. It may be asked about the same token again.
AssignIds = Callable[[list[str]], Ids]


def encode_to_file(
    text: CleanText, tokenizer: Tokenizer, assign_ids: AssignIds, file: BinaryIO, workers: int = 1
) -> EncodedText:
    """Write the ids of a text to `file`, and return them, memory-mapped.

    The text must not be empty. If the model reads backwards, each line's ids are reversed.
    """
    # For each worker, the id to write for each of its local ids.
    id_maps: defaultdict[int, Ids] = defaultdict(lambda: np.zeros(0, np.int32))
    document_starts: list[int] = []
    num_tokens = 0
    num_bytes = 0
    batches = _encode_batches(text, tokenizer, workers)
    with progress_task("Tokenising", text.size) as update:
        for batch in batches:
            # If the worker has started a new table, this slice discards the whole of the old map.
            still_valid = id_maps[batch.worker_id][: batch.first_new_id]
            id_map = np.append(still_valid, assign_ids(batch.new_tokens))
            id_maps[batch.worker_id] = id_map
            file.write(id_map.take(batch.local_ids).data)

            document_starts += [num_tokens + start for start in batch.document_starts]
            num_tokens += len(batch.local_ids)
            num_bytes += batch.byte_count
            update(num_bytes, f"{num_tokens:,} tokens")
    file.flush()
    if tokenizer.config.reverse:
        end_id = assign_ids([LINE_END])[0]
        _reverse_lines(np.memmap(file, np.int32, "r+"), end_id)
    ids = np.memmap(file, np.int32, "r")
    return EncodedText(ids, np.array(document_starts, np.int64), num_bytes)


def encode_evaluation_text(
    text: CleanText,
    name: str,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    workers: int = 1,
    oov_advice: str | None = None,
) -> EncodedText:
    """Encode a text into a temporary file, with negative ids for its unknown words.

    If many words are unknown, log a warning that calls the text `name`. It ends with
    `oov_advice`, if that is given.
    """
    coverage = OovCounter(vocabulary)
    with tempfile.TemporaryFile() as file:  # the mapping outlives it
        encoded = encode_to_file(text, tokenizer, coverage.encode, file, workers)
    for ids in encoded.blocks():
        coverage.count(ids)
    coverage.warn(name, oov_advice)
    return encoded


def encode_sample(
    text: CleanText, fraction: float, tokenizer: Tokenizer, vocabulary: Vocabulary
) -> EncodedText:
    """Encode about that fraction of a text, with negative ids for unknown words and no warning."""
    sample = text.sample(int(fraction * text.size), _SAMPLE_BLOCKS)
    with tempfile.TemporaryFile() as file:
        return encode_to_file(sample, tokenizer, vocabulary.encode_for_scoring, file)


# Cutting text into segments


def tokenise_segments(text: bytes, tokenizer: Tokenizer) -> Iterator[list[str]]:
    """Yield the tokens of each segment of clean text, exactly as `encode_to_file` finds them."""
    return (tokenizer.split(segment.decode()) for segment, _ in cut_segments([text], tokenizer))


def cut_segments(
    blocks: Iterable[bytes], tokenizer: Tokenizer, max_word_bytes: int = sys.maxsize
) -> Iterator[tuple[bytes, int]]:
    """Yield clean text in segments for the tokenizer, each with the size that it has in the text.

    A segment is either whole lines, or a part of one long line. A word that is longer than a
    segment is cut too, except for the whitespace tokenizer, where it stays one word.

    To bound the memory, only about the first `max_word_bytes` of such a word are kept. They are
    followed by a NUL and the number of bytes left out, so that the word's size is still known.
    """
    keeps_words_whole = isinstance(tokenizer, WhitespaceTokenizer)
    # A chunk that stops within a line may stop within a word. So it is held here, with any that
    # follow, until a space or a line end shows where that word ends. Usually that is the first byte
    # of the next chunk, since `split_chunks` cuts just before a space if it can.
    pending: list[bytes] = []
    pending_size = 0  # their size in the text, including any chunks that were left out
    for data, _, closes_line in split_chunks(blocks, SEGMENT_BYTES):
        if not keeps_words_whole:
            yield data, len(data)
            continue

        separator = re.search(rb"[ \n]", data) if pending else None
        if separator:
            word_end = separator.start()
            num_left_out = pending_size - sum(map(len, pending))
            if num_left_out:
                pending.append(b"\0%d" % (num_left_out + word_end))
            else:
                pending.append(data[:word_end])
            yield b"".join(pending), pending_size + word_end
            pending = []
            pending_size = 0
            data = data[word_end:]

        if closes_line:
            yield data, len(data)
        else:
            if pending_size < max_word_bytes:
                pending.append(data)
            pending_size += len(data)


class _Segment(NamedTuple):
    data: bytes
    size: int  # in the text, which is more than `data` has if a word was shortened
    opens_document: bool


def _cut_documents(text: CleanText, tokenizer: Tokenizer) -> Iterator[_Segment]:
    for document in text.documents():
        segments = cut_segments(document, tokenizer, _MAX_KEPT_WORD_BYTES)
        for index, (data, size) in enumerate(segments):
            yield _Segment(data, size, opens_document=index == 0)


# The workers


@dataclass(frozen=True)
class _EncodedBatch:
    """What a worker returns for one batch of segments."""

    worker_id: int
    local_ids: Ids  # the batch's tokens, as that worker's table numbers them
    first_new_id: int  # the table's size before this batch, or 0 if the table is new
    new_tokens: list[str]  # the tokens that have the local ids from `first_new_id` up
    document_starts: list[int]  # as positions in `local_ids`
    byte_count: int


def _encode_batches(text: CleanText, tokenizer: Tokenizer, workers: int) -> Iterator[_EncodedBatch]:
    """Tokenise the text in parallel, and yield the results in the order of the text.

    The core releases the interpreter's lock, so threads are enough for the tokenizers that use it.
    The others need processes.
    """
    segments = _cut_documents(text, tokenizer)
    batches = batched_by_size(segments, lambda segment: segment.size, WORKER_BATCH_BYTES)
    if isinstance(tokenizer, WhitespaceTokenizer | WordTokenizer):
        return map_in_threads(_ThreadWorker(tokenizer), batches, workers)
    if tokenizer.core_tokens:
        return map_in_threads(_Worker(tokenizer), batches, workers)
    return map_in_processes(_Worker(tokenizer), batches, workers)


class _Worker(threading.local):
    """Encodes batches with any tokenizer. Each thread or process has a table of its own.

    A table starts with the tokenizer's `core_tokens`, so the core's indices are valid local ids.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._table: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Worker, (self._tokenizer,)

    def __call__(self, segments: list[_Segment]) -> _EncodedBatch:
        tokenizer = self._tokenizer
        first_new_id = len(self._table)
        is_full = len(self._table) >= len(tokenizer.core_tokens) + MAX_WORKER_TOKENS
        if is_full or not self._table:
            self._table = _new_token_table(tokenizer.core_tokens)
            first_new_id = 0
        table = self._table

        segment_ids = []
        for segment in segments:
            ids = tokenizer.encode_in_core(segment.data)
            if ids is None:
                tokens = tokenizer.split(segment.data.decode())
                ids = np.fromiter(map(table.__getitem__, tokens), np.int32)
            segment_ids.append(ids)

        new_tokens = _tokens_from(table, first_new_id)
        for local_id, token in enumerate(new_tokens, first_new_id):
            if len(token) > MAX_WORD_LENGTH:
                # Free the long string, but leave an entry, since the table's size is its next id.
                table[f"{LONG_WORD_PREFIX}{local_id}"] = table.pop(token)
        return _collect_batch(segments, segment_ids, first_new_id, new_tokens)


class _ThreadWorker(threading.local):
    """Encodes batches faster, for the tokenizers whose tokens never cross a space.

    The core numbers the words between the spaces. If the tokenizer also splits off punctuation,
    that is done only once for each distinct word. Each thread has a table of its own.
    """

    def __init__(self, tokenizer: WhitespaceTokenizer | WordTokenizer) -> None:
        self._tokenizer = tokenizer
        self._start_new_table()

    def _start_new_table(self) -> None:
        self._words = core.WordTable()
        self._splits = _WordSplits(self._tokenizer)

    def __call__(self, segments: list[_Segment]) -> _EncodedBatch:
        has_too_many_words = len(self._words) >= MAX_WORKER_TOKENS
        if has_too_many_words or self._words.num_bytes() > _MAX_WORKER_TABLE_BYTES:
            self._start_new_table()

        first_new_word_id = len(self._words)
        word_ids = [
            self._words.find_or_add_all(self._tokenizer.normalise_bytes(segment.data))
            for segment in segments
        ]
        # The core puts a space after each word, including the last.
        new_words = self._words.spellings_from(first_new_word_id).tobytes().decode().split(" ")[:-1]
        if isinstance(self._tokenizer, WhitespaceTokenizer):
            return _collect_batch(segments, word_ids, first_new_word_id, new_words)

        first_new_token_id = len(self._splits.token_table)
        self._splits.add_words(new_words)
        new_tokens = _tokens_from(self._splits.token_table, first_new_token_id)
        token_ids = [self._splits.expand(ids) for ids in word_ids]
        return _collect_batch(segments, token_ids, first_new_token_id, new_tokens)


class _WordSplits:
    """Remembers the tokens of each distinct word, so that the word is split only once.

    The local ids of word w's tokens are `_token_ids[_offsets[w] : _offsets[w + 1]]`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.token_table = _new_token_table()
        self._token_ids = np.zeros(0, np.int32)
        self._offsets = np.zeros(1, np.intp)

    def add_words(self, words: list[str]) -> None:
        """Split the words that have the next word ids."""
        split = self._tokenizer.split
        splits = [[word] if word.isalpha() else split(word) for word in words]
        tokens = itertools.chain.from_iterable(splits)
        token_ids = np.fromiter(map(self.token_table.__getitem__, tokens), np.int32)
        ends = len(self._token_ids) + np.cumsum(list(map(len, splits)), dtype=np.intp)
        self._offsets = np.append(self._offsets, ends)
        self._token_ids = np.append(self._token_ids, token_ids)

    def expand(self, word_ids: Ids) -> Ids:
        """Return the local ids of the tokens of those words, one word after another."""
        ends = self._offsets.take(word_ids + 1)
        lengths = ends - self._offsets.take(word_ids)
        # For each token, how far its position in `_token_ids` is from its position in the result.
        shifts = (ends - lengths.cumsum()).repeat(lengths)
        return np.asarray(self._token_ids.take(shifts + np.arange(len(shifts))))


def _new_token_table(first_tokens: Iterable[str] = ()) -> dict[str, int]:
    """Return a table of local ids, in which looking up a new token gives it the next id."""
    first_ids = dict(zip(first_tokens, itertools.count()))
    return defaultdict(itertools.count(len(first_ids)).__next__, first_ids)


def _tokens_from(table: dict[str, int], first_id: int) -> list[str]:
    """Return a table's newest tokens, from that id up, without going through the older ones."""
    newest_first = list(itertools.islice(reversed(table), len(table) - first_id))
    return newest_first[::-1]


def _collect_batch(
    segments: list[_Segment], segment_ids: list[Ids], first_new_id: int, new_tokens: list[str]
) -> _EncodedBatch:
    """Put together a worker's result, given the local ids of each segment."""
    document_starts = []
    position = 0
    for segment, ids in zip(segments, segment_ids, strict=True):
        if segment.opens_document:
            document_starts.append(position)
        position += len(ids)
    if max(map(len, new_tokens), default=0) > MAX_WORD_LENGTH:
        new_tokens = list(map(_replace_long_word, new_tokens))
    return _EncodedBatch(
        worker_id=threading.get_native_id(),  # which differs between processes too
        local_ids=np.concatenate(segment_ids),
        first_new_id=first_new_id,
        new_tokens=new_tokens,
        document_starts=document_starts,
        byte_count=sum(segment.size for segment in segments),
    )


def _replace_long_word(token: str) -> str:
    """Return a short placeholder for a word that is too long, and any other token unchanged.

    The placeholder has a hash, so that the word can be counted without being kept. It also has the
    word's size in bytes, which is all that the price of its spelling depends on.
    """
    if len(token) <= MAX_WORD_LENGTH:
        return token
    import hashlib  # It is slow to import, and few texts have such a word.

    kept, _, num_left_out = token.encode().partition(b"\0")  # as `cut_segments` shortens a word
    digest = hashlib.blake2b(kept, digest_size=8).hexdigest()
    size = len(kept) + int(num_left_out or 0)
    return f"{LONG_WORD_PREFIX}{digest} {size}"


# Reversing lines, for a model that reads backwards


def reversed_line_positions(line_ends: Indices) -> Indices:
    """Return the position that each token has once its line is reversed. Each </s> stays last.

    `line_ends` has the position after each line's </s>. For [4, 6], the result is
    [2, 1, 0, 3, 4, 5]. Indexing by it twice restores the order.
    """
    lengths = np.diff(line_ends, prepend=0)
    # A word's old and new positions add up to those of its line's first and last words, which are
    # `end - length` and `end - 2`.
    position_sums = 2 * line_ends - lengths - 2
    positions = position_sums.repeat(lengths) - np.arange(line_ends[-1])
    positions[line_ends - 1] = line_ends - 1
    return positions


def _reverse_lines(ids: Ids, end_id: int) -> None:
    """Reverse the words of every line in place, holding only about one block in RAM."""
    line_start = 0
    for block_start in range(0, len(ids), _BLOCK_IDS):
        block = ids[block_start : block_start + _BLOCK_IDS]
        line_ends = block_start + 1 + np.flatnonzero(block == end_id)
        if len(line_ends) == 0:
            continue
        # The first line that ends in this block may have begun many blocks ago.
        first_end_mark = line_ends[0] - 1
        _reverse_in_blocks(ids[line_start:first_end_mark])
        # The others lie within the block. This slice starts with the first line's </s>, which
        # counts as an empty line, so that the slice is never empty.
        other_lines = ids[first_end_mark : line_ends[-1]]
        other_lines[:] = other_lines[reversed_line_positions(line_ends - first_end_mark)]
        line_start = line_ends[-1]


def _reverse_in_blocks(ids: Ids) -> None:
    """Reverse an array of any length in place, by swapping blocks from its two ends."""
    half = len(ids) // 2
    backwards = ids[::-1]
    for start in range(0, half, _BLOCK_IDS):
        block = slice(start, min(start + _BLOCK_IDS, half))
        front = ids[block].copy()
        ids[block] = backwards[block].copy()
        backwards[block] = front
