"""What counts as a word when one is being completed: letters and digits, with apostrophes inside.

Scripts that are written without spaces do not show where a word began. So their characters are
never taken for a partly typed word, and a suggestion ends with the first token that ends in one.
"""

import regex

from nce_lm.text.tokenizers import UNSPACED_CHARACTER

APOSTROPHES = "'’"
# Decoding gives this for the bytes of a character that is not complete.
INCOMPLETE_CHARACTER = "\ufffd"

_SPACED_LETTER = rf"(?:(?!{UNSPACED_CHARACTER}|_)\w)"  # Or a digit.
# (?r) makes a search run backwards, from the end of the text.
_LAST_WORD = regex.compile(rf"(?r)(?:{_SPACED_LETTER}(?:{_SPACED_LETTER}|['’])*)?\Z")
_TRAILING_PUNCTUATION = regex.compile(r"[\p{Term}\p{Pe}\p{Pf}\"]+\Z")

# Each of these takes a text, and returns a match or None.
is_word = regex.compile(r"[^\W_]+(?:['’][^\W_]+)*").fullmatch
continues_word = regex.compile(rf"{_SPACED_LETTER}|['’\ufffd]").match
ends_in_unspaced_script = regex.compile(rf"{UNSPACED_CHARACTER}\Z").search
ends_in_closing_mark = regex.compile(r"(?r)[,.;:!?)\]”]\Z").search


def unfinished_word(line: str) -> str:
    """Return the word at the very end of the line, or "" if the line does not end in one."""
    match = _LAST_WORD.search(line)
    return match[0] if match else ""


def without_trailing_punctuation(text: str) -> str:
    """Return the text without the stops, commas, closing brackets and quotes at its end."""
    return _TRAILING_PUNCTUATION.sub("", text)


def with_apostrophe(text: str, apostrophe: str) -> str:
    """Return the text with that apostrophe in place of both the straight and the curly one."""
    return text.replace("'", apostrophe).replace("’", apostrophe)
