"""Encodes clean text that is in RAM into a model's ids, for scoring."""

from itertools import pairwise

import numpy as np

from nce_lm.base.arrays import Ids
from nce_lm.base.workers import side_by_side
from nce_lm.text.coverage import Coverage
from nce_lm.text.encoding import SEGMENT_BYTES, cut_segments, split_tokens
from nce_lm.text.tokenizers import Tokenizer, Whitespace
from nce_lm.text.vocabulary import Vocabulary

# Another thread is started for each this many bytes of text. Less would not repay starting it.
_LEAST_BYTES = 1 << 16


class Numberer:
    """Tokenises text and looks up the tokens' ids, in the core wherever that is possible.

    The ids are those of `Vocabulary.encode_for_scoring`, so an unknown word's is negative.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, threads: int = 1) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self.coverage = Coverage(vocabulary)
        self.is_by_spaces = isinstance(tokenizer, Whitespace)
        # Only the core runs outside the interpreter's lock, so nothing else gains from threads.
        splits_in_core = self.is_by_spaces or tokenizer.quick_tokens
        self._threads = threads if splits_in_core else 1
        if tokenizer.quick_tokens:
            core_tokens = " ".join(tokenizer.quick_tokens).encode()
            self._core_token_ids = vocabulary.lexicon.ids_of(core_tokens)

    def __call__(self, text: bytes) -> Ids:
        """Encode whole lines on several threads, and count their unknown words in `coverage`."""
        num_chunks = min(self._threads, 1 + len(text) // _LEAST_BYTES)
        boundaries = {0, len(text)}
        for index in range(1, num_chunks):
            boundaries.add(text.find(b"\n", len(text) * index // num_chunks) + 1)
        chunks = [text[start:end] for start, end in pairwise(sorted(boundaries))]
        ids = np.concatenate(side_by_side(self.ids_of, chunks))

        self.coverage.count(ids)
        if self.coverage.would_warn:
            # The warning guesses a cause from the unknown words, which the ids do not show.
            for tokens in split_tokens(text, self._tokenizer):
                self.coverage.ids_of(tokens)
        return ids

    def ids_of(self, text: bytes) -> Ids:
        """Encode text in the calling thread, without counting it in `coverage`."""
        tokenizer = self._tokenizer
        if self.is_by_spaces:
            return self._vocabulary.lexicon.ids_of(tokenizer.normalise_bytes(text))
        if len(text) > SEGMENT_BYTES:  # it must be cut where the training text would have been
            segments = cut_segments([text], tokenizer)
            return np.concatenate([self.ids_of(segment) for segment, _ in segments])
        core_indices = tokenizer.quick_ids(text)
        if core_indices is None:
            return self._vocabulary.scoring_ids_of(tokenizer.split(text.decode()))
        return self._core_token_ids.take(core_indices)
