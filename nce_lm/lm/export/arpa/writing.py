"""Writes an ARPA file with as many n-grams as fit into a size.

How well the text compresses is known only once it is written. So the file is written several times,
and each size that comes out corrects the number of n-grams for the next attempt.
"""

from dataclasses import dataclass
from pathlib import Path

from nce_lm.base import units
from nce_lm.base.compression import open_compressed
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.lm.export.arpa.ranking import RankedModel
from nce_lm.lm.ngrams.arpa import format_arpa
from nce_lm.lm.ngrams.backoff import BackoffModel

_FIRST_GUESS_OF_BYTES_PER_NGRAM = 25
# Each new attempt aims at this fraction of the room, so that it is likely to fit.
_AIM = 0.99
# A file that fits is accepted if it fills this fraction of the limit, or after this many retries.
_FULL_ENOUGH = 0.97
_MAX_RETRIES_TO_FILL = 4


@dataclass(frozen=True)
class ArpaWriter:
    """Writes one model to one path."""

    ranked: RankedModel
    words: list[str]  # How each id is spelt in the file.
    path: Path
    suffix: str  # That of the file's final name, such as ".gz", which chooses the compression.

    def write(self, max_bytes: int | None) -> BackoffModel:
        """Write the largest model that is within the limit, if there is one, and return it."""
        if max_bytes:
            return self._write_within(max_bytes)
        model, _ = self._write_best(self.ranked.max_ngrams)
        return model

    def _write_within(self, max_bytes: int) -> BackoffModel:
        _, word_bytes = self._write_best(0)
        _refuse_impossible_size(max_bytes, word_bytes)
        spare_bytes = max_bytes - word_bytes
        num_ngrams = spare_bytes / _FIRST_GUESS_OF_BYTES_PER_NGRAM
        num_retries = 0
        while True:
            num_ngrams = min(num_ngrams, self.ranked.max_ngrams)
            model, file_bytes = self._write_best(num_ngrams)
            is_large_enough = (
                file_bytes > _FULL_ENOUGH * max_bytes
                or num_ngrams == self.ranked.max_ngrams
                or num_retries >= _MAX_RETRIES_TO_FILL
            )
            if file_bytes <= max_bytes and is_large_enough:
                return model
            ngram_bytes = max(file_bytes - word_bytes, 1)
            num_ngrams = num_ngrams * _AIM * spare_bytes / ngram_bytes
            num_retries += 1

    def _write_best(self, num_ngrams: float) -> tuple[BackoffModel, int]:
        """Write the model with at most that many n-grams. Return it, and the file's size."""
        model = self.ranked.keep_best(num_ngrams)
        with open_compressed(self.path, self.suffix) as file:
            file.writelines(format_arpa(model, self.words))
        return model, self.path.stat().st_size


def _refuse_impossible_size(max_bytes: int, word_bytes: int) -> None:
    if word_bytes > max_bytes:
        smallest = units.format_size_rounded_up(word_bytes)
        raise ConfigError(
            f"the words alone take {smallest} in this file, and would be a poor model. Raise "
            f"{option('--max-size')} to at least {smallest}, or train with a lower "
            f"{option('--max-vocab')}."
        )
