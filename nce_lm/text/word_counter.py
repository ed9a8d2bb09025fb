"""Counts a corpus's tokens while it is encoded, so that the text is tokenised only once.

A vocabulary's ids follow the counts, which are not known until the end. So the corpus is first
written with provisional ids, in order of appearance, and that file is then rewritten in place.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from nce_lm.base.arrays import Ids
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.text.vocabulary import Vocabulary

# Every distinct word is held in RAM until the vocabulary is built.
MAX_DISTINCT_WORDS = 50_000_000

_BLOCK_BYTES = 1 << 22


class WordCounter:
    """Gives tokens provisional ids, and then counts and rewrites a file of those ids."""

    def __init__(self) -> None:
        # Looking up a new token gives it the next id.
        self._provisional_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)

    def assign_ids(self, tokens: list[str]) -> Ids:
        """Return each token's provisional id, which is new if the token has not come before."""
        ids = np.fromiter(map(self._provisional_ids.__getitem__, tokens), np.int32, len(tokens))
        if len(self._provisional_ids) > MAX_DISTINCT_WORDS:
            raise NceLmError(
                f"the corpus has more than {MAX_DISTINCT_WORDS:,} distinct words, which is the "
                f"limit. Use {option('--tokenizer', 'bpe')}, or {option('--tokenizer', 'words')} "
                f"with {option('--lowercase')}."
            )
        return ids

    def count_tokens(self, file: BinaryIO) -> dict[str, int]:
        """Return the count of each token that occurs in a file of provisional ids, in id order."""
        counts = np.zeros(len(self._provisional_ids), np.int64)
        for ids in _read_blocks(file):
            np.add.at(counts, ids, 1)
        entries = zip(self._provisional_ids, counts.tolist(), strict=True)
        return {token: count for token, count in entries if count}

    def rewrite_ids(self, file: BinaryIO, vocabulary: Vocabulary) -> None:
        """Replace each provisional id in a file with the vocabulary's id, or with that of <unk>."""
        final_ids = vocabulary.replace_oov(vocabulary.encode(self._provisional_ids))
        for ids in _read_blocks(file):
            file.seek(-ids.nbytes, os.SEEK_CUR)
            file.write(final_ids.take(ids).data)


def _read_blocks(file: BinaryIO) -> Iterator[Ids]:
    """Yield a file's ids from its start. It is read and not mapped, so it never stays in RAM."""
    file.seek(0)
    while block := file.read(_BLOCK_BYTES):
        yield np.frombuffer(block, np.int32)
