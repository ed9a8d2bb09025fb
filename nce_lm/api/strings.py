"""Turns a caller's strings into the bytes that classifiers and embeddings read."""

from nce_lm import core
from nce_lm.io.cleaning import clean_texts, is_clean, string_to_utf8, try_clean_packed
from nce_lm.io.packed import PackedTexts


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
