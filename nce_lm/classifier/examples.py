"""The examples to train on, in temporary files, so that memory need not hold them all."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from nce_lm import core
from nce_lm.base.arrays import Array, Booleans, Doubles, Ids, Integers
from nce_lm.base.errors import log
from nce_lm.classifier.reading import Example
from nce_lm.text.cache import using_cache

# The roles of examples.
VALIDATION = -1  # from --valid
ORDINARY = 0
FIRST_OF_LABEL = 1  # one of its label's first two, which every trial must learn from
SEEN_BY_PARENT = 2  # a parent model may have learnt it, so it cannot be held out
KEPT_BY_PARENT = 3  # from the few that a parent's run has kept

HASH_RANGE = 2**32
MAX_TEXT_BYTES = 1 << 20  # Only so much of a text counts in training.

_NUM_FIRST_EXAMPLES = 2
_SEVERAL_LABELS = 1.01  # Up to this many labels for each text, second labels pass for mistakes.
_KEPT_EXAMPLES = 5000
_KEPT_BYTES = 2000  # of each
_BLOCK_EXAMPLES = 1 << 18
_BLOCK_BYTES = 4 << 20  # The core takes well under a second for these, so Ctrl-C is prompt.

Selector = Callable[[Doubles], Booleans]  # chooses examples by their split keys


@dataclass(frozen=True)
class Examples:
    """Labelled texts. Those of --valid come last.

    Each example has a *split key*: its role, plus a hash of its text from 0 to 1. Any range of the
    hashes is a fair sample. `copies.py` gives near copies the same hash, so that they stay
    together, and gives a key of NaN to an example that is not to be used.
    """

    text: Array
    edges: Integers
    labels: Ids
    label_edges: Integers
    split_keys: Doubles
    text_hashes: Array  # of 32 bits. Only exact copies share one.
    names: list[str]  # of the labels
    counts: Integers  # of each label, without the examples of --valid
    count: int  # of the examples, likewise

    def __getitem__(self, index: int) -> Example:
        labels = self.labels[self.label_edges[index] : self.label_edges[index + 1]]
        text = self.text[self.edges[index] : self.edges[index + 1]].tobytes()
        return Example(text, [self.names[label] for label in labels.tolist()])

    @property
    def texts(self) -> core.Texts:
        return core.Texts(self.text, self.edges)

    @property
    def size(self) -> int:
        """The bytes of training text."""
        return int(self.edges[self.count])

    def have_several_labels(self, parent: Mapping[str, Array]) -> bool:
        """Return whether texts have several labels here, or had for the parent model."""
        parent_had_several = not parent.get("are_exclusive", True)
        return bool(self.counts.sum() > _SEVERAL_LABELS * self.count) or parent_had_several

    def groups(self, chosen: Integers | slice) -> Array:
        """Return a 32-bit hash for each of those examples, which near copies share."""
        return (self.split_keys[chosen] % 1 * HASH_RANGE).astype(np.uint32)

    def ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the first and the end of stretches of training examples, of a few MB each."""
        first = 0
        while first < self.count:
            end = int(self.edges.searchsorted(self.edges[first] + _BLOCK_BYTES))
            end = min(end, first + _BLOCK_EXAMPLES, self.count)
            yield first, end
            first = end

    def spread_sample(self, max_examples: int) -> Integers:
        """Return the numbers of training examples that lie evenly apart, of a few MB at most."""
        affordable = 4 * _BLOCK_BYTES * self.count // self.size
        size = max(min(max_examples, affordable, self.count), 1)
        return np.arange(size) * self.count // size

    def shuffled(self, selects: Selector, seed: int = 0) -> Iterator[Integers]:
        """Yield the numbers of the selected examples in a random order, a block at a time.

        Strides of the golden ratio spread every block over the whole file, and need no table.
        """
        random = np.random.default_rng(seed)
        total = len(self.split_keys)
        stride = next(x for x in range(int(0.618 * total), total + 2) if math.gcd(x, total) == 1)
        first = int(random.integers(total))
        for start in range(0, total, _BLOCK_EXAMPLES):
            steps = np.arange(min(_BLOCK_EXAMPLES, total - start))
            block = (first + start * stride % total + steps * stride) % total
            yield random.permutation(block[selects(self.split_keys[block])])

    def few_of_each(self) -> list[Example]:
        """Return a random sample with about as many examples of each label. Long texts are cut."""
        quota = max(_KEPT_EXAMPLES // len(self.names), 2)
        taken = np.zeros(len(self.names), np.int64)
        sample = []
        for block in self.shuffled(lambda keys: keys >= ORDINARY):
            starts = self.label_edges[block]
            ends = self.label_edges[block + 1]
            may_be_needed = (taken[self.labels[starts]] < quota) | (ends - starts > 1)
            for index, start, end in np.stack([block, starts, ends], 1)[may_be_needed].tolist():
                labels = self.labels[start:end].tolist()
                if min(map(taken.item, labels)) < quota:
                    taken[labels] += 1
                    text, names = self[index]
                    sample.append(Example(text[:_KEPT_BYTES], names))
        return sample


class Sample(NamedTuple):
    """Some of the examples."""

    examples: Examples
    selects: Selector

    @property
    def size(self) -> int:
        keys = self.examples.split_keys
        blocks = np.array_split(keys, 1 + len(keys) // _BLOCK_EXAMPLES)
        return sum(int(self.selects(block).sum()) for block in blocks)

    @property
    def num_groups(self) -> int:
        """Their number, with copies counted once. It is not meant for a large sample."""
        keys = self.examples.split_keys
        keys = keys[self.selects(keys)]
        # The examples of --valid have one key, and are not compared with each other.
        return len(np.unique(keys[keys >= ORDINARY] % 1)) + int((keys < ORDINARY).sum())

    def blocks(self, seed: int = 0) -> Iterator[Integers]:
        """Yield their numbers in a random order, a block at a time."""
        return self.examples.shuffled(self.selects, seed)


class Column:
    """An array that grows at its end, in a temporary file."""

    def __init__(self, file: BinaryIO, dtype: DTypeLike) -> None:
        self._file = file
        self._dtype = np.dtype(dtype)

    def __len__(self) -> int:
        return self._file.tell() // self._dtype.itemsize

    def extend(self, values: Any) -> None:
        self._file.write(np.asarray(values, self._dtype).data)

    def mapped(self) -> Array:
        """Return the array. It stays valid after the file has been closed."""
        if len(self) == 0:
            return np.zeros(0, self._dtype)
        self._file.flush()
        return np.asarray(np.memmap(self._file, self._dtype, "r+"))


def new_columns(stack: ExitStack, *dtypes: DTypeLike) -> list[Column]:
    """Return an empty column of each type, in the cache folder. The stack closes their files."""
    folder = stack.enter_context(using_cache())
    files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in dtypes]  # noqa: SIM115
    return [Column(file, dtype) for file, dtype in zip(files, dtypes, strict=True)]


def hashes_of(texts: Iterable[bytes]) -> Array:
    """Return a 32-bit hash of each text. Runs store these, divided by HASH_RANGE."""
    return np.array([xxhash.xxh32_intdigest(text) for text in texts], np.uint32)


def store_examples(batches: Mapping[int, Iterable[list[Example]]], names: list[str]) -> Examples:
    """Read all the batches, which are given by their roles, with VALIDATION last.

    `names` are the labels that a parent model has. They keep their numbers.
    """
    numbers = {name: number for number, name in enumerate(names)}
    counts = Counter[str]()
    num_blank = 0
    num_unknown = 0
    num_training = 0

    def count_and_get_role(example: Example, role: int) -> int:
        for name in example.labels:
            numbers.setdefault(name, len(numbers))
            counts[name] += 1
        if role == ORDINARY and min(map(counts.__getitem__, example.labels)) <= _NUM_FIRST_EXAMPLES:
            return FIRST_OF_LABEL
        return role

    with ExitStack() as stack:
        columns = new_columns(stack, np.uint8, np.int64, np.int32, np.int64, np.float64, np.uint32)
        text, edges, labels, label_edges, split_keys, text_hashes = columns
        edges.extend([0])
        label_edges.extend([0])
        for role, role_batches in batches.items():
            for batch in role_batches:
                usable = [example for example in batch if example.text]
                num_blank += len(batch) - len(usable)
                if role == VALIDATION:
                    known = _with_known_labels(usable, numbers)
                    num_unknown += len(usable) - len(known)
                    usable = known
                    split_keys.extend([VALIDATION] * len(usable))
                else:
                    num_training += len(usable)
                    roles = [count_and_get_role(example, role) for example in usable]
                    hashes = hashes_of(example.text for example in usable)
                    split_keys.extend(roles + hashes / HASH_RANGE)
                    text_hashes.extend(hashes)
                texts = [example.text[:MAX_TEXT_BYTES] for example in usable]
                edges.extend(len(text) + np.cumsum([len(each) for each in texts]))
                text.extend(np.frombuffer(b"".join(texts), np.uint8))
                label_edges.extend(len(labels) + np.cumsum([len(x.labels) for x in usable]))
                labels.extend([numbers[name] for example in usable for name in example.labels])
        examples = Examples(
            text=text.mapped(),
            edges=edges.mapped(),
            labels=labels.mapped(),
            label_edges=label_edges.mapped(),
            split_keys=split_keys.mapped(),
            text_hashes=text_hashes.mapped(),
            names=list(numbers),
            counts=np.array([counts[name] for name in numbers], np.int64),
            count=num_training,
        )
    if num_blank:
        log.warning(f"{num_blank:,} of the examples have a label and no text, and are left out.")
    if num_unknown:
        log.warning(
            f"{num_unknown:,} examples of --valid have only labels that the training text lacks, "
            "and are left out."
        )
    return examples


def _with_known_labels(examples: list[Example], known: Mapping[str, int]) -> list[Example]:
    """Return the examples with only their known labels, and without those that then have none."""
    result = []
    for text, labels in examples:
        known_labels = [name for name in labels if name in known]
        if known_labels:
            result.append(Example(text, known_labels))
    return result
