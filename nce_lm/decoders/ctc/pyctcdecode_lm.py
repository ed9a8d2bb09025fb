"""A model inside pyctcdecode's beam search. The decoder calls every method of the class."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from typing import Any

from nce_lm.base.errors import NceLmError
from nce_lm.base.logarithms import LN_10
from nce_lm.decoders.ctc.letter_case import CaseMatchingModel
from nce_lm.decoders.loading import ModelOrPath
from nce_lm.decoders.optional import optional_base_class
from nce_lm.io.symbols import END

# In characters. pyctcdecode's own class uses this value in its penalty on unknown words.
_AVERAGE_WORD_LENGTH = 6
# A network alone has order 1, but it does depend on earlier words. See `PyctcdecodeLM.order`.
_MIN_ORDER = 3

_AbstractLanguageModel = optional_base_class(
    "pyctcdecode.language_model", "AbstractLanguageModel", package="pyctcdecode"
)


class PyctcdecodeLM(_AbstractLanguageModel):  # type: ignore[misc, valid-type]
    """The `lm` of `BeamSearchDecoderCTC(alphabet, lm)`, in place of pyctcdecode's KenLM class.

    Args:
        model: A loaded model, or its path. The other arguments mean what they do in pyctcdecode.
        alpha: The weight of the model's natural log-probabilities.
        beta: A bonus for each word.
        unk_score_offset: What is added to the log₁₀ probability of an unknown word.
        score_boundary: Whether an utterance is scored with <s> before it and </s> after it.
        unigrams: If these are given, any other word counts as unknown.
    """

    def __init__(
        self,
        model: ModelOrPath,
        alpha: float = 0.5,
        beta: float = 1.5,
        unk_score_offset: float = -10.0,
        score_boundary: bool = True,
        unigrams: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(unigrams, str):
            raise NceLmError("`unigrams` is a list of words, not a file's name or one string.")
        self._lm = lm = CaseMatchingModel(model)
        self.alpha = alpha
        self.beta = beta
        self.unk_score_offset = unk_score_offset
        self.score_boundary = score_boundary
        self._unigrams = {word for word in map(lm.match_case, unigrams or ()) if word in lm.model}
        if self._unigrams:
            self._sorted_words = sorted(self._unigrams)
        elif lm.model_data.tokenizer.has_word_tokens:
            self._sorted_words = sorted(lm.model_data.vocabulary.words)
        else:
            self._sorted_words = []  # Subwords can spell any word, so there is no list to check.

    @property
    def order(self) -> int:
        """The n-gram order that the decoder is to assume.

        With `prune_history`, it merges beams whose last `order - 1` words agree.
        """
        return max(self._lm.model_data.order, _MIN_ORDER)

    def reset_params(self, **params: Any) -> None:
        """Change any of the constructor's four scoring arguments. None leaves one as it is."""
        for name in ("alpha", "beta", "unk_score_offset", "score_boundary"):
            if params.get(name) is not None:
                setattr(self, name, params[name])

    def _is_known(self, word: str) -> bool:
        if self._unigrams:
            return self._lm.match_case(word) in self._unigrams
        return self._lm.knows(word)

    def get_start_state(self) -> Hashable:
        """Return the state at the start of an utterance."""
        return self._lm.model.start(bos=self.score_boundary)

    def score_partial_token(self, partial_token: str) -> float:
        """Return the score of an unfinished word: 0, or a penalty if no known word begins so."""
        words = self._sorted_words
        if not words:
            return 0.0
        prefix = self._lm.match_case(partial_token)
        position = bisect_left(words, prefix)
        if position < len(words) and words[position].startswith(prefix):
            return 0.0
        return self.unk_score_offset * max(len(partial_token) / _AVERAGE_WORD_LENGTH, 1)

    def score(
        self, prev_state: Hashable, word: str, is_last_word: bool = False
    ) -> tuple[float, Hashable]:
        """Return `alpha * ln P(word) + beta`, and the state after the word.

        The word may be empty, at the end of an utterance. It then gets no bonus.
        """
        log_prob, state = self._lm.advance(prev_state, word)
        bonus = 0.0
        if word:
            bonus = self.beta
            if not self._is_known(word):
                log_prob += self.unk_score_offset * LN_10
        if is_last_word and self.score_boundary:
            log_prob += self._lm.advance(state, END)[0]
        return self.alpha * log_prob + bonus, state
