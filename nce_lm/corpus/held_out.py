"""Reads and encodes text that is to be scored, and warns when the vocabulary covers it badly."""

import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import regex
from numpy.typing import NDArray

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.encoding import EncodedText, encode, is_long_word
from nce_lm.corpus.marks import LINE_END
from nce_lm.corpus.reading.reader import name_of, read
from nce_lm.corpus.reading.sources import Source
from nce_lm.corpus.tokenizers import Tokenizer
from nce_lm.corpus.vocabulary import OUT_OF_VOCABULARY, Vocabulary
from nce_lm.errors import NceLmError
from nce_lm.progress import SILENT, Progress

HIGH_OOV_RATE = 0.1

_SAMPLE_SIZE = 20_000
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}].{5}"
_NO_SPACES = "a script written without spaces. Train with --tokenizer char or bpe"
_LONG = "absurdly long words, or " + _NO_SPACES
_CASE = "letter case. Match the model's case, or train with --lowercase"
_PUNCTUATION = (
    "punctuation attached to words. Split it off as in the corpus, or train with --tokenizer words"
)
_OTHER = (
    "another language or domain, or too small a corpus. Train on more text like this, "
    "or with --tokenizer bpe"
)

log = logging.getLogger(__name__)


@contextmanager
def read_for_scoring(
    sources: Sequence[Source], config: InputConfig, workers: int = 1, progress: Progress = SILENT
) -> Iterator[CleanText]:
    with read(sources, config, workers, progress) as (text, _):
        if not text.size:
            raise NceLmError(
                f"{name_of(sources)} is empty: found 0 words, and evaluating needs at least 1."
            )
        yield text


def encode_sample(
    text: CleanText, share: float, tokenizer: Tokenizer, vocabulary: Vocabulary
) -> EncodedText:
    """Like `encode_for_scoring`, for about that share of the text, and with no warning."""
    sample = text.sample(int(share * text.size), parts=20)
    with tempfile.TemporaryFile() as file:
        return encode(sample, tokenizer, lambda tokens, _: vocabulary.ids_of(tokens), file)


def encode_for_scoring(
    text: CleanText,
    name: str,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    workers: int = 1,
    progress: Progress = SILENT,
) -> EncodedText:
    """Ids in a temporary file, with `OUT_OF_VOCABULARY` for the words that are not known."""
    coverage = _Coverage(vocabulary)
    with tempfile.TemporaryFile() as file:  # the mapping outlives it
        encoded = encode(text, tokenizer, coverage.number, file, workers, progress)
    if coverage.unknown > HIGH_OOV_RATE * coverage.words:
        log.warning(
            f"{coverage.unknown / coverage.words:.0%} of the words in {name} are out of "
            f"vocabulary. The likely cause is {coverage.likely_cause()}."
        )
    return encoded


class _Coverage:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.words = self.unknown = 0
        self._sample: Counter[str] = Counter()

    def number(self, tokens: list[str], counts: NDArray[np.int64]) -> NDArray[np.int32]:
        ids = self.vocabulary.ids_of(tokens)
        unknown = np.flatnonzero(ids == OUT_OF_VOCABULARY)
        self.words += int(counts[[token != LINE_END for token in tokens]].sum())
        self.unknown += int(counts[unknown].sum())
        for index in unknown[: _SAMPLE_SIZE - len(self._sample)]:
            self._sample[tokens[index]] += int(counts[index])
        return ids

    def likely_cause(self) -> str:

        caseless = {word.lower() for word in self.vocabulary.words}
        causes: defaultdict[str, float] = defaultdict(float)
        for word, count in self._sample.items():
            parts = regex.findall(r"[\w\p{M}]+", word.lower())
            if is_long_word(word):
                causes[_LONG] += count
            elif regex.search(_UNSPACED, word):
                causes[_NO_SPACES] += count
            elif word.lower() in caseless:
                causes[_CASE] += count
            elif parts and caseless.issuperset(parts):
                causes[_PUNCTUATION] += count
            else:
                causes[_OTHER] += count / 2  # any text has some, so prefer a cause with a cure
        return max(causes, key=causes.__getitem__)
