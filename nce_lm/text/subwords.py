"""Subwords, as a `tokenizer.json` or a sentencepiece model defines them."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

import regex
import tokenizers

from nce_lm.base.arrays import Ids
from nce_lm.base.errors import NceLmError, needing_extra
from nce_lm.base.workers import cached_property
from nce_lm.config.schema import TextConfig
from nce_lm.io.clean import END, LINE_END, SPACE, START, holds
from nce_lm.text.bpe import BYTE_TOKENS, Bpe
from nce_lm.text.tokenizers import Tokenizer

SENTENCEPIECE = '{"sentencepiece": '  # begins a definition that holds such a model, in base64

_BLANK = re.compile(r"\s")  # what str.split takes for white space
_REMOVING = re.compile('"Removed"|"CharDelimiterSplit"')  # pre-tokenizers that drop text
# A normaliser merges these into the letter before them, but leaves them out of its offsets.
_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{1,3}")


class Pieces(Tokenizer):
    """The core cuts text where it can, and a library otherwise."""

    gives_words = False
    definition: str

    def __init__(self, config: TextConfig, definition: str) -> None:
        super().__init__(config)
        self.definition, self._bpe = definition, None
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._bpe = bpe = Bpe(json.loads(definition))
            self._exceptions = [x.encode() for x in (*bpe.exceptions, self.unk, START, END)]
            self.quick_tokens = bpe.tokens

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, (self.config, self.definition)

    @property
    def inventory(self) -> Sequence[str]:  # type: ignore[override]
        return self._library.inventory

    @property
    def ids(self) -> dict[str, int]:
        """The id that the definition gives each token, by the token's name here."""
        return self._library.ids

    def quick_ids(self, text: bytes) -> Ids | None:
        text = self.folded_bytes(text)
        if not self._bpe or any(holds(text, part) for part in self._exceptions):
            return None
        return self._bpe.ids_of(text)

    def split(self, text: str) -> list[str]:
        ids = self.quick_ids(text.encode())
        return super().split(text) if ids is None else [self.quick_tokens[x] for x in ids.tolist()]

    @cached_property
    def _library(self) -> "_Tokenizers | _SentencePiece":
        kind = _SentencePiece if self.definition.startswith(SENTENCEPIECE) else _Tokenizers
        return kind(self.definition, self.config.tokenizer)

    def _join(self, tokens: list[str]) -> str:
        text, ids = "", self._library.ids
        for is_subword, group in groupby(tokens, ids.__contains__):
            if is_subword:
                text += self._library.decode([ids[token] for token in group])
            else:
                text += f" {' '.join(group)} "
        return text

    def _split(self, text: str) -> list[str]:
        parts, tokens = regex.split(f" ?({self._marks_pattern}|{LINE_END})", text), list[str]()
        for index, own in enumerate(self._library.split(parts[::2])):
            tokens += own + parts[2 * index + 1 : 2 * index + 2]
        return tokens


class _Tokenizers:
    def __init__(self, definition: str, name: str) -> None:
        self._name = name
        try:
            self._backend = backend = tokenizers.Tokenizer.from_str(definition)
            parsed = json.loads(definition)
            if _drops_unknown_characters(parsed["model"]):
                self._backend = backend = _with_unknown_token(parsed, backend)
        except Exception as error:  # the library raises nothing more specific
            raise NceLmError(
                f"the tokenizer {name} is damaged, or not a tokenizer.json that the "
                f"tokenizers library {tokenizers.__version__} can read ({error})."
            ) from None
        # Each of these would change the text in silence.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        spellings = {index: token for token, index in backend.get_vocab().items()}
        self._names = {index: _BLANK.sub(SPACE, token) for index, token in spellings.items()}
        self.ids = _ids_by_name(spellings, self._keeps_spaces())
        unused = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
        unk = getattr(backend.model, "unk_token", None)
        self._unknown_id = backend.token_to_id(unk) if unk else parsed["model"].get("unk_id")
        unused |= self._names.keys() & {self._unknown_id}
        self.inventory = [token for i, token in self._names.items() if token and i not in unused]
        self._may_remove = bool(
            parsed.get("normalizer") or _REMOVING.search(json.dumps(parsed.get("pre_tokenizer")))
        )

    def _keeps_spaces(self) -> bool:
        """Whether its tokens spell a space as a space, and not as a mark such as ▁ or Ġ."""
        text, normalizer = "a a", self._backend.normalizer
        if normalizer:
            text = normalizer.normalize_str(text)
        if pre_tokenizer := self._backend.pre_tokenizer:
            text = "".join(word for word, _ in pre_tokenizer.pre_tokenize_str(text))
        return " " in text

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, False))

    def split(self, texts: list[str]) -> list[list[str]]:
        encode = self._backend.encode_batch if self._may_remove else self._backend.encode_batch_fast
        try:
            encodings = encode(texts, add_special_tokens=False)
        except Exception as error:
            raise NceLmError(f"the tokenizer {self._name} failed: {error}") from None
        return [*map(self._tokens_of, texts, encodings)]

    def _tokens_of(self, text: str, encoding: tokenizers.Encoding) -> list[str]:
        """What the tokenizer drops or does not know stays as it is written: an unknown word."""
        if not self._may_remove:
            if self._unknown_id not in (ids := encoding.ids):
                return [self._names[index] for index in ids]
            encoding = self._backend.encode(text, add_special_tokens=False)  # with its offsets
        tokens, done, lost_until = list[str](), 0, 0
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index == self._unknown_id:
                done, lost_until = min(done, start), end
                continue
            if done < (lost_until := max(lost_until, start)):
                tokens += text[done:lost_until].split()
            tokens.append(self._names[index])
            done = max(done, end, lost_until)
            done += len(marks[0]) if (marks := _MARKS.match(text, done)) else 0
        return tokens + text[done:].split()


class _SentencePiece:
    def __init__(self, definition: str, name: str) -> None:
        with needing_extra("sentencepiece", "sentencepiece", f"the tokenizer {name}"):
            import sentencepiece
        self._backend = backend = sentencepiece.SentencePieceProcessor()
        try:
            backend.LoadFromSerializedProto(
                base64.b64decode(json.loads(definition)["sentencepiece"])
            )
            names = backend.id_to_piece([*range(len(backend))])
        except (RuntimeError, ValueError, TypeError):
            raise NceLmError(
                f"the tokenizer {name} is damaged, or no sentencepiece model."
            ) from None
        usable = (
            x for x in range(len(names)) if not (backend.is_control(x) or backend.is_unknown(x))
        )
        spellings = {index: names[index] for index in usable}
        keeps_spaces = " " in "".join(backend.encode_as_pieces("a a"))
        self.ids = _ids_by_name(spellings, keeps_spaces)
        self.inventory = [_BLANK.sub(SPACE, token) for token in spellings.values()]
        self.decode = backend.decode
        self._is_dropped = lru_cache(1 << 16)(lambda x: x != " " and not backend.encode(x))

    def split(self, texts: list[str]) -> list[list[str]]:
        """It gives what it does not know as it is written. What it drops follows its word."""
        cut, is_dropped = self._backend.encode_as_pieces, self._is_dropped
        return [
            [x for word in text.split() for x in (*cut(word), *filter(is_dropped, word))]
            if any(map(is_dropped, set(text)))
            else [token.replace(" ", SPACE) for token in cut(text)]
            for text in texts
        ]


def _ids_by_name(spellings: dict[int, str], keeps_spaces: bool) -> dict[str, int]:
    """Give each token a name of its own that has no white space, and return the ids by name.

    White space is written as ▁. Where that would give several tokens one name, it goes to the token
    that a space in clean text becomes. Each of the others has its id added to its name.
    """
    usual_space = " " if keeps_spaces else SPACE
    ids, others = {}, []
    for index, token in sorted(spellings.items()):
        name = _BLANK.sub(SPACE, token)
        if token == name.replace(SPACE, usual_space):
            ids[name] = index
        else:
            others.append((name, index))
    for name, index in others:
        while name in ids:
            name += f"<{index}>"
        ids[name] = index
    return ids


def _drops_unknown_characters(model: dict[str, Any]) -> bool:
    if "merges" not in model or model.get("unk_token"):
        return False
    return not (model.get("byte_fallback") and model["vocab"].keys() >= {*BYTE_TOKENS})


def _with_unknown_token(
    definition: dict[str, Any], backend: tokenizers.Tokenizer
) -> tokenizers.Tokenizer:
    """Without one, such a tokenizer would not even say where the characters were."""
    model, free = definition["model"], max(backend.get_vocab().values(), default=0) + 1
    added = {token["content"]: token["id"] for token in definition.get("added_tokens", ())}
    more = {"unk_token": "\0", "vocab": added | model["vocab"] | {"\0": free}}
    return tokenizers.Tokenizer.from_str(json.dumps(definition | {"model": model | more}))
