"""Clean text in memory to a model's ids, in the core wherever that can cut it."""

from collections import deque
from itertools import pairwise

import numpy as np

from nce_lm.base.arrays import Ids
from nce_lm.base.workers import side_by_side
from nce_lm.text.coverage import Coverage
from nce_lm.text.encoding import SEGMENT_BYTES, cut_segments, split_tokens
from nce_lm.text.tokenizers import Tokenizer, Whitespace
from nce_lm.text.vocabulary import Vocabulary

_LEAST_BYTES = 1 << 16  # for a thread


class Numberer:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, threads: int = 1) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self.coverage, self.is_by_spaces = Coverage(vocabulary), isinstance(tokenizer, Whitespace)
        self._threads = threads if self.is_by_spaces or tokenizer.quick_tokens else 1
        if tokenizer.quick_tokens:
            self._quick_ids = vocabulary.lexicon.ids_of(" ".join(tokenizer.quick_tokens).encode())

    def __call__(self, text: bytes) -> Ids:
        shares = min(self._threads, 1 + len(text) // _LEAST_BYTES)
        cuts = {text.find(b"\n", len(text) * share // shares) + 1 for share in range(1, shares)}
        pieces = [text[a:b] for a, b in pairwise(sorted({0, *cuts, len(text)}))]
        self.coverage.count(ids := np.concatenate(side_by_side(self.ids_of, pieces)))
        if self.coverage.is_due:  # the warning's cause is told from the unknown words
            deque(map(self.coverage.ids_of, split_tokens(text, self._tokenizer)), 0)
        return ids

    def ids_of(self, text: bytes) -> Ids:
        """In this thread, and without counting them."""
        tokenizer, vocabulary = self._tokenizer, self._vocabulary
        if self.is_by_spaces:
            return vocabulary.lexicon.ids_of(tokenizer.folded_bytes(text))
        if len(text) > SEGMENT_BYTES:
            return np.concatenate([self.ids_of(x) for x, _ in cut_segments([text], tokenizer)])
        if (ids := tokenizer.quick_ids(text)) is None:
            return vocabulary.scoring_ids_of(tokenizer.split(text.decode()))
        return self._quick_ids.take(ids)
