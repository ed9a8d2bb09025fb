"""A model inside pyctcdecode's and flashlight's beam searches. Each class needs only its own."""

import os
import threading
from bisect import bisect_left
from collections.abc import Hashable, Iterable
from functools import lru_cache
from importlib import import_module
from typing import Any

from nce_lm.base.errors import NceLmError
from nce_lm.base.logarithms import LN_10
from nce_lm.decoders.bases import Given, base, model_of
from nce_lm.io.symbols import END

_USUAL_LENGTH = 6  # of a word, in pyctcdecode's own penalty on unknown ones
_LEAST_ORDER = 3


_Pyctcdecode = base("pyctcdecode.language_model", "AbstractLanguageModel", "pyctcdecode")
_Flashlight = base("flashlight.lib.text.decoder", "LM", "flashlight-text")


class _Words:
    """A model as a decoder spells its words, which may be in capitals."""

    def __init__(self, model: Given) -> None:
        self.model = model_of(model)
        self.run = self.model._backend.model
        self._advance, self._fold = self.model._advance, self.run.tokenizer.fold_case
        if case := self.run.letter_case:
            self._fold = getattr(str, case)
        self.spelt = lru_cache(1 << 16)(self._spelt)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Words, (self.model,)

    def advance(self, state: Hashable, word: str) -> tuple[float, Hashable]:
        return self._advance(state, self.spelt(word))[:2]

    def _spelt(self, word: str) -> str:
        return word if word == END or word in self.run.vocabulary else self._fold(word)


class PyctcdecodeLM(_Pyctcdecode):  # type: ignore[misc, valid-type]
    """For `BeamSearchDecoderCTC(alphabet, lm)`. The arguments are those of its own KenLM class."""

    def __init__(
        self,
        model: Given,
        alpha: float = 0.5,
        beta: float = 1.5,
        unk_score_offset: float = -10.0,
        score_boundary: bool = True,
        unigrams: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(unigrams, str):
            raise NceLmError("`unigrams` is a list of words, not a file's name or one string.")
        self._words = words = _Words(model)
        self.alpha, self.beta = alpha, beta
        self.unk_score_offset, self.score_boundary = unk_score_offset, score_boundary
        # A model of subwords spells any word, and so has no list unless it is given one.
        self._listed = {x for x in map(words.spelt, unigrams or ()) if x in words.model}
        own = words.run.vocabulary.words if words.run.tokenizer.has_word_tokens else []
        self._sorted = sorted(self._listed or own)

    @property
    def order(self) -> int:
        """Under `prune_history`, beams that share one word fewer than this are merged."""
        return max(self._words.model._backend.model.order, _LEAST_ORDER)

    def reset_params(self, **params: Any) -> None:
        for name in ("alpha", "beta", "unk_score_offset", "score_boundary"):
            if params.get(name) is not None:
                setattr(self, name, params[name])

    def get_start_state(self) -> Hashable:
        return self._words.model.start(bos=self.score_boundary)

    def score_partial_token(self, partial_token: str) -> float:
        """A penalty on the start of a word that no known word has."""
        start, words = self._words.spelt(partial_token), self._sorted
        at = bisect_left(words, start)
        if not words or (at < len(words) and words[at].startswith(start)):
            return 0.0
        return self.unk_score_offset * max(len(partial_token) / _USUAL_LENGTH, 1)

    def score(
        self, prev_state: Hashable, word: str, is_last_word: bool = False
    ) -> tuple[float, Hashable]:
        log_prob, state = self._words.advance(prev_state, word)
        spelt, known = self._words.spelt(word), self._listed or self._words.model
        if word and spelt not in known:
            log_prob += self.unk_score_offset * LN_10
        if is_last_word and self.score_boundary:
            log_prob += self._words.advance(state, END)[0]
        return self.alpha * log_prob + self.beta * bool(word), state


class FlashlightLM(_Flashlight):  # type: ignore[misc, valid-type]
    """For flashlight-text's decoders, and torchaudio's `ctc_decoder(lm=…)`. Scores are log₁₀, as
    those of its KenLM class are. `dictionary` is the decoder's, or the lexicon file that
    `ctc_decoder` is given.
    """

    def __init__(self, model: Given, dictionary: Any) -> None:
        super().__init__()
        self._words, self._local = _Words(model), threading.local()
        if isinstance(dictionary, str | os.PathLike):  # torchaudio numbers its words so
            module = import_module("flashlight.lib.text.dictionary")
            dictionary = module.create_word_dict(module.load_words(os.fspath(dictionary)))
        if not hasattr(dictionary, "get_entry"):
            raise NceLmError(
                "a decoder numbers its words in an order of its own, so `dictionary` must be its "
                "Dictionary or, for torchaudio, the path of its lexicon file."
            )
        self._entry = dictionary.get_entry

    def start(self, start_with_nothing: bool) -> Any:
        """It lets go of this thread's last utterance."""
        state = import_module("flashlight.lib.text.decoder").LMState()
        self._local.known = {state: (self._words.model.start(bos=not start_with_nothing), 0.0)}
        return state

    def score(self, state: Any, usr_token_idx: int) -> tuple[Any, float]:
        return self._child(state, usr_token_idx, self._entry(usr_token_idx))

    def finish(self, state: Any) -> tuple[Any, float]:
        return self._child(state, -1, END)

    def _child(self, state: Any, index: int, word: str) -> tuple[Any, float]:
        known, child = self._local.known, state.child(index)
        if child not in known:
            log_prob, following = self._words.advance(known[state][0], word)
            known[child] = following, log_prob / LN_10
        return child, known[child][1]
