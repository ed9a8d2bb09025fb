"""Finds the labels among the words of a line, in fastText's format: `__label__billing my bill`."""

import re
from collections.abc import Iterable, Sequence

from nce_lm.config.schema import LABEL_PREFIX

_SEPARATORS = re.compile(r"[,;|:]")


class LabelWords:
    """Splits lines into their labels and their text."""

    def __init__(self, pattern: str, prefix: str = "") -> None:
        """The pattern's one group is a label's name, perhaps after that prefix."""
        self._split = re.compile(pattern.encode()).split
        self._prefix = prefix

    @classmethod
    def as_people_write(cls, prefix: str, known_labels: Iterable[str] = ()) -> "LabelWords":
        """Take the punctuation between labels, or before the text, for no part of a name.

        A known label is recognised even if it has such punctuation.
        """
        marker = re.escape(prefix)
        name = rf"(?:[^\s,;|:]|[|:](?!{marker}|[\s,;]|$))+"
        odd_labels = [label for label in known_labels if _SEPARATORS.search(label)]
        if odd_labels:
            name = rf"(?:{_any_of(odd_labels)})(?!\S)|{name}"
        return cls(rf"{_start_of_label(marker)}({name})[,;|:]?")

    @classmethod
    def as_scores(cls, prefix: str) -> "LabelWords":
        """Read labels that are numbers, which may have a decimal comma."""
        marker = re.escape(prefix)
        return cls(rf"{_start_of_label(marker)}([-+]?\d+,\d+(?!\S)|[^\s,;|:]+)[,;|:]?")

    @classmethod
    def as_fasttext(cls, label_words: Sequence[str]) -> "LabelWords":
        """Read as a loaded fastText model does. It knows its own labels, whatever their prefix."""
        has_usual_prefix = all(word.startswith(LABEL_PREFIX) for word in label_words)
        words = rf"{LABEL_PREFIX}\S+" if has_usual_prefix else _any_of(label_words)
        return cls(rf"(?<!\S)({words})(?!\S)", LABEL_PREFIX)

    def split(self, line: bytes) -> tuple[bytes, list[str]]:
        """Return a line's text, and its distinct labels."""
        pieces = self._split(line)  # Stretches of text alternate with the labels' names.
        names: Iterable[str] = map(bytes.decode, pieces[1::2])
        if self._prefix:
            names = (name.removeprefix(self._prefix) for name in names)
        elif pieces[0] == b'"':  # The line was saved as CSV, with quotes around its cells.
            names = (name.removesuffix('"') for name in names)
            pieces[0] = b""
        return b"".join(pieces[::2]).strip(), list(dict.fromkeys(names))


def _start_of_label(marker: str) -> str:
    """Return a pattern for a prefix at the start of a word or a cell.

    The look-behinds come second, so that the pattern starts with a literal, which is quick to find.
    """
    return rf'{marker}(?:(?<![^\s,;|]{marker})|(?<=^"{marker}))'


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, words))
