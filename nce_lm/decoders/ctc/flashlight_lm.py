"""A model inside flashlight's beam search. The decoder calls every public method of the class.

flashlight has states of its own, which form a tree: `state.child(word_index)` always returns the
same object for the same word. They can hold nothing else, so a table maps each one to our state.
"""

import os
import threading
from importlib import import_module
from typing import Any

from nce_lm.base.errors import NceLmError
from nce_lm.base.logarithms import LN_10
from nce_lm.decoders.ctc.letter_case import CaseMatchingModel
from nce_lm.decoders.loading import ModelOrPath
from nce_lm.decoders.optional import optional_base_class
from nce_lm.io.symbols import END

# The index of the child that stands for </s>. No word of a dictionary has it.
_END_INDEX = -1

_LM = optional_base_class("flashlight.lib.text.decoder", "LM", package="flashlight-text")


class FlashlightLM(_LM):  # type: ignore[misc, valid-type]
    """The `lm` of flashlight-text's decoders, and of torchaudio's `ctc_decoder(lm=…)`.

    Its scores are log₁₀, as those of flashlight's KenLM class are.

    Args:
        model: A loaded model, or its path.
        dictionary: The decoder's `Dictionary` of words or, for torchaudio, the path of the lexicon
            file that `ctc_decoder` is given.
    """

    def __init__(self, model: ModelOrPath, dictionary: Any) -> None:
        super().__init__()
        self._lm = CaseMatchingModel(model)
        # Its `states` maps each of the decoder's states in this thread's current utterance to our
        # state, and to the score of the word that led there.
        self._thread_local = threading.local()
        if isinstance(dictionary, str | os.PathLike):
            dictionary = _load_dictionary(os.fspath(dictionary))
        if not hasattr(dictionary, "get_entry"):
            raise NceLmError(
                "a decoder numbers its words in an order of its own, so `dictionary` must be its "
                "Dictionary or, for torchaudio, the path of its lexicon file."
            )
        self._get_word = dictionary.get_entry

    def start(self, start_with_nothing: bool) -> Any:
        """Return the first state of an utterance, and forget this thread's previous utterance."""
        root = import_module("flashlight.lib.text.decoder").LMState()
        our_state = self._lm.model.start(bos=not start_with_nothing)
        self._thread_local.states = {root: (our_state, 0.0)}
        return root

    def score(self, state: Any, usr_token_idx: int) -> tuple[Any, float]:
        """Return the state after the dictionary's word of that index, and the word's score."""
        return self._advance(state, usr_token_idx, self._get_word(usr_token_idx))

    def finish(self, state: Any) -> tuple[Any, float]:
        """Return the state after </s>, and its score."""
        return self._advance(state, _END_INDEX, END)

    def _advance(self, parent: Any, word_index: int, word: str) -> tuple[Any, float]:
        states = self._thread_local.states
        child = parent.child(word_index)
        if child not in states:
            our_state, _ = states[parent]
            log_prob, our_next_state = self._lm.advance(our_state, word)
            states[child] = (our_next_state, log_prob / LN_10)
        _, score = states[child]
        return child, score


def _load_dictionary(lexicon_path: str) -> Any:
    """Return a `Dictionary` that numbers a lexicon's words just as torchaudio does."""
    module = import_module("flashlight.lib.text.dictionary")
    return module.create_word_dict(module.load_words(lexicon_path))
