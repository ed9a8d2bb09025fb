"""Finds how a batch's tokens are written, as ranges of bytes that the core can print.

No token becomes a Python string if that can be avoided, since that takes longer than scoring it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Ids, Integers
from nce_lm.io.symbols import END, LINE_END
from nce_lm.lm.scoring.scores import Scores
from nce_lm.text.file_encoder import cut_segments
from nce_lm.text.tokenizers import Tokenizer, WhitespaceTokenizer
from nce_lm.text.vocabulary import Vocabulary

# With this many, the printed tokens still fit in the processor's second-level cache.
_TOKENS_AT_A_TIME = 1 << 12


class Spellings(NamedTuple):
    """Some consecutive tokens. Token i is written as `text[starts[i] : ends[i]]`."""

    text: bytes
    starts: Integers
    ends: Integers


class Speller:
    """Spells the tokens of one model."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        # A subword can be spelt from its id, unless it shares that id with another spelling. Nearly
        # every batch of whole words has an unknown one, so those are always read from the text.
        variants = vocabulary.apostrophe_variants
        self._words = None
        if tokenizer.core_tokens and variants.keys().isdisjoint(tokenizer.core_tokens):
            self._words = _find_tokens(" ".join(vocabulary.words).encode())

    def spell(self, scores: Scores) -> Iterator[Spellings]:
        """Yield all of a batch's tokens, but few at a time, so that a long line needs no memory."""
        if self._words and not (scores.ids < 0).any():
            return _spell_ids(scores.ids, self._words)
        return self._spell_text(scores.text)

    def _spell_text(self, text: bytes) -> Iterator[Spellings]:
        tokenizer = self._tokenizer
        for segment, _ in cut_segments([text], tokenizer):
            if isinstance(tokenizer, WhitespaceTokenizer):
                tokens = tokenizer.normalise_bytes(segment)
            else:
                tokens = " ".join(tokenizer.split(segment.decode())).encode()
            yield _find_tokens(tokens.replace(LINE_END.encode(), f" {END} ".encode()))


def _spell_ids(ids: Ids, words: Spellings) -> Iterator[Spellings]:
    """Yield the spellings of ids, given those of the whole vocabulary."""
    for first in range(0, len(ids), _TOKENS_AT_A_TIME):
        indices = ids[first : first + _TOKENS_AT_A_TIME].astype(np.intp)
        yield Spellings(words.text, words.starts.take(indices), words.ends.take(indices))


def _find_tokens(text: bytes) -> Spellings:
    """Return the tokens of a text that has one or more spaces between them."""
    is_space = np.frombuffer(b" " + text + b" ", np.uint8) == ord(" ")
    edges = np.flatnonzero(is_space[:-1] != is_space[1:])
    return Spellings(text, edges[0::2].copy(), edges[1::2].copy())
