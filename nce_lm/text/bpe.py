"""Learns and applies byte-pair encoding (BPE) in the core, which is faster than `tokenizers`.

The core handles two kinds of `tokenizer.json`: those that `learn_bpe` writes, and byte-level ones
such as GPT-2's. It gives exactly the tokens that the `tokenizers` library would.

A word is first cut into *units*, which no merge crosses. A unit is a run of letters, of digits or
of other characters. The library calls that step pre-tokenization.
"""

import json
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Regex, pre_tokenizers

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

# The core does not implement these options of a BPE model.
_UNSUPPORTED_OPTIONS = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")


class CoreBpe:
    """Splits text in the core, by a parsed `tokenizer.json`. Threads may share one instance.

    `tokens` lists the definition's tokens, and then `LINE_END`. Text that contains one of the
    `unsupported_strings` must be split by the library instead.
    """

    def __init__(self, definition: dict[str, Any]) -> None:
        """Raise ValueError if the core cannot apply the definition.

        A malformed definition may also raise LookupError, TypeError or AttributeError.
        """
        model = definition["model"]
        pre_tokenizer = definition["pre_tokenizer"]
        is_byte_level = pre_tokenizer["type"] == "ByteLevel" and pre_tokenizer.get(
            "use_regex", True
        )
        is_ours = pre_tokenizer == _OUR_PRE_TOKENIZER and model["byte_fallback"]
        if not (is_byte_level or is_ours):
            raise ValueError("it splits in another way")
        if definition["normalizer"] or any(map(model.get, _UNSUPPORTED_OPTIONS)):
            raise ValueError("it changes the text")

        # The core takes the tokens as one string, with spaces between them.
        joined_tokens = " ".join(model["vocab"])
        tokens = joined_tokens.split()
        if tokens != list(filter(None, model["vocab"])):  # Whisper has an empty token
            raise ValueError("its tokens have spaces")

        self._bpe = core.BpeModel(
            _make_units(is_byte_level),
            joined_tokens.encode(),
            _join_merges(model["merges"]).encode(),
            _find_byte_ids(tokens, is_byte_level),
            is_byte_level,
            pre_tokenizer.get("add_prefix_space", True),
        )
        self._idle_encoders: list[core.BpeEncoder] = []
        self.tokens = [*tokens, LINE_END]

        # The core knows nothing of added tokens. Many of them start alike, such as Whisper's
        # timestamps, so the text is searched only for their first two characters.
        self.unsupported_strings = {
            token["content"][:2] for token in definition["added_tokens"] if not token["special"]
        }
        if not is_byte_level:
            self.unsupported_strings.add(SPACE_MARK)

    def encode(self, text: bytes) -> Ids:
        """Split clean text, and return each token's index in `tokens`."""
        # An encoder caches recent words, so it serves one thread at a time. The pool has no lock,
        # because a fork could leave a lock held.
        try:
            encoder = self._idle_encoders.pop()
        except IndexError:
            encoder = core.BpeEncoder(self._bpe)
        ids = encoder.encode(text)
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


def _join_merges(merges: list[Any]) -> str:
    """Return both halves of every merge, with spaces between them.

    A `tokenizer.json` writes a merge either as "a b" or as ["a", "b"].
    """
    if merges and isinstance(merges[0], str):
        return " ".join(merges)
    return " ".join(chain.from_iterable(merges))


def _find_byte_ids(tokens: list[str], is_byte_level: bool) -> Ids:
    """Return, for each of the 256 bytes, the index of the token that stands for it."""
    if is_byte_level:
        byte_tokens = _byte_level_alphabet()
    else:
        byte_tokens = BYTE_TOKENS.copy()
        byte_tokens[ord(" ")] = SPACE_MARK
    index_by_token = dict(zip(tokens, range(len(tokens)), strict=True))
    return np.array([index_by_token[token] for token in byte_tokens], np.int32)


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

    The `tokenizers` library does the matching, since its version of Unicode is not Python's.
    """
    characters = "".join(map(chr, range(start, end)))
    class_bits = np.zeros(end - start, np.uint8)
    for bit, pattern in enumerate(patterns):
        matcher = pre_tokenizers.Split(Regex(f"{pattern}+"), "removed", invert=True)
        for _, (match_start, match_end) in matcher.pre_tokenize_str(characters):
            class_bits[match_start:match_end] |= 1 << bit
    return class_bits.tobytes()
