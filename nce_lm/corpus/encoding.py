"""Tokenises clean text, on every core, into a file of 32-bit ids."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nce_lm.corpus.chunks import split_chunks
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.tokenizers import Tokenizer
from nce_lm.corpus.vocabulary import MAX_WORD_LENGTH
from nce_lm.progress import SILENT, Progress
from nce_lm.runtime.workers import batched_by_size, parallel_map

# A longer line reaches the tokenizer in pieces. Subword tokens can depend on where it is cut,
# so this is part of what a stored model means.
SEGMENT_BYTES = 1 << 17
TASK_BYTES = 1 << 21

_LONG_WORD = "long word "  # with a space, so that it is no token

# Gives ids to distinct tokens. It is also told how often each occurs.
Numbering = Callable[[list[str], NDArray[np.int64]], NDArray[np.int32]]


@dataclass(frozen=True)
class EncodedText:
    ids: NDArray[np.int32]  # memory-mapped; every line ends with the id of </s>
    documents: NDArray[np.int64]  # where each one starts in `ids`
    byte_count: int  # of the clean text


@dataclass(frozen=True)
class _Task:
    """A worker's result, numbered by its own small table so that few strings travel."""

    tokens: list[str]
    counts: NDArray[np.int64]
    ids: NDArray[np.int32]
    documents: list[int]
    byte_count: int


def encode(
    text: CleanText,
    tokenizer: Tokenizer,
    numbering: Numbering,
    file: BinaryIO,
    workers: int = 1,
    progress: Progress = SILENT,
) -> EncodedText:
    """Writes the ids of a text that is not empty to `file`, and maps it."""
    documents: list[int] = []
    token_count = byte_count = 0
    batches = batched_by_size(_segments(text), lambda segment: len(segment[1]), TASK_BYTES)
    with progress.task("Tokenising", text.size) as update:
        for task in parallel_map(partial(_tokenise, tokenizer), batches, workers):
            file.write(numbering(task.tokens, task.counts).take(task.ids).data)
            documents += [token_count + start for start in task.documents]
            token_count += len(task.ids)
            byte_count += task.byte_count
            update(byte_count, f"{token_count:,} tokens")
    file.flush()
    return EncodedText(np.memmap(file, np.int32, "r"), np.array(documents, np.int64), byte_count)


def is_long_word(token: str) -> bool:
    return token.startswith(_LONG_WORD)


def _segments(text: CleanText) -> Iterator[tuple[bool, bytes]]:
    for document in text.documents():
        for index, chunk in enumerate(split_chunks(document, SEGMENT_BYTES)):
            yield index == 0, chunk.data


def _tokenise(tokenizer: Tokenizer, segments: list[tuple[bool, bytes]]) -> _Task:
    table: defaultdict[str, int] = defaultdict(count().__next__)
    parts: list[NDArray[np.int32]] = []
    documents, token_count = [], 0
    for opens_document, data in segments:
        if opens_document:
            documents.append(token_count)
        tokens = tokenizer.split(data.decode())
        parts.append(np.fromiter(map(table.__getitem__, tokens), np.int32, len(tokens)))
        token_count += len(tokens)
    ids = np.concatenate(parts)
    tokens = [token if len(token) <= MAX_WORD_LENGTH else _stand_in(token) for token in table]
    return _Task(tokens, np.bincount(ids), ids, documents, sum(len(data) for _, data in segments))


def _stand_in(token: str) -> str:
    """A short name, so that absurd words can be counted without being kept."""
    return _LONG_WORD + hashlib.blake2b(token.encode(), digest_size=8).hexdigest()
