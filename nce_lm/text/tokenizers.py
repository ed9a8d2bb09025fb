"""Clean text to tokens, by a rule."""

import json
import unicodedata
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import regex

from nce_lm.base.arrays import Ids
from nce_lm.base.workers import cached_property
from nce_lm.config.schema import TextConfig
from nce_lm.io.clean import END, SPACE, START, holds
from nce_lm.io.normalising import lowered, plain_spelling, visible, with_straight_apostrophes

# The scripts that are written without spaces, with their punctuation.
UNSPACED = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{LB=SA}\p{Tibetan}！？，：；（）]"

# Marks and joiners belong to a word: Hindi, Tamil and Persian words would fall apart without them.
_WORD = r"[\p{L}\p{M}\p{N}\p{Pc}\u200c\u200d\u2060\u00ad]+"
_SYMBOL = r"[^ \n](?:\p{M}|\p{Emoji_Modifier}|\u200d\p{So}?)*"
# What Unicode's UAX 29 leaves inside a word, as in сім'я, e.g and 3.14.
_LETTER, _MARKS = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]", r"[\p{WB=Extend}\p{WB=ZWJ}]*"
_INNER = (
    rf"(?<={_LETTER}{_MARKS})[\p{{WB=MidLetter}}\p{{WB=MidNumLet}}'](?={_LETTER})"
    r"|(?<=\p{WB=Numeric})[\p{WB=MidNum}\p{WB=MidNumLet}'](?=\p{WB=Numeric})"
    r"|(?<=\p{WB=Hebrew_Letter})(?:\"(?=\p{WB=Hebrew_Letter})|')"
)


class Tokenizer:
    """Splits clean text into tokens, none of which holds white space but `LINE_END`."""

    # Tokens that belong in the vocabulary whether or not the corpus has them.
    inventory: Sequence[str] = ()
    # What the ids of `quick_ids` stand for.
    quick_tokens: Sequence[str] = ()
    # The subwords or the phrases that are needed, beside the configuration, to make it again.
    definition: str | None = None
    gives_words = True  # or else parts of words

    def __init__(self, config: TextConfig) -> None:
        self.config = config
        self._straightens = config.normalise and config.tokenizer in (
            "words",
            "unicode",
            "char",
            "bpe",
        )
        self.unk = self.fold_case(config.unk)
        # `--unk UNK` must not cut SUNK in two.
        unk = regex.escape(self.unk)
        unk = rf"(?<!\w){unk}(?!\w)" if self.unk.isalnum() else unk
        self._marks_pattern = f"{unk}|{START}|{END}"

    def fold_case(self, text: str) -> str:
        if not self.config.lowercase:
            return text
        return lowered(text) if self.config.normalise else text.lower()

    def spelling_of(self, word: str) -> str:
        """As the vocabulary would have it."""
        is_lax = self.config.normalise
        return self.fold_case(
            plain_spelling(word) if is_lax else unicodedata.normalize("NFC", word)
        )

    def folded(self, text: str) -> str:
        """As it is cut. Where an apostrophe is a token by itself, the vocabulary cannot tell which
        word it was in, so there is only one kind.
        """
        return self.fold_case(with_straight_apostrophes(text) if self._straightens else text)

    def folded_bytes(self, text: bytes) -> bytes:
        may_change = self.config.lowercase or (self._straightens and holds(text, "’".encode()))
        return self.folded(text.decode()).encode() if may_change else text

    def quick_ids(self, text: bytes) -> Ids | None:
        """`split` in the core, or None if that cannot do it."""
        return None

    def visible(self, text: bytes) -> bytes:
        """Clean text, by this model's rules."""
        return visible(text) if self.config.normalise else text

    def split(self, text: str) -> list[str]:
        return self._split(self.folded(text))

    def split_word(self, word: str, opens_line: bool) -> list[str]:
        """The tokens that it has in a line. They may differ at the line's start."""
        return self.split(word) if opens_line else self.split(f"a {word}")[self._tokens_in_a :]

    def join(self, tokens: list[str]) -> str:
        """One line of text. Subwords can spell any byte, even a line break."""
        return " ".join(self._join(tokens).replace("\0", " ").split())

    def tails_of(self, tokens: Sequence[str]) -> list[str]:
        """What each adds to a text that ends in a letter."""
        start = len(self._join(first := self.split("a")).rstrip())
        return [self._join([*first, token])[start:] for token in tokens]

    @cached_property
    def _tokens_in_a(self) -> int:
        return len(self.split("a"))

    def _join(self, tokens: list[str]) -> str:
        return " ".join(tokens)

    def _split(self, text: str) -> list[str]:
        # The pieces of a long line, and only they, have spaces at their ends.
        text = text.replace("\n", " \n ").strip(" ")
        if "  " in text:  # blank lines
            text = text.replace("  ", " ")
        return text.split(" ") if text else []


class Whitespace(Tokenizer):
    """What stands between spaces."""


class Words(Tokenizer):
    """With their punctuation split off."""

    def _split(self, text: str) -> list[str]:
        word = rf"{_WORD}(?:{_INNER}|{_WORD})*+" if self.config.tokenizer == "unicode" else _WORD
        return regex.findall(rf"{self._marks_pattern}|{word}|{_SYMBOL}|\n", text)


class Phrased(Tokenizer):
    """Words, with each pair that the definition lists joined into one, from left to right."""

    def __init__(self, config: TextConfig, definition: str) -> None:
        super().__init__(config)
        self.definition = definition
        self._words = BY_RULE[config.tokenizer](replace(config, phrases=False))
        self._followers: dict[str, set[str]] = {}
        for first, second in json.loads(definition)["phrases"]:
            self._followers.setdefault(first, set()).add(second)

    def split(self, text: str) -> list[str]:
        return self.joined(self._words.split(text))

    def joined(self, words: Iterable[str]) -> list[str]:
        tokens: list[str] = []
        followers: Container[str] = ()
        for word in words:
            if word in followers:
                tokens[-1], followers = f"{tokens[-1]}_{word}", ()
            else:
                tokens.append(word)
                followers = self._followers.get(word, ())
        return tokens


class Characters(Tokenizer):
    gives_words = False

    def _join(self, tokens: list[str]) -> str:
        return "".join(tokens).replace(SPACE, " ")

    def _split(self, text: str) -> list[str]:
        return regex.findall(rf"(?s){self._marks_pattern}|.", text.replace(" ", SPACE))


BY_RULE: dict[str, type[Tokenizer]] = {
    "whitespace": Whitespace,
    "words": Words,
    "unicode": Words,
    "char": Characters,
}
