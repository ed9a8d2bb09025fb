"""Recognises copies and near copies of training texts.

A model is nearly always right about a text that it has learnt, even if a ticket number or a few
words differ. Such a text says nothing about new ones, so it must never be used to measure the model
or to calibrate it. Texts are compared by MinHash signatures, which `core/signatures.h` defines.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Booleans, Doubles, Ids, Integers
from nce_lm.base.errors import log
from nce_lm.base.progress import task
from nce_lm.base.workers import cached_property, threaded_map
from nce_lm.classifier.examples import HASH_RANGE, SEEN_BY_PARENT, Examples, hashes_of, new_columns
from nce_lm.classifier.features import alphabet, dictionary_of
from nce_lm.classifier.migrations import upgrade_trained_texts
from nce_lm.classifier.model import texts_of
from nce_lm.config.schema import ClassifierConfig
from nce_lm.storage.layout import FEATURES
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Tensors, read_tensors, write_tensors

SIGNATURES = "signatures.safetensors"  # a file of the run

# In how many of a signature's 16 places two texts must agree: to stay on one side of a split, to be
# similar, to be close, and to be copies. These were chosen on copies of `mr`, `cooking` and
# `banking77` with a word changed or a number added. Keeping too many together does little harm.
_GROUP_AGREEMENT = 7
SIMILAR_AGREEMENT = 9
_CLOSE_AGREEMENT = 12
COPY_AGREEMENT = 15
# New text is close to the training text now and then by nature: 5% of the test set of `banking77`
# is. A higher share than this shows that a file has near copies.
_NATURAL_CLOSE_SHARE = 0.12
# A text with fewer terms than this, beside boilerplate, is a copy only of the same words.
_MIN_TERMS = 8

# A group with this many members comes from a template, as the lines of a log do. New text will come
# from it too, so its lines are not kept together. A corpus with few groups needs fewer members.
_TEMPLATE_LINES = 20
_FEW_GROUPS = 50
_TEMPLATE_LINES_AMONG_FEW = 6

# A term is boilerplate if this share of the texts have it, and at least this many. Otherwise a long
# footer would make near copies of all the texts.
_BOILERPLATE_SHARE = 0.03
_BOILERPLATE_TEXTS = 30
_BOILERPLATE_SAMPLE = 10_000  # texts

_INDEXED_AT_ONCE = 1 << 17
_VALIDATED_AT_ONCE = 1 << 10


@dataclass(frozen=True)
class TrainedTexts:
    """What a run remembers of the texts that its model has learnt. An export has none of this."""

    signatures: Array  # [texts, SIGNATURE_SIZE]
    boilerplate: Ids | None  # the buckets that the signatures ignore, if there are any signatures
    # The texts' hashes, from 0 to 1 and in rising order. They find every exact copy, which an index
    # of signatures does not promise. A text whose hash is over the limit may have been learnt
    # without being listed. The limit is 0 for an export, and for a model trained from one.
    hashes: Doubles
    hash_limit: float

    @classmethod
    def none(cls) -> "TrainedTexts":
        """Return the record of a model that has learnt nothing yet."""
        return cls(np.zeros((0, core.SIGNATURE_SIZE), np.uint16), None, np.zeros(0), 1.0)

    @classmethod
    def of_run(cls, run: StoredModel) -> "TrainedTexts":
        """Read the record of a run, or of an export, which knows of no text."""
        if not run.has(SIGNATURES):
            hashes, hash_limit = upgrade_trained_texts(run.tensors(FEATURES).arrays)
            return cls(cls.none().signatures, None, hashes, hash_limit)
        assert isinstance(run, RunFolder)  # An export has no signatures.
        path = run.checked_path(SIGNATURES)
        with run.reading(SIGNATURES):
            arrays, facts = read_tensors(path)
            signatures = arrays["signatures"].reshape(-1, core.SIGNATURE_SIZE)
            return cls(signatures, arrays["boilerplate"], arrays["hashes"], facts["hash_limit"])

    def write(self, path: Path) -> None:
        """Write the run's file of signatures."""
        assert self.boilerplate is not None
        arrays = {
            "signatures": self.signatures,
            "boilerplate": self.boilerplate,
            "hashes": self.hashes,
        }
        write_tensors(path, Tensors(arrays, {"hash_limit": self.hash_limit}))

    def have_hashes(self, text_hashes: Array) -> Booleans:
        """Return which of those 32-bit hashes are among the stored ones."""
        wanted = text_hashes / HASH_RANGE
        result: Booleans = self.hashes.searchsorted(wanted, "right") > self.hashes.searchsorted(
            wanted
        )
        return result

    @cached_property
    def index(self) -> core.SignatureIndex:
        """An index of all the signatures, which is built when it is first needed."""
        index = _empty_index(self.signatures)
        for first in range(0, len(self.signatures), _INDEXED_AT_ONCE):
            end = min(first + _INDEXED_AT_ONCE, len(self.signatures))
            index.add(first, end, core.SIGNATURE_SIZE)
        return index


class CopyFinder:
    """Compares the texts of one file with those that a model has learnt. Threads may share it."""

    def __init__(self, trained: TrainedTexts, first_texts: Sequence[bytes]) -> None:
        """The file's first texts show its own boilerplate, which its copies may have gained."""
        self._trained = trained
        self._ignored_sets = []
        if trained.boilerplate is not None:
            numbers = np.arange(len(first_texts))
            own = _find_boilerplate(texts_of(first_texts), numbers, numbers.astype(np.uint32))
            both = np.union1d(trained.boilerplate, own)
            self._ignored_sets = [_as_bit_set(trained.boilerplate), _as_bit_set(both)]
            self._index = trained.index

    def agreements(self, texts: Sequence[bytes]) -> Ids:
        """Return, for each text, in how many places its signature agrees with the closest one."""
        result = np.zeros(len(texts), np.int32)
        for ignored_buckets in self._ignored_sets:
            signatures = _signatures(texts_of(texts), np.arange(len(texts)), ignored_buckets)
            result = np.maximum(result, self._index.best_agreements(signatures))
        if len(self._trained.hashes) > 0:
            result[self._trained.have_hashes(hashes_of(texts))] = core.SIGNATURE_SIZE
        return result


def agreement_to_leave_out(histogram: Integers) -> int:
    """Return the agreement from which a file's texts must not be measured.

    The histogram counts the file's texts by their agreement with the trained ones. Copies are
    always left out, and similar texts only if the file has more of them than new text would.
    """
    num_close = histogram[_CLOSE_AGREEMENT:COPY_AGREEMENT].sum()
    has_near_copies = num_close > _NATURAL_CLOSE_SHARE * histogram[:COPY_AGREEMENT].sum()
    return SIMILAR_AGREEMENT if has_near_copies else COPY_AGREEMENT


def histogram_of(agreements: Ids) -> Integers:
    """Return how many texts have each possible agreement."""
    return np.bincount(agreements, minlength=core.SIGNATURE_SIZE + 1)


class Grouping(NamedTuple):
    """What the search for copies among the training examples has found."""

    trained_texts: TrainedTexts  # what the new model will have learnt
    copies_per_text: int  # the mean number of distinct texts in a group of near copies, rounded


def keep_copies_together(examples: Examples, parent: TrainedTexts, threads: int) -> Grouping:
    """Change the examples' split keys so that no copy of a learnt text is ever held out.

    Near copies get one key. Whatever the parent model may have learnt gets the role
    SEEN_BY_PARENT, and copies among the examples of --valid are put out of use.
    """
    # Signatures can be compared only if they ignore the same terms.
    boilerplate = parent.boilerplate
    if boilerplate is None:
        sample = examples.spread_sample(_BOILERPLATE_SAMPLE)
        boilerplate = _find_boilerplate(examples.texts, sample, examples.groups(sample))
    signatures = _signatures_of_all(examples, boilerplate, threads)
    leader_of, is_from_template = _find_groups(examples, signatures)
    for first, end in examples.ranges():
        is_known = _known_to_parent(parent, signatures[first:end], examples.text_hashes[first:end])
        _raise_leaders_roles(examples.split_keys, leader_of[first:end], first, is_known)
    _follow_leaders(examples, leader_of)

    # A new line from a template is a new text, so templates leave no signatures.
    with ExitStack() as stack:
        (column,) = new_columns(stack, np.uint16)
        column.extend(parent.signatures)
        for first, end in examples.ranges():
            column.extend(signatures[first:end][~is_from_template[first:end]])
        all_signatures = column.mapped().reshape(-1, core.SIGNATURE_SIZE)
    hashes = np.union1d(parent.hashes, examples.text_hashes / HASH_RANGE)
    trained = TrainedTexts(all_signatures, boilerplate, hashes, parent.hash_limit)
    _drop_learnt_validation_examples(examples, trained)

    num_groups = len(np.unique(examples.groups(slice(examples.count))))
    return Grouping(trained, round(len(np.unique(examples.text_hashes)) / num_groups))


def _find_groups(examples: Examples, signatures: Array) -> tuple[Integers, Booleans]:
    """Return each training example's leader, and whether the example comes from a template.

    A group's leader is its first member. The lines of a template are their own leaders.
    """
    index = _empty_index(signatures)
    leader_of = np.concatenate(
        [index.add(first, end, _GROUP_AGREEMENT) for first, end in examples.ranges()]
    )
    sizes = np.bincount(leader_of)
    has_few_groups = np.count_nonzero(sizes) < _FEW_GROUPS
    min_lines = _TEMPLATE_LINES_AMONG_FEW if has_few_groups else _TEMPLATE_LINES
    is_from_template = (sizes >= min_lines)[leader_of]
    leader_of[is_from_template] = np.flatnonzero(is_from_template)
    return leader_of, is_from_template


def _find_boilerplate(texts: core.Texts, chosen: Integers, groups: Array) -> Ids:
    """Return the buckets of the words and pairs that very many of the chosen texts have."""
    cells = np.zeros(core.BUCKETS, np.uint32)
    dictionary = dictionary_of(ClassifierConfig(pairs=True), reference_length=1)
    dictionary.count(texts, chosen, groups, cells, cells)
    min_texts = max(int(_BOILERPLATE_SHARE * len(chosen)), _BOILERPLATE_TEXTS)
    return np.flatnonzero(cells >= min_texts << core.COUNT_SHIFT).astype(np.int32)


def _as_bit_set(buckets: Ids) -> Array:
    bits = np.zeros(core.BUCKETS // 8, np.uint8)
    np.bitwise_or.at(bits, buckets // 8, (1 << buckets % 8).astype(np.uint8))
    return bits


def _signatures(texts: core.Texts, chosen: Integers, ignored_buckets: Array) -> Array:
    signatures = alphabet().signatures(texts, chosen, ignored_buckets, _MIN_TERMS)
    return signatures.reshape(-1, core.SIGNATURE_SIZE)


def _signatures_of_all(examples: Examples, boilerplate: Ids, threads: int) -> Array:
    """Return the signatures of the training examples, in a temporary file."""
    ignored_buckets = _as_bit_set(boilerplate)

    def of_range(bounds: tuple[int, int]) -> Array:
        return _signatures(examples.texts, np.arange(*bounds), ignored_buckets)

    with ExitStack() as stack, task("Finding copies", examples.count) as update:
        (column,) = new_columns(stack, np.uint16)
        for signatures in threaded_map(of_range, examples.ranges(), threads):
            column.extend(signatures)
            update(len(column) // core.SIGNATURE_SIZE)
        return column.mapped().reshape(-1, core.SIGNATURE_SIZE)


def _empty_index(signatures: Array) -> core.SignatureIndex:
    """Return an index that has room for all the signatures, and holds none of them yet."""
    num_slots = core.SLOTS_PER_SIGNATURE * max(len(signatures), 1)
    return core.SignatureIndex(signatures, np.zeros(num_slots, np.uint32))


def _known_to_parent(parent: TrainedTexts, signatures: Array, text_hashes: Array) -> Booleans:
    """Return which of some texts the parent may have learnt."""
    may_be_learnt: Booleans = parent.have_hashes(text_hashes)
    may_be_learnt |= text_hashes / HASH_RANGE >= parent.hash_limit
    if len(parent.signatures) > 0:
        may_be_learnt |= parent.index.best_agreements(signatures) >= SIMILAR_AGREEMENT
    return may_be_learnt


def _raise_leaders_roles(
    keys: Doubles, leader_of: Integers, first: int, is_known: Booleans
) -> None:
    """Give each leader its group's highest role, up to SEEN_BY_PARENT.

    The batch starts at the example `first`.
    """
    roles = np.minimum(keys[first : first + len(leader_of)] // 1, SEEN_BY_PARENT)
    roles[is_known] = SEEN_BY_PARENT
    np.maximum.at(keys, leader_of, roles + keys[leader_of] % 1)


def _follow_leaders(examples: Examples, leader_of: Integers) -> None:
    """Give each training example its leader's hash, and at least its leader's role."""
    keys = examples.split_keys
    for first, end in examples.ranges():
        leaders_keys = keys[leader_of[first:end]]
        roles = np.maximum(keys[first:end] // 1, np.minimum(leaders_keys // 1, SEEN_BY_PARENT))
        keys[first:end] = roles + leaders_keys % 1


def _drop_learnt_validation_examples(examples: Examples, trained: TrainedTexts) -> None:
    """Give a split key of NaN to the examples of --valid that are copies of learnt texts."""
    keys = examples.split_keys
    agreements = np.zeros(len(keys) - examples.count, np.int32)
    finder = None
    for first in range(0, len(agreements), _VALIDATED_AT_ONCE):
        numbers = range(examples.count, len(keys))[first : first + _VALIDATED_AT_ONCE]
        texts = [examples[number].text for number in numbers]
        finder = finder or CopyFinder(trained, texts)
        agreements[first : first + len(texts)] = finder.agreements(texts)
    are_learnt = agreements >= agreement_to_leave_out(histogram_of(agreements))
    keys[examples.count :][are_learnt] = np.nan
    num_dropped = int(are_learnt.sum())
    if num_dropped:
        log.warning(
            f"{num_dropped:,} examples of --valid are copies or near copies of training texts, and "
            "are left out."
        )
