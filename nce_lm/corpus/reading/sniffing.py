"""Tells from a file's first bytes that it is not the text that the user takes it for."""

import json
import re
from collections.abc import Iterable

from nce_lm.errors import NceLmError

_EXPORT = "Export it as plain text first."
_UNPACK = "Unpack it, and give the folder."
_BINARY_FORMATS = (
    (rb"%PDF-\d", "a PDF file", "Extract its text first, for example with pdftotext."),
    (rb"PK\x03\x04.{0,4000}(\[Content_Types\]|word/)", "a Word or Office file (zip)", _EXPORT),
    (rb"\xd0\xcf\x11\xe0", "a Word or Office file", _EXPORT),
    (rb"\{\\rtf1", "an RTF document", _EXPORT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb".{257}ustar(\x00|  \x00)", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive", _UNPACK),
    (rb"PAR1\x15", "a Parquet file", "Export it as JSON Lines, and use --field."),
    (rb'.{4}\0{4}\{"', "a model's weights", "Keep run folders outside the corpus's folder."),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image, a binary file", "Leave it out."),
)


def refuse_known_binary(head: bytes, name: str) -> None:
    for pattern, what, advice in _BINARY_FORMATS:
        if re.match(pattern, head, re.DOTALL):
            raise NceLmError(f"{name} seems to be {what}, not text. {advice}")


def refuse_non_text(head: bytes, name: str) -> None:
    """Refuses bytes that have too many control codes to be UTF-8 or a legacy encoding."""
    head = head[:65536]
    controls = len(re.findall(rb"[\x00-\x08\x0e-\x1a]", head))
    if controls < max(4, len(head) // 50) or b"\0" not in head:
        return
    for encoding in _wide_encodings(head):
        raise NceLmError(
            f"{name} seems to be {encoding[:6].upper()} with no byte-order mark. "
            f"Read it with --encoding {encoding}."
        )
    raise NceLmError(
        f"{name} seems to be a binary file, not text. Leave it out or, if it is UTF-16 with no "
        "byte-order mark, use --encoding utf-16-le."
    )


def refuse_json(head: bytes, name: str, field: str | None) -> None:
    """Refuses JSON whose syntax would be learnt as words: any but JSON Lines with a field."""
    text = head[:65536].decode(errors="replace").lstrip("\ufeff \t\r\n")
    key = r'"((?:[^"\\\n]|\\.){1,100})"\s*:'
    if re.match(rf"(\[\s*\{{|\{{[ \t\r]*\n)\s*{key}", text):
        raise NceLmError(
            f"{name} seems to be one JSON document, not text or JSON Lines. Convert it, for "
            "example with jq -c '.[]', and name the text's field with --field."
        )
    lines = [line.strip() for line in text.split("\n", 20)[:20] if line.strip()]
    records = [line for line in lines if re.match(rf"\{{\s*{key}", line)]
    if field is None and records and 2 * len(records) >= len(lines):
        try:
            fields = list(json.loads(records[0]))
        except (ValueError, RecursionError):  # the record runs on past the head
            fields = re.findall(key, records[0])
        raise NceLmError(
            f"{name} seems to be JSON Lines. Name the text's field with --field. "
            f"Its fields are: {listed(fields)}."
        )


def listed(fields: Iterable[str]) -> str:
    return ", ".join(f"{field!r:.60}" for field in list(fields)[:30]) or "none"


def _wide_encodings(head: bytes) -> Iterable[str]:
    """The UTF-16 and UTF-32 byte orders in which `head` reads as words with white space."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = head.decode(encoding, "replace")[:-1]
        if (" " in text or "\n" in text) and "\ufffd" not in text and "\0" not in text:
            yield encoding
