"""Scores an n-best list in the letter case that the model knows.

A recogniser's letter case is a convention, and many write only capitals. If the model's corpus was
all in one case, the list's words are converted to it. If the corpus had both cases, nobody can tell
how to convert a list that is in capitals, so that is refused.
"""

import re
from dataclasses import dataclass

from nce_lm.base.arrays import Indices
from nce_lm.base.errors import NceLmError, log
from nce_lm.lm.backends.base import Backend
from nce_lm.lm.scoring.options import ScoringOptions
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.lm.scoring.scores import Scores

# A text with so many capitals and no small letter is taken to be in capitals throughout.
_MIN_CAPITALS = 200


@dataclass
class _Seen:
    """What has been seen of the list so far. All the copies of a scorer have the same one."""

    has_warned: bool = False
    has_small_letters: bool = False
    num_capitals: int = 0  # These are counted only until there is a small letter.


class CaseMatchingScorer(Scorer):
    """A scorer that first puts its text into the model's letter case."""

    def __init__(self, backend: Backend, options: ScoringOptions) -> None:
        super().__init__(backend, options)
        self._seen = _Seen()

    def score_lines(self, text: bytes, last_lines: Indices | slice = slice(None)) -> Scores:
        model = self.model
        if model.config.text.lowercase:  # The tokenizer converts the text itself.
            return super().score_lines(text, last_lines)
        if model.letter_case:
            text = self._convert_text(text.decode()).encode()
        else:
            self._refuse_capitals(text.decode())
        return super().score_lines(text, last_lines)

    def _convert_text(self, text: str) -> str:
        convert = str.lower if self.model.letter_case == "lower" else str.upper
        if convert(text) == text:
            return text
        return re.sub(r"\S+", lambda match: self._choose_form(match[0], convert(match[0])), text)

    def _choose_form(self, word: str, converted: str) -> str:
        """Return the form in which to score a word, given its form in the model's case."""
        model = self.model
        if word == converted or word in model.vocabulary:
            return word
        if converted.lower() == model.vocabulary.unk.lower():
            return model.vocabulary.unk
        if not self._seen.has_warned:
            is_known_if_converted = (
                converted in model.vocabulary or not model.tokenizer.has_word_tokens
            )
            if is_known_if_converted:
                self._seen.has_warned = True
                log.warning(
                    f"the list has words in another letter case than {model.source.path} knows, "
                    f"such as {word!r:.60}. They are scored in {model.letter_case} case."
                )
        return converted

    def _refuse_capitals(self, text: str) -> None:
        """Raise NceLmError if this text, or the whole list so far, is plainly in capitals."""
        text = re.sub(r"<\S+>", "", text)  # Marks such as <unk> have a case of their own.
        num_capitals = sum(map(str.isupper, text)) if text.isupper() else 0
        # A stream is scored a line at a time, so the evidence has to add up over the calls.
        if text != text.upper():
            self._seen.has_small_letters = True
        if not self._seen.has_small_letters:
            self._seen.num_capitals += num_capitals
        if max(num_capitals, self._seen.num_capitals) >= _MIN_CAPITALS:
            raise NceLmError(
                f"the list is in capitals, and {self.model.source.path} is case-sensitive, so its "
                "scores would be nonsense. Use a model that was trained with --lowercase."
            )
