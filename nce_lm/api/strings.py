"""Turns a caller's strings into the bytes that classifiers and embeddings read."""

from nce_lm import core
from nce_lm.io.cleaning import (
    clean_string,
    is_clean,
    string_to_utf8,
    try_clean_packed,
    try_clean_records,
)
from nce_lm.io.packed import PackedTexts

_MIN_CLEANED_AT_ONCE = 8  # Fewer texts, of a dozen words each, are cleaned faster one at a time.


def pack_clean_texts(texts: list[str]) -> PackedTexts:
    """Return the clean form of each text."""
    # Nearly always each text is one line, and then they can all be handled at once.
    joined = core.join_lines(texts)
    if joined:
        lines = PackedTexts(*joined)
        cleaned = lines if is_clean(lines.data) else try_clean_packed(lines, None)
        if cleaned:
            return cleaned
    return PackedTexts.from_texts(clean_texts(list(map(encode_text, texts))))


def encode_text(text: str) -> bytes:
    """Return a caller's text as UTF-8. Raise TypeError if it is not a string."""
    if not isinstance(text, str):
        raise TypeError(f"texts are strings, and {text!r:.60} is not.")
    return string_to_utf8(text, "a text")


def clean_texts(texts: list[bytes]) -> list[bytes]:
    """Clean the texts all at once if they are many and that is possible, or else one at a time."""
    cleaned = try_clean_records(texts, None) if len(texts) >= _MIN_CLEANED_AT_ONCE else None
    return cleaned or [clean_string(text.decode(), "a text") for text in texts]
