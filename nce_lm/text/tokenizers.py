"""The base class of all tokenizers, and the tokenizers that split by a fixed rule.

Their input is clean text, as `io/cleaning.py` defines it. For subwords, see `subwords.py`.
"""

import json
import re
import unicodedata
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import cache

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import TextConfig
from nce_lm.io.normalising import (
    bytes_without_invisibles,
    normalise_spelling,
    to_lower_case,
    with_straight_apostrophes,
)
from nce_lm.io.symbols import END, SPACE_MARK, START

# Matches one character of a script that is written without spaces, or of its punctuation.
UNSPACED_CHARACTER = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{LB=SA}\p{Tibetan}！？，：；（）]"
)

# Marks and joiners belong to a word: Hindi, Tamil and Persian words would fall apart without them.
_WORD = r"[\p{L}\p{M}\p{N}\p{Pc}\u200c\u200d\u2060\u00ad]+"
# Any other character is a token by itself, with its marks or the rest of its emoji sequence.
_SYMBOL = r"[^ \n](?:\p{M}|\p{Emoji_Modifier}|\u200d\p{So}?)*"

# The punctuation that Unicode's rules for word breaks (UAX 29) leave inside a word, as in сім'я,
# e.g and 3.14.
_LETTER = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]"
_MARKS = r"[\p{WB=Extend}\p{WB=ZWJ}]*"
_INNER_PUNCTUATION = (
    rf"(?<={_LETTER}{_MARKS})[\p{{WB=MidLetter}}\p{{WB=MidNumLet}}'](?={_LETTER})"
    r"|(?<=\p{WB=Numeric})[\p{WB=MidNum}\p{WB=MidNumLet}'](?=\p{WB=Numeric})"
    r"|(?<=\p{WB=Hebrew_Letter})(?:\"(?=\p{WB=Hebrew_Letter})|')"
)
_UNICODE_WORD = rf"{_WORD}(?:{_INNER_PUNCTUATION}|{_WORD})*+"

# These tokenizers can make an apostrophe a token by itself. The vocabulary then cannot tell which
# word it was in, so they reduce all apostrophes to one kind before they split.
_SPLITTING_AT_APOSTROPHES = ("words", "unicode", "char", "bpe")
_CURLY_APOSTROPHE = "’".encode()


class Tokenizer:
    """Splits clean text into tokens, and joins tokens into text again.

    Each line ends with the token `LINE_END`. No other token contains white space. A subclass
    overrides `_split` and `_join`; this class splits at spaces.
    """

    # The tokens that belong in the vocabulary whether or not the corpus has them.
    fixed_tokens: Sequence[str] = ()
    # The `core_tokens` in UTF-8, with spaces between them. It is empty if the core is not used.
    core_token_list = b""
    # The subwords or phrases, as JSON. With the configuration, it recreates the tokenizer.
    definition: str | None = None
    # Whether the tokens are whole words, and not subwords or characters.
    has_word_tokens = True

    def __init__(self, config: TextConfig) -> None:
        self.config = config
        self._straightens_apostrophes = (
            config.normalise and config.tokenizer in _SPLITTING_AT_APOSTROPHES
        )
        self.unk = self.fold_case(config.unk)
        unk_pattern = re.escape(self.unk)
        if self.unk.isalnum():  # `--unk UNK` must not cut SUNK in two
            unk_pattern = rf"(?<!\w){unk_pattern}(?!\w)"
        # Matches the special tokens, which are never split.
        self._special_pattern = f"{unk_pattern}|{START}|{END}"

    def split(self, text: str) -> list[str]:
        """Normalise clean text, and return its tokens."""
        return self._split(self.normalise(text))

    def split_word(self, word: str, opens_line: bool) -> list[str]:
        """Return the tokens that a word has in a line. They may differ at the line's start."""
        if opens_line:
            return self.split(word)
        return self.split(f"a {word}")[self._num_tokens_in_a :]

    @cached_property
    def core_tokens(self) -> Sequence[str]:
        """The tokens that the result of `encode_in_core` indexes."""
        return list(filter(None, self.core_token_list.decode().split(" ")))

    def encode_in_core(self, text: bytes, id_map: Ids | None = None) -> Ids | None:
        """Split text in the core, and return each token's index in `core_tokens`.

        Given an `id_map`, with an id for each of those tokens, return the tokens' ids instead.
        Return None if the core cannot split this text. The caller then uses `split`.
        """
        return None

    def join(self, tokens: list[str]) -> str:
        """Return the tokens as one line of text, with single spaces.

        Subwords can spell any byte, so line breaks and NULs are turned into spaces.
        """
        return " ".join(self._join(tokens).replace("\0", " ").split())

    def appended_texts(self, tokens: Sequence[str]) -> list[str]:
        """Return the text that each token appends to a line that ends in a letter.

        It is " the" for a token that starts a word, and "ing" for one that continues a word.
        """
        prefix_tokens = self.split("a")
        prefix_length = len(self._join(prefix_tokens).rstrip())
        return [self._join([*prefix_tokens, token])[prefix_length:] for token in tokens]

    def fold_case(self, text: str) -> str:
        """Return the text in lower case if the model ignores case, and otherwise unchanged."""
        if not self.config.lowercase:
            return text
        return to_lower_case(text) if self.config.normalise else text.lower()

    def normalise(self, text: str) -> str:
        """Return clean text with the letter case and the apostrophes that its tokens will have."""
        if self._straightens_apostrophes:
            text = with_straight_apostrophes(text)
        return self.fold_case(text)

    def normalise_bytes(self, text: bytes) -> bytes:
        """Do as `normalise` does, but for UTF-8, which is decoded only to change its case."""
        if self._straightens_apostrophes and core.contains(text, _CURLY_APOSTROPHE):
            text = core.straighten_apostrophes(text, _make_word_classes()).tobytes()
        return self.fold_case(text.decode()).encode() if self.config.lowercase else text

    def normalise_word(self, word: str) -> str:
        """Return a word that has not been cleaned, spelt as the vocabulary would spell it."""
        if self.config.normalise:
            return self.fold_case(normalise_spelling(word))
        return self.fold_case(unicodedata.normalize("NFC", word))

    def remove_invisibles(self, text: bytes) -> bytes:
        """Remove the invisible characters from clean text, if this model normalises its text."""
        return bytes_without_invisibles(text) if self.config.normalise else text

    @cached_property
    def _num_tokens_in_a(self) -> int:
        """The number of tokens in the word "a", which `split_word` uses as a dummy first word."""
        return len(self.split("a"))

    def _split(self, text: str) -> list[str]:
        """Return the tokens of text that has already been normalised."""
        # The segments of a long line, and only they, have spaces at their ends.
        text = text.replace("\n", " \n ").strip(" ")
        if "  " in text:  # left by blank lines
            text = text.replace("  ", " ")
        return text.split(" ") if text else []

    def _join(self, tokens: list[str]) -> str:
        return " ".join(tokens)


class WhitespaceTokenizer(Tokenizer):
    """Splits at spaces, and nowhere else."""


class WordTokenizer(Tokenizer):
    """Splits at spaces, and makes each punctuation mark or symbol a token of its own.

    With the setting `unicode`, punctuation inside a word stays there, as in it's and 3.14.
    """

    def _split(self, text: str) -> list[str]:
        word = _UNICODE_WORD if self.config.tokenizer == "unicode" else _WORD
        return _find_tokens(rf"{self._special_pattern}|{word}|{_SYMBOL}|\n", text)


class CharacterTokenizer(Tokenizer):
    """Makes each character a token. A space becomes the token ▁."""

    has_word_tokens = False

    def _split(self, text: str) -> list[str]:
        return _find_tokens(rf"(?s){self._special_pattern}|.", text.replace(" ", SPACE_MARK))

    def _join(self, tokens: list[str]) -> str:
        return "".join(tokens).replace(SPACE_MARK, " ")


class PhraseTokenizer(Tokenizer):
    """Splits into words, and then joins each pair that the definition lists, as in new_york."""

    def __init__(self, config: TextConfig, definition: str) -> None:
        super().__init__(config)
        self.definition = definition
        tokenizer_class = RULE_BASED_TOKENIZERS[config.tokenizer]
        self._word_tokenizer = tokenizer_class(replace(config, phrases=False))
        # For each word, the words that form a phrase if they come after it.
        self._successors: dict[str, set[str]] = {}
        for first, second in json.loads(definition)["phrases"]:
            self._successors.setdefault(first, set()).add(second)

    def split(self, text: str) -> list[str]:
        return self.join_phrases(self._word_tokenizer.split(text))

    def join_phrases(self, words: Iterable[str]) -> list[str]:
        """Join the listed pairs from left to right. No word becomes part of two phrases."""
        tokens: list[str] = []
        successors: Container[str] = ()
        for word in words:
            if word in successors:
                tokens[-1] = f"{tokens[-1]}_{word}"
                successors = ()
            else:
                tokens.append(word)
                successors = self._successors.get(word, ())
        return tokens


def _find_tokens(pattern: str, text: str) -> list[str]:
    import regex  # It is slow to import, and text that is split at spaces does not need it.

    return regex.findall(pattern, text)


@cache
def _make_word_classes() -> core.CharacterClasses:
    r"""Return a table whose class is 1 for a character that `re` matches with \w, and else 0."""

    def classify(start: int, end: int) -> bytes:
        return bytes(char.isalnum() or char == "_" for char in map(chr, range(start, end)))

    return core.CharacterClasses(classify)


# The tokenizers that need no definition, by their names in the settings.
RULE_BASED_TOKENIZERS: dict[str, type[Tokenizer]] = {
    "whitespace": WhitespaceTokenizer,
    "words": WordTokenizer,
    "unicode": WordTokenizer,
    "char": CharacterTokenizer,
}
