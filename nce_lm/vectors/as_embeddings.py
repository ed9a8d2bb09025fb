"""Turns word vectors into `TextEmbeddings`, which other libraries and our classifiers can hold.

Those need a `tokenizer.json`, so this describes our tokenizers in its terms. The result embeds a
text as `WordEmbedder` does, except that it joins no phrases and guesses no unseen word's vector.
"""

import json

import numpy as np

from nce_lm.base.errors import NceLmError
from nce_lm.embedding.encoders import Part, SubwordEncoder
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.io.normalising import with_other_apostrophes
from nce_lm.text.subwords import SubwordTokenizer
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import detect_letter_case
from nce_lm.vectors.word_embedder import WordEmbedder
from nce_lm.vectors.word_vectors import WordVectors

_UNKNOWN = "[UNK] "  # It has a space, so no word is spelt like it.

# The patterns of `text/tokenizers.py`, in the syntax that the `tokenizers` library has.
_WORD = r"[\p{L}\p{M}\p{N}\p{Pc}\u200c\u200d]+"
_INNER_PUNCTUATION = r"(?<=[\p{L}\p{M}])['’.:·](?=\p{L})|(?<=\p{N})['’.,;](?=\p{N})"
_SYMBOL = r"\S\p{M}*"
_TOKEN_PATTERNS = {
    "whitespace": r"\S+",
    "words": f"{_WORD}|{_SYMBOL}",
    "unicode": f"{_WORD}(?:{_INNER_PUNCTUATION}|{_WORD})*+|{_SYMBOL}",
    "char": r"\S",
}


def as_text_embeddings(vectors: WordVectors) -> TextEmbeddings:
    """Return the vectors' own embeddings if they have any, and otherwise the nearest to them."""
    if vectors.embeddings:
        return vectors.embeddings
    embedder = WordEmbedder(vectors)
    tokenizer = embedder.tokenizer
    # A file does not say whether its training text was in lower case, but its words show that.
    is_lower_case_file = not vectors.tokenizer and detect_letter_case(vectors.words) == "lower"
    normalisers = [{"type": "NFC"}]
    if tokenizer.config.lowercase or is_lower_case_file:
        normalisers.append({"type": "Lowercase"})

    if isinstance(tokenizer, SubwordTokenizer):
        parts = _describe_subwords(tokenizer, normalisers)
        row_by_id = {
            tokenizer.ids[word]: row
            for row, word in enumerate(vectors.words)
            if word in tokenizer.ids
        }
    else:
        row_by_token = _list_spellings(vectors.words)
        parts = _describe_words([*row_by_token, _UNKNOWN], tokenizer, normalisers)
        row_by_id = dict(enumerate(row_by_token.values()))

    encoder = SubwordEncoder(json.dumps(parts, ensure_ascii=False))
    table = np.zeros((len(encoder.tokens), vectors.dim), np.float32)
    table[list(row_by_id)] = embedder.known_rows(np.array(list(row_by_id.values())))
    return TextEmbeddings.from_floats(encoder, table)


def _list_spellings(words: list[str]) -> dict[str, int]:
    """Return the row of each word, and of its spellings with other kinds of apostrophe."""
    row_by_token: dict[str, int] = {}
    for row, word in enumerate(words):
        row_by_token.setdefault(word, row)
    for row, word in enumerate(words):
        if not word.isalnum():
            for spelling in with_other_apostrophes(word):
                row_by_token.setdefault(spelling, row)
    return row_by_token


def _describe_words(tokens: list[str], tokenizer: Tokenizer, normalisers: list[Part]) -> Part:
    pattern = {"Regex": _TOKEN_PATTERNS[tokenizer.config.tokenizer]}
    finding_tokens = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": normalisers},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, finding_tokens],
        },
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": _UNKNOWN},
    }


def _describe_subwords(tokenizer: SubwordTokenizer, normalisers: list[Part]) -> Part:
    parts: Part = json.loads(tokenizer.definition)
    if "model" not in parts:
        raise NceLmError(
            "these vectors have a sentencepiece model for a tokenizer, and this needs a "
            "tokenizer.json. Train them with another tokenizer."
        )
    if parts.get("normalizer"):
        normalisers = [*normalisers, parts["normalizer"]]
    return parts | {"normalizer": {"type": "Sequence", "normalizers": normalisers}}
