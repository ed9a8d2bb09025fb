"""Removes differences in spelling that a reader cannot see, or takes no notice of.

Cleaning (cleaning.py) is the same for every model, and comes first. Normalising is optional.

These rules apply only under the setting `text.normalise`, since a stored model keeps the rules that
it was trained with. So a change to a rule here needs a new setting.
"""

import re
import unicodedata

from nce_lm import core
from nce_lm.base.arrays import Integers
from nce_lm.io.chunks import Chunk
from nce_lm.io.cleaning import ALWAYS_DOUBTFUL, NEVER_DOUBTFUL, clean_line, clean_lines

APOSTROPHES = "'’ʼ"

# Unicode's default-ignorable format characters: the soft hyphen, marks of direction, and hints for
# breaking lines. Joiners, variation selectors and tags are left alone, since they affect spelling.
_INVISIBLE = re.compile("[\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f]")
_ANY_APOSTROPHE = f"[{APOSTROPHES}]"
_ZERO_WIDTH_SPACE = "\u200b"
_LOWERCASE_DOTTED_I = "İ".lower()  # This is two characters: an i and a combining dot.


def without_invisibles(text: str) -> str:
    """Remove invisible characters. A zero-width space separates words, so it becomes a space."""
    return _INVISIBLE.sub("", text.replace(_ZERO_WIDTH_SPACE, " "))


def normalise_spelling(word: str) -> str:
    """Return a word in NFC, without invisible characters or surrounding white space."""
    if word.isascii():
        return word.strip()
    return unicodedata.normalize("NFC", without_invisibles(word).strip())


def comparison_key(text: str) -> str:
    """Return a form that is equal for texts that differ only in invisibles, NFC or apostrophes."""
    if text.isascii():
        return text
    return re.sub(_ANY_APOSTROPHE, "'", normalise_spelling(text))


def with_straight_apostrophes(text: str) -> str:
    """Straighten curly apostrophes inside words only, so that quotation marks stay in pairs."""
    # The pattern starts with the literal, and only then looks behind, which is quicker to search.
    return re.sub(r"’(?<=\w’)(?=\w)", "'", text)


def with_other_apostrophes(word: str) -> list[str]:
    """Return the word as spelt with each of the other apostrophes, or [] if it has none."""
    straight = word.replace("’", "'").replace("ʼ", "'")  # This is far quicker than a pattern.
    spellings = [straight.replace("'", apostrophe) for apostrophe in APOSTROPHES]
    return [spelling for spelling in spellings if spelling != word]


def to_lower_case(text: str) -> str:
    """Return text in lower case and still in NFC. The Turkish İ becomes a plain i."""
    if text.isascii():
        return text.lower()
    # Some letters compose with an accent only in lower case.
    return unicodedata.normalize("NFC", text.lower().replace(_LOWERCASE_DOTTED_I, "i"))


def find_lines_with_invisibles(data: bytes) -> Integers:
    """Return the indices of the lines of clean text that have invisible characters.

    A few other lines, such as blank ones, may be included.
    """
    return core.find_lines_to_clean(b"" if data.isascii() else data, _CHARACTER_CLASSES)


def chunk_without_invisibles(chunk: Chunk) -> Chunk:
    """Remove the invisible characters from a chunk of clean text, and keep it clean."""
    data, opens_line, closes_line = chunk
    if len(find_lines_with_invisibles(data)) == 0:
        return chunk
    original = data.decode()
    text = without_invisibles(original)
    if text == original:
        return chunk
    if opens_line and closes_line:
        text = clean_lines(text.split("\n"))
    else:
        text = clean_line(text, opens_line, closes_line)
    return Chunk(text.encode(), opens_line, closes_line)


def bytes_without_invisibles(text: bytes) -> bytes:
    """Remove the invisible characters from whole lines of clean text, and keep them clean."""
    return text if text.isascii() else chunk_without_invisibles(Chunk(text)).data


def _classify_characters(first_code: int, end_code: int) -> bytes:
    """Return the class of each code point in a range, for `core.find_lines_to_clean`."""
    characters = map(chr, range(first_code, end_code))
    return bytes(
        ALWAYS_DOUBTFUL if _INVISIBLE.match(character) else NEVER_DOUBTFUL
        for character in characters
    )


_CHARACTER_CLASSES = core.CharacterClasses(_classify_characters)
