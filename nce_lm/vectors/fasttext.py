"""fastText's `.bin`: settings, words, and rows for those and for hashed character n-grams."""

import struct
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Array, Floats, Indices
from nce_lm.base.errors import log
from nce_lm.io.symbols import END
from nce_lm.storage import fasttext_file
from nce_lm.storage.fasttext_file import read_header
from nce_lm.vectors.space import Spelling, WordVectors, unit
from nce_lm.vectors.subwords import Bags, ngrams_of

MATRIX = struct.Struct("<?2q")
_USUAL_BUCKETS, _BUCKETS_FOR_EACH = 2_000_000, 10
_BLOCK_ROWS = 1 << 14
_TRIED_WORDS = 1000


class Buckets(NamedTuple):
    lengths: range
    size: int

    def rows_of(self, words: Sequence[str]) -> tuple[Indices, Array]:
        """The word and the bucket of each n-gram, or -1 for a bracket alone, which has none."""
        owners, hashes = ngrams_of(words, self.lengths, np.uint32(2166136261), _add_bytes)
        rows = hashes.astype(np.int64) % max(self.size, 1)
        if 1 in self.lengths and words:  # those come first, word by word
            ends = np.cumsum([len(word) + 2 for word in words])
            rows[[0, *ends[:-1], *ends - 1]] = -1
        return owners, rows


def _add_bytes(hashes: Array, codes: NDArray[np.uint32]) -> Array:
    """32-bit FNV-1a over each character's UTF-8, with each byte taken as signed."""
    characters, places = np.unique(codes, return_inverse=True)
    spelt = [chr(code).encode(errors="replace") for code in characters.tolist()]
    table = np.array(spelt, "S4").view(np.int8).reshape(-1, 4).astype(np.uint32)
    for byte in table.T[table.any(0)]:
        hashes = np.where(byte[places], (hashes ^ byte[places]) * np.uint32(16777619), hashes)
    return hashes


def read_model(data: Any, decode: Any) -> WordVectors:
    """`decode` gives a word's text, or None to leave it out."""
    dim, _, _, _, hashing, words, counts, count, _, at = read_header(data)
    buckets = Buckets(*hashing)
    is_quantised, height, width = MATRIX.unpack_from(data, at)
    if is_quantised:
        raise ValueError("it is quantised, as .ftz is. Only the .bin or the .vec can be read")
    if not (count and (height, width) == (count + buckets.size, dim)):
        raise ValueError("its sizes do not agree")
    table = np.frombuffer(data, "<f4", height * width, at + MATRIX.size).reshape(height, width)
    texts = [decode(word) for word in words[:count]]
    kept = np.array([text not in (None, END) for text in texts])
    names, matrix = [*compress(texts, kept)], table[:count][kept]
    for start in range(0, len(names), _BLOCK_ROWS):
        own = matrix[start : start + _BLOCK_ROWS]
        sums, sizes = _sums(buckets, names[start : start + _BLOCK_ROWS], table[count:])
        own[:] = (own + sums) / (sizes + 1)
    if not np.isfinite(matrix).all():
        raise ValueError("one of its numbers is not finite")
    spelling = Spelling(buckets, table[count:]) if buckets.lengths else None
    return WordVectors(names, matrix, np.array(counts[:count])[kept], None, spelling)


def encoded(vectors: WordVectors) -> Iterator[bytes]:
    """Each word's own row is chosen so that, with its buckets, it gives just the word's vector."""
    (count, dim), (buckets, table) = vectors.matrix.shape, _hashed(vectors)
    yield from fasttext_file.encode_header(
        vectors.words, vectors.counts.tolist(), dim, fasttext_file.Buckets(*buckets)
    )
    yield MATRIX.pack(False, count + buckets.size, dim)
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, count, _BLOCK_ROWS)]
    for rows in blocks:
        sums, sizes = _sums(buckets, vectors.words[rows], table)
        yield ((sizes + 1) * vectors.matrix[rows] - sums).astype("<f4").tobytes()
    for start in range(0, len(table), _BLOCK_ROWS):
        yield table[start : start + _BLOCK_ROWS].astype("<f4").tobytes()
    yield MATRIX.pack(False, count, dim)
    yield from (bytes(4 * vectors.matrix[rows].size) for rows in blocks)


def _hashed(vectors: WordVectors) -> tuple[Buckets, Floats]:
    """A bucket has the mean of its n-grams' rows, weighted by how many words have each."""
    if not (spelling := vectors.spelling):
        return Buckets(range(0), 0), vectors.matrix[:0]
    if isinstance(spelling.ngrams, Buckets):
        return spelling.ngrams, spelling.table
    ngrams = len(spelling.table)
    size = min(max(_USUAL_BUCKETS, ngrams), _BUCKETS_FOR_EACH * ngrams + 1)
    buckets, table = (
        Buckets(spelling.ngrams.lengths, size),
        np.zeros((size, vectors.matrix.shape[1]), np.float32),
    )
    ours, theirs = (x.rows_of(vectors.words)[1] for x in (spelling.ngrams, buckets))
    known = (ours >= 0) & (theirs >= 0)
    rows, firsts, weights = np.unique(ours[known], return_index=True, return_counts=True)
    places = theirs[known][firsts]
    shares = (weights / np.bincount(places, weights)[places]).astype(np.float32)
    np.add.at(
        table, places, (spelling.table[rows] - spelling.centre) * spelling.scale * shares[:, None]
    )
    _report_change(vectors, spelling, Spelling(buckets, table))
    return buckets, table


def _report_change(vectors: WordVectors, before: Spelling, after: Spelling) -> None:
    """On the rarest words, each with its middle letter left out."""
    slips = (x[: len(x) // 2] + x[len(x) // 2 + 1 :] for x in vectors.words[-_TRIED_WORDS:])
    unseen = [word for word in slips if word and vectors.find(word) is None]
    ours, theirs = before.guess(unseen), after.guess(unseen)
    if len(cosines := (unit(ours) * unit(theirs)).sum(1)[ours.any(1)]):
        log.info(
            f"Known words keep their vectors. In {len(after.table):,} hashed buckets, an unseen "
            f"word's has a cosine of {cosines.mean():.3f} with ours on average, and for one word "
            f"in twenty under {np.quantile(cosines, 0.05):.3f}."
        )


def _sums(buckets: Buckets, words: list[str], table: Floats) -> tuple[Floats, Floats]:
    """Of each word's buckets, and their number."""
    return Bags.of(*buckets.rows_of(words), len(words), False).sums(table)
