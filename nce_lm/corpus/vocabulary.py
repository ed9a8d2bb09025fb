"""The words that a model knows, by falling count."""

from bisect import bisect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import VocabularyConfig
from nce_lm.corpus.marks import END, LINE_END, START

MAX_WORD_LENGTH = 100
# The id of a word that the vocabulary lacks, in text to be scored. A literal <unk> is not one.
OUT_OF_VOCABULARY = -1


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]
    counts: NDArray[np.int64]
    unk: str
    folded: int  # how many distinct words of the corpus `unk` stands for

    @classmethod
    def build(
        cls,
        counts: Mapping[str, int],
        unk: str,
        config: VocabularyConfig,
        listed: Collection[str] | None = None,
    ) -> "Vocabulary":
        """From a corpus's counts. A `listed` vocabulary takes no account of min_count."""
        if listed is None:
            words = [word for word, count in counts.items() if count >= config.min_count]
        else:
            words = list(set(listed))
        marks = {START, END, LINE_END, unk}
        words = sorted(
            w for w in words if len(w) <= MAX_WORD_LENGTH and " " not in w and w not in marks
        )
        frequencies = np.array([counts.get(word, 0) for word in words], np.int64)
        order = np.argsort(-frequencies, kind="stable")[: (config.max_size or 2**31) - 2]
        words, kept = [words[index] for index in order.tolist()], frequencies[order].tolist()
        folded = len(counts) - int(np.count_nonzero(kept)) - (LINE_END in counts) - (unk in counts)
        ends = counts.get(LINE_END, 0)
        for mark, count in ((END, ends), (unk, sum(counts.values()) - ends - sum(kept))):
            rank = bisect(range(len(words)), (-count, mark), key=lambda i: (-kept[i], words[i]))
            words.insert(rank, mark)
            kept.insert(rank, count)
        return cls(words, np.array(kept, np.int64), unk, folded)

    @classmethod
    def from_table(cls, table: str, unk: str, folded: int) -> "Vocabulary":
        fields = table.split()
        return cls(fields[::2], np.array(fields[1::2], np.int64), unk, folded)

    def table(self) -> str:
        """A line for each word: the word, a tab and its count."""
        return "".join(map("{}\t{}\n".format, self.words, self.counts.tolist()))

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def end_id(self) -> int:
        return self.words.index(END)

    @cached_property
    def unk_id(self) -> int:
        return self.words.index(self.unk)

    @property
    def oov_divisor(self) -> int:
        """An out-of-vocabulary word has the probability of `unk`, divided by this."""
        return max(self.folded, len(self))

    def ids_of(self, tokens: Iterable[str]) -> NDArray[np.int32]:
        return np.fromiter(map(self._ids.get, tokens, repeat(OUT_OF_VOCABULARY)), np.int32)

    def known(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        """The ids, with that of `unk` for each word that is out of vocabulary."""
        return np.where(ids == OUT_OF_VOCABULARY, np.int32(self.unk_id), ids)

    def unigram(self) -> NDArray[np.float64]:
        return unigram_of(self.counts)

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = dict(zip(self.words, range(len(self)), strict=True))
        ids[LINE_END] = ids.pop(END)
        return ids


def unigram_of(counts: NDArray[np.int64] | NDArray[np.float64]) -> NDArray[np.float64]:
    """Relative frequencies. An unseen entry counts as half a token, or as less where so many are
    unseen that they would take over 1% of the mass.
    """
    unseen = counts == 0
    floor = min(0.5, counts[~unseen].min(), 0.01 * counts.sum() / max(np.count_nonzero(unseen), 1))
    weights: NDArray[np.float64] = np.where(unseen, floor, counts).astype(np.float64)
    return weights / float(weights.sum())
