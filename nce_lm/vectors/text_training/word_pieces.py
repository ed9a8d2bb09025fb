"""Learns a tokenizer for a table that has no teacher or earlier model to take one from.

It is WordPiece, which ignores letter case and gives a word the same tokens wherever it stands. Its
subwords are those of our byte-pair encoding, so none of them comes from one text alone.
"""

import json
from collections.abc import Sequence

from tokenizers import normalizers, pre_tokenizers

from nce_lm.embedding.encoders import SubwordEncoder
from nce_lm.io.symbols import SPACE_MARK
from nce_lm.text.bpe import BYTE_TOKENS, learn_bpe

CONTINUATION_MARK = "##"

_UNKNOWN = "[UNK]"
# Accents are letters in many languages, and a word of Chinese or Japanese has several characters.
_NORMALISER = {
    "clean_text": True,
    "handle_chinese_chars": False,
    "strip_accents": False,
    "lowercase": True,
}
_MAX_SAMPLE_BYTES = 4 << 20
# The number of subwords is a power law in the size of the text, within these limits.
_SUBWORDS_FOR_ONE_MEGABYTE = 3500
_SUBWORDS_EXPONENT = 0.45
_MIN_SUBWORDS = 1000
_MAX_SUBWORDS = 32000


def learn_word_pieces(texts: Sequence[bytes]) -> SubwordEncoder:
    """Return a tokenizer for those texts, which are in a random order."""
    normaliser = normalizers.BertNormalizer(**_NORMALISER)
    pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    sample = bytearray()
    for text in texts:
        words = pre_tokenizer.pre_tokenize_str(normaliser.normalize_str(text.decode()))
        line = " ".join(word for word, _ in words if SPACE_MARK not in word)
        sample += f"{line}\n".encode() if line else b""
        if len(sample) > _MAX_SAMPLE_BYTES:
            break

    megabytes = sum(map(len, texts)) / 1e6
    size = int(_SUBWORDS_FOR_ONE_MEGABYTE * megabytes**_SUBWORDS_EXPONENT)
    size = min(max(size, _MIN_SUBWORDS), _MAX_SUBWORDS)
    subwords = json.loads(learn_bpe(bytes(sample), size, min_count=2))["model"]["vocab"]

    tokens = [_UNKNOWN]
    for subword in subwords:
        if subword in BYTE_TOKENS or subword == SPACE_MARK:
            continue
        tokens.append(subword.removeprefix(SPACE_MARK))
        if not subword.startswith(SPACE_MARK):  # Without spaces, any subword may start a word too.
            tokens.append(CONTINUATION_MARK + subword)
    model = {
        "type": "WordPiece",
        "unk_token": _UNKNOWN,
        "continuing_subword_prefix": CONTINUATION_MARK,
        "max_input_chars_per_word": 100,
        "vocab": {token: token_id for token_id, token in enumerate(dict.fromkeys(tokens))},
    }
    parts = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "BertNormalizer", **_NORMALISER},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model,
    }
    return SubwordEncoder(json.dumps(parts, ensure_ascii=False))
