"""The header of fastText's binary files, `.bin` and `.ftz`.

Such a file holds either word vectors or a classifier. Both kinds have the same parts, in order:

1. the settings of training
2. the dictionary: the words and then the labels, each with its count
3. if the model was pruned, the buckets that it kept
4. the input table: a row for each word, and then one for each bucket of hashed n-grams
5. the output table

This module handles the first three, which it calls the header. The tables are read by
`vectors/fasttext.py` and `classifier/fasttext.py`.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array

MAGIC = (793712314).to_bytes(4, "little")  # The first bytes of every such file.
DAMAGE_ERRORS = (ValueError, OverflowError, struct.error)  # What reading a damaged file may raise.

_OLDEST_VERSION = 11
_NEWEST_VERSION = 12
_LONGEST_NGRAM = 100  # In characters. A damaged file may give any length.
_NOT_PRUNED = -1  # In place of the number of kept buckets.

# fastText's codes for a loss, for two kinds of model, and for a dictionary's entry that is a word.
_NEGATIVE_SAMPLING = 2
_SKIPGRAM = 2
_SUPERVISED = 3
_WORD_ENTRY = 0

# The fields of `_Settings`.
_SETTINGS = struct.Struct("<4s13id")
# The numbers of entries, words, labels, tokens of training text, and kept buckets.
_DICTIONARY_SIZES = struct.Struct("<3i2q")
# An entry's count and its type. They follow its text, which ends in a zero byte.
_ENTRY = struct.Struct("<qb")


class Buckets(NamedTuple):
    """Character n-grams of these `lengths` are hashed into `size` rows of the input table."""

    lengths: range
    size: int


class Header(NamedTuple):
    """Everything in a file that comes before its tables."""

    dim: int
    word_ngrams: int  # The longest run of words that a classifier hashes as one feature.
    loss: int  # fastText's code: 1 for hs, 2 for ns, 3 for softmax, and 4 for ova.
    is_supervised: bool
    buckets: Buckets
    entries: list[bytes]  # The words, and then the labels.
    counts: list[int]  # How often each entry occurred in training.
    num_words: int  # How many of the entries are words.
    kept_buckets: Array | None  # (kept buckets, 2): each bucket and its row. None if all were kept.
    tables_offset: int  # The offset in bytes at which the input table starts.


class _Settings(NamedTuple):
    """The start of a file. The defaults are fastText's, and matter only to further training."""

    magic: bytes = MAGIC
    version: int = _NEWEST_VERSION
    dim: int = 100
    window: int = 5
    epochs: int = 5
    min_count: int = 5
    negatives: int = 5
    word_ngrams: int = 1
    loss: int = _NEGATIVE_SAMPLING
    model: int = _SKIPGRAM
    num_buckets: int = 0
    min_ngram: int = 0
    max_ngram: int = 0
    rate_update_interval: int = 100
    subsample: float = 1e-4


def read_header(data: Any) -> Header:
    """Return the header of a file, given as bytes or a memory map.

    A damaged file raises one of `DAMAGE_ERRORS`.
    """
    settings = _Settings(*_SETTINGS.unpack_from(data))
    num_entries, num_words, _, _, num_kept = _DICTIONARY_SIZES.unpack_from(data, _SETTINGS.size)
    if not _OLDEST_VERSION <= settings.version <= _NEWEST_VERSION:
        raise ValueError(f"it is in version {settings.version} of that format")

    offset = _SETTINGS.size + _DICTIONARY_SIZES.size
    entries, counts, offset = _read_entries(data, offset, num_entries)
    if not 0 <= num_words <= num_entries or settings.num_buckets < 0 or settings.dim <= 0:
        raise ValueError("its sizes do not agree")

    kept_buckets = np.frombuffer(data, "<i4", 2 * max(num_kept, 0), offset).reshape(-1, 2)
    return Header(
        dim=settings.dim,
        word_ngrams=settings.word_ngrams,
        loss=settings.loss,
        is_supervised=settings.model == _SUPERVISED,
        buckets=_buckets(settings),
        entries=entries,
        counts=counts,
        num_words=num_words,
        kept_buckets=kept_buckets if num_kept >= 0 else None,
        tables_offset=offset + kept_buckets.nbytes,
    )


def encode_header(
    words: Sequence[str], counts: Sequence[int], dim: int, buckets: Buckets
) -> Iterator[bytes]:
    """Yield the header of a file of word vectors, in pieces."""
    settings = _Settings(dim=dim, num_buckets=buckets.size)
    if buckets.size:
        settings = settings._replace(min_ngram=buckets.lengths[0], max_ngram=buckets.lengths[-1])
    yield _SETTINGS.pack(*settings)
    yield _DICTIONARY_SIZES.pack(len(words), len(words), 0, sum(counts), _NOT_PRUNED)
    for word, count in zip(words, counts, strict=True):
        yield word.encode() + b"\0" + _ENTRY.pack(max(count, 1), _WORD_ENTRY)


def _read_entries(data: Any, offset: int, num_entries: int) -> tuple[list[bytes], list[int], int]:
    """Return the dictionary's entries, their counts, and the offset that follows them."""
    entries = []
    counts = []
    for _ in range(num_entries):
        end = data.find(b"\0", offset)
        if end < 0:
            raise ValueError("it ends among its words")
        entries.append(data[offset:end])
        counts.append(_ENTRY.unpack_from(data, end + 1)[0])
        offset = end + 1 + _ENTRY.size
    return entries, counts, offset


def _buckets(settings: _Settings) -> Buckets:
    longest = min(settings.max_ngram, _LONGEST_NGRAM)
    if settings.version == _OLDEST_VERSION and settings.model == _SUPERVISED:
        longest = 0  # Those classifiers had no character n-grams, whatever their settings say.
    if not settings.num_buckets:
        longest = 0
    return Buckets(range(max(settings.min_ngram, 1), longest + 1), settings.num_buckets)
