from abc import ABC, abstractmethod
from collections.abc import Sequence

import regex

from nce_lm.config.schema import TextConfig
from nce_lm.corpus.marks import END, START


class Tokenizer(ABC):
    """Splits clean text into tokens, none of which holds white space but `LINE_END`."""

    # Tokens that belong in the vocabulary whether or not the corpus has them.
    inventory: Sequence[str] = ()
    # The `tokenizer.json` that is needed, beside the configuration, to make it again.
    definition: str | None = None

    def __init__(self, config: TextConfig) -> None:
        self.config = config
        self.unk = self.fold_case(config.unk)
        # `--unk UNK` must not cut SUNK in two.
        unk = regex.escape(self.unk)
        unk = rf"(?<!\w){unk}(?!\w)" if self.unk.isalnum() else unk
        self._marks_pattern = f"{unk}|{START}|{END}"

    def fold_case(self, text: str) -> str:
        return text.lower() if self.config.lowercase else text

    def split(self, text: str, opens_line: bool = True) -> list[str]:
        """`opens_line` is false for the later pieces of a line that was cut."""
        return self._split(self.fold_case(text))

    def join(self, tokens: list[str]) -> str:
        """One line of text. Subwords can spell any byte, so control codes are made spaces."""
        return " ".join(regex.sub(r"\p{Cc}", " ", self._join(tokens)).split())

    def puts_space_between(self, first: str, second: str) -> bool:
        return self._join([first, second]).startswith(self._join([first]).rstrip() + " ")

    def _join(self, tokens: list[str]) -> str:
        return " ".join(tokens)

    @abstractmethod
    def _split(self, text: str) -> list[str]: ...
