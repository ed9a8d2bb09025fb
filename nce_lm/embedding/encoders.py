"""Turns texts into bags of the ids that a `tokenizer.json` gives their tokens.

The ids are those of the `tokenizers` library, so that other tools get the same embeddings from an
export. There are three ways to them, from the quickest to the slowest:

1. The core cuts up words itself, for the usual WordPiece and unigram tokenizers.
2. The library cuts up each distinct word once, for any other whose tokens never cross a space.
3. The library reads every text.
"""

import json
import unicodedata
from itertools import chain
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from nce_lm import core
from nce_lm.base.errors import NceLmError
from nce_lm.base.properties import cached_property
from nce_lm.embedding.bags import Bags
from nce_lm.io.packed import PackedTexts
from nce_lm.io.symbols import SPACE_MARK

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Part = dict[str, Any]  # Of a tokenizer.json, such as its model or one of its normalisers.

# These change each character by itself, except where it combines with its neighbours.
_CHARACTER_NORMALISERS = {"BertNormalizer", "Lowercase", "NFC", "NFKC", "Precompiled"}
_SPLITTING_AT_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_USUAL_WORD_PIECE = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
_USUAL_METASPACE = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "always"}
# Besides marks and invisible characters, these are Korean's jamo and half-width voicing marks.
_COMBINING_RANGES = (range(0x1100, 0x1200), range(0xFF9E, 0xFFA0))


class SubwordEncoder:
    """The tokenizer of a `tokenizer.json`, which adds no special tokens. Threads may share it."""

    def __init__(self, definition: str) -> None:
        """Raise ValueError, LookupError or TypeError if the definition is malformed."""
        self.definition = definition
        self._parts: Part = msgspec.json.decode(definition)
        self.tokens = _list_tokens(self._parts)
        self.unk_id = _find_unk_id(self._parts["model"], self.tokens)
        self._library = _LazyLibrary(self._parts)
        self._splits_at_spaces = _splits_at_spaces(self._parts)
        self._idle_encoders: list[core.BagEncoder] = []

    def encode(self, texts: PackedTexts) -> Bags:
        """Return the ids of each clean text's tokens. A line end counts as a space."""
        if not self._splits_at_spaces:
            return self._library.encode_texts(texts)
        # A list's `pop` and `append` are atomic. A lock could be left held by a fork.
        try:
            encoder = self._idle_encoders.pop()
        except IndexError:
            library = self._library
            encoder = core.BagEncoder(
                self._core_model, library.normalise_character, library.encode_word
            )
        bags = Bags(*encoder.encode(texts.data, texts.ends))
        self._idle_encoders.append(encoder)  # One that has raised an error is not used again.
        return bags

    @cached_property
    def _core_model(self) -> core.SubwordModel | None:
        """The core's form of the vocabulary, or None if the core cannot use it."""
        model = self._parts["model"]
        pre_tokenizers = _list_steps(self._parts["pre_tokenizer"])
        if self.unk_id is None:
            return None
        if model["type"] == "WordPiece" and pre_tokenizers == [{"type": "BertPreTokenizer"}]:
            if model.items() >= _USUAL_WORD_PIECE.items():
                return core.SubwordModel(self.tokens[: len(model["vocab"])], (), self.unk_id)
        elif model["type"] == "Unigram" and not model.get("byte_fallback"):
            *earlier, last = pre_tokenizers
            if _is_usual_metaspace(last) and earlier in ([], [{"type": "WhitespaceSplit"}]):
                log_probs = np.array([log_prob for _, log_prob in model["vocab"]], np.float64)
                return core.SubwordModel(self.tokens[: len(log_probs)], log_probs, self.unk_id)
        return None


class _LazyLibrary:
    """The `tokenizers` library, which loads a large vocabulary only if it must."""

    def __init__(self, parts: Part) -> None:
        self._parts = parts

    def encode_texts(self, texts: PackedTexts) -> Bags:
        strings = [" ".join(text.decode().split()) for text in texts]
        encodings = self._whole.encode_batch_fast(strings, add_special_tokens=False)
        id_lists = [encoding.ids for encoding in encodings]
        sizes = np.fromiter(map(len, id_lists), np.int32)
        return Bags.from_sizes(sizes, np.fromiter(chain.from_iterable(id_lists), np.int32))

    def encode_word(self, word: str) -> list[int]:
        ids: list[int] = self._whole.encode(word, add_special_tokens=False).ids
        return ids

    def normalise_character(self, code: int) -> str | None:
        """Return a character as it is inside a word, with spaces if it is cut off from the rest.

        Return None if that may depend on the characters beside it.
        """
        character = chr(code)
        category = unicodedata.category(character)
        is_combining = any(code in codes for codes in _COMBINING_RANGES)
        if category[0] in "MC" or is_combining:
            return None
        normaliser = self._without_vocabulary.normalizer
        text = f"0{character}0"
        text = normaliser.normalize_str(text) if normaliser else text
        if self._parts["model"]["type"] == "WordPiece":
            words = self._without_vocabulary.pre_tokenizer.pre_tokenize_str(text)
            return " ".join(word for word, _ in words)[1:-1]
        is_ordinary = text.split() == [text] and SPACE_MARK not in text
        return text[1:-1] if is_ordinary else None

    @cached_property
    def _whole(self) -> "Tokenizer":
        return _load_library(self._parts)

    @cached_property
    def _without_vocabulary(self) -> "Tokenizer":
        empty_model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        return _load_library(self._parts | {"model": empty_model, "added_tokens": []})


def without_text_changes(parts: Part) -> Part:
    """Return a tokenizer.json that does not cut or pad a text, and puts no tokens around it."""
    return parts | {"truncation": None, "padding": None, "post_processor": None}


def _load_library(parts: Part) -> "Tokenizer":
    from tokenizers import Tokenizer  # It is slow to import.

    try:
        tokenizer = Tokenizer.from_str(json.dumps(without_text_changes(parts)))
    except Exception as error:  # The library raises nothing more specific.
        raise NceLmError(f"the tokenizers library cannot read the tokenizer ({error}).") from None
    tokenizer.encode_special_tokens = True  # So a literal [CLS] is cut up like any other text.
    return tokenizer


def _list_tokens(parts: Part) -> list[str]:
    """Return the token that has each id, or "" if none has it."""
    vocabulary = parts["model"]["vocab"]
    if isinstance(vocabulary, list):
        tokens_by_id = dict(enumerate(token for token, _ in vocabulary))
    else:
        tokens_by_id = {token_id: token for token, token_id in vocabulary.items()}
    tokens_by_id |= {added["id"]: added["content"] for added in parts.get("added_tokens", ())}
    if max(tokens_by_id) >= 2 * len(tokens_by_id):
        raise ValueError("most of its ids have no token")
    return [tokens_by_id.get(token_id, "") for token_id in range(max(tokens_by_id) + 1)]


def _find_unk_id(model: Part, tokens: list[str]) -> int | None:
    if model.get("unk_token") in tokens and model["unk_token"]:
        return tokens.index(model["unk_token"])
    unk_id: int | None = model.get("unk_id")
    return unk_id


def _list_steps(part: Part | None) -> list[Part]:
    """Return the steps of a normaliser or a pre-tokenizer, which may be nested in sequences."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    children = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for child in children for step in _list_steps(child)]


def _is_usual_metaspace(step: Part) -> bool:
    return step.items() >= _USUAL_METASPACE.items() and step.get("split", True)


def _splits_at_spaces(parts: Part) -> bool:
    """Return whether a text's tokens are certain to be those of its words, taken one at a time."""
    normalisers = {step["type"] for step in _list_steps(parts.get("normalizer"))}
    pre_tokenizers = _list_steps(parts.get("pre_tokenizer"))
    has_added_words = any(not added["special"] for added in parts.get("added_tokens", ()))
    if has_added_words or not pre_tokenizers or not normalisers <= _CHARACTER_NORMALISERS:
        return False
    first = pre_tokenizers[0]
    return first["type"] in _SPLITTING_AT_SPACES or _is_usual_metaspace(first)
