"""Learns and applies byte-pair encoding (BPE) in the core, which is faster than `tokenizers`.

The core handles two kinds of `tokenizer.json`: those that `learn_bpe` writes, and byte-level ones
such as GPT-2's. It gives exactly the tokens that the `tokenizers` library would.

A word is first cut into *units*, which no merge crosses. A unit is a run of letters, of digits or
of other characters. The library calls that step pre-tokenization.
"""

import json
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np
from tokenizers import Regex, normalizers

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.io.symbols import LINE_END, SPACE_MARK

# These spell any character that has no token of its own. The library calls that byte fallback.
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# The smallest vocabulary that can be learnt. It leaves a few entries beside the byte tokens.
MIN_BPE_SIZE = 300

# The units of the definitions that `learn_bpe` writes. Their length in characters is bounded, for
# the sake of scripts that have no spaces.
_MAX_UNIT_LENGTH = 32
_MAX_DIGITS_IN_UNIT = 3
_LETTER = r"[\p{L}\p{M}\u200c\u200d]"
_DIGIT = r"\p{N}"
_OTHER = rf"[^{SPACE_MARK}\p{{L}}\p{{M}}\p{{N}}]"
_UNIT = (
    f"{SPACE_MARK}?(?:{_LETTER}{{1,{_MAX_UNIT_LENGTH}}}"
    f"|{_DIGIT}{{1,{_MAX_DIGITS_IN_UNIT}}}"
    f"|{_OTHER}{{1,{_MAX_UNIT_LENGTH}}})"
)
_METASPACE = {
    "type": "Metaspace",
    "replacement": SPACE_MARK,
    "prepend_scheme": "always",
    "split": True,
}
_OUR_PRE_TOKENIZER = {
    "type": "Sequence",
    "pretokenizers": [
        _METASPACE,
        {"type": "Split", "pattern": {"Regex": _UNIT}, "behavior": "Isolated", "invert": False},
    ],
}

# The units of byte-level definitions are runs of these classes, and may have any length.
_BYTE_LEVEL_CLASSES = (r"\p{L}", r"\p{N}", r"[^\p{L}\p{N}]")
_UNLIMITED_LENGTH = 2**62

# What a definition's vocabulary and its merges may have outside their strings.
_VOCABULARY_SYNTAX = b"{}:,0123456789 \t\r\n"
_MERGES_SYNTAX = b"[], \t\r\n"


class _Model(msgspec.Struct):
    """The fields of a definition's model that matter here. The two long ones are left as JSON."""

    vocab: msgspec.Raw
    merges: msgspec.Raw  # Each is either "a b" or ["a", "b"].
    byte_fallback: Any = False
    # The core does not implement these three.
    continuing_subword_prefix: Any = None
    end_of_word_suffix: Any = None
    ignore_merges: Any = False


class _Definition(msgspec.Struct):
    """The fields of a `tokenizer.json` that matter here."""

    model: _Model
    normalizer: Any
    pre_tokenizer: dict[str, Any]
    added_tokens: list[dict[str, Any]]


class CoreBpe:
    """Splits text in the core, by a `tokenizer.json`. Threads may share one instance.

    `token_list` has the definition's tokens and then `LINE_END`, in UTF-8 with spaces between them.
    Text that contains one of the `unsupported_strings` must be split by the library instead.
    """

    def __init__(self, definition_json: str) -> None:
        """Raise ValueError if the core cannot apply the definition.

        A malformed definition may also raise LookupError, TypeError or RecursionError.
        """
        definition = msgspec.json.decode(definition_json, type=_Definition)
        model = definition.model
        pre_tokenizer = definition.pre_tokenizer
        is_byte_level = pre_tokenizer["type"] == "ByteLevel" and pre_tokenizer.get(
            "use_regex", True
        )
        is_ours = pre_tokenizer == _OUR_PRE_TOKENIZER and model.byte_fallback
        if not (is_byte_level or is_ours):
            raise ValueError("it splits in another way")
        has_affixes = model.continuing_subword_prefix or model.end_of_word_suffix
        if definition.normalizer or has_affixes or model.ignore_merges:
            raise ValueError("it changes the text")

        # Whisper has an empty token, which leaves only a space in the list, and so gets no index.
        token_list, num_tokens = _join_strings(model.vocab, _VOCABULARY_SYNTAX)
        if token_list.count(b" ") != num_tokens - 1 or b"\n" in token_list:
            raise ValueError("its tokens have spaces")
        merge_list, _ = _join_strings(model.merges, _MERGES_SYNTAX)

        self._bpe = core.BpeModel(
            _make_units(is_byte_level),
            token_list,
            merge_list,
            " ".join(_list_byte_tokens(is_byte_level)).encode(),
            is_byte_level,
            pre_tokenizer.get("add_prefix_space", True),
        )
        self._idle_encoders: list[core.BpeEncoder] = []
        self.token_list = b" ".join([token_list, LINE_END.encode()])

        # The core knows nothing of added tokens. Many of them start alike, such as Whisper's
        # timestamps, so the text is searched only for their first two characters.
        self.unsupported_strings = {
            token["content"][:2] for token in definition.added_tokens if not token["special"]
        }
        if not is_byte_level:
            self.unsupported_strings.add(SPACE_MARK)

    def encode(self, text: bytes, id_map: Ids | None = None) -> Ids:
        """Split clean text. Return each token's index in `token_list`, or its entry in `id_map`."""
        # An encoder caches recent words, so it serves one thread at a time. The pool has no lock,
        # because a fork could leave a lock held. An encoder that raises an error is not put back.
        try:
            encoder = self._idle_encoders.pop()
        except IndexError:
            encoder = core.BpeEncoder(self._bpe)
        ids = encoder.encode(text, () if id_map is None else id_map)
        self._idle_encoders.append(encoder)
        return ids


def learn_bpe(text: bytes, size: int, min_count: int) -> str:
    """Learn at most `size` tokens from a text, and return them as a `tokenizer.json`.

    The tokens are whole characters and their merges, each seen at least `min_count` times. Byte
    tokens spell any other character, so no text is out of vocabulary.
    """
    units = _make_units(False)
    token_bytes, merge_bytes = core.learn_bpe(units, text, size - len(BYTE_TOKENS), min_count)
    learnt_tokens = token_bytes.tobytes().decode().split()
    merge_halves = merge_bytes.tobytes().decode().split()

    distinct_tokens = dict.fromkeys(learnt_tokens + BYTE_TOKENS)
    vocabulary = {token: index for index, token in enumerate(distinct_tokens)}
    pairs = zip(merge_halves[::2], merge_halves[1::2], strict=True)
    merges = [f"{left} {right}" for left, right in pairs]
    definition: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": _OUR_PRE_TOKENIZER,
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, _METASPACE]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }
    return json.dumps(definition, ensure_ascii=False)


def _join_strings(part: msgspec.Raw, syntax: bytes) -> tuple[bytes, int]:
    """Return the strings in a part of a definition, with spaces between them, and their number.

    Raise ValueError if the part has any other bytes between its strings than those of `syntax`.
    """
    literal, num_strings = core.join_json_strings(bytes(part), syntax)
    line, _ = core.unquote_json_strings(literal.tobytes())
    return line[:-1].tobytes(), num_strings


def _list_byte_tokens(is_byte_level: bool) -> list[str]:
    """Return the token that stands for each of the 256 bytes."""
    if is_byte_level:
        return _byte_level_alphabet()
    byte_tokens = BYTE_TOKENS.copy()
    byte_tokens[ord(" ")] = SPACE_MARK
    return byte_tokens


def _byte_level_alphabet() -> list[str]:
    """Return the character that GPT-2 writes for each byte.

    A byte that is a visible character of Latin-1 stands for itself. The others take the code points
    from 256 up, in order.
    """
    invisible_bytes = [*range(33), *range(127, 161), 173]
    alphabet = [chr(byte) for byte in range(256)]
    for index, byte in enumerate(invisible_bytes):
        alphabet[byte] = chr(256 + index)
    return alphabet


@cache
def _make_units(is_byte_level: bool) -> core.PreTokenizer:
    """Return the core's rules for cutting a word into units."""
    if is_byte_level:
        classes = core.CharacterClasses(partial(_classify_characters, _BYTE_LEVEL_CLASSES))
        max_length = max_digits = _UNLIMITED_LENGTH
    else:
        classes = core.CharacterClasses(partial(_classify_characters, (_LETTER, _DIGIT, _OTHER)))
        max_length = _MAX_UNIT_LENGTH
        max_digits = _MAX_DIGITS_IN_UNIT
    splits_contractions = is_byte_level  # GPT-2 makes units of 's, 'll and the like
    return core.PreTokenizer(classes, max_length, max_digits, splits_contractions)


def _classify_characters(patterns: Sequence[str], start: int, end: int) -> bytes:
    """Return a byte for each code point in a range, whose bit i is set if pattern i matches it.

    The first pattern is that of letters. The `tokenizers` library does the matching, since its
    version of Unicode is not Python's.
    """
    characters = np.arange(start, end, dtype="<u4").tobytes().decode("utf-32-le")
    if not _compile_remover(patterns[0]).normalize_str(characters):
        # Chinese alone has dozens of ranges with nothing but letters, which have no other class.
        return b"\1" * len(characters)
    class_bits = np.zeros(len(characters), np.uint8)
    for bit, pattern in enumerate(patterns):
        unmatched = _compile_remover(pattern).normalize_str(characters)
        matches = np.ones(len(characters), np.uint8)
        matches[np.frombuffer(unmatched.encode("utf-32-le"), "<u4") - start] = 0
        class_bits |= matches << bit
    return class_bits.tobytes()


@cache
def _compile_remover(pattern: str) -> normalizers.Replace:
    """Return a normaliser that removes the characters that match the pattern."""
    return normalizers.Replace(Regex(f"{pattern}+"), "")
