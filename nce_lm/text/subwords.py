"""The tokenizer for subwords, as a `tokenizer.json` or a sentencepiece model defines them."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING, Any

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import TextConfig
from nce_lm.io.symbols import END, LINE_END, START
from nce_lm.text.bpe import CoreBpe
from nce_lm.text.tokenizers import Tokenizer

if TYPE_CHECKING:
    from nce_lm.text.subword_libraries import SubwordLibrary


class SubwordTokenizer(Tokenizer):
    """Splits text into subwords: in the core where it can, and otherwise with a library.

    Both give the same tokens. The library is slow to load, so it is loaded only when it is needed.
    """

    has_word_tokens = False
    definition: str

    def __init__(self, config: TextConfig, definition: str) -> None:
        super().__init__(config)
        self.definition = definition
        self._core_bpe = None
        # Whatever the core refuses is left to the library, which also reports any damage.
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._core_bpe = CoreBpe(definition)
            unsupported = (*self._core_bpe.unsupported_strings, self.unk, START, END)
            self._unsupported_by_core = [string.encode() for string in unsupported]
            self.core_token_list = self._core_bpe.token_list

    def __reduce__(self) -> tuple[Any, ...]:
        return SubwordTokenizer, (self.config, self.definition)

    @property
    def fixed_tokens(self) -> Sequence[str]:  # type: ignore[override]
        return self._library.fixed_tokens

    @property
    def ids(self) -> dict[str, int]:
        """The id that the definition gives each token. These are not the vocabulary's ids."""
        return self._library.ids

    def encode_in_core(self, text: bytes, id_map: Ids | None = None) -> Ids | None:
        text = self.normalise_bytes(text)
        if not self._core_bpe or any(
            core.contains(text, string) for string in self._unsupported_by_core
        ):
            return None
        return self._core_bpe.encode(text, id_map)

    def split(self, text: str) -> list[str]:
        indices = self.encode_in_core(text.encode())
        if indices is None:
            return super().split(text)
        return [self.core_tokens[index] for index in indices.tolist()]

    @cached_property
    def _library(self) -> "SubwordLibrary":
        from nce_lm.text.subword_libraries import load_library  # It is slow to import, too.

        return load_library(self.definition, self.config.tokenizer)

    def _split(self, text: str) -> list[str]:
        """Have the library split the text between the special tokens and the ends of lines."""
        import regex  # It is slow to import, and text that the core splits does not need it.

        # With a capturing group, the result alternates between plain text and separators. It starts
        # and ends with plain text, which may be empty.
        pieces = regex.split(f" ?({self._special_pattern}|{LINE_END})", text)
        separators = pieces[1::2]
        tokens, *later_subwords = self._library.split(pieces[::2])
        for separator, subwords in zip(separators, later_subwords, strict=True):
            tokens.append(separator)
            tokens += subwords
        return tokens

    def _join(self, tokens: list[str]) -> str:
        """Have the library decode its subwords. Any other token, such as <unk>, is a word."""
        ids = self._library.ids
        text = ""
        for is_subword, group in groupby(tokens, ids.__contains__):
            if is_subword:
                text += self._library.decode([ids[token] for token in group])
            else:
                text += f" {' '.join(group)} "
        return text
