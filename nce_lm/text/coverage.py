"""How well a vocabulary covers a text, and the likely cause if it does so poorly."""

import numpy as np
import regex

from nce_lm.base.arrays import Ids
from nce_lm.base.errors import log
from nce_lm.io.clean import END, START
from nce_lm.text.vocabulary import LONG_WORD, MAX_WORD_LENGTH, Vocabulary

HIGH_OOV_RATE = 0.1

_SAMPLE_SIZE = 20_000
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}].{5}"
_NO_SPACES = "a script written without spaces. Train with --tokenizer char or bpe"
_LONG = "absurdly long words, or " + _NO_SPACES
_CASE = "letter case. Match the model's case, or train with --lowercase"
_PUNCTUATION = (
    "punctuation attached to words. Split it off as in the corpus, or train with --tokenizer words"
)
_OTHER = (
    "another language or domain, or a small vocabulary. Train on more text like this, with a "
    "lower --min-count, or with --tokenizer bpe"
)


class Coverage:
    """Numbers the tokens of a text to be scored, and warns if many are unknown."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.words = self.unknown = 0
        self._vocabulary = vocabulary
        self._sample: set[str] = set()
        self._has_warned = False

    def ids_of(self, tokens: list[str]) -> Ids:
        ids = self._vocabulary.scoring_ids_of(tokens)
        noted = np.flatnonzero(ids < 0)[: _SAMPLE_SIZE - len(self._sample)]
        self._sample.update(tokens[index][: MAX_WORD_LENGTH + 1] for index in noted)
        return ids

    def count(self, ids: Ids) -> None:
        self.words += int(np.count_nonzero(ids != self._vocabulary.end_id))
        self.unknown += int(np.count_nonzero(ids < 0))

    @property
    def is_due(self) -> bool:
        """Whether it would warn."""
        return self.unknown > HIGH_OOV_RATE * self.words and not self._has_warned

    def warn(self, name: str) -> None:
        """If there is cause, and only once."""
        if self.is_due:
            self._has_warned = True
            log.warning(
                f"{self.unknown / self.words:.0%} of the words in {name} are out of vocabulary. "
                f"The likely cause is {_likely_cause(self._sample, self._vocabulary)}."
            )


def _likely_cause(unknown_words: set[str], vocabulary: Vocabulary) -> str:
    caseless = {word.lower() for word in vocabulary.words}
    votes = dict.fromkeys((_NO_SPACES, _LONG, _CASE, _PUNCTUATION, _OTHER), 0.0)
    for word in unknown_words:
        parts = regex.findall(r"[\w\p{M}]+", word.lower())
        if word.startswith(LONG_WORD) or len(word) > MAX_WORD_LENGTH:
            votes[_LONG] += 1
        elif word in (START, END):
            votes[_OTHER] += 0.5
        elif regex.search(_UNSPACED, word):
            votes[_NO_SPACES] += 1
        elif word.lower() in caseless:
            votes[_CASE] += 1
        elif parts and caseless.issuperset(parts):
            votes[_PUNCTUATION] += 1
        else:
            votes[_OTHER] += 0.5  # any text has some of these, so prefer a cause with a cure
    return max(votes, key=votes.__getitem__)
