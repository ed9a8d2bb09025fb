"""The examples to train on, in temporary files, so that memory does not grow with their number."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from nce_lm import core
from nce_lm.arrays import Array, Flags, Ids, Numbers
from nce_lm.classifier.reading import Example
from nce_lm.corpus.cache import using_cache
from nce_lm.errors import log

# The whole part of a lot. The examples of --valid; the usual ones; each label's first two, which
# trials need; those that a parent may have learnt; and the cut copies that it kept.
GIVEN, USUAL, FIRST, LEARNT, KEPT = range(-1, 4)
MOST_BYTES = 1 << 20  # of a text that count in training

_FIRST = 2
_SEVERAL = 1.01  # labels for each text, above which they are no slips
_MOST_HASHES = 100_000
_KEPT, _KEPT_BYTES = 5000, 2000  # to train further with: in all, and of each
_BLOCK = 1 << 18


@dataclass(frozen=True)
class Examples:
    """Each has a *lot*, whose fraction is a hash of its text. A range of those is a fair sample, in
    which copies stay together.
    """

    text: Array
    edges: Numbers
    labels: Ids
    label_edges: Numbers
    lots: Array
    names: list[str]  # of the labels
    counts: Numbers  # of each, but for those of --valid
    count: int  # likewise

    @classmethod
    def of(
        cls, batches: Mapping[int, Iterable[list[Example]]], names: list[str], learnt: Array | None
    ) -> "Examples":
        """`batches` are by the whole part of their lots, with those GIVEN last. A parent has
        `names`, and has `learnt` texts with those hashes, or with any if they are not known.
        """
        numbers, counts = {name: n for n, name in enumerate(names)}, Counter[str]()
        kinds: list[Any] = [np.uint8, np.int64, np.int32, np.int64, np.float64]
        blank = unknown = count = 0
        old = set() if learnt is None else {*learnt.tolist()}
        unsure = 0 if learnt is None else max(old) if len(old) == _MOST_HASHES else 1

        def lot_of(example: Example, role: int) -> float:
            for name in example.labels:
                numbers.setdefault(name, len(numbers))
                counts[name] += 1
            hashed = xxhash.xxh32_intdigest(example.text) / 2**32
            if hashed in old or hashed >= unsure:
                return max(role, LEARNT) + hashed
            is_first = min(map(counts.__getitem__, example.labels)) <= _FIRST
            return max(role, FIRST * is_first) + hashed

        with using_cache() as folder, ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in kinds]
            for file in files[1::2]:
                file.write(bytes(8))  # the first edge
            for role, some in ((role, x) for role, each in batches.items() for x in each):
                blank += len(some) - len(some := [x for x in some if x.text])
                if role == GIVEN:
                    known = [Example(x, [y for y in labels if y in numbers]) for x, labels in some]
                    unknown += len(some) - len(some := [x for x in known if x.labels])
                lots = [GIVEN if role == GIVEN else lot_of(x, role) for x in some]
                count += len(some) * (role != GIVEN)
                texts = [x.text[:MOST_BYTES] for x in some]
                columns = (
                    np.frombuffer(b"".join(texts), np.uint8),
                    files[0].tell() + np.cumsum([*map(len, texts)]),
                    [numbers[name] for x in some for name in x.labels],
                    files[2].tell() // 4 + np.cumsum([len(x.labels) for x in some]),
                    lots,
                )
                for file, column, kind in zip(files, columns, kinds, strict=True):
                    file.write(np.asarray(column, kind).data)
                    file.flush()
            arrays = [
                np.asarray(np.memmap(file, kind, "r")) if file.tell() else np.zeros(0, kind)
                for file, kind in zip(files, kinds, strict=True)
            ]
        if blank:
            log.warning(f"{blank:,} of the examples have a label and no text, and are left out.")
        if unknown:
            log.warning(
                f"{unknown:,} examples of --valid have only labels that the training text lacks, "
                "and are left out."
            )
        text, edges, labels, label_edges, stored = arrays
        totals = np.array([counts[x] for x in numbers], np.int64)
        return cls(text, edges, labels, label_edges, stored, [*numbers], totals, count)

    def __getitem__(self, index: int) -> Example:
        labels = self.labels[self.label_edges[index] : self.label_edges[index + 1]]
        text = self.text[self.edges[index] : self.edges[index + 1]].tobytes()
        return Example(text, [self.names[x] for x in labels.tolist()])

    @property
    def texts(self) -> core.Texts:
        return core.Texts(self.text, self.edges)

    @property
    def size(self) -> int:
        return int(self.edges[self.count])

    def have_several_labels(self, parent: Mapping[str, Array]) -> bool:
        """Or had, for a `parent` with those weights."""
        return self.counts.sum() > _SEVERAL * self.count or not parent.get("are_exclusive", True)

    def count_of(self, takes: Callable[[Array], Flags]) -> int:
        blocks = np.array_split(self.lots, 1 + len(self.lots) // _BLOCK)
        return sum(int(takes(lots).sum()) for lots in blocks)

    def are_new(self, count: int) -> bool:
        """Whether at least so many different ones are sure to be."""
        lots = self.lots[: self.count]
        return len(np.unique(lots[lots < LEARNT] % 1)) >= count

    def lowest_hashes(self, others: Array) -> Array:
        """With those, so that further training can tell which texts are new."""
        for start in range(0, self.count, _BLOCK):
            lots = self.lots[: self.count][start : start + _BLOCK]
            others = np.union1d(others, lots[lots < KEPT] % 1)[:_MOST_HASHES]
        return others

    def shuffled(self, takes: Callable[[Array], Flags], seed: int = 0) -> Iterator[Numbers]:
        """The numbers of those whose lots it `takes`, a block at a time. Strides of the
        golden ratio spread every block over the whole file, and need no table.
        """
        random, total = np.random.default_rng(seed), len(self.lots)
        stride = next(x for x in range(int(0.618 * total), total + 2) if math.gcd(x, total) == 1)
        first = int(random.integers(total))
        for start in range(0, total, _BLOCK):
            steps = np.arange(min(_BLOCK, total - start))
            some = (first + start * stride % total + steps * stride) % total
            yield random.permutation(some[takes(self.lots[some])])

    def few_of_each(self) -> Iterator[Example]:
        most, taken = max(_KEPT // len(self.names), 2), np.zeros(len(self.names), np.int64)
        for block in self.shuffled(lambda lots: lots >= USUAL):
            starts, ends = self.label_edges[block], self.label_edges[block + 1]
            is_open = (taken[self.labels[starts]] < most) | (ends - starts > 1)
            for index, start, end in np.stack([block, starts, ends], 1)[is_open].tolist():
                labels = self.labels[start:end].tolist()
                if min(map(taken.item, labels)) < most:
                    taken[labels] += 1
                    yield (example := self[index])._replace(text=example.text[:_KEPT_BYTES])
