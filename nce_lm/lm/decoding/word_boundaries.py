"""Where words begin and end, for a model whose tokens are subwords.

A subword carries the space before it. So after " light", the word may still become "lighthouse",
and it is known to have ended only when the next token starts a new word. The probability of a whole
word is therefore (Pimentel and Meister, 2024)

    P(word | history) = P(its tokens | history) * P(end | history, its tokens) / P(end | history)

where P(end | ...) is the total probability of the tokens that start a word. The divisor is there
because the previous word has already paid for ending.

In a script that is written without spaces, such as Chinese, each token counts as a word.
"""

import math

import numpy as np
import regex
from numpy.typing import NDArray

from nce_lm.base.arrays import Booleans
from nce_lm.lm.model import ScoringModel
from nce_lm.text.tokenizers import UNSPACED_CHARACTER


class WordBoundaries:
    """What each token shows about the boundaries of words. The arrays are indexed by token id.

    Attributes:
        starts_word: The token starts a word, so the word before it has ended.
        starts_unspaced: It does so without a space, since it begins in a script that has none.
        ends_word: Its word ends with it for certain. It is </s>, or it ends in such a script.
        is_space: It is only a space, so its word is still to come.
    """

    def __init__(self, model: ScoringModel) -> None:
        vocabulary = model.vocabulary
        texts = model.tokenizer.appended_texts(vocabulary.words)
        # </s> and <unk> start a word, as any text with a leading space does.
        texts[vocabulary.end_id] = " word"
        texts[vocabulary.unk_id] = " word"
        is_unspaced = regex.compile(UNSPACED_CHARACTER).match
        starts_with_space = np.array([text[:1] == " " for text in texts])

        self.starts_unspaced: Booleans = np.array([bool(is_unspaced(text)) for text in texts])
        self.starts_word: Booleans = starts_with_space | self.starts_unspaced
        self.ends_word: Booleans = np.array([bool(is_unspaced(text[-1:])) for text in texts])
        self.ends_word[vocabulary.end_id] = True
        self.is_space: Booleans = np.array([text.isspace() for text in texts])

    def end_log_prob(self, next_log_probs: NDArray[np.floating]) -> float:
        """Return ln P(the current word ends here), given the distribution of the next token."""
        return math.log(np.exp(next_log_probs[self.starts_word], dtype=np.float64).sum())
