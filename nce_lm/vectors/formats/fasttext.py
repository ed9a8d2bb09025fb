"""Reads and writes word vectors in fastText's `.bin` format.

After the header, which `storage/fasttext_file.py` handles, comes the input table. It has a row for
each word, and then one for each *bucket* that character n-grams are hashed into. A word's vector is
not stored: it is the mean of the word's row and its n-grams' buckets. Last comes the output table,
which only training needs.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from nce_lm.base.arrays import Array, Floats, Indices
from nce_lm.base.errors import log
from nce_lm.embedding.bags import NO_ROW, Bags
from nce_lm.io.symbols import END
from nce_lm.storage.fasttext_file import Buckets, Header, encode_header, read_header
from nce_lm.vectors.formats import WordDecoder
from nce_lm.vectors.subwords import NgramIndex, SubwordModel, hash_ngrams
from nce_lm.vectors.word_vectors import WordVectors, unit_rows, without_separators

_TABLE_HEADER = struct.Struct("<?2q")  # Whether a table is quantised, its rows and its columns.
_FLOAT = np.dtype("<f4")
_BLOCK_ROWS = 1 << 14  # Tables are converted this many rows at a time, which bounds the memory.

# An export has this many buckets for each n-gram, so that few collide, up to fastText's default.
_BUCKETS_PER_NGRAM = 10
_DEFAULT_BUCKETS = 2_000_000
_PROBE_WORDS = 1000  # The effect of collisions is measured on this many words.


@dataclass(frozen=True)
class HashedNgrams(NgramIndex):
    """Finds an n-gram's row as fastText does: it is its hash modulo the number of buckets."""

    lengths: range
    num_buckets: int

    def look_up(self, words: Sequence[str]) -> tuple[Indices, Array]:
        word_ids, hashes = hash_ngrams(words, self.lengths, as_fasttext=True)
        rows = hashes.astype(np.int64) % max(self.num_buckets, 1)
        if 1 in self.lengths and words:
            # fastText gives no bucket to a bracket alone. Each word's 1-grams come first.
            word_lengths = np.fromiter(map(len, words), np.intp)
            opening_brackets = word_ids.searchsorted(np.arange(len(words)))
            rows[opening_brackets] = NO_ROW
            rows[opening_brackets + word_lengths + 1] = NO_ROW
        return word_ids, rows


def read_vectors(data: Any, decode_word: WordDecoder) -> WordVectors:
    """Return the vectors in a file, given as bytes or a memory map. Its buckets are not copied.

    A damaged file raises one of `fasttext_file.DAMAGE_ERRORS`.
    """
    header = read_header(data)
    word_table, bucket_table = _read_input_table(data, header)
    ngrams = HashedNgrams(header.buckets.lengths, header.buckets.size)

    decoded = [decode_word(entry) for entry in header.entries[: header.num_words]]
    is_kept = np.array([word not in (None, END) for word in decoded])
    words: list[Any] = list(compress(decoded, is_kept))
    counts = np.array(header.counts[: header.num_words])[is_kept]

    matrix = word_table[is_kept]
    for block in _row_slices(len(words)):
        matrix[block] = ngrams.average_with_ngrams(words[block], matrix[block], bucket_table)
    if not np.isfinite(matrix).all():
        raise ValueError("one of its numbers is not finite")
    subwords = SubwordModel(ngrams, bucket_table) if ngrams.lengths else None
    return WordVectors(words, matrix, counts, subwords=subwords)


def encode_vectors(vectors: WordVectors) -> Iterator[bytes]:
    """Yield the blocks of a file in which every known word has exactly its vector."""
    vectors = replace(vectors, words=[without_separators(word) for word in vectors.words])
    num_words, dim = vectors.matrix.shape
    ngrams, bucket_table = _buckets_for_export(vectors)
    buckets = Buckets(ngrams.lengths, ngrams.num_buckets)
    yield from encode_header(vectors.words, vectors.counts.tolist(), dim, buckets)

    yield _TABLE_HEADER.pack(False, num_words + ngrams.num_buckets, dim)
    for block in _row_slices(num_words):
        # A reader computes vector = (word's row + sum) / (size + 1). Solve that for the row.
        sums, sizes = ngrams.bags(vectors.words[block]).sums_and_sizes(bucket_table)
        word_rows = (sizes + 1) * vectors.matrix[block] - sums
        yield word_rows.astype(_FLOAT).tobytes()
    for block in _row_slices(len(bucket_table)):
        yield bucket_table[block].astype(_FLOAT).tobytes()

    yield _TABLE_HEADER.pack(False, num_words, dim)  # The output table is all zeros.
    for block in _row_slices(num_words):
        yield bytes(_FLOAT.itemsize * vectors.matrix[block].size)


def _read_input_table(data: Any, header: Header) -> tuple[Floats, Floats]:
    """Return views of the words' rows and of the buckets' rows."""
    is_quantised, num_rows, dim = _TABLE_HEADER.unpack_from(data, header.tables_offset)
    if is_quantised:
        raise ValueError("it is quantised, as .ftz is. Only the .bin or the .vec can be read")
    if (
        not header.num_words
        or num_rows != header.num_words + header.buckets.size
        or dim != header.dim
    ):
        raise ValueError("its sizes do not agree")
    offset = header.tables_offset + _TABLE_HEADER.size
    table = np.frombuffer(data, _FLOAT, num_rows * dim, offset).reshape(num_rows, dim)
    return table[: header.num_words], table[header.num_words :]


def _buckets_for_export(vectors: WordVectors) -> tuple[HashedNgrams, Floats]:
    """Return how the file will hash n-grams, and its (buckets, dim) table."""
    subwords = vectors.subwords
    if not subwords:
        return HashedNgrams(range(0), 0), vectors.matrix[:0]
    if isinstance(subwords.ngrams, HashedNgrams):  # They were read from such a file.
        return subwords.ngrams, subwords.table
    num_ngrams = len(subwords.table)
    num_buckets = min(_BUCKETS_PER_NGRAM * num_ngrams + 1, max(_DEFAULT_BUCKETS, num_ngrams))
    hashed = HashedNgrams(subwords.ngrams.lengths, num_buckets)
    bucket_table = _fill_buckets(subwords, hashed, vectors.words)
    _log_effect_of_collisions(vectors, subwords, SubwordModel(hashed, bucket_table))
    return hashed, bucket_table


def _fill_buckets(subwords: SubwordModel, hashed: HashedNgrams, words: list[str]) -> Floats:
    """Give each bucket the mean of its n-grams' rows, weighted by how many words have each.

    We store only the n-grams' hashes, so their buckets are found by cutting up the words again.
    """
    _, rows = subwords.ngrams.look_up(words)
    _, buckets = hashed.look_up(words)
    has_both = (rows != NO_ROW) & (buckets != NO_ROW)
    # From here on, there is one entry for each distinct n-gram.
    rows, first_uses, num_uses = np.unique(rows[has_both], return_index=True, return_counts=True)
    buckets = buckets[has_both][first_uses]
    weights = (num_uses / np.bincount(buckets, num_uses)[buckets]).astype(np.float32)

    # The file has no place for a centre or a scale, so they are applied to the rows.
    weighted_rows = (subwords.table[rows] - subwords.centre) * subwords.scale * weights[:, None]
    bags = Bags.from_pairs(buckets, np.arange(len(buckets)), hashed.num_buckets)
    return bags.sums(weighted_rows)


def _log_effect_of_collisions(
    vectors: WordVectors, before: SubwordModel, after: SubwordModel
) -> None:
    """Tell the user how far hashing moves unseen words, made by misspelling the rarest words."""
    misspelt = map(_without_middle_letter, vectors.words[-_PROBE_WORDS:])
    unseen = [word for word in misspelt if word and vectors.find_row(word) is None]
    old_guesses = before.guess_vectors(unseen)
    new_guesses = after.guess_vectors(unseen)
    cosines = (unit_rows(old_guesses) * unit_rows(new_guesses)).sum(1)
    cosines = cosines[old_guesses.any(1)]
    if len(cosines):
        log.info(
            f"Known words keep their vectors. In {len(after.table):,} hashed buckets, an unseen "
            f"word's vector changes: its cosine with the original is {cosines.mean():.3f} on "
            f"average, and for one word in twenty it is under {np.quantile(cosines, 0.05):.3f}."
        )


def _without_middle_letter(word: str) -> str:
    middle = len(word) // 2
    return word[:middle] + word[middle + 1 :]


def _row_slices(num_rows: int) -> list[slice]:
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, num_rows, _BLOCK_ROWS)]
