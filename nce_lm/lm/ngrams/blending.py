"""Blends discounted counts with the network's probabilities, as held-out text likes best."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.lm.ngrams.backoff import Backoff, Listing, Rows
from nce_lm.lm.ngrams.kneser_ney import Discounted, Tallies

_STEPS = 0.2, 0.1


class Blend(NamedTuple):
    """For bigrams, and then for longer n-grams."""

    # How much of what a context has to spare goes by the network, and not by the shorter context.
    shares: tuple[float, float] = (0, 0)
    scales: tuple[float, float] = (1, 1)  # on the discounted counts


@dataclass(frozen=True)
class SoftTargets:
    """What the counts and the network each say of the same n-grams."""

    listing: Listing
    counted: list[Discounted]
    taught: list[Doubles] | None = None

    @classmethod
    def of(cls, tallies: Tallies, taught: list[Doubles] | None = None) -> "SoftTargets":
        return cls(tallies.listing, [*map(tallies.discounted, range(len(tallies.counts)))], taught)

    def blended(self, blend: Blend) -> Backoff:
        listing, words = self.listing, self.counted[0]
        chances = [words.own + words.spare / listing.size]
        for level, (own, spare) in enumerate(self.counted[1:], 1):
            share, scale = (pair[level > 1] for pair in blend)
            others = chances[-1][listing.suffixes[level]]
            if self.taught:
                others += share * (self.taught[level] - others)
            chances.append(
                scale * own + (1 - scale * (1 - spare))[listing.contexts(level)] * others
            )
        return Backoff(listing, chances)

    def fitted(self, rows: Rows) -> Blend:
        """To those n-grams of a text. Only their contexts are worked out."""
        assert self.taught
        listing, kept = self.listing, [np.ones(self.listing.size, bool)]
        for level in range(1, listing.order):
            is_used = np.zeros(len(listing.keys[level - 1]) + 1, bool)
            is_used[listing.find(rows[-level - 1 : -1])] = True
            kept.append((is_used[:-1] & kept[-1])[listing.contexts(level)])
        contexts = [np.ones(1, bool), *kept]
        part = SoftTargets(
            listing.only(kept),
            [
                Discounted(x.own[a], x.spare[b])
                for x, a, b in zip(self.counted, kept, contexts, strict=False)
            ],
            [x[is_kept] for x, is_kept in zip(self.taught, kept, strict=True)],
        )

        def loss(numbers: Doubles) -> float:
            return part.blended(Blend(*map(tuple, numbers.reshape(2, 2)))).perplexity(rows)

        numbers = np.array([0.6, 0.4, 0.8, 0.8])
        lowest = loss(numbers)
        for step, axis, sign in product(_STEPS, np.eye(4), (1, -1)):
            while -0.01 < (trial := numbers + sign * step * axis) @ axis < 1.01:
                if not (value := loss(trial := trial.clip(0, 1))) < lowest:
                    break
                numbers, lowest = trial, value
        return Blend(*map(tuple, numbers.reshape(2, 2).tolist()))
