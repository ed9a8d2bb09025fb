"""Builds a vocabulary and a file of its ids from one pass of the tokenizer over the text."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.errors import NceLmError

MAX_DISTINCT_WORDS = 50_000_000

_BLOCK_BYTES = 1 << 22


class Census:
    """Numbers tokens in order of appearance, until the counts are known and can rank them."""

    def __init__(self) -> None:
        self._ids: defaultdict[str, int] = defaultdict(count().__next__)

    def number(self, tokens: list[str]) -> NDArray[np.int32]:
        ids = np.fromiter(map(self._ids.__getitem__, tokens), np.int32, len(tokens))
        if len(self._ids) > MAX_DISTINCT_WORDS:
            raise NceLmError(
                f"the corpus has more than {MAX_DISTINCT_WORDS:,} distinct words, which is the "
                "limit. Use --tokenizer bpe, or --tokenizer words with --lowercase."
            )
        return ids

    def counts(self, file: BinaryIO) -> dict[str, int]:
        """Of each token in a file of these ids."""
        counts = np.zeros(len(self._ids), np.int64)
        for ids in _blocks(file):
            np.add.at(counts, ids, 1)
        return dict(zip(self._ids, counts.tolist(), strict=True))

    def renumber(self, file: BinaryIO, vocabulary: Vocabulary) -> None:
        """Rewrites a file of these ids, in place, with the vocabulary's."""
        final = vocabulary.known(vocabulary.ids_of(self._ids))
        for ids in _blocks(file):
            file.seek(-ids.nbytes, 1)
            file.write(final.take(ids).data)


def _blocks(file: BinaryIO) -> Iterator[NDArray[np.int32]]:
    """Read, not mapped as `EncodedText.blocks` are, so that the ids never become resident."""
    file.seek(0)
    while block := file.read(_BLOCK_BYTES):
        yield np.frombuffer(block, np.int32)
