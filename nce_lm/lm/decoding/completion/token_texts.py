"""The text of each of a model's tokens, indexed so that tokens can be found by how they begin."""

from bisect import bisect_left

import numpy as np

from nce_lm.base.arrays import Floats, Indices
from nce_lm.lm.decoding.completion.characters import (
    APOSTROPHES,
    INCOMPLETE_CHARACTER,
    without_trailing_punctuation,
)
from nce_lm.lm.decoding.states import TokenIds
from nce_lm.lm.model import ScoringModel

_FIRST_CHARACTER = "\0"
_LAST_CHARACTER = "\U0010ffff"


class TokenTexts:
    """What each token would add to a suggestion. The lists and arrays are indexed by token id.

    Attributes:
        texts: Each token's text, with a leading space for a subword that starts a word. It is ""
            for a token that is never suggested. Several tokens may have the same text.
        ids_by_text: The commonest token that has each text.
        canonical_ids: For each token, the commonest token that has the same text.
        log_unigram: The natural logarithm of each token's frequency in the corpus.
        apostrophe: The straight or the curly one, whichever the corpus has more often.
    """

    def __init__(self, model: ScoringModel) -> None:
        self._model = model
        self.texts = texts = _make_texts(model)
        self.ids_by_text: dict[str, int] = {}
        for token_id, text in enumerate(texts):  # A vocabulary has its commonest tokens first.
            self.ids_by_text.setdefault(text, token_id)
        self.canonical_ids = np.array([self.ids_by_text[text] for text in texts])
        self.log_unigram: Floats = np.log(model.vocabulary.unigram()).astype(np.float32)
        self.apostrophe = max(APOSTROPHES, key=self._count_tokens_containing)
        sorted_ids = sorted(range(len(texts)), key=texts.__getitem__)
        self._sorted_ids = np.array(sorted_ids)
        self._sorted_texts = [texts[token_id] for token_id in sorted_ids]

    def starting_with(self, prefix: str) -> Indices:
        """Return the ids of the tokens whose texts begin with the prefix, and are not empty."""
        # The empty texts sort before every character, so this passes over them.
        start = bisect_left(self._sorted_texts, prefix or _FIRST_CHARACTER)
        stop = bisect_left(self._sorted_texts, prefix + _LAST_CHARACTER)
        return self._sorted_ids[start:stop]

    def join(self, ids: TokenIds) -> str:
        """Return the text that a sequence of subwords spells, with its leading space if any."""
        text = "".join([self.texts[token_id] for token_id in ids])
        if INCOMPLETE_CHARACTER not in text:
            return text
        # Some tokens are bytes, which make a character only when they are decoded together.
        words = self._model.vocabulary.words
        decoded = self._model.tokenizer.join([words[token_id] for token_id in ids])
        return f" {decoded}" if text.startswith(" ") else decoded

    def _count_tokens_containing(self, character: str) -> int:
        counts = self._model.vocabulary.counts.tolist()
        pairs = zip(self.texts, counts, strict=True)
        return sum(count for text, count in pairs if character in text)


def _make_texts(model: ScoringModel) -> list[str]:
    vocabulary = model.vocabulary
    has_word_tokens = model.tokenizer.has_word_tokens
    if has_word_tokens:
        texts = list(vocabulary.words)
    else:
        texts = model.tokenizer.appended_texts(vocabulary.words)
    texts[vocabulary.end_id] = ""
    texts[vocabulary.unk_id] = ""
    if has_word_tokens:
        # "door," counts towards "door", and punctuation by itself is never suggested.
        for token_id, text in enumerate(texts):
            bare_word = without_trailing_punctuation(text)
            if bare_word in vocabulary:
                text = bare_word
            texts[token_id] = text if any(map(str.isalnum, text)) else ""
    return texts
