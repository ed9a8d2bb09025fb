"""Makes a model's word vectors, or its n-gram counts, take about a given number of bytes.

Both count their bytes from the smallest that they can be: vectors of 0 bits, and counts of single
words only. So a budget of 0 is always met.
"""

from bisect import bisect_left
from pathlib import Path

import numpy as np

from nce_lm.base.progress import progress_task
from nce_lm.base.properties import cached_property
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.pruning import NgramRanking
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.quantisation import (
    TIER_BITS,
    bytes_per_row,
    dequantise_weights,
    quantise_weights,
)
from nce_lm.storage.tensors import Arrays

# The squared error that each added bit saves, as a number goes from 4 bits to 8, from 2 to 4, and
# from 0 to 2. A normal number of variance 1 has the errors 0, 0.012, 0.12 and 1 at 8, 4, 2 and 0.
_ERROR_SAVED_PER_BIT = np.array([0.0029, 0.053, 0.44])
# The prices that are tried are 0, and this many more from the lowest up to the highest word count.
_NUM_PRICES = 2000
_LOWEST_PRICE = 1e-4
_BYTES_PER_SCALE = 4  # Each row that has any bits also has a float32 factor.

# This is assumed until a pruned trie has been measured.
_FIRST_GUESS_OF_BYTES_PER_NGRAM = 4.0
# In a trie with no more n-grams than this, their mean size says little about a larger one's.
_TOO_FEW_NGRAMS_TO_MEASURE = 1000


class VectorQuantiser:
    """Chooses how many bits each word's vector gets.

    The aim is the least squared error, summed over the tokens of the corpus. So a bit has a
    *price*, which is a Lagrange multiplier, and a word gets each bit for which

        the word's count · the error that the bit saves > price

    The commonest words come first in a vocabulary, so a price cuts a table into the four tiers of
    `storage/quantisation`. A higher price gives a smaller table.
    """

    def __init__(self, model: LanguageModel) -> None:
        weights = dequantise_weights(model.weights, model.vocabulary.unigram())
        # Their order changes the length of the file's header, so it must be the same every time.
        self._weights = {name: weights[name] for name in sorted(weights)}
        self._dim = self._weights["words.weight"].shape[1]
        self._num_tables = 1 if model.config.model.tied else 2
        # Ties are broken, so that a tier can end among the many words that have the same count.
        counts = model.vocabulary.counts
        self._word_counts = counts + np.linspace(1, 0.01, len(counts))

    @property
    def full_bytes(self) -> int:
        """The bytes that the tables take when every word has 8 bits."""
        return self._bytes_at(price=0)

    def quantise(self, max_bytes: float) -> Arrays:
        """Return all the model's weights as a file stores them, with the best tables that fit."""
        prices = np.append(0, np.geomspace(_LOWEST_PRICE, self._word_counts[0], _NUM_PRICES))

        def fits(price: float) -> bool:
            return self._bytes_at(price) < max_bytes + 0.5  # To the nearest byte.

        # Find the lowest price that fits, or else the last.
        index = bisect_left(prices, True, key=fits, hi=len(prices) - 1)
        return quantise_weights(self._weights, self._tier_ends(prices[index]))

    def _tier_ends(self, price: float) -> list[int]:
        """Return how many words get 8 bits, how many get at least 4, and how many at least 2."""
        min_counts = price / _ERROR_SAVED_PER_BIT
        ends: list[int] = (-self._word_counts).searchsorted(-min_counts).tolist()
        return ends

    def _bytes_at(self, price: float) -> int:
        tier_sizes = np.diff(self._tier_ends(price), prepend=0).tolist()
        table_bytes = 0
        # The last tier has 0 bits, so its rows take no room.
        for num_rows, bits in zip(tier_sizes, TIER_BITS[:-1], strict=True):
            table_bytes += num_rows * (bytes_per_row(self._dim, bits) + _BYTES_PER_SCALE)
        return self._num_tables * table_bytes


class CountPruner:
    """Keeps a trie's most useful n-grams.

    A trie's size is known only once it is built. So each pruning goes by the mean size of an n-gram
    in the one before, and the result may be a little over its budget.
    """

    def __init__(self, counts: Trie, scratch_folder: Path) -> None:
        """Each pruned trie is built in a temporary file in the folder."""
        self._counts = counts
        self._scratch_folder = scratch_folder
        self._bytes_per_ngram = _FIRST_GUESS_OF_BYTES_PER_NGRAM

    def prune(self, target_bytes: float) -> Trie:
        """Return counts whose n-grams of two words or more take about that many bytes."""
        counts = self._ranking.keep_best(target_bytes / self._bytes_per_ngram, self._scratch_folder)
        if counts.num_ngrams > _TOO_FEW_NGRAMS_TO_MEASURE:
            self._bytes_per_ngram = self.ngram_bytes(counts) / counts.num_ngrams
        return counts

    def ngram_bytes(self, counts: Trie) -> int:
        """Return the bytes that the n-grams of two words or more take in those pruned counts."""
        return counts.num_bytes - self._bytes_without_ngrams

    @cached_property
    def _bytes_without_ngrams(self) -> int:
        return self._ranking.keep_best(0, self._scratch_folder).num_bytes

    @cached_property
    def _ranking(self) -> NgramRanking:
        with progress_task("Ranking the n-grams"):
            return NgramRanking(self._counts)
