"""Goes through a corpus, and overwrites each secret that only one of its lines has."""

import string
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from nce_lm import core
from nce_lm.base.arrays import Booleans, Doubles, Integers
from nce_lm.base.progress import progress_task
from nce_lm.base.workers import map_in_threads
from nce_lm.io.chunks import split_chunks
from nce_lm.io.documents import CleanText, Span
from nce_lm.text.secrets.passphrases import PassphraseFinder
from nce_lm.text.secrets.spans import (
    Excerpt,
    ScoredSpans,
    Spans,
    cut_long_lines,
    find_line_starts,
    occurs_in_several_lines,
)
from nce_lm.text.secrets.strings import StringFinder, fit_character_model
from nce_lm.text.secrets.substitutes import Substitutes
from nce_lm.text.secrets.words import KnownWords

# Ordinary text can look like a passphrase, and a Japanese name can look random. So of those two
# kinds only the likeliest are replaced, up to these fractions of the bytes. Replacing 1% of English
# books or Japanese Wikipedia raises the bits per byte by about 0.2%.
PASSPHRASE_BUDGET = 0.02
NON_ASCII_BUDGET = 0.03
# If more of a corpus than this looks like passphrases, as Finnish does, none can be told apart.
MAX_PASSPHRASE_FRACTION = 0.12
# If random ASCII strings are more of a corpus than this, they are what it is about. Only those
# that are unlike the others are then replaced: a random digit has about 2 bits of evidence.
MAX_RANDOM_FRACTION = 0.2
_OUTLIER_EXTRA_ALLOWANCE = 2.5
# With so many strings of one format in a batch of `_SPANS_AT_ONCE`, their statistics say next to
# nothing about any one of them.
COMMON_FORMAT_STRINGS = 500

# Looking at every word would double the time to prepare a corpus. So a larger one than this is not
# searched for passphrases, and only the words that `core.WordScreen` picks are searched for
# strings.
LARGE_CORPUS_BYTES = 32_000_000

# Screening works on bytes, so it is used only if the text is mostly ASCII.
_SCREENED_MIN_ASCII_FRACTION = 0.9
_SAMPLE_BYTES = 2 << 20
_SAMPLE_BLOCKS = 256
_CHUNK_BYTES = 1 << 19
_SCREENED_CHUNK_BYTES = 1 << 22
_SPANS_AT_ONCE = 1 << 16
_DIGITS = string.digits.encode()
_LETTERS_AND_DIGITS = string.ascii_letters.encode() + _DIGITS
_TO_PLACEHOLDERS = bytes.maketrans(_LETTERS_AND_DIGITS, b"x" * len(_LETTERS_AND_DIGITS))
_NOT_ASCII = 0  # the format of every string that is not ASCII


class _Candidates(NamedTuple):
    """Spans of the corpus's file that look like secrets."""

    starts: Integers
    ends: Integers
    scores: Doubles
    line_starts: Integers  # they tell whether two candidates are in the same line
    hashes: Integers  # of each one's text
    formats: Integers  # as `_hash_format` gives them

    @classmethod
    def from_spans(cls, scored: ScoredSpans, text: bytes, offset: int) -> "_Candidates":
        """Describe what was found in a text that starts at that offset of the file."""
        texts = Spans(scored.starts, scored.ends).texts(text)
        return cls(
            offset + scored.starts,
            offset + scored.ends,
            scored.scores,
            offset + find_line_starts(text, scored.starts),
            np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64).view(np.int64),
            np.fromiter(map(_hash_format, texts), np.uint64).view(np.int64),
        )

    @classmethod
    def concatenate(cls, batches: list["_Candidates"]) -> "_Candidates":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def spans(self) -> Spans:
        return Spans(self.starts, self.ends)

    @property
    def size(self) -> int:
        return int(self.spans.lengths.sum())

    def select(self, chosen: Booleans | Integers | slice) -> "_Candidates":
        return _Candidates._make(column[chosen] for column in self)

    def in_one_line(self) -> "_Candidates":
        """Return those whose text no other line's candidates have."""
        text_ids = np.unique(self.hashes, return_inverse=True)[1]
        return self.select(~occurs_in_several_lines(text_ids, self.line_starts)[text_ids])

    def likeliest(self, budget: float) -> "_Candidates":
        """Return those with the highest scores, up to that many bytes, in the order of the text."""
        ranked = self.select(np.argsort(-self.scores, kind="stable"))
        chosen = ranked.select(ranked.spans.lengths.cumsum() <= budget)
        return chosen.select(np.argsort(chosen.starts))

    def batches(self) -> Iterator["_Candidates"]:
        for start in range(0, len(self.starts), _SPANS_AT_ONCE):
            yield self.select(slice(start, start + _SPANS_AT_ONCE))


def replace_secrets(text: CleanText, threads: int = 1) -> float:
    """Overwrite the secrets in the text's file, and return the fraction of its bytes they took."""
    with progress_task("Finding secrets", text.size) as update:
        finder = _Finder(text)
        chunks = _read_chunks(text, finder.chunk_bytes)
        all_strings = []
        all_passphrases = []
        bytes_searched = 0
        for size, strings, passphrases in map_in_threads(finder.search, chunks, threads):
            all_strings.append(strings)
            all_passphrases.append(passphrases)
            bytes_searched += size
            update(bytes_searched)

    strings = _choose_strings(_Candidates.concatenate(all_strings), text.size)
    passphrases = _choose_passphrases(_Candidates.concatenate(all_passphrases), text.size)
    if strings.size or passphrases.size:
        _overwrite(
            text, strings, passphrases, Substitutes(finder.ordinary_text, finder.known_words)
        )
    return (strings.size + passphrases.size) / text.size


class _Finder:
    """Learns from a sample of a corpus, and then searches it. Threads may share it."""

    def __init__(self, text: CleanText) -> None:
        sample = cut_long_lines(b"".join(text.sample(_SAMPLE_BYTES, _SAMPLE_BLOCKS).blocks()))
        self.known_words = KnownWords(sample)
        self._string_finder, self.ordinary_text = _fit_string_finder(sample, self.known_words)
        self._passphrase_finder = None
        self._screen = None
        self.chunk_bytes = _CHUNK_BYTES
        if text.size <= LARGE_CORPUS_BYTES:
            self._passphrase_finder = PassphraseFinder(
                self.known_words, self.known_words.split(sample)
            )
        elif np.mean(np.frombuffer(sample, np.uint8) < 0x80) > _SCREENED_MIN_ASCII_FRACTION:
            self._screen = core.WordScreen(self.ordinary_text)
            self.chunk_bytes = _SCREENED_CHUNK_BYTES

    def search(self, chunk: tuple[int, bytes]) -> tuple[int, _Candidates, _Candidates]:
        """Return the chunk's size, its random strings and its passphrases."""
        offset, data = chunk
        passphrases = ScoredSpans.empty()
        if self._screen:
            odd_words = Spans(*self._screen.find_odd_words(data).reshape(-1, 2).T)
            excerpt = Excerpt(np.frombuffer(data, np.uint8), odd_words)
            strings = excerpt.map_to_whole_text(
                self._string_finder.find(self.known_words.split(excerpt.text))
            )
        else:
            words = self.known_words.split(data)
            strings = self._string_finder.find(words)
            if self._passphrase_finder:
                passphrases = self._passphrase_finder.find(words)
        return (
            len(data),
            _Candidates.from_spans(strings, data, offset),
            _Candidates.from_spans(passphrases, data, offset),
        )


def _fit_string_finder(sample: bytes, known_words: KnownWords) -> tuple[StringFinder, bytes]:
    """Return a finder of random strings, and the *ordinary text*: the sample less its secrets.

    The finder needs a model of ordinary spelling, but the sample may have secrets in it. So a first
    model is fitted to the whole sample and used to find them, and the final model leaves them out.
    A random string that several lines have is no secret, and so stays in the ordinary text.
    """
    model = fit_character_model(sample)
    scored = StringFinder(known_words, model).find(known_words.split(sample))
    strings = _choose_strings(_Candidates.from_spans(scored, sample, 0), len(sample))
    is_ordinary = ~strings.spans.mask(len(sample))
    ordinary_text = np.frombuffer(sample, np.uint8)[is_ordinary].tobytes()
    if strings.size > MAX_RANDOM_FRACTION * len(sample):
        # Random strings are what this corpus is about. Keep the model that knows them, and find
        # only the strings that stand out even so.
        return StringFinder(known_words, model, _OUTLIER_EXTRA_ALLOWANCE), ordinary_text
    if strings.size:
        # If they were left in, many secrets of one kind would make each other look ordinary.
        model = fit_character_model(sample, left_out=strings.spans)
    return StringFinder(known_words, model), ordinary_text


def _choose_strings(strings: _Candidates, text_size: int) -> _Candidates:
    """Return the random strings that are to be replaced, in the order of the text."""
    strings = strings.in_one_line()
    is_ascii = strings.formats != _NOT_ASCII
    non_ascii = strings.select(~is_ascii).likeliest(NON_ASCII_BUDGET * text_size)
    return strings.select(is_ascii | np.isin(strings.starts, non_ascii.starts))


def _choose_passphrases(passphrases: _Candidates, text_size: int) -> _Candidates:
    """Return the passphrases that are to be replaced, which is none if too many were found."""
    passphrases = passphrases.in_one_line()
    if passphrases.size > MAX_PASSPHRASE_FRACTION * text_size:
        return passphrases.select(slice(0))
    return passphrases.likeliest(PASSPHRASE_BUDGET * text_size)


def _overwrite(
    text: CleanText, strings: _Candidates, passphrases: _Candidates, substitutes: Substitutes
) -> None:
    """Write substitutes into the text's file.

    Strings of a common format, such as dates or UUIDs, are remade from each other's columns, so
    that they keep that format. The others are remade character by character.
    """
    text.file.flush()  # which also drops what it has read ahead
    data = np.asarray(np.memmap(text.file, np.uint8, "r+"))
    for batch in strings.batches():
        _, formats, counts = np.unique(batch.formats, return_inverse=True, return_counts=True)
        is_common = (counts[formats] >= COMMON_FORMAT_STRINGS) & (batch.formats != _NOT_ASCII)
        substitutes.replace_by_column(data, batch.spans.select(is_common), formats[is_common])
        substitutes.replace_strings(data, batch.spans.select(~is_common))
    # Strings keep the size of each character, so a passphrase that overlaps one is still UTF-8.
    for batch in passphrases.batches():
        substitutes.replace_passphrases(data, batch.spans)


def _read_chunks(text: CleanText, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield the text in chunks, each after its offset in the file. One may span many documents."""
    spans: list[Span] = []
    for span in text.spans:
        if spans and spans[-1].end == span.start:
            spans[-1] = Span(spans[-1].start, span.end)
        else:
            spans.append(span)
    for span in spans:
        offset = span.start
        for chunk in split_chunks(CleanText(text.file, [span]).blocks(), size):
            yield offset, chunk.data if chunk.closes_line else chunk.data + b"\n"
            offset += len(chunk.data)


def _hash_format(text: bytes) -> int:
    """Hash what an ASCII string has in common with others of its kind, as dates or UUIDs have."""
    if not text.isascii():
        return _NOT_ASCII
    has_digits = len(text.translate(None, _DIGITS)) < len(text)
    classes = bytes([has_digits, text != text.lower(), text != text.upper()])
    return xxhash.xxh3_64_intdigest(classes + text.translate(_TO_PLACEHOLDERS))
