"""The unit that a classifier learns from, and is measured on."""

from typing import NamedTuple


class Example(NamedTuple):
    """A text, with its true labels or its true score."""

    text: bytes  # UTF-8
    labels: list[str]  # None comes twice. If there are none, the text is "none of these".
    score: float | None = None
