"""Reads and encodes text that is to be scored, and warns when the vocabulary covers it badly."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import regex
from numpy.typing import NDArray

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.encoding import EncodedText, encode, is_long_word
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
    "another language or domain, or a small vocabulary. Train on more text like this, with a "
    "lower --min-count, or with --tokenizer bpe"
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
        return encode(sample, tokenizer, vocabulary.ids_of, file)


def encode_for_scoring(
    text: CleanText,
    name: str,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    workers: int = 1,
    progress: Progress = SILENT,
) -> EncodedText:
    """Ids in a temporary file, with `OUT_OF_VOCABULARY` for the words that are not known."""
    unknown_words: set[str] = set()

    def number(tokens: list[str]) -> NDArray[np.int32]:
        ids = vocabulary.ids_of(tokens)
        noted = np.flatnonzero(ids == OUT_OF_VOCABULARY)[: _SAMPLE_SIZE - len(unknown_words)]
        unknown_words.update(tokens[index] for index in noted)
        return ids

    with tempfile.TemporaryFile() as file:  # the mapping outlives it
        encoded = encode(text, tokenizer, number, file, workers, progress)
    words = sum(np.count_nonzero(ids != vocabulary.end_id) for ids in encoded.blocks())
    unknown = sum(np.count_nonzero(ids == OUT_OF_VOCABULARY) for ids in encoded.blocks())
    if unknown > HIGH_OOV_RATE * words:
        log.warning(
            f"{unknown / words:.0%} of the words in {name} are out of vocabulary. "
            f"The likely cause is {_likely_cause(unknown_words, vocabulary)}."
        )
    return encoded


def _likely_cause(unknown_words: set[str], vocabulary: Vocabulary) -> str:
    caseless = {word.lower() for word in vocabulary.words}
    votes = dict.fromkeys((_NO_SPACES, _LONG, _CASE, _PUNCTUATION, _OTHER), 0.0)
    for word in unknown_words:
        parts = regex.findall(r"[\w\p{M}]+", word.lower())
        if is_long_word(word):
            votes[_LONG] += 1
        elif regex.search(_UNSPACED, word):
            votes[_NO_SPACES] += 1
        elif word.lower() in caseless:
            votes[_CASE] += 1
        elif parts and caseless.issuperset(parts):
            votes[_PUNCTUATION] += 1
        else:
            votes[_OTHER] += 0.5  # any text has some of these, so prefer a cause with a cure
    return max(votes, key=votes.__getitem__)
