"""Reads and encodes text that is to be scored."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.coverage import Coverage
from nce_lm.corpus.encoding import EncodedText, encode
from nce_lm.corpus.reading.reader import name_of, read
from nce_lm.corpus.reading.sources import Source
from nce_lm.corpus.tokenizers import Tokenizer
from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.errors import NceLmError
from nce_lm.progress import SILENT, Progress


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
    coverage = Coverage(vocabulary)
    with tempfile.TemporaryFile() as file:  # the mapping outlives it
        encoded = encode(text, tokenizer, coverage.ids_of, file, workers, progress)
    for ids in encoded.blocks():
        coverage.count(ids)
    coverage.warn(name)
    return encoded
