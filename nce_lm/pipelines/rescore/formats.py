"""Parses and writes the lines of n-best lists. Each line is one hypothesis:

    Kaldi   utt-3 the words
    Moses   0 ||| the words ||| LM0= -12.3 TM0= -1 ||| -8.5

Its *key* is its first field. Kaldi's is the utterance's name, a hyphen and the hypothesis's number.
Moses's is only the utterance's id, and the last two fields are its features and their total.

Lines are bytes in UTF-8. A bad one raises a ValueError whose message completes the sentence
"line 7 …", and `naming_line` turns that into an error for the user.
"""

import math
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.io.cleaning import clean_line

_BARS = b"|||"
_BARS_AT_EDGE_OF_WORD = re.compile(rb"(?<!\S)\|\|\||\|\|\|(?!\S)")
_NUMBER = re.compile(rb"\s*[-+]?[\d.]+(?:[eE][-+]?\d+)?\s*")
_FEATURE_NAME = re.compile(rb"\s*[A-Za-z]\S*[=:]\s")
_MIN_MOSES_FIELDS = 3  # These are the key, the words and the features.


class ListFormat(ABC):
    """The format of an n-best list."""

    @abstractmethod
    def words(self, line: bytes) -> bytes:
        """Return the hypothesis's text, which the model is to score."""

    @abstractmethod
    def key(self, line: bytes) -> bytes:
        """Return the line's key as it was written. A blank line's is empty."""

    @abstractmethod
    def utterance(self, key: str) -> str:
        """Return the name of the utterance that a key belongs to."""

    @abstractmethod
    def decoder_score(self, line: bytes) -> float:
        """Return the decoder's score for the hypothesis, or 0 if this format does not hold one."""

    @abstractmethod
    def output_line(
        self, line: bytes, log_probs: Sequence[float], total: float | None = None
    ) -> bytes:
        """Return the output for a line, with no line end.

        `log_probs` has each model's natural log-probability. `total` is given after reranking.
        """

    def clean_key(self, line: bytes) -> str:
        """Return the line's key as clean text, to compare with the keys in other files."""
        return clean_line(self.key(line).decode(errors="replace"))


class Kaldi(ListFormat):
    """Kaldi's lists. The output is the key and then costs, which are negated log-probabilities."""

    def words(self, line: bytes) -> bytes:
        if line.count(_BARS) > 1:
            raise ValueError("has ||| between its fields, so it needs --format moses")
        fields = self._split(line)
        return fields[1] if len(fields) > 1 else b""

    def key(self, line: bytes) -> bytes:
        fields = self._split(line)
        return fields[0] if fields else b""

    def utterance(self, key: str) -> str:
        match = re.fullmatch(r"(.+)-\d+", key)
        if not match:
            raise ValueError(
                f"has the key {key!r:.60}. It must be the utterance's name, a hyphen and a number"
            )
        return match[1]

    def decoder_score(self, line: bytes) -> float:
        return 0.0

    def output_line(
        self, line: bytes, log_probs: Sequence[float], total: float | None = None
    ) -> bytes:
        key = self.key(line)
        if not key:
            return b""
        scores = log_probs if total is None else [total]
        costs = [b"%.6f" % -score for score in scores]
        return b"\t".join([key, *costs])

    def _split(self, line: bytes) -> list[bytes]:
        """Return the key and the words, as far as the line has them."""
        # The line is decoded so that any of Unicode's spaces can end the key.
        text = line.removeprefix(BOM_UTF8).decode(errors="surrogateescape")
        return [field.encode(errors="surrogateescape") for field in text.split(maxsplit=1)]


@dataclass(frozen=True)
class Moses(ListFormat):
    """Moses's and Marian's lists. The output is the same line, with a feature for each model."""

    features: list[bytes]  # The name of each model's feature, with its "=".

    @classmethod
    def with_features(cls, names: Sequence[str] | None, num_models: int) -> "Moses":
        """Return the format for so many models, with the features' names that the user gave."""
        if not names:
            names = [f"NCELM{index}" for index in range(num_models)]
        names = [name.removesuffix("=") for name in names]
        if not all(re.fullmatch(r"[^\s|=]+", name) and name.isprintable() for name in names):
            raise ConfigError("--name must be one word, with no | or = in it.")
        if len(names) != num_models or len(set(names)) < len(names):
            raise ConfigError("give --name once for each model, with a different name for each.")
        return cls([f"{name}=".encode() for name in names])

    def words(self, line: bytes) -> bytes:
        if not line.removeprefix(BOM_UTF8).strip():
            return b""
        fields = self._split(line)
        if len(fields) < _MIN_MOSES_FIELDS:
            raise ValueError(
                "is not 'id ||| words ||| features ||| total'. For 'key words', use --format kaldi"
            )
        old_features = fields[_index_of_features(fields)].split()
        for feature in self.features:
            if feature in old_features:
                raise ValueError(
                    f"already has the feature {feature.decode()} (choose another --name)"
                )
        return fields[1]

    def key(self, line: bytes) -> bytes:
        return self._split(line)[0].strip()

    def utterance(self, key: str) -> str:
        return key

    def decoder_score(self, line: bytes) -> float:
        fields = self._split(line)
        total_index = _index_of_features(fields) + 1
        total = fields[total_index] if total_index < len(fields) else b""
        return parse_finite_number(total.decode(errors="replace"), "total")

    def output_line(
        self, line: bytes, log_probs: Sequence[float], total: float | None = None
    ) -> bytes:
        fields = self._split(line)
        if len(fields) < _MIN_MOSES_FIELDS:  # The line is blank, or was skipped.
            return _BARS.join(fields)

        features_index = _index_of_features(fields)
        old_features = fields[features_index].rstrip()
        trailing_space = fields[features_index][len(old_features) :]
        pairs = zip(self.features, log_probs, strict=True)
        new_features = b"".join([b" %b %.6f" % pair for pair in pairs])
        fields[features_index] = old_features + new_features + trailing_space
        if total is not None:
            total_index = features_index + 1
            is_last_field = total_index == len(fields) - 1
            fields[total_index] = b" %.6f" % total if is_last_field else b" %.6f " % total
        return _BARS.join(fields)

    def _split(self, line: bytes) -> list[bytes]:
        """Return the line's fields, with the spaces around them.

        Bars inside a word, as in `a|||b`, separate fields only if the line has too few others.
        """
        line = line.removeprefix(BOM_UTF8).removesuffix(b"\r")
        fields = _BARS_AT_EDGE_OF_WORD.split(line)
        return fields if len(fields) >= _MIN_MOSES_FIELDS else line.split(_BARS)


def _index_of_features(fields: list[bytes]) -> int:
    """Return which of a Moses line's fields has the features.

    Marian puts alignments and the words' scores before the features, and Moses puts alignments
    after the total. So it is the field before the total, which is the first lone number. If there
    is no total, it is the last field that starts with a feature's name, or else the third.
    """
    for index in range(3, len(fields)):
        if _NUMBER.fullmatch(fields[index]):
            return index - 1
    for index in reversed(range(3, len(fields))):
        if _FEATURE_NAME.match(fields[index]):
            return index
    return 2


@contextmanager
def naming_line(source_name: str, line_number: int) -> Iterator[None]:
    """Turn a ValueError that completes the sentence "line 7 …" into an error for the user."""
    try:
        yield
    except ValueError as error:
        raise NceLmError(f"{source_name}, line {line_number} {error}.") from None


def parse_finite_number(text: str, field_name: str) -> float:
    """Return the number in a line's field, or raise a ValueError for `naming_line`."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(
            f"has {text.strip()!r:.60} as its {field_name}, which is not a finite number"
        )
    return number
