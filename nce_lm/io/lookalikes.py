"""Files that would be learnt as words, and are not text: each is refused, or gets a warning."""

import json
import re
from pathlib import PurePath

from nce_lm.base.errors import NceLmError, log
from nce_lm.io.fields import listed, names_in

PARQUET_START = rb"PAR1\x15"
ARCHIVES = {
    rb"PK(\x03\x04|\x05\x06)": "a zip archive",
    rb".{257}ustar(\x00|  \x00)": "a tar archive",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive",
}

_PLAIN = "If it is the text itself, give --plain."
_EXPORT = "Export it as plain text first."
_UNPACK = "Unpack it, and give the folder."
_BINARY_FORMATS = (
    (rb"%PDF-\d", "a PDF file", "Extract its text first, for example with pdftotext."),
    (rb"PK\x03\x04.{0,4000}(\[Content_Types\]|word/)", "a Word or Office file (zip)", _EXPORT),
    (rb"\xd0\xcf\x11\xe0", "a Word or Office file", _EXPORT),
    (rb"\{\\rtf1", "an RTF document", _EXPORT),
    *((pattern, what, _UNPACK) for pattern, what in ARCHIVES.items()),
    (PARQUET_START, "a Parquet file", _EXPORT),
    (rb"ARROW1\0|\xff{4}.{3}\0", "an Arrow file", "Save it as Parquet, and use --field."),
    (rb'.{4}\0{4}\{"', "a model's weights", "Keep run folders outside the corpus's folder."),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image, a binary file", "Leave it out."),
)
_KEY = r'"((?:[^"\\\n]|\\.){1,100})"\s*:'  # in JSON
_LINES = 40  # that are looked at
_FEWEST_LINES = 3
# What nearly every line of such a file matches, what it is, and the way to its text.
_LAYOUTS = (
    (
        r"# .*|\d+([-.]\d+)?(\t[^\t]*){9}",
        "CoNLL-U",
        "Get its sentences with sed -n 's/^# text = //p'",
    ),
    (
        r"\S+([ \t]\S+){0,3}[ \t](O|[BIES]-[A-Za-z_]+)",
        "CoNLL's columns, with a word on each line",
        "Join the words of its first column into lines",
    ),
)
# Kaldi's ids are distinct, and have a digit and more than a number.
_UTTERANCE = r"(?=\S*\d)(?=\S*([^\d\s.:-]|\d-\d+-\d{4}))\w[\w.-]{3,}(?=[ \t]|$)"
_COLUMN = r'"?(?:[^\W\d][\w.-]*(?: [\w.-]+){0,2})?"?'


def is_named_as_table(name: str) -> bool:
    return bool({".csv", ".tsv"} & {*PurePath(name.lower()).suffixes[-2:]})


def refuse_other_formats(head: bytes, name: str) -> None:
    for pattern, what, advice in _BINARY_FORMATS:
        if re.match(pattern, head, re.DOTALL):
            raise NceLmError(f"{name} seems to be {what}, not text. {advice}")


def warn_of_columns(head: str, name: str) -> None:
    """Of a file that is about to be read as plain text."""
    whole = head.lstrip("\ufeff").split("\n", _LINES)[:-1]
    lines = [line.rstrip("\r") for line in whole if line.strip()]
    if lines and lines[0].startswith("__label__"):
        return
    if is_named_as_table(name) or _has_header(lines):
        found = "a table (CSV or TSV)", "Name the text's column with --field"
    elif len(lines) < _FEWEST_LINES:
        return
    elif _has_utterance_ids(lines):
        found = (
            "Kaldi's `text`, with an id before each line",
            "Drop the ids with sed -E 's/^[^[:space:]]+//'",
        )
    else:
        fitting = (x[1:] for x in _LAYOUTS if all(re.fullmatch(x[0], line) for line in lines))
        if all(line[0] == "#" for line in lines) or not (found := next(fitting, ("", "")))[0]:
            return
    log.warning(
        f"{name} seems to be {found[0]}, and all of it is read as words. {found[1]}. {_PLAIN}"
    )


def _has_header(lines: list[str]) -> bool:
    return len(lines) >= _FEWEST_LINES and any(
        re.fullmatch(f"{_COLUMN}(?:{mark}{_COLUMN})+", lines[0])
        and not lines[0].endswith(mark)
        and sum(x.count(mark) >= lines[0].count(mark) for x in lines) > 0.8 * len(lines)
        for mark in ",;\t"
    )


def _has_utterance_ids(lines: list[str]) -> bool:
    ids = {match[0] for line in lines if (match := re.match(_UTTERANCE, line))}
    return len(ids) == len(lines) and any(len(line.split()) > 1 for line in lines)


def refuse_non_text(head: bytes, name: str) -> None:
    """Refuses bytes that have too many control codes to be UTF-8 or a legacy encoding."""
    controls = len(re.findall(rb"[\x00-\x08\x0e-\x1a]", head))
    if controls < max(4, len(head) // 50) or b"\0" not in head:
        return
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = head.decode(encoding, "replace")[:-1]
        if (" " in text or "\n" in text) and "\ufffd" not in text and "\0" not in text:
            raise NceLmError(
                f"{name} seems to be {encoding[:6].upper()} with no byte-order mark. "
                f"Read it with --encoding {encoding}."
            )
    raise NceLmError(
        f"{name} seems to be a binary file, not text. Leave it out or, if it is UTF-16 with no "
        "byte-order mark, use --encoding utf-16-le."
    )


def is_json(head: str) -> bool:
    return bool(re.match(rf"[\ufeff\s]*(\[\s*)?\{{\s*{_KEY}", head))


def refuse_json(head: str, name: str, field: str | None) -> None:
    """Refuses JSON whose syntax would be learnt as words: any but JSON Lines with a field."""
    text = head.lstrip("\ufeff \t\r\n")
    if re.match(rf"(\[\s*\{{|\{{[ \t\r]*\n)\s*{_KEY}", text):
        raise NceLmError(
            f"{name} seems to be one JSON document, not text or JSON Lines. Convert it, for "
            "example with jq -c '.[]', and name the text's field with --field. " + _PLAIN
        )
    lines = [line.strip() for line in text.split("\n", 20)[:20] if line.strip()]
    records = [line for line in lines if re.match(rf"\{{\s*{_KEY}", line)]
    if field is None and records and 2 * len(records) > len(lines):
        try:
            fields = list(names_in(json.loads(records[0])))
        except (ValueError, RecursionError):  # the record runs on past the head
            fields = re.findall(_KEY, records[0])
        raise NceLmError(
            f"{name} seems to be JSON Lines. Name the text's field with --field. "
            f"Its fields are: {listed(fields)}. {_PLAIN}"
        )
