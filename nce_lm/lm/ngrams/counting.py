"""Counts a corpus of any length on every core, in bounded memory.

Each place in the text starts one longest n-gram. The places are dealt into parts by their first
words, by way of a file. Each part is then sorted by itself, and the parts in turn are the trie.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Ids, Integers
from nce_lm.base.errors import ConfigError
from nce_lm.base.progress import Update, ignore
from nce_lm.base.workers import threaded_map
from nce_lm.lm.ngrams.counts import Ngrams
from nce_lm.lm.ngrams.trie import Trie, build_trie

MOST_TOKENS = 4_000_000_000  # a trie's sums have 32 bits

_STRETCH = 1 << 16  # a part of a corpus is counted in stretches of up to this many tokens
_DEALT_AT_ONCE = 1 << 19
_PART = 1 << 17  # places, unless that would make too many parts
_MOST_PARTS = 4096
_SAMPLES_PER_PART = 32
_DEALING = 0.25  # of the time


class Counted(NamedTuple):
    """Which places of a corpus are counted: all, or about `most`, from all over it.

    An n-gram's place is that of its second word, since its first may be the start of a line.
    """

    tokens: int
    most: int

    def pattern(self) -> tuple[int, int]:
        """The length of a stretch and how many of its first places are counted, or 0 for all."""
        if self.most >= self.tokens:
            return 0, 0
        stretch = math.ceil(self.tokens / math.ceil(self.tokens / _STRETCH))
        return stretch, math.ceil(stretch * self.most / self.tokens)

    def includes(self, places: Integers) -> Booleans:
        stretch, counted = self.pattern()
        return places % stretch < counted if stretch else np.ones(places.shape, bool)


def count_ngrams(
    ids: Ids,
    order: int,
    end_id: int,
    size: int,
    most: int = MOST_TOKENS,
    threads: int = 1,
    folder: Path | None = None,
    update: Update = ignore,
) -> Trie:
    """Of up to `order` words, at the `most` places that `Counted` gives. The temporary files go
    into `folder`, and `update` is told the share that is done.
    """
    ids, counted = np.asarray(ids), Counted(len(ids), most)
    key_words = min(order, 63 // size.bit_length())

    def ngrams_at(length: int, places: Integers) -> Ids:
        return core.ngrams_at(ids, end_id, length, places).reshape(length, -1)

    def keys_at(places: Integers) -> Integers:
        keys = np.zeros(len(places), np.int64)
        for words in ngrams_at(key_words, places):
            keys = keys << size.bit_length() | words + 1
        return keys

    parts = min(math.ceil(min(counted) / _PART), _MOST_PARTS)
    sample = np.random.default_rng(0).integers(len(ids), size=parts * _SAMPLES_PER_PART)
    bounds = np.unique(np.sort(keys_at(sample))[::_SAMPLES_PER_PART])  # where each part starts
    starts = np.arange(0, len(ids), _DEALT_AT_ONCE)

    def deal(start: int) -> tuple[Ids, Integers]:
        places = np.arange(start, min(start + _DEALT_AT_ONCE, len(ids)))
        places = places[counted.includes(places)]
        return core.deal(places - start, keys_at(places), bounds)

    with tempfile.TemporaryFile(dir=folder) as file:
        edges = np.empty((len(starts), len(bounds) + 1), np.int64)  # of each part, in bytes
        for index, (places, firsts) in enumerate(threaded_map(deal, starts.tolist(), threads)):
            edges[index] = file.tell() + 4 * firsts
            file.write(places.data)
            update(_DEALING * (index + 1) / len(starts))
        file.flush()

        def count(part: int) -> Ngrams:
            """A phrase that fills more than a part is counted a piece at a time."""
            result = Ngrams(np.zeros((order, 0), np.int32), np.zeros(0, np.int64))
            waiting, total = list[Integers](), 0
            for start, (first, last) in zip(starts, edges[:, part : part + 2], strict=True):
                data = os.pread(file.fileno(), last - first, first)
                waiting.append(start + np.frombuffer(data, np.int32).astype(np.int64))
                total += len(waiting[-1])
                if total > max(4 * _PART, len(result.counts)) or start == starts[-1]:
                    words = ngrams_at(order, np.concatenate(waiting))
                    result = combined([result, Ngrams(words, np.ones(total, np.int64))], adds=True)
                    waiting, total = [], 0
            return result

        def listed() -> Iterator[Ngrams]:
            for done, ngrams in enumerate(threaded_map(count, range(len(bounds)), threads), 1):
                yield ngrams
                update(_DEALING + (1 - _DEALING) * done / len(bounds))

        floors = np.ones(order + 1, np.int64)
        return build_trie(listed(), floors, size, end_id, folder, counts_prefixes=True)


def merged(first: Trie, second: Trie, places: Ids, folder: Path | None = None) -> Trie:
    """The larger of each n-gram's counts, so that text which both have seen counts once. `places`
    has the second's ids for the first's words, and must be rising.
    """

    def listed() -> Iterator[Ngrams]:
        earlier = (ngrams.renumbered(places) for ngrams in first.listed())
        sources = [(x for x in ngrams if len(x.counts)) for ngrams in (earlier, second.listed())]
        heads, totals = {source: next(source) for source in sources}, np.zeros(first.order + 1)
        while heads:
            # Whatever comes later from either is beyond the lower of their last n-grams.
            lowest = min(heads, key=lambda source: heads[source].words[:, -1].tolist())
            both = combined(list(heads.values()), adds=False)
            end = (both.words == heads.pop(lowest).words[:, -1:]).all(0).argmax() + 1
            totals += np.bincount(both.lengths[:end], both.counts[:end], len(totals))
            if totals.max() > MOST_TOKENS:
                raise ConfigError(
                    "with those of --init-from, there are too many n-grams to count. "
                    "Lower train.counted_tokens."
                )
            yield Ngrams(both.words[:, :end].copy(), both.counts[:end])
            rest = Ngrams(both.words[:, end:], both.counts[end:])
            heads = {source: rest if len(rest.counts) else next(source, rest) for source in heads}
            heads[lowest] = next(lowest, Ngrams(rest.words[:, :0], rest.counts[:0]))
            heads = {source: head for source, head in heads.items() if len(head.counts)}

    return build_trie(
        listed(), np.ones(first.order + 1, np.int64), second.size, second.end_id, folder
    )


def combined(parts: list[Ngrams], adds: bool) -> Ngrams:
    """In order. The counts of equal n-grams are added, or else the largest is taken."""
    words, counts = Ngrams.joined(parts)
    ordered, totals = core.combine(np.ascontiguousarray(words), counts, len(words), adds)
    return Ngrams(ordered.reshape(len(words), -1), totals)
