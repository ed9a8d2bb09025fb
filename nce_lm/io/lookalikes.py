"""Recognises files that are not plain text, and whose contents would be learnt as words.

Binary formats and JSON are refused. Formats with columns get only a warning, since real text can
look like them. Every function looks only at the *head* of a file, which is its start.
"""

import json
import re
from pathlib import PurePath
from typing import NamedTuple

from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import option
from nce_lm.io.fields import list_field_names, quote_names

PARQUET_SIGNATURE = rb"PAR1\x15"
# A pattern for the first bytes of each kind of archive, and what messages call it.
ARCHIVE_SIGNATURES = {
    rb"PK(\x03\x04|\x05\x06)": "a zip archive",
    rb".{257}ustar(\x00|  \x00)": "a tar archive",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive",
}


class _Lookalike(NamedTuple):
    """A format that is not plain text, as a message speaks of it."""

    description: str
    advice: str  # How to get at its text. "{field}" stands for the option --field.


_EXPORT = "Export it as plain text first"
# The first pattern that matches a file's first bytes wins, so Office files come before other zips.
_BINARY_FORMATS = {
    rb"%PDF-\d": _Lookalike("a PDF file", "Extract its text first, for example with pdftotext"),
    rb"PK\x03\x04.{0,4000}(\[Content_Types\]|word/)": _Lookalike(
        "a Word or Office file (zip)", _EXPORT
    ),
    rb"\xd0\xcf\x11\xe0": _Lookalike("a Word or Office file", _EXPORT),
    rb"\{\\rtf1": _Lookalike("an RTF document", _EXPORT),
    **{
        signature: _Lookalike(description, "Unpack it, and give the folder")
        for signature, description in ARCHIVE_SIGNATURES.items()
    },
    PARQUET_SIGNATURE: _Lookalike("a Parquet file", _EXPORT),
    rb"ARROW1\0|\xff{4}.{3}\0": _Lookalike("an Arrow file", "Save it as Parquet, and use {field}"),
    rb'.{4}\0{4}\{"': _Lookalike(  # safetensors
        "a model's weights", "Keep run folders outside the corpus's folder"
    ),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": _Lookalike("an image, a binary file", "Leave it out"),
}
_TABLE = _Lookalike("a table (CSV or TSV)", "Name the text's column with {field}")
_KALDI_TEXT = _Lookalike(
    "Kaldi's `text`, with an id before each line", "Drop the ids with sed -E 's/^[^[:space:]]+//'"
)
# The formats in which every line that is not blank matches a pattern.
_LINE_FORMATS = {
    r"# .*|\d+([-.]\d+)?(\t[^\t]*){9}": _Lookalike(
        "CoNLL-U", "Get its sentences with sed -n 's/^# text = //p'"
    ),
    r"\S+([ \t]\S+){0,3}[ \t](O|[BIES]-[A-Za-z_]+)": _Lookalike(
        "CoNLL's columns, with a word on each line", "Join the words of its first column into lines"
    ),
}

# One of Kaldi's ids, at the start of a line. It has a digit, but is more than a number or a date:
# it has a letter or the like, or LibriSpeech's form 103-1240-0000.
_UTTERANCE_ID = r"(?=\S*\d)(?=\S*([^\d\s.:-]|\d-\d+-\d{4}))\w[\w.-]{3,}(?=[ \t]|$)"
# The name of a column: up to three words that do not start with a digit, perhaps in quotes.
_COLUMN_NAME = r'"?(?:[^\W\d][\w.-]*(?: [\w.-]+){0,2})?"?'
_JSON_KEY = r'"((?:[^"\\\n]|\\.){1,100})"\s*:'

# The thresholds were chosen by judgement.
_LINES_CHECKED_FOR_COLUMNS = 40
_LINES_CHECKED_FOR_JSON = 20
_MIN_LINES_FOR_COLUMNS = 3  # Fewer lines than this show no pattern.
_MIN_FULL_ROW_FRACTION = 0.8  # In a table, more than this fraction of lines have all the columns.
# Binary data has a NUL, and at least this many control codes, and at least one in this many bytes.
_MIN_CONTROL_CODES = 4
_BYTES_PER_CONTROL_CODE = 50


def is_named_as_table(source_name: str) -> bool:
    """Return whether a name ends in .csv or .tsv, perhaps before one more suffix, such as .gz."""
    last_suffixes = PurePath(source_name.lower()).suffixes[-2:]
    return ".csv" in last_suffixes or ".tsv" in last_suffixes


def refuse_binary_formats(head: bytes, source_name: str) -> None:
    """Raise NceLmError if a file starts with the signature of a known binary format."""
    for signature, lookalike in _BINARY_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            raise NceLmError(
                f"{source_name} seems to be {lookalike.description}, not text. {_advise(lookalike)}"
            )


def refuse_non_text(head: bytes, source_name: str) -> None:
    """Raise NceLmError if the bytes have too many control codes for UTF-8 or a legacy encoding.

    UTF-16 and UTF-32 with no byte-order mark look like that too, and the message then names them.
    """
    num_control_codes = len(re.findall(rb"[\x00-\x08\x0e-\x1a]", head))
    threshold = max(_MIN_CONTROL_CODES, len(head) // _BYTES_PER_CONTROL_CODE)
    if num_control_codes < threshold or b"\0" not in head:
        return
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = head.decode(encoding, "replace")[:-1]  # The last character may have been cut.
        has_white_space = " " in text or "\n" in text
        if has_white_space and "\ufffd" not in text and "\0" not in text:
            family = encoding.rpartition("-")[0].upper()
            raise NceLmError(
                f"{source_name} seems to be {family} with no byte-order mark. "
                f"Read it with {option('--encoding', encoding)}."
            )
    raise NceLmError(
        f"{source_name} seems to be a binary file, not text. Leave it out or, if it is UTF-16 with "
        f"no byte-order mark, use {option('--encoding', 'utf-16-le')}."
    )


def starts_like_json(head: str) -> bool:
    """Return whether the text starts with a JSON object, or with an array of them."""
    return bool(re.match(rf"[\ufeff\s]*(\[\s*)?\{{\s*{_JSON_KEY}", head))


def refuse_json(head: str, source_name: str, field: str | None) -> None:
    """Raise NceLmError for any JSON but JSON Lines with a field, or its syntax would be learnt."""
    text = head.lstrip("\ufeff \t\r\n")
    # One document is an array of objects, or an object whose first key is on a later line.
    if re.match(rf"(\[\s*\{{|\{{[ \t\r]*\n)\s*{_JSON_KEY}", text):
        raise NceLmError(
            f"{source_name} seems to be one JSON document, not text or JSON Lines. Convert it, for "
            f"example with jq -c '.[]', and name the text's field with {option('--field')}. "
            f"{_suggest_plain()}"
        )
    if field is not None:
        return
    first_lines = text.split("\n", _LINES_CHECKED_FOR_JSON)[:_LINES_CHECKED_FOR_JSON]
    lines = [line.strip() for line in first_lines if line.strip()]
    records = [line for line in lines if re.match(rf"\{{\s*{_JSON_KEY}", line)]
    if len(records) > len(lines) / 2:
        try:
            field_names = list(list_field_names(json.loads(records[0])))
        except (ValueError, RecursionError):  # The record runs on past the head.
            field_names = re.findall(_JSON_KEY, records[0])
        raise NceLmError(
            f"{source_name} seems to be JSON Lines. Name the text's field with "
            f"{option('--field')}. Its fields are: {quote_names(field_names)}. {_suggest_plain()}"
        )


def warn_if_columns(head: str, source_name: str) -> None:
    """Warn if a file that is about to be read as plain text seems to have columns."""
    whole_lines = head.lstrip("\ufeff").split("\n", _LINES_CHECKED_FOR_COLUMNS)[:-1]
    lines = [line.rstrip("\r") for line in whole_lines if line.strip()]
    lookalike = _detect_columns(lines, source_name)
    if lookalike:
        log.warning(
            f"{source_name} seems to be {lookalike.description}, and all of it is read as words. "
            f"{_advise(lookalike)} {_suggest_plain()}"
        )


def _detect_columns(lines: list[str], source_name: str) -> _Lookalike | None:
    """Return the format with columns that a file's first lines fit, or None."""
    if lines and lines[0].startswith("__label__"):  # These are fastText's labelled examples.
        return None
    if is_named_as_table(source_name):
        return _TABLE
    if len(lines) < _MIN_LINES_FOR_COLUMNS:
        return None
    if any(_has_header(lines, delimiter) for delimiter in ",;\t"):
        return _TABLE
    if _has_utterance_ids(lines):
        return _KALDI_TEXT
    if all(line.startswith("#") for line in lines):  # Comments alone would pass for CoNLL-U.
        return None
    for pattern, lookalike in _LINE_FORMATS.items():
        if all(re.fullmatch(pattern, line) for line in lines):
            return lookalike
    return None


def _has_header(lines: list[str], delimiter: str) -> bool:
    """Return whether the first line is names of columns, and most lines have as many columns."""
    header = lines[0]
    is_names = re.fullmatch(f"{_COLUMN_NAME}(?:{delimiter}{_COLUMN_NAME})+", header)
    if not is_names or header.endswith(delimiter):
        return False
    full_rows = [line for line in lines if line.count(delimiter) >= header.count(delimiter)]
    return len(full_rows) > _MIN_FULL_ROW_FRACTION * len(lines)


def _has_utterance_ids(lines: list[str]) -> bool:
    """Return whether every line starts with a distinct id, and some line has words after it."""
    matches = (re.match(_UTTERANCE_ID, line) for line in lines)
    ids = {match[0] for match in matches if match}
    return len(ids) == len(lines) and any(len(line.split()) > 1 for line in lines)


def _advise(lookalike: _Lookalike) -> str:
    return lookalike.advice.format(field=option("--field")) + "."


def _suggest_plain() -> str:
    return f"If it is the text itself, give {option('--plain')}."
