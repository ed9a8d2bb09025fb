"""Encodes clean text that is in RAM into a model's ids, for scoring."""

from itertools import pairwise

import numpy as np

from nce_lm.base.arrays import Ids
from nce_lm.base.workers import map_with_thread_each
from nce_lm.text.coverage import OovCounter
from nce_lm.text.file_encoder import SEGMENT_BYTES, cut_segments, tokenise_segments
from nce_lm.text.tokenizers import Tokenizer, WhitespaceTokenizer
from nce_lm.text.vocabulary import Vocabulary

# Another thread is started for each this many bytes of text. Less would not repay starting it.
_MIN_BYTES_PER_THREAD = 1 << 16


class TokenEncoder:
    """Tokenises text and looks up the tokens' ids, in the core wherever that is possible.

    The ids are those of `Vocabulary.encode_for_scoring`, so an unknown word's is negative.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, threads: int = 1) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self.coverage = OovCounter(vocabulary)
        self.splits_at_spaces = isinstance(tokenizer, WhitespaceTokenizer)
        # Only the core runs outside the interpreter's lock, so nothing else gains from threads.
        splits_in_core = self.splits_at_spaces or tokenizer.core_token_list
        self._threads = threads if splits_in_core else 1
        self._core_token_ids = None
        if tokenizer.core_token_list:
            self._core_token_ids = vocabulary.encode_subword_list(tokenizer.core_token_list)

    def __call__(self, text: bytes) -> Ids:
        """Encode whole lines on several threads, and count their unknown words in `coverage`."""
        num_chunks = min(self._threads, 1 + len(text) // _MIN_BYTES_PER_THREAD)
        if num_chunks == 1:
            ids = self.encode(text)
        else:
            ids = np.concatenate(map_with_thread_each(self.encode, _cut_evenly(text, num_chunks)))

        self.coverage.count(ids)
        if self.coverage.would_warn:
            # The warning guesses a cause from the unknown words, which the ids do not show.
            for tokens in tokenise_segments(text, self._tokenizer):
                self.coverage.encode(tokens)
        return ids

    def encode(self, text: bytes) -> Ids:
        """Encode text in the calling thread, without counting it in `coverage`."""
        tokenizer = self._tokenizer
        if self.splits_at_spaces:
            return self._vocabulary.core_lexicon.encode(tokenizer.normalise_bytes(text))
        if len(text) > SEGMENT_BYTES:  # it must be cut where the training text would have been
            segments = cut_segments([text], tokenizer)
            return np.concatenate([self.encode(segment) for segment, _ in segments])
        ids = tokenizer.encode_in_core(text, self._core_token_ids)
        if ids is None:
            return self._vocabulary.encode_for_scoring(tokenizer.split(text.decode()))
        return ids


def _cut_evenly(text: bytes, num_chunks: int) -> list[bytes]:
    """Cut a text into at most that many chunks of whole lines, which are of about one size."""
    boundaries = {0, len(text)}
    for index in range(1, num_chunks):
        boundaries.add(text.find(b"\n", len(text) * index // num_chunks) + 1)
    return [text[start:end] for start, end in pairwise(sorted(boundaries))]
