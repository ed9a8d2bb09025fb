"""Gives a model a decoder's words in the letter case of its own corpus.

Many CTC recognisers write only capitals, which a model of lower-case text would not know.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from nce_lm.decoders.loading import ModelOrPath, as_model
from nce_lm.io.symbols import END

# A decoder asks for the same words again and again, so this many are cached.
_MAX_CACHED_WORDS = 1 << 16


class CaseMatchingModel:
    """A model that changes the letter case of any word that it does not know as it stands.

    Attributes:
        model: The `nce_lm.Model` itself.
        model_data: Its tokenizer, vocabulary and order.
        match_case: Returns a decoder's word as the model is to read it.
        knows: Returns whether the model can write a decoder's word without <unk>.
    """

    def __init__(self, model: ModelOrPath) -> None:
        self.model = as_model(model)
        self.model_data = self.model._backend.model
        self.match_case = lru_cache(_MAX_CACHED_WORDS)(self._match_case)
        self.knows = lru_cache(_MAX_CACHED_WORDS)(self._knows)
        self._advance = self.model._advance
        self._change_case: Callable[[str], str]
        if self.model_data.letter_case == "upper":
            self._change_case = str.upper
        elif self.model_data.letter_case == "lower":
            self._change_case = str.lower
        else:  # This changes nothing, unless the tokenizer puts all text into lower case.
            self._change_case = self.model_data.tokenizer.fold_case

    def __reduce__(self) -> tuple[Any, ...]:
        return CaseMatchingModel, (self.model,)

    def advance(self, state: Hashable, word: str) -> tuple[float, Hashable]:
        """Return the natural log-probability of a decoder's word, and the state after it."""
        return self._advance(state, self.match_case(word))[:2]

    def _knows(self, word: str) -> bool:
        return self.match_case(word) in self.model

    def _match_case(self, word: str) -> str:
        if word == END or word in self.model_data.vocabulary:
            return word
        return self._change_case(word)
