"""Builds a vocabulary and a file of its ids from one pass of the tokenizer over the text."""

from collections import defaultdict
from collections.abc import Collection
from itertools import count
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import VocabularyConfig
from nce_lm.corpus.encoding import is_long_word
from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.errors import NceLmError

MAX_DISTINCT_WORDS = 50_000_000

_BLOCK_BYTES = 1 << 22


class Counter:
    """Numbers tokens in order of appearance, until the counts are known and can rank them."""

    def __init__(self) -> None:
        self._ids: defaultdict[str, int] = defaultdict(count().__next__)
        self._counts = np.zeros(0, np.int64)

    def number(self, tokens: list[str], counts: NDArray[np.int64]) -> NDArray[np.int32]:
        ids = np.fromiter(map(self._ids.__getitem__, tokens), np.int32, len(tokens))
        if len(self._ids) > MAX_DISTINCT_WORDS:
            raise NceLmError(
                f"the corpus has more than {MAX_DISTINCT_WORDS:,} distinct words, which is the "
                "limit. Use --tokenizer bpe, or --tokenizer words with --lowercase."
            )
        if len(self._ids) > len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self._ids)))
        np.add.at(self._counts, ids, counts)
        return ids

    def long_words(self) -> int:
        return sum(int(self._counts[i]) for token, i in self._ids.items() if is_long_word(token))

    def vocabulary(
        self, unk: str, config: VocabularyConfig, listed: Collection[str] | None
    ) -> Vocabulary:
        counts = self._counts[: len(self._ids)].tolist()
        return Vocabulary.build(self._ids, counts, unk, config, listed)

    def renumber(self, file: BinaryIO, vocabulary: Vocabulary) -> None:
        """Rewrites a file of this counter's ids, in place, with the vocabulary's."""
        final = vocabulary.known(vocabulary.ids_of(self._ids))
        file.seek(0)
        while block := file.read(_BLOCK_BYTES):
            file.seek(-len(block), 1)
            file.write(final.take(np.frombuffer(block, np.int32)).data)
