"""Back-off n-gram models in memory.

p(w | h) is listed for some n-grams. For any other it is the weight of h, times p(w | h without its
first word). One id is `<s>` at the start of an n-gram and `</s>` at its end.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Booleans, Doubles, Integers
from nce_lm.base.workers import cached_property
from nce_lm.lm.ngrams.counts import NONE

Rows = NDArray[np.integer]  # [length, n-grams]

_LEAST_REST = 1e-9  # of a context's probability, for the words that it does not list


@dataclass(frozen=True)
class Listing:
    """Which n-grams there are. Level k has those of k + 1 words, and level 0 has every word.

    A key is the place of the n-gram's context in the level before, times V, plus its last word.
    """

    keys: list[Integers]  # rising
    end_id: int

    @classmethod
    def of(cls, size: int, end_id: int, rows: Sequence[Sequence[Rows]]) -> "Listing":
        """`rows` has arrays for each length from 2, with every prefix. Suffixes are added."""
        listing = cls([np.arange(size)], end_id)
        for parts in rows:
            keys = [listing.find(x[:-1]) * size + x[-1] for x in parts]
            listing = cls([*listing.keys, _distinct(np.concatenate(keys))], end_id)
        levels = range(1, listing.order)
        orphans = [listing.rows(x, np.flatnonzero(listing.suffixes[x] == NONE)) for x in levels]
        if not any(x.size for x in orphans):
            return listing
        more = [[*rows[k - 1], *(x[-k - 1 :] for x in orphans[k:])] for k in levels]
        return cls.of(size, end_id, more)

    @property
    def order(self) -> int:
        return len(self.keys)

    @property
    def size(self) -> int:
        return len(self.keys[0])

    @property
    def ngrams(self) -> int:
        """Of two words or more."""
        return sum(map(len, self.keys[1:]))

    def contexts(self, level: int) -> Integers:
        return self.keys[level] // self.size

    def words(self, level: int) -> Integers:
        return self.keys[level] % self.size

    def rows(self, level: int, places: Integers | None = None) -> Rows:
        """The words of those n-grams, or of all."""
        places = np.arange(len(self.keys[level])) if places is None else places
        rows = np.empty((level + 1, len(places)), np.int32)
        for at in range(level, -1, -1):
            places, rows[at] = np.divmod(self.keys[at][places], self.size)
        return rows

    def find(self, rows: Rows) -> Integers:
        """Their places, or NONE."""
        places: Integers = rows[0].astype(np.int64)
        for level, words in enumerate(rows[1:], 1):
            places = self.extend(level, places, words)
        return places

    def extend(self, level: int, contexts: Integers, words: NDArray[np.integer]) -> Integers:
        keys, wanted = self.keys[level], np.where(words < 0, NONE, contexts * self.size + words)
        if not len(keys):
            return np.full(len(wanted), NONE)
        places = keys.searchsorted(wanted).clip(max=len(keys) - 1)
        return np.where(keys[places] == wanted, places, NONE)

    @cached_property
    def suffixes(self) -> list[Integers]:
        """The place of each n-gram without its first word."""
        suffixes = [np.zeros(self.size, np.int64)]
        for level in range(1, self.order):
            shorter = suffixes[-1][self.contexts(level)]
            suffixes.append(self.extend(level - 1, shorter, self.words(level)))
        return suffixes

    def only(self, kept: list[Booleans]) -> "Listing":
        """Those must include every word, and each one's prefix and suffix."""
        keys = self.keys[:1]
        for level in range(1, self.order):
            contexts, words = np.divmod(self.keys[level][kept[level]], self.size)
            keys.append((kept[level - 1].cumsum() - 1)[contexts] * self.size + words)
        return Listing(keys, self.end_id)

    def sums(self, level: int, values: NDArray[np.number] | Booleans) -> Doubles:
        """Of a level's values, for each context."""
        return np.bincount(self.contexts(level), values, len(self.keys[level - 1])).astype(float)


@dataclass(frozen=True)
class Backoff:
    listing: Listing
    chances: list[Doubles]  # of each n-gram's last word, after the others

    @cached_property
    def weights(self) -> list[Doubles]:
        """Of each n-gram as a context: those with which all words sum to one."""
        return [np.divide(*self._rests(level)) for level in range(1, self.listing.order)]

    def chances_of(self, rows: Rows) -> Doubles:
        """Of any n-grams. NONE may stand before the start of a line."""
        listing = self.listing
        chances: Doubles = np.take(self.chances[0], rows[-1])
        for level in range(1, min(len(rows), listing.order)):
            contexts = listing.find(rows[-level - 1 : -1])
            places = listing.extend(level, contexts, rows[-1])
            chances[contexts >= 0] *= self.weights[level - 1][contexts[contexts >= 0]]
            chances[places >= 0] = self.chances[level][places[places >= 0]]
        return chances

    def perplexity(self, rows: Rows) -> float:
        return float(np.exp(-np.log(self.chances_of(rows)).mean()))

    def worths(self, unigram: Doubles) -> list[Doubles]:
        """The likelihood that each n-gram's loss would cost (Stolcke's criterion), given the words'
        frequencies. None is worth less than a longer one that needs it.
        """
        listing, shares, worths = self.listing, unigram, [np.full(len(unigram), np.inf)]
        for level in range(1, listing.order):
            contexts, own = listing.contexts(level), self.chances[level]
            shorter = self.chances[level - 1][listing.suffixes[level]]
            rest, shorter_rest = (x[contexts] for x in self._rests(level))
            weight = (rest + own) / (shorter_rest + shorter)
            loss = own * np.log(own / shorter / weight)
            loss += rest * np.log(rest / shorter_rest / weight)
            worths.append(shares[contexts] * loss)
            shares = shares[contexts] * own
        for level in range(listing.order - 1, 0, -1):
            for needed in (listing.contexts(level), listing.suffixes[level]):
                np.maximum.at(worths[level - 1], needed, worths[level])
        return worths

    def only(self, kept: list[Booleans]) -> "Backoff":
        chances = [x[is_kept] for x, is_kept in zip(self.chances, kept, strict=True)]
        return Backoff(self.listing.only(kept), chances)

    def _rests(self, level: int) -> tuple[Doubles, Doubles]:
        """What each context leaves to the words that it does not list, and what its suffix does."""
        shorter = self.chances[level - 1][self.listing.suffixes[level]]
        own, other = (1 - self.listing.sums(level, x) for x in (self.chances[level], shorter))
        return own.clip(min=_LEAST_REST), other.clip(min=_LEAST_REST)


def _distinct(keys: Integers) -> Integers:
    """A stable sort is quick on the runs that they come in."""
    keys = np.sort(keys, kind="stable")
    return keys[np.diff(keys, prepend=-1) > 0]
