"""What the counts say of the next word, on any device.

Each context gives two distributions: its words by their counts less one, and all of them alike.
Every absolute discount is a blend of those two.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nce_lm.ngrams.counting import Counts
from nce_lm.ngrams.keys import context_keys, word_mask


class Evidence(NamedTuple):
    """For each token, from each context of its history. The distributions are on the last axis."""

    masses: Tensor  # of each distribution before it is normalised; 0 if there is none
    probabilities: Tensor  # of the token, under each


class NgramTable:
    def __init__(
        self, counts: Counts, order: int, end_id: int, vocabulary_size: int, device: torch.device
    ) -> None:
        self.lengths = order - 1  # of contexts
        self.end_id = end_id
        self._size, self._word_mask = vocabulary_size, word_mask(vocabulary_size)
        self._keys, self._sums = (torch.from_numpy(array).to(device) for array in counts)

    def evidence(self, before: Tensor, words: Tensor, is_counted: Tensor | None = None) -> Evidence:
        """`before` is from `words_before`. A token that `is_counted` is left out of the counts, so
        that training text looks as new text will.
        """
        contexts = context_keys(before, self.end_id, self._size).movedim(0, -1)
        wanted = contexts + words.unsqueeze(-1)
        bounds = torch.stack([contexts, wanted, wanted + 1, contexts + self._word_mask], -1)
        places = torch.searchsorted(self._keys, bounds)
        sums = self._sums[places]
        count, total = sums[..., 2] - sums[..., 1], sums[..., 3] - sums[..., 0]
        kinds = places[..., 3] - places[..., 0]
        if is_counted is not None:
            own = is_counted.unsqueeze(-1).int()
            kinds, count, total = kinds - own * (count == 1), count - own, total - own
        seen = count.clamp(max=1)
        masses = torch.cat([total - kinds, kinds], -1).float()
        return Evidence(masses, torch.cat([count - seen, seen], -1) / masses.clamp(min=1))

    def spread(self, before: Tensor, shares: Tensor, onto: Tensor) -> Tensor:
        """Adds each distribution, times its share, to its history's row of [histories, V]."""
        contexts = context_keys(before, self.end_id, self._size).T.contiguous()
        first, last = (torch.searchsorted(self._keys, contexts + x) for x in (0, self._word_mask))
        kinds, total = (last - first).flatten(), (self._sums[last] - self._sums[first]).flatten()
        context = torch.repeat_interleave(kinds)
        places = (last.flatten() - kinds.cumsum(0))[context]
        places += torch.arange(len(places), device=places.device)
        by_count, alike = (part.flatten() for part in shares.chunk(2, -1))
        repeats = self._sums[places + 1] - self._sums[places] - 1
        masses = (by_count / (total - kinds).clamp(min=1))[context] * repeats
        masses += (alike / kinds.clamp(min=1))[context]
        cells = context // self.lengths, self._keys[places] & self._word_mask
        return onto.index_put_(cells, masses, accumulate=True)
