"""Puts the `tokenizers` and `sentencepiece` libraries behind one interface.

The wrappers keep two promises that the libraries do not make:

- No token contains white space. A token's *name*, which the rest of the package sees, is its
  spelling in the definition with ▁ in place of each white-space character.
- No text is lost. Whatever a library drops or does not know is returned as it is written. It then
  counts as an unknown word, and pays for its spelling. Otherwise it would be scored as free.
"""

import base64
import json
import re
from functools import lru_cache
from typing import Any, Protocol

import regex
import tokenizers

from nce_lm.base.errors import NceLmError, requiring_extra
from nce_lm.io.symbols import SPACE_MARK
from nce_lm.text.bpe import BYTE_TOKENS

# A definition that starts with this holds a sentencepiece model, in base64.
_SENTENCEPIECE_PREFIX = '{"sentencepiece": '

_WHITE_SPACE = re.compile(r"\s")  # the same characters that str.split splits at
# Finds the pre-tokenizers that drop text, in their JSON.
_DROPPING_PRE_TOKENIZER = re.compile('"Removed"|"CharDelimiterSplit"')
# A normaliser merges these marks into the letter before them, but leaves them out of its offsets.
_MERGED_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{1,3}")
# Clean text has no NUL, so this token cannot be mistaken for a real one.
_ADDED_UNKNOWN_TOKEN = "\0"
_CACHED_CHARACTERS = 1 << 16


class SubwordLibrary(Protocol):
    """A library that has loaded a definition."""

    ids: dict[str, int]  # the definition's id for each token, by name
    fixed_tokens: list[str]  # the names of the ordinary tokens, without the special ones

    def split(self, texts: list[str]) -> list[list[str]]:
        """Return the tokens of each text. The texts have no line breaks."""

    def decode(self, ids: list[int]) -> str:
        """Return the text that those of the definition's ids spell."""


def load_library(definition: str, name: str) -> SubwordLibrary:
    """Load a definition with the library that it is for. Error messages call it `name`."""
    if definition.startswith(_SENTENCEPIECE_PREFIX):
        return _SentencePieceLibrary(definition, name)
    return _TokenizersLibrary(definition, name)


def wrap_sentencepiece_model(model: bytes) -> str:
    """Return a definition, which is always JSON, for the contents of a sentencepiece model file."""
    return _SENTENCEPIECE_PREFIX + json.dumps(base64.b64encode(model).decode()) + "}"


class _TokenizersLibrary:
    """Hugging Face's `tokenizers`, for a `tokenizer.json`."""

    def __init__(self, definition: str, name: str) -> None:
        self._name = name
        try:
            tokenizer = tokenizers.Tokenizer.from_str(definition)
            parsed = json.loads(definition)
            if _drops_unknown_characters(parsed["model"]):
                tokenizer = _add_unknown_token(parsed, tokenizer)
        except Exception as error:  # the library raises nothing more specific
            raise NceLmError(
                f"the tokenizer {name} is damaged, or not a tokenizer.json that the "
                f"tokenizers library {tokenizers.__version__} can read ({error})."
            ) from None
        _disable_text_changes(tokenizer)
        self._tokenizer = tokenizer

        spellings = {index: token for token, index in tokenizer.get_vocab().items()}
        self._names = {
            index: _WHITE_SPACE.sub(SPACE_MARK, token) for index, token in spellings.items()
        }
        self.ids = _index_by_name(spellings, _keeps_spaces(tokenizer))

        unk = getattr(tokenizer.model, "unk_token", None)
        self._unknown_id = tokenizer.token_to_id(unk) if unk else parsed["model"].get("unk_id")
        added_tokens = tokenizer.get_added_tokens_decoder()
        special_ids = {index for index, token in added_tokens.items() if token.special}
        if self._unknown_id is not None:
            special_ids.add(self._unknown_id)
        self.fixed_tokens = [
            token for index, token in self._names.items() if token and index not in special_ids
        ]

        self._may_drop_text = bool(
            parsed.get("normalizer")
            or _DROPPING_PRE_TOKENIZER.search(json.dumps(parsed.get("pre_tokenizer")))
        )

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def split(self, texts: list[str]) -> list[list[str]]:
        # Only the slower of the two methods gives offsets, which show where text was dropped.
        if self._may_drop_text:
            encode = self._tokenizer.encode_batch
        else:
            encode = self._tokenizer.encode_batch_fast
        try:
            encodings = encode(texts, add_special_tokens=False)
        except Exception as error:
            raise NceLmError(f"the tokenizer {self._name} failed: {error}") from None
        return list(map(self._name_tokens, texts, encodings))

    def _name_tokens(self, text: str, encoding: tokenizers.Encoding) -> list[str]:
        """Return the names of an encoding's tokens, with any lost text put back among them.

        Text is lost if no token covers it, or if only the unknown token does. Each of its words is
        returned as it is written.
        """
        if not self._may_drop_text:
            ids = encoding.ids
            if self._unknown_id not in ids:
                return [self._names[index] for index in ids]
            encoding = self._tokenizer.encode(text, add_special_tokens=False)  # with its offsets

        tokens: list[str] = []
        covered_end = 0  # `tokens` accounts for text[:covered_end]
        lost_end = 0  # text[covered_end:lost_end] is lost, and is not yet in `tokens`
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index == self._unknown_id:
                # Tokens can overlap, as the bytes of one character do.
                covered_end = min(covered_end, start)
                lost_end = end
                continue
            lost_end = max(lost_end, start)
            if covered_end < lost_end:
                tokens += text[covered_end:lost_end].split()
            tokens.append(self._names[index])
            covered_end = max(covered_end, end, lost_end)
            marks = _MERGED_MARKS.match(text, covered_end)
            if marks:
                covered_end = marks.end()
        return tokens + text[covered_end:].split()


class _SentencePieceLibrary:
    """Google's `sentencepiece`, for a `.model` file."""

    def __init__(self, definition: str, name: str) -> None:
        with requiring_extra("sentencepiece", "sentencepiece", f"the tokenizer {name}"):
            import sentencepiece
        processor = sentencepiece.SentencePieceProcessor()
        try:
            model = base64.b64decode(json.loads(definition)["sentencepiece"])
            processor.LoadFromSerializedProto(model)
            pieces = processor.id_to_piece(list(range(len(processor))))
        except (RuntimeError, ValueError, TypeError):
            raise NceLmError(
                f"the tokenizer {name} is damaged, or is not a sentencepiece model."
            ) from None
        self._processor = processor

        spellings = {
            index: piece
            for index, piece in enumerate(pieces)
            if not (processor.is_control(index) or processor.is_unknown(index))
        }
        keeps_spaces = " " in "".join(processor.encode_as_pieces("a a"))
        self.ids = _index_by_name(spellings, keeps_spaces)
        self.fixed_tokens = [_WHITE_SPACE.sub(SPACE_MARK, piece) for piece in spellings.values()]

        @lru_cache(_CACHED_CHARACTERS)
        def is_dropped(character: str) -> bool:
            return character != " " and not processor.encode(character)

        self._is_dropped = is_dropped

    def decode(self, ids: list[int]) -> str:
        return str(self._processor.decode(ids))

    def split(self, texts: list[str]) -> list[list[str]]:
        # The library already returns unknown text as it is written, but it drops some characters.
        results = []
        for text in texts:
            if any(map(self._is_dropped, set(text))):
                results.append(self._split_keeping_dropped(text))
            else:
                pieces = self._processor.encode_as_pieces(text)
                results.append([piece.replace(" ", SPACE_MARK) for piece in pieces])
        return results

    def _split_keeping_dropped(self, text: str) -> list[str]:
        """Split word by word, and put each dropped character after its word, as a token."""
        tokens: list[str] = []
        for word in text.split():
            tokens += self._processor.encode_as_pieces(word)
            tokens += filter(self._is_dropped, word)
        return tokens


def _index_by_name(spellings: dict[int, str], keeps_spaces: bool) -> dict[str, int]:
    """Give each token a name of its own that has no white space, and return the ids by name.

    White space is written as ▁. Where that would give several tokens one name, it goes to the token
    that a space in clean text becomes. Each of the others has its id added to its name.
    """
    usual_space = " " if keeps_spaces else SPACE_MARK
    ids = {}
    with_unusual_spaces = []
    for index, spelling in sorted(spellings.items()):
        name = _WHITE_SPACE.sub(SPACE_MARK, spelling)
        if spelling == name.replace(SPACE_MARK, usual_space):
            ids[name] = index
        else:
            with_unusual_spaces.append((name, index))
    for name, index in with_unusual_spaces:
        while name in ids:
            name += f"<{index}>"
        ids[name] = index
    return ids


def _disable_text_changes(tokenizer: tokenizers.Tokenizer) -> None:
    """Turn off the features that would silently cut, pad or vary the tokens of a text."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # so a literal [CLS] is split like any other text
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer.model.dropout = None


def _keeps_spaces(tokenizer: tokenizers.Tokenizer) -> bool:
    """Return whether its tokens spell a space as a space, and not as a mark such as ▁ or Ġ."""
    text = "a a"
    if tokenizer.normalizer:
        text = tokenizer.normalizer.normalize_str(text)
    if tokenizer.pre_tokenizer:
        text = "".join(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    return " " in text


def _drops_unknown_characters(model: dict[str, Any]) -> bool:
    """Return whether this is a BPE model with neither an unknown token nor all the byte tokens."""
    is_bpe = "merges" in model
    if not is_bpe or model.get("unk_token"):
        return False
    spells_any_byte = model.get("byte_fallback") and model["vocab"].keys() >= set(BYTE_TOKENS)
    return not spells_any_byte


def _add_unknown_token(
    definition: dict[str, Any], tokenizer: tokenizers.Tokenizer
) -> tokenizers.Tokenizer:
    """Return the tokenizer with an unknown token, so that it shows where unknown characters are."""
    model = definition["model"]
    unused_id = max(tokenizer.get_vocab().values(), default=0) + 1
    added_ids = {token["content"]: token["id"] for token in definition.get("added_tokens", ())}
    vocabulary = added_ids | model["vocab"] | {_ADDED_UNKNOWN_TOKEN: unused_id}
    new_model = model | {"unk_token": _ADDED_UNKNOWN_TOKEN, "vocab": vocabulary}
    return tokenizers.Tokenizer.from_str(json.dumps(definition | {"model": new_model}))
