"""Warns when many words of a text are out of vocabulary, and guesses why."""

from enum import Enum, auto

import numpy as np

from nce_lm.base.arrays import Ids
from nce_lm.base.errors import log
from nce_lm.base.names import command, option
from nce_lm.io.symbols import END, START
from nce_lm.text.vocabulary import LONG_WORD_PREFIX, MAX_WORD_LENGTH, Vocabulary

# There is a warning if more than this fraction of the words are out of vocabulary (OOV).
HIGH_OOV_RATE = 0.1

# The cause is guessed from at most this many distinct unknown words.
_SAMPLE_SIZE = 20_000
# A character of a script that has no spaces, with more after it than a usual word would have.
_UNSPACED_RUN = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}].{5}"
)
# Any text has some words that are simply new. They get a smaller vote, so that a cause with a cure
# is preferred.
_NEW_WORD_VOTE = 0.5


class _Cause(Enum):
    """Why a word is unknown. If two causes have equal votes, the earlier one is reported."""

    NO_SPACES = auto()
    TOO_LONG = auto()
    LETTER_CASE = auto()
    PUNCTUATION = auto()
    NEW_WORD = auto()


_CAUSE_DESCRIPTIONS = {
    _Cause.NO_SPACES: "a script written without spaces",
    _Cause.TOO_LONG: "absurdly long words, or a script written without spaces",
    _Cause.LETTER_CASE: "letter case",
    _Cause.PUNCTUATION: "punctuation attached to words",
    _Cause.NEW_WORD: "another language or domain, or a small vocabulary",
}


class OovCounter:
    """Counts the unknown words in the text that is scored, and warns once if there are many.

    `encode` collects examples of unknown words, and `count` updates the totals. They are separate
    because text that the core encodes is counted without ever becoming Python strings.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.num_words = 0  # the ends of lines are not counted
        self.num_unknown = 0
        self._vocabulary = vocabulary
        self._examples: set[str] = set()
        self._has_warned = False

    def encode(self, tokens: list[str]) -> Ids:
        """Return the tokens' ids for scoring, and keep the unknown ones as examples."""
        ids = self._vocabulary.encode_for_scoring(tokens)
        positions = np.flatnonzero(ids < 0)[: _SAMPLE_SIZE - len(self._examples)]
        # One character over the limit is enough to show that a word is too long.
        self._examples.update(tokens[position][: MAX_WORD_LENGTH + 1] for position in positions)
        return ids

    def count(self, ids: Ids) -> None:
        """Add those ids to the totals."""
        self.num_words += int(np.count_nonzero(ids != self._vocabulary.end_id))
        self.num_unknown += int(np.count_nonzero(ids < 0))

    @property
    def would_warn(self) -> bool:
        return self.num_unknown > HIGH_OOV_RATE * self.num_words and not self._has_warned

    def warn(self, text_name: str, advice: str | None = None) -> None:
        """Log a warning if many of the words so far are unknown, unless one has been logged.

        `advice` replaces the usual cure, which is to train with other options.
        """
        if self.would_warn:
            self._has_warned = True
            cause = _guess_cause(self._examples, self._vocabulary)
            log.warning(
                f"{self.num_unknown / self.num_words:.0%} of the words in {text_name} are out of "
                f"vocabulary. The likely cause is {_CAUSE_DESCRIPTIONS[cause]}. "
                f"{advice or _advise(cause)}"
            )


def _guess_cause(unknown_words: set[str], vocabulary: Vocabulary) -> _Cause:
    """Let each unknown word vote for a cause, and return the winner."""
    known_in_lower_case = {word.lower() for word in vocabulary.words}
    votes = dict.fromkeys(_Cause, 0.0)
    for word in unknown_words:
        cause = _diagnose_word(word, known_in_lower_case)
        votes[cause] += _NEW_WORD_VOTE if cause is _Cause.NEW_WORD else 1
    return max(votes, key=votes.__getitem__)


def _diagnose_word(word: str, known_in_lower_case: set[str]) -> _Cause:
    import regex  # It is slow to import, and only a warning needs it.

    if word.startswith(LONG_WORD_PREFIX) or len(word) > MAX_WORD_LENGTH:
        return _Cause.TOO_LONG
    if word in (START, END):
        return _Cause.NEW_WORD
    if regex.search(_UNSPACED_RUN, word):
        return _Cause.NO_SPACES
    if word.lower() in known_in_lower_case:
        return _Cause.LETTER_CASE
    words_between_punctuation = regex.findall(r"[\w\p{M}]+", word.lower())
    if words_between_punctuation and known_in_lower_case.issuperset(words_between_punctuation):
        return _Cause.PUNCTUATION
    return _Cause.NEW_WORD


def _advise(cause: _Cause) -> str:
    """Return the cure for that cause. It names `train`, since any command may be scoring."""
    train = command("train")
    match cause:
        case _Cause.NO_SPACES | _Cause.TOO_LONG:
            return f"Give {train} {option('--tokenizer', 'char')} or bpe."
        case _Cause.LETTER_CASE:
            return f"Match the model's case, or give {train} {option('--lowercase')}."
        case _Cause.PUNCTUATION:
            tokenizer = option("--tokenizer", "words")
            return f"Split it off as in the corpus, or give {train} {tokenizer}."
        case _Cause.NEW_WORD:
            return (
                f"Give {train} more text like this, a lower {option('--min-count')}, or "
                f"{option('--tokenizer', 'bpe')}."
            )
