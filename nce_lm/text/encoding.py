"""Tokenises clean text, on every core, into a file of 32-bit ids."""

import hashlib
import re
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, count, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Ids, Indices, Integers
from nce_lm.base.errors import NceLmError
from nce_lm.base.progress import task
from nce_lm.base.workers import batched_by_size, parallel_map, threaded_map
from nce_lm.config.schema import Context
from nce_lm.io.clean import LINE_END, CleanText, split_chunks
from nce_lm.text.coverage import Coverage
from nce_lm.text.tokenizers import Tokenizer, Whitespace, Words
from nce_lm.text.vocabulary import LONG_WORD, MAX_WORD_LENGTH, Vocabulary

# A longer line reaches the tokenizer in pieces. Subword tokens can depend on where it is cut,
# so this is part of what a stored model means.
SEGMENT_BYTES = 1 << 15
TASK_BYTES = 1 << 20
# A worker starts a new table at this size, so that many workers need little memory.
MAX_WORKER_TOKENS = 300_000
MAX_DISTINCT_WORDS = 50_000_000

_BLOCK_IDS = 1 << 20
_MOST_TABLE_BYTES = 1 << 22
_LONGEST_KEPT = 2 * SEGMENT_BYTES

# Gives ids to tokens. It may be asked about the same token again.
Numbering = Callable[[list[str]], Ids]


class Tokens(NamedTuple):
    """Arrays of one shape: [tokens], or [window, sequences] in a batch."""

    inputs: Ids  # the word before each target; </s> also serves as <s>
    targets: Ids
    starts: Booleans  # where the history is forgotten
    places: Indices  # of the targets in the text


@dataclass(frozen=True)
class EncodedText:
    ids: Ids  # memory-mapped; every line ends with the id of </s>
    documents: Integers  # where each one starts in `ids`
    byte_count: int  # of the clean text

    def blocks(self) -> Iterator[Ids]:
        return (self.ids[at : at + _BLOCK_IDS] for at in range(0, len(self.ids), _BLOCK_IDS))

    def tokens(self, start: int, stop: int, end_id: int, context: Context) -> Tokens:
        targets = np.asarray(self.ids[start:stop])
        inputs = np.insert(targets[:-1], 0, self.ids[start - 1] if start else end_id)
        places = np.arange(start, start + len(targets))
        if context == "line":
            return Tokens(inputs, targets, inputs == end_id, places)
        starts = np.zeros(len(targets), bool)
        first, last = self.documents.searchsorted([start, stop])
        starts[self.documents[first:last] - start] = True
        return Tokens(inputs, targets, starts, places)


def encode(
    text: CleanText, tokenizer: Tokenizer, numbering: Numbering, file: BinaryIO, workers: int = 1
) -> EncodedText:
    """Writes the ids of a text that is not empty to `file`, in the order that the model reads
    them, and maps it.
    """
    translations: defaultdict[int, Ids] = defaultdict(lambda: np.zeros(0, np.int32))
    documents: list[int] = []
    token_count = byte_count = 0
    batches = batched_by_size(_segments(text, tokenizer), lambda x: x.size, TASK_BYTES)
    if isinstance(tokenizer, Whitespace | Words):
        results = threaded_map(_ThreadWorker(tokenizer), batches, workers)
    elif tokenizer.quick_tokens:
        results = threaded_map(_Worker(tokenizer), batches, workers)
    else:
        results = parallel_map(_Worker(tokenizer), batches, workers)
    with task("Tokenising", text.size) as update:
        for result in results:
            earlier = translations[result.worker][: result.first_new_id]
            translations[result.worker] = np.append(earlier, numbering(result.new_tokens))
            file.write(translations[result.worker].take(result.ids).data)
            documents += [token_count + start for start in result.documents]
            token_count += len(result.ids)
            byte_count += result.byte_count
            update(byte_count, f"{token_count:,} tokens")
    file.flush()
    if tokenizer.config.reverse:
        _reverse_lines(np.memmap(file, np.int32, "r+"), numbering([LINE_END])[0])
    return EncodedText(np.memmap(file, np.int32, "r"), np.array(documents, np.int64), byte_count)


def mirrored(line_ends: Indices) -> Indices:
    """Where each token is once its line is reversed. An end mark stays last."""
    lengths = np.diff(line_ends, prepend=0)
    places = (2 * line_ends - lengths - 2).repeat(lengths) - np.arange(line_ends[-1])
    places[line_ends - 1] = line_ends - 1
    return places


def encode_for_scoring(
    text: CleanText, name: str, tokenizer: Tokenizer, vocabulary: Vocabulary, workers: int = 1
) -> EncodedText:
    """Ids in a temporary file, which are negative for the words that are not known."""
    coverage = Coverage(vocabulary)
    with tempfile.TemporaryFile() as file:  # the mapping outlives it
        encoded = encode(text, tokenizer, coverage.ids_of, file, workers)
    for ids in encoded.blocks():
        coverage.count(ids)
    coverage.warn(name)
    return encoded


def encode_sample(
    text: CleanText, share: float, tokenizer: Tokenizer, vocabulary: Vocabulary
) -> EncodedText:
    """Like `encode_for_scoring`, for about that share of the text, and with no warning."""
    sample = text.sample(int(share * text.size), parts=20)
    with tempfile.TemporaryFile() as file:
        return encode(sample, tokenizer, vocabulary.scoring_ids_of, file)


def split_tokens(text: bytes, tokenizer: Tokenizer) -> Iterator[list[str]]:
    """The tokens of clean text that is in memory, in parts, exactly as `encode` finds them."""
    return (tokenizer.split(data.decode()) for data, _ in cut_segments([text], tokenizer))


class WordCounter:
    """Numbers tokens in order of appearance, until the counts are known and can rank them."""

    def __init__(self) -> None:
        self._ids: defaultdict[str, int] = defaultdict(count().__next__)

    def number(self, tokens: list[str]) -> Ids:
        ids = np.fromiter(map(self._ids.__getitem__, tokens), np.int32, len(tokens))
        if len(self._ids) > MAX_DISTINCT_WORDS:
            raise NceLmError(
                f"the corpus has more than {MAX_DISTINCT_WORDS:,} distinct words, which is the "
                "limit. Use --tokenizer bpe, or --tokenizer words with --lowercase."
            )
        return ids

    def counts(self, file: BinaryIO) -> dict[str, int]:
        """Of each token in a file of these ids."""
        counts = np.zeros(len(self._ids), np.int64)
        for ids in _blocks(file):
            np.add.at(counts, ids, 1)
        return {token: n for token, n in zip(self._ids, counts.tolist(), strict=True) if n}

    def renumber(self, file: BinaryIO, vocabulary: Vocabulary) -> None:
        """Rewrites a file of these ids, in place, with the vocabulary's."""
        final = vocabulary.known(vocabulary.ids_of(self._ids))
        for ids in _blocks(file):
            file.seek(-ids.nbytes, 1)
            file.write(final.take(ids).data)


def _blocks(file: BinaryIO) -> Iterator[Ids]:
    """Read, not mapped as `EncodedText.blocks` are, so that the ids never become resident."""
    file.seek(0)
    while block := file.read(4 * _BLOCK_IDS):
        yield np.frombuffer(block, np.int32)


def _reverse_lines(ids: Ids, end_id: int) -> None:
    """In place, a block at a time. A line that blocks share is turned from both of its ends."""
    start = 0
    for at in range(0, len(ids), _BLOCK_IDS):
        if len(ends := at + 1 + np.flatnonzero(ids[at : at + _BLOCK_IDS] == end_id)):
            line = ids[start : ends[0] - 1]
            for done in range(0, half := len(line) // 2, _BLOCK_IDS):
                head, tail = (x[done:half][:_BLOCK_IDS] for x in (line, line[::-1]))
                head[:], tail[:] = tail.copy(), head.copy()
            others, start = ids[ends[0] - 1 : ends[-1]], ends[-1]
            others[:] = others[mirrored(ends - ends[0] + 1)]


class _Segment(NamedTuple):
    data: bytes
    size: int  # in the text
    opens_document: bool


def _segments(text: CleanText, tokenizer: Tokenizer) -> Iterator[_Segment]:
    for document in text.documents():
        for index, (data, size) in enumerate(cut_segments(document, tokenizer, _LONGEST_KEPT)):
            yield _Segment(data, size, index == 0)


def cut_segments(
    blocks: Iterable[bytes], tokenizer: Tokenizer, longest: int = sys.maxsize
) -> Iterator[tuple[bytes, int]]:
    """Pieces for the tokenizer, each with its size in the text. Under `whitespace` no word is cut.
    Of one that goes on beyond the `longest` bytes, a NUL and a number stand for the rest.
    """
    held, size = list[bytes](), 0
    for data, _, closes_line in split_chunks(blocks, SEGMENT_BYTES):
        if not isinstance(tokenizer, Whitespace):
            yield data, len(data)
            continue
        if held and (end := re.search(rb"[ \n]", data)):
            missing = size - sum(map(len, held)) + end.start()
            held.append(b"\0%d" % missing if missing > end.start() else data[: end.start()])
            yield b"".join(held), size + end.start()
            data, held, size = data[end.start() :], [], 0
        if closes_line:
            yield data, len(data)
        else:
            held += [data] * (size < longest)
            size += len(data)


@dataclass(frozen=True)
class _Result:
    worker: int
    ids: Ids  # by that worker's own table
    first_new_id: int
    new_tokens: list[str]
    documents: list[int]
    byte_count: int


class _Worker(threading.local):
    """Each numbers tokens with a table of its own, and sends a token's text only once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._table: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Worker, (self._tokenizer,)

    def __call__(self, segments: list[_Segment]) -> _Result:
        tokenizer, known, quick = self._tokenizer, len(self._table), self._tokenizer.quick_tokens
        if not 0 < known < len(quick) + MAX_WORKER_TOKENS:
            self._table = defaultdict(count(len(quick)).__next__, zip(quick, count()))
            known = 0
        table, parts = self._table, list[Ids]()
        for data, _, _ in segments:
            if (ids := tokenizer.quick_ids(data)) is None:
                ids = np.fromiter(map(table.__getitem__, tokenizer.split(data.decode())), np.int32)
            parts.append(ids)
        new = list(islice(reversed(table), len(table) - known))[::-1]
        for index, token in enumerate(new, known):
            if len(token) > MAX_WORD_LENGTH:  # the table's length must stay the next id
                table[f"{LONG_WORD}{index}"] = table.pop(token)
        return _result(segments, parts, known, new)


class _ThreadWorker(threading.local):
    """The same in threads, for tokens that lie between spaces."""

    def __init__(self, tokenizer: Whitespace | Words) -> None:
        self._tokenizer, self._table, self._splits = tokenizer, core.WordTable(), _Splits()

    def __call__(self, segments: list[_Segment]) -> _Result:
        if len(self._table) >= MAX_WORKER_TOKENS or self._table.byte_count() > _MOST_TABLE_BYTES:
            self._table = core.WordTable()
        table, parts, splits_words = self._table, [], isinstance(self._tokenizer, Words)
        known = len(table)
        for data, _, _ in segments:
            parts.append(table.intern(self._tokenizer.folded_bytes(data)))
        new = table.words_from(known).tobytes().decode().split(" ")[:-1]
        if splits_words:
            known, new = self._splits.add(new, self._tokenizer, is_fresh=not known)
            parts = [*map(self._splits.tokens_of, parts)]
        return _result(segments, parts, known, new)


class _Splits:
    """The tokens of each distinct word, so that it is split only once."""

    def add(self, words: list[str], tokenizer: Tokenizer, is_fresh: bool) -> tuple[int, list[str]]:
        """Returns how many tokens were known before, and the new ones."""
        if is_fresh:
            self._table: dict[str, int] = defaultdict(count().__next__)
            self._ends, self._tokens = np.zeros(1, np.intp), np.zeros(0, np.int32)
        table, known = self._table, len(self._table)
        split = [[word] if word.isalpha() else tokenizer.split(word) for word in words]
        numbers = np.fromiter(map(table.__getitem__, chain.from_iterable(split)), np.int32)
        ends = len(self._tokens) + np.cumsum([*map(len, split)], dtype=np.intp)
        self._ends, self._tokens = np.append(self._ends, ends), np.append(self._tokens, numbers)
        return known, list(islice(reversed(table), len(table) - known))[::-1]

    def tokens_of(self, words: Ids) -> Ids:
        ends = self._ends.take(words + 1)
        sizes = ends - self._ends.take(words)
        places = (ends - sizes.cumsum()).repeat(sizes)
        return np.asarray(self._tokens.take(places + np.arange(len(places))))


def _result(segments: list[_Segment], parts: list[Ids], known: int, new: list[str]) -> _Result:
    starts = accumulate(map(len, parts), initial=0)
    documents = [start for x, start in zip(segments, starts, strict=False) if x.opens_document]
    if max(map(len, new), default=0) > MAX_WORD_LENGTH:
        new = [*map(_shortened, new)]
    byte_count = sum(segment.size for segment in segments)
    return _Result(
        threading.get_native_id(), np.concatenate(parts), known, new, documents, byte_count
    )


def _shortened(token: str) -> str:
    """Gives an absurd word a short name, so that it can be counted without being kept."""
    if len(token) <= MAX_WORD_LENGTH:
        return token
    start, _, missing = token.encode().partition(b"\0")
    name = hashlib.blake2b(start, digest_size=8).hexdigest()
    return f"{LONG_WORD}{name} {len(start) + int(missing or 0)}"
