"""Differences in spelling that a reader cannot see, or takes no notice of.

They count only under `text.normalise`, since a stored model keeps the rules that it was trained
with. So a change to a rule here needs a new setting.
"""

import re
import unicodedata

from nce_lm import core
from nce_lm.base.arrays import Integers
from nce_lm.io.clean import Chunk
from nce_lm.io.cleaning import clean_line, clean_lines

APOSTROPHES = "'’ʼ"

# Unicode's default-ignorable format characters: the soft hyphen, marks of direction, and hints for
# breaking lines. Joiners, variation selectors and tags are not among these, since they spell.
_INVISIBLE = re.compile("[\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f]")
_CHARACTERS = core.Characters(
    lambda *codes: bytes(2 * bool(_INVISIBLE.match(chr(x))) for x in range(*codes))
)
_WORD_SEPARATOR = "\u200b"
_DOTTED_I = "İ".lower()  # two characters


def without_invisibles(text: str) -> str:
    return _INVISIBLE.sub("", text.replace(_WORD_SEPARATOR, " "))


def plain_spelling(word: str) -> str:
    return unicodedata.normalize("NFC", without_invisibles(word).strip())


def comparable(text: str) -> str:
    """With nothing left that these rules take for no difference."""
    return text if text.isascii() else re.sub(f"[{APOSTROPHES}]", "'", plain_spelling(text))


def with_straight_apostrophes(text: str) -> str:
    """Inside words, so that quotation marks stay in pairs."""
    return re.sub(r"’(?<=\w’)(?=\w)", "'", text)


def lines_with_invisibles(data: bytes) -> Integers:
    """Of clean text, and any blank ones."""
    return core.doubtful_lines(b"" if data.isascii() else data, _CHARACTERS)


def visible_chunk(chunk: Chunk) -> Chunk:
    """Clean text, and still clean without them."""
    data, opens, closes = chunk
    if not len(lines_with_invisibles(data)):
        return chunk
    if (text := without_invisibles(written := data.decode())) == written:
        return chunk
    text = clean_lines(text.split("\n")) if opens and closes else clean_line(text, opens, closes)
    return chunk._replace(data=text.encode())


def visible(text: bytes) -> bytes:
    """The same for whole lines."""
    return text if text.isascii() else visible_chunk(Chunk(text)).data


def lowered(text: str) -> str:
    """Turkish İ becomes a plain i, and letters that compose only in lower case do so."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", text.lower().replace(_DOTTED_I, "i"))


def with_other_apostrophes(word: str) -> list[str]:
    """With each of the other apostrophes, if it has any."""
    spellings = (re.sub(f"[{APOSTROPHES}]", mark, word) for mark in APOSTROPHES)
    return [spelling for spelling in spellings if spelling != word]
