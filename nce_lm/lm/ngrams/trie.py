"""Counts as a trie, which `core/trie.h` packs and reads."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids, Integers
from nce_lm.base.errors import NceLmError
from nce_lm.base.workers import cached_property
from nce_lm.lm.ngrams.counts import NONE, Matches, Ngrams

Grades = NDArray[np.uint16]  # for each n-gram: the shortest come first, and then by their words

_COLUMNS = [f"{name}.{part}" for name in ("words", "firsts", "sums") for part in ("heads", "bits")]
_LISTED_AT_ONCE = 1 << 18


class Trie:
    def __init__(self, arrays: dict[str, Array], end_id: int) -> None:
        """Raises ValueError or TypeError if reading a column could leave its memory."""
        self.arrays, self.end_id = arrays, end_id
        self.floors = arrays["floors"]  # for 0, 1, 2… words: n-grams with a lower count were pruned
        self.sizes: list[int] = arrays["sizes"].tolist()
        self.order, self.size, self.ngrams = len(self.sizes), self.sizes[0], sum(self.sizes[1:])
        columns = tuple(arrays[name] for name in _names(self.order))
        self.core = core.Trie(arrays["sizes"], columns, bool(arrays["is_whole"][0]), end_id)
        if self.floors.shape != (self.order + 1,) or self.floors.dtype != np.int64:
            raise ValueError("its floors do not fit its counts")

    @property
    def byte_count(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @cached_property
    def checked(self) -> core.Trie:
        """For walking all of it. A look-up needs no such check, so scoring does not wait for it."""
        if not self.core.is_sound():
            raise NceLmError(
                "the model's n-gram counts are damaged: they are out of order. Copy it again, or "
                "train anew."
            )
        return self.core

    def look_up(self, ids: Ids) -> Matches:
        """Of running text, which begins at the start of a line."""
        rows = self.core.look_up(np.ascontiguousarray(ids, np.int32))
        return Matches(*rows.reshape(len(ids) + 1, self.order - 1, -1)[1:].T)

    def look_up_places(self, ids: Ids, places: Integers, unk_id: int = 0) -> Matches:
        """Of any tokens of a text. A negative id is an unknown word."""
        order, ids = places.ravel().argsort(kind="stable"), np.asarray(ids)
        places = places.ravel()[order]
        # A token that does not follow the one before it is led in by its own context.
        lengths = np.where(np.diff(places, prepend=-1) == 1, 1, self.order)
        ends = lengths.cumsum() - 1
        wanted = (places - ends).repeat(lengths) + np.arange(lengths.sum())
        text = np.where(wanted < 0, self.end_id, ids.take(wanted, mode="clip"))
        found = self.look_up(np.where(text < 0, unk_id, text))
        ends[order] = ends.copy()
        return Matches._make(array.take(ends, 1) for array in found)

    def look_up_after(self, history: Sequence[int], word: int, unk_id: int = 0) -> Matches:
        text = np.array([*history[-self.order :], word], np.int32)
        return self.look_up_places(text, np.array([len(text) - 1]), unk_id)

    def spread(self, found: Matches, shares: NDArray[np.floating]) -> Floats:
        """[tokens, V]: the sum of each one's distributions, times its [tokens, parts] shares."""
        spread = np.zeros((len(shares), self.size), np.float32)
        for length, token in np.argwhere(found.kinds).tolist():
            words, counts = self.followers(found.context[length, token])
            by_count, alike = shares[token, length :: self.order - 1]
            repeats = max(counts.sum() - len(words), 1)
            spread[token, words] += by_count / repeats * (counts - 1) + alike / len(words)
        return spread

    def followers(self, context: int) -> tuple[Integers, Integers]:
        """The words that followed a context that was found, rising, and their counts."""
        words, counts = self.core.followers(int(context)).reshape(2, -1)
        return words, counts

    def find(self, words: NDArray[np.integer]) -> Integers:
        """The number and the count of each n-gram, or zeros."""
        return self.core.find(np.ascontiguousarray(words, np.int32)).reshape(2, -1)

    def listed(
        self, order: int | None = None, grades: Grades | tuple[()] = (), least: int = 0
    ) -> Iterator[Ngrams]:
        """With `grades`, only those that have at least that one, and whose contexts do."""
        walk = core.TrieWalk(self.checked, order := order or self.order, grades, least)
        while len((some := walk.next(_LISTED_AT_ONCE))[1]):
            yield Ngrams(some[0].reshape(-1, order).T, some[1])

    def pairs(self) -> tuple[Integers, Integers]:
        """Each bigram as its first word · V + its second, and its count."""
        words, counts = Ngrams.joined(self.listed(2))
        is_pair = words[1] != NONE
        return (words[0].astype(np.int64) * self.size + words[1])[is_pair], counts[is_pair]


def build_trie(
    listed: Iterable[Ngrams],
    floors: Integers,
    size: int,
    end_id: int,
    folder: Path | None = None,
    *,
    counts_prefixes: bool = False,
) -> Trie:
    """In bounded memory, by way of files with no name, which vanish however the process ends."""
    builder = core.TrieBuilder(order := len(floors) - 1, size, counts_prefixes)
    with ExitStack() as stack:
        files = {x: stack.enter_context(tempfile.TemporaryFile(dir=folder)) for x in _names(order)}

        def flush() -> None:
            for column, file in enumerate(files.values()):
                file.write(builder.take(column).data)
                file.flush()

        for words, counts in listed:
            builder.add(np.ascontiguousarray(words), np.ascontiguousarray(counts))
            flush()
        facts = {"sizes": builder.finish(), "is_whole": np.array([counts_prefixes], np.int64)}
        flush()
        arrays = {name: np.memmap(file, np.int64, "r") for name, file in files.items()}
    return Trie(arrays | facts | {"floors": floors}, end_id)


def _names(order: int) -> list[str]:
    return [f"{level}.{column}" for level in range(order) for column in _COLUMNS]
