"""Recognises copies and near copies of training texts.

A model is nearly always right about a text that it has learnt, even if a ticket number or a few
words differ. Such a text says nothing about new ones, so it must never be used to measure the model
or to calibrate it.

Exact copies are found by a hash. Near copies are found by MinHash *signatures* of 16 numbers, which
`core/classifier/signatures.h` defines. The *agreement* of two texts is the number of positions at
which their signatures are equal, so it estimates 16 times the Jaccard similarity of their terms.
Signatures ignore *boilerplate*: the terms that very many texts have, such as those of a footer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import xxhash

from nce_lm import core
from nce_lm.base.arrays import Array, Booleans, Doubles, Ids, Integers
from nce_lm.base.properties import cached_property
from nce_lm.classifier.counting import count_buckets
from nce_lm.classifier.features import alphabet, build_dictionary, pack_texts
from nce_lm.classifier.migrations import upgrade_trained_texts
from nce_lm.config.schema import ClassifierConfig
from nce_lm.storage.layout import FEATURES
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Tensors, read_tensors, write_tensors

SIGNATURES = "signatures.safetensors"  # The file of a run folder that holds its `TrainedTexts`.

HASH_RANGE = 2**32
MAX_TEXT_BYTES = 1 << 20  # Training learns only so much of a text, and only so much is compared.

# Each of these is the lowest agreement that has its effect. They were chosen on copies of the sets
# `mr`, `cooking` and `banking77` with a word changed or a number added.
GROUP_AGREEMENT = 7  # The texts stay on one side of a split. Grouping too many does little harm.
SIMILAR_AGREEMENT = 9  # The text is not measured, if its file has near copies.
_CLOSE_AGREEMENT = 12  # The text is a sign that its file has near copies.
COPY_AGREEMENT = 15  # The text is never measured.
# New text is close to the training text now and then by nature: 5% of the test set of `banking77`
# is. A higher fraction than this shows that a file has near copies.
_NATURAL_CLOSE_FRACTION = 0.12
# A text with fewer terms than this, besides boilerplate, could resemble another by chance. So it
# matches only a text with the same sequence of words.
_MIN_TERMS = 8

# A term is boilerplate if this fraction of the texts have it, and at least this many. Otherwise a
# long footer would make near copies of all the texts.
_BOILERPLATE_FRACTION = 0.03
_MIN_BOILERPLATE_TEXTS = 30

_INDEXED_AT_ONCE = 1 << 17  # Ctrl-C is noticed only between calls to the core.


@dataclass(frozen=True)
class TrainedTexts:
    """What a run remembers of the texts that its model has learnt. An export has none of this."""

    signatures: Array  # [texts, SIGNATURE_SIZE]
    boilerplate: Ids | None  # The buckets that the signatures ignore, if there are any signatures.
    # Each text's hash divided by HASH_RANGE, so in [0, 1), in rising order. They find every exact
    # copy, which an index of signatures does not promise.
    hashes: Doubles
    # A text whose hash is at least this may have been learnt without being listed. The limit is 1
    # if the list is complete. It is 0 for an export, and for a model that was trained from one.
    hash_limit: float

    @classmethod
    def empty(cls) -> Self:
        """Return what a model remembers that has learnt nothing yet."""
        return cls.from_hashes(np.zeros(0), hash_limit=1.0)

    @classmethod
    def from_hashes(cls, hashes: Doubles, hash_limit: float) -> Self:
        """Return what a model remembers that has no signatures."""
        no_signatures = np.zeros((0, core.SIGNATURE_SIZE), np.uint16)
        return cls(no_signatures, boilerplate=None, hashes=hashes, hash_limit=hash_limit)

    def write(self, path: Path) -> None:
        """Write the file that `read_trained_texts` reads."""
        assert self.boilerplate is not None
        arrays = {
            "signatures": self.signatures,
            "boilerplate": self.boilerplate,
            "hashes": self.hashes,
        }
        write_tensors(path, Tensors(arrays, {"hash_limit": self.hash_limit}))

    def are_listed(self, text_hashes: Array) -> Booleans:
        """Return which of those 32-bit hashes belong to texts that the model has learnt."""
        fractions = text_hashes / HASH_RANGE
        starts = self.hashes.searchsorted(fractions, "left")
        ends = self.hashes.searchsorted(fractions, "right")
        result: Booleans = ends > starts
        return result

    @cached_property
    def index(self) -> core.SignatureIndex:
        """An index of all the signatures, which is built when it is first needed."""
        index = new_index(self.signatures)
        # `add` skips a signature that agrees so well with an indexed one: here, only an equal one.
        min_agreement = core.SIGNATURE_SIZE
        for first in range(0, len(self.signatures), _INDEXED_AT_ONCE):
            end = min(first + _INDEXED_AT_ONCE, len(self.signatures))
            index.add(first, end, min_agreement)
        return index


def read_trained_texts(stored: StoredModel) -> TrainedTexts:
    """Return what a run folder or an exported file remembers of its training texts."""
    if not (isinstance(stored, RunFolder) and stored.has(SIGNATURES)):
        hashes, hash_limit = upgrade_trained_texts(stored.tensors(FEATURES).arrays)
        return TrainedTexts.from_hashes(hashes, hash_limit)
    path = stored.checked_path(SIGNATURES)
    with stored.reading(SIGNATURES):
        arrays, facts = read_tensors(path)
        return TrainedTexts(
            signatures=arrays["signatures"].reshape(-1, core.SIGNATURE_SIZE),
            boilerplate=arrays["boilerplate"],
            hashes=arrays["hashes"],
            hash_limit=facts["hash_limit"],
        )


class CopyFinder:
    """Compares the texts of one file with those that a model has learnt. Threads may share it.

    A copy may have gained boilerplate that the training text lacked. So each text is compared
    twice: without the training text's boilerplate, and then without the file's too.
    """

    def __init__(self, trained: TrainedTexts, first_texts: Sequence[bytes]) -> None:
        """`first_texts` are a sample of the file, in which its boilerplate is looked for."""
        self._trained = trained
        self._ignored_bit_sets = []
        if trained.boilerplate is not None:
            indices = np.arange(len(first_texts))
            sizes = np.array([len(text) for text in first_texts], np.int64)
            file_boilerplate = find_boilerplate(pack_texts(first_texts), indices, sizes, threads=1)
            all_boilerplate = np.union1d(trained.boilerplate, file_boilerplate)
            self._ignored_bit_sets = [as_bit_set(trained.boilerplate), as_bit_set(all_boilerplate)]
            self._index = trained.index  # It is built now, so that threads do not race to do it.

    def agreements(self, texts: Sequence[bytes]) -> Ids:
        """Return each text's agreement with the closest of the trained texts."""
        agreements = np.zeros(len(texts), np.int32)
        for ignored in self._ignored_bit_sets:
            signatures = compute_signatures(pack_texts(texts), np.arange(len(texts)), ignored)
            agreements = np.maximum(agreements, self._index.best_agreements(signatures))
        if len(self._trained.hashes) > 0:
            agreements[self._trained.are_listed(hash_texts(texts))] = core.SIGNATURE_SIZE
        return agreements


def agreement_histogram(agreements: Ids) -> Integers:
    """Return how many texts have each possible agreement."""
    return np.bincount(agreements, minlength=core.SIGNATURE_SIZE + 1)


def choose_leave_out_threshold(histogram: Integers) -> int:
    """Return the agreement from which a file's texts must not be measured.

    The histogram counts the file's texts by their agreement with the trained ones. Copies are
    always left out. Similar texts are too if the file has more close ones than new text would.
    """
    num_close = histogram[_CLOSE_AGREEMENT:COPY_AGREEMENT].sum()
    num_without_copies = histogram[:COPY_AGREEMENT].sum()
    has_near_copies = num_close > _NATURAL_CLOSE_FRACTION * num_without_copies
    return SIMILAR_AGREEMENT if has_near_copies else COPY_AGREEMENT


def hash_texts(texts: Iterable[bytes]) -> Array:
    """Return a 32-bit hash of each text."""
    return np.array([xxhash.xxh32_intdigest(text) for text in texts], np.uint32)


def differs_from_previous(values: Array) -> Booleans:
    """Return which of the values are not equal to the one just before. The first is not."""
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def sorted_distinct(values: Array) -> Array:
    """Return what `np.unique` would. From NumPy 2.3 on, that is many times slower for hashes."""
    in_order = np.sort(values)
    return in_order[differs_from_previous(in_order)]


def find_boilerplate(texts: core.Texts, indices: Integers, sizes: Integers, threads: int) -> Ids:
    """Return the buckets of the words and pairs that very many of the texts at `indices` have.

    `sizes` has the number of bytes in each of those texts.
    """
    dictionary = build_dictionary(ClassifierConfig(pairs=True), reference_length=1)
    counts = count_buckets(dictionary, texts, indices, sizes, threads).ordinary
    min_texts = max(int(_BOILERPLATE_FRACTION * len(indices)), _MIN_BOILERPLATE_TEXTS)
    return np.flatnonzero(counts >= min_texts).astype(np.int32)


def as_bit_set(buckets: Ids) -> Array:
    """Return bytes with one bit for every possible bucket, which is set for these."""
    bit_set = np.zeros(core.NUM_BUCKETS // 8, np.uint8)
    np.bitwise_or.at(bit_set, buckets // 8, (1 << (buckets % 8)).astype(np.uint8))
    return bit_set


def compute_signatures(texts: core.Texts, indices: Integers, ignored_bit_set: Array) -> Array:
    """Return the signatures of the texts at `indices`, as [indices, SIGNATURE_SIZE]."""
    signatures = alphabet().compute_signatures(texts, indices, ignored_bit_set, _MIN_TERMS)
    return signatures.reshape(-1, core.SIGNATURE_SIZE)


def new_index(signatures: Array) -> core.SignatureIndex:
    """Return an index that has room for all the signatures, and holds none of them yet.

    Its `add(first, end, min_agreement)` goes through those rows in order. A row that agrees so well
    with an indexed row is skipped, and any other is indexed. It returns, for each, the indexed row
    that stands for it.
    """
    num_slots = core.SLOTS_PER_SIGNATURE * max(len(signatures), 1)
    return core.SignatureIndex(signatures, np.zeros(num_slots, np.uint32))
