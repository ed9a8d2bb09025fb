"""Byte-pair encoding in the core, for our own definitions and for byte-level ones like GPT-2's."""

import json
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Regex, pre_tokenizers

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.io.clean import LINE_END, SPACE

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]

# No merge crosses a unit. Its length is bounded for scripts that have no spaces.
_OUR_CLASSES = r"[\p{L}\p{M}\u200c\u200d]", r"\p{N}", rf"[^{SPACE}\p{{L}}\p{{M}}\p{{N}}]"
_OUR_UNIT = SPACE + "?(?:{}{{1,32}}|{}{{1,3}}|{}{{1,32}})".format(*_OUR_CLASSES)
_OUR_SPLITTING = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True},
        {"type": "Split", "pattern": {"Regex": _OUR_UNIT}, "behavior": "Isolated", "invert": False},
    ],
}
_GPT_2_CLASSES = r"\p{L}", r"\p{N}", r"[^\p{L}\p{N}]"
_CHANGING = "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"


class Bpe:
    """Threads may share it."""

    def __init__(self, definition: dict[str, Any]) -> None:
        """Raises ValueError, LookupError, TypeError or AttributeError for any other kind."""
        model, splitting = definition["model"], definition["pre_tokenizer"]
        by_bytes = splitting["type"] == "ByteLevel" and splitting.get("use_regex", True)
        if not (by_bytes or (splitting == _OUR_SPLITTING and model["byte_fallback"])):
            raise ValueError("it splits in another way")
        words, merges = " ".join(model["vocab"]), model["merges"]
        if definition["normalizer"] or any(map(model.get, _CHANGING)):
            raise ValueError("it changes the text")
        if (tokens := words.split()) != [*filter(None, model["vocab"])]:  # Whisper has an empty one
            raise ValueError("its tokens have spaces")
        ids = dict(zip(tokens, range(len(tokens)), strict=True))
        spellings = _gpt_2_bytes() if by_bytes else [*BYTE_TOKENS[:32], SPACE, *BYTE_TOKENS[33:]]
        self._bpe = core.Bpe(
            _units(by_bytes),
            words.encode(),
            " ".join(merges if str in map(type, merges[:1]) else chain(*merges)).encode(),
            np.array([ids[spelling] for spelling in spellings], np.int32),
            by_bytes,
            splitting.get("add_prefix_space", True),
        )
        self.tokens, self._idle = [*tokens, LINE_END], list[core.Encoder]()
        # Text with one of these is the library's to cut.
        added = (x["content"][:2] for x in definition["added_tokens"] if not x["special"])
        self.exceptions = {*added} if by_bytes else {*added, SPACE}

    def ids_of(self, text: bytes) -> Ids:
        """Places among its `tokens`."""
        try:  # with no lock, which a fork could leave held
            encoder = self._idle.pop()
        except IndexError:
            encoder = core.Encoder(self._bpe)
        ids = encoder.encode(text)
        self._idle.append(encoder)
        return ids


def learn_bpe(text: bytes, size: int, min_count: int) -> str:
    """A `tokenizer.json` of at most `size` tokens: whole characters and their merges, with bytes to
    spell any other character, so that no text is out of vocabulary.
    """
    learnt = core.learn_bpe(_units(False), text, size - len(BYTE_TOKENS), min_count)
    tokens, parts = (x.tobytes().decode().split() for x in learnt)
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens + BYTE_TOKENS))}
    merges = [*map("{} {}".format, parts[::2], parts[1::2])]
    spaces = _OUR_SPLITTING["pretokenizers"][0]
    definition: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": _OUR_SPLITTING,
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }
    return json.dumps(definition, ensure_ascii=False)


@cache
def _units(by_bytes: bool) -> core.Units:
    classes = core.Characters(partial(_classes_of, _GPT_2_CLASSES if by_bytes else _OUR_CLASSES))
    return core.Units(classes, *((2**62, 2**62) if by_bytes else (32, 3)), by_bytes)


def _classes_of(classes: Sequence[str], first: int, end: int) -> bytes:
    """The library is asked, since its Unicode is not Python's."""
    characters, bits = "".join(map(chr, range(first, end))), np.zeros(end - first, np.uint8)
    for bit, pattern in enumerate(classes):
        finder = pre_tokenizers.Split(Regex(f"{pattern}+"), "removed", invert=True)
        for _, (start, stop) in finder.pre_tokenize_str(characters):
            bits[start:stop] |= 1 << bit
    return bits.tobytes()


def _gpt_2_bytes() -> list[str]:
    """A byte that is no visible character stands for one beyond Latin-1."""
    hidden = [*range(33), *range(127, 161), 173]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
