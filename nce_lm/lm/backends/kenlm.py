"""Scores tokens with an ARPA or KenLM file, through the `kenlm` module, for a mixture."""

from collections.abc import Sequence

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.logarithms import LN_10
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import LogZMethod, State, StepFunction, TokenScores
from nce_lm.lm.model import KenlmModel
from nce_lm.text.encoded_text import EncodedText


class KenlmBackend:
    """Has those methods of `Backend` that a mixture calls. It must be given no unknown word.

    An n-gram model is already normalised and never looks beyond its line, so the method and the
    context make no difference.
    """

    def __init__(self, model: KenlmModel) -> None:
        import kenlm

        self.model = model
        self.max_history = model.order - 1
        self._new_state = kenlm.State
        self.start_state = kenlm.State()
        model.ngrams.BeginSentenceWrite(self.start_state)

    def score(self, text: EncodedText, method: LogZMethod, context: Context) -> TokenScores:
        ngrams = self.model.ngrams
        score_word = ngrams.BaseScore
        words = self.model.vocabulary.words
        end_id = self.model.vocabulary.end_id
        state = self.start_state.__copy__()
        next_state = self._new_state()
        log10_probs = []
        for word_id in text.ids.tolist():
            log10_probs.append(score_word(state, words[word_id], next_state))
            state, next_state = next_state, state
            if word_id == end_id:
                ngrams.BeginSentenceWrite(state)
        num_tokens = len(log10_probs)
        return TokenScores(
            positions=slice(0, num_tokens),
            log_probs=LN_10 * np.array(log10_probs),
            log_zs=np.zeros(num_tokens, np.float32),
            softmax_posteriors=np.zeros(num_tokens, np.float32),
            longest_ngram_counts=np.zeros(num_tokens, np.int32),
        )

    def step_function(self, method: LogZMethod) -> StepFunction:
        score_word = self.model.ngrams.BaseFullScore
        words = self.model.vocabulary.words
        end_id = self.model.vocabulary.end_id

        def step(state: State, word_id: int) -> tuple[float, State, int]:
            next_state = self._new_state()
            result = score_word(state, words[word_id], next_state)
            if word_id == end_id:
                next_state = self.start_state
            return LN_10 * result.log_prob, next_state, result.ngram_length

        return step

    def next_log_probs(self, states: Sequence[State]) -> Doubles:
        score_word = self.model.ngrams.BaseScore
        words = self.model.vocabulary.words
        unused_state = self._new_state()
        rows = [[score_word(state, word, unused_state) for word in words] for state in states]
        return np.asarray(LN_10 * np.array(rows))
