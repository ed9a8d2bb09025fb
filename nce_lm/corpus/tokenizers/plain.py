"""The tokenizers that follow a rule and learn nothing."""

import regex

from nce_lm.corpus.marks import SPACE
from nce_lm.corpus.tokenizers.base import Tokenizer

# Marks and joiners belong to a word: Hindi, Tamil and Persian words would fall apart without them.
_WORD = r"[\p{L}\p{M}\p{N}\p{Pc}\u200c\u200d\u2060\u00ad]+"
_SYMBOL = r"[^ \n](?:\p{M}|\p{Emoji_Modifier}|\u200d\p{So}?)*"


class Whitespace(Tokenizer):
    def split(self, text: str, opens_line: bool = True) -> list[str]:
        tokens = super().split(text)
        # A word that was cut is far too long to be known, and its first piece has counted for it.
        return tokens if opens_line or text[0] in " \n" else tokens[1:]

    def _split(self, text: str) -> list[str]:
        # The pieces of a long line, and only they, have spaces at their ends.
        text = text.replace("\n", " \n ").strip(" ")
        if "  " in text:  # blank lines
            text = text.replace("  ", " ")
        return text.split(" ") if text else []


class Words(Tokenizer):
    def _split(self, text: str) -> list[str]:
        return regex.findall(rf"{self._marks_pattern}|{_WORD}|{_SYMBOL}|\n", text)


class Characters(Tokenizer):
    def _join(self, tokens: list[str]) -> str:
        return "".join(tokens).replace(SPACE, " ")

    def _split(self, text: str) -> list[str]:
        return regex.findall(rf"(?s){self._marks_pattern}|.", text.replace(" ", SPACE))
