"""Counts a corpus's tokens while it is encoded, so that the text is tokenised only once.

A vocabulary's ids follow the counts, which are not known until the end. So the corpus is first
written with provisional ids, in order of appearance, and that file is then rewritten in place.
"""

import itertools
import os
import threading
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.base.workers import map_in_threads
from nce_lm.text.vocabulary import Vocabulary

# Every distinct word is held in RAM until the vocabulary is built.
MAX_DISTINCT_WORDS = 50_000_000

_BLOCK_BYTES = 1 << 22
_MAX_COUNTS_IN_RAM = 1 << 24


class WordCounter:
    """Gives tokens provisional ids, and then counts and rewrites a file of those ids."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._tokens = core.WordTable()  # A token's provisional id is its index here.

    def assign_ids(self, tokens: list[str]) -> Ids:
        """Return each token's provisional id, which is new if the token has not come before."""
        ids = self._tokens.look_up_each(tokens, True)
        if len(self._tokens) > MAX_DISTINCT_WORDS:
            raise NceLmError(
                f"the corpus has more than {MAX_DISTINCT_WORDS:,} distinct words, which is the "
                f"limit. Use {option('--tokenizer', 'bpe')}, or {option('--tokenizer', 'words')} "
                f"with {option('--lowercase')}."
            )
        return ids

    def count_tokens(self, file: BinaryIO) -> dict[str, int]:
        """Return the count of each token that occurs in a file of provisional ids, in id order."""
        counts = np.zeros(len(self._tokens), np.int64)
        lock = threading.Lock()

        def count_block(ids: Ids, _: int) -> None:
            block_counts = np.bincount(ids)
            with lock:
                counts[: len(block_counts)] += block_counts

        self._for_each_block(file, count_block)
        entries = zip(self._tokens.words(), counts.tolist(), strict=True)
        return dict(itertools.compress(entries, (counts > 0).tolist()))

    def rewrite_ids(self, file: BinaryIO, vocabulary: Vocabulary) -> None:
        """Replace each provisional id in a file with the vocabulary's id, or with that of <unk>."""
        known_tokens, known_ids = vocabulary.list_tokens()
        provisional_ids = self._tokens.look_up_each(known_tokens, False)
        is_in_corpus = provisional_ids >= 0
        final_ids = np.full(len(self._tokens), vocabulary.unk_id, np.int32)
        final_ids[provisional_ids[is_in_corpus]] = np.array(known_ids)[is_in_corpus]

        def rewrite_block(ids: Ids, offset: int) -> None:
            os.pwrite(file.fileno(), final_ids.take(ids).data, offset)

        self._for_each_block(file, rewrite_block)

    def _for_each_block(self, file: BinaryIO, visit: Callable[[Ids, int], None]) -> None:
        """Call `visit(ids, offset in the file)` for each block of a file, in several threads.

        The file is read and not mapped, so it never stays in RAM.
        """

        def read_and_visit(offset: int) -> None:
            block = os.pread(file.fileno(), _BLOCK_BYTES, offset)
            visit(np.frombuffer(block, np.int32), offset)

        # Counting takes each thread an array with an entry for every token.
        max_threads = max(_MAX_COUNTS_IN_RAM // len(self._tokens), 1)
        offsets = range(0, file.seek(0, os.SEEK_END), _BLOCK_BYTES)
        for _ in map_in_threads(read_and_visit, offsets, min(self._threads, max_threads)):
            pass
