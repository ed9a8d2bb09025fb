"""The words that a model knows, by falling count, and how well they cover a text."""

import math
import re
from bisect import bisect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Literal

import numpy as np
import regex
from numpy.typing import NDArray

from nce_lm.config.schema import VocabularyConfig
from nce_lm.errors import NceLmError, log
from nce_lm.text.clean import END, LINE_END, START
from nce_lm.text.lines import read_list
from nce_lm.text.normalising import APOSTROPHES, respellings
from nce_lm.workers import cached_property

MAX_WORD_LENGTH = 100
# The id of a word that the vocabulary lacks, in text to be scored. A literal <unk> is not one.
OUT_OF_VOCABULARY = -1
# How a word that is too long is named while it is counted. It has a space, so it is no token.
LONG_WORD = "long word "
HIGH_OOV_RATE = 0.1

_SAMPLE_SIZE = 20_000
_STRAY_SHARE = 0.005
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


@dataclass(frozen=True)
class Vocabulary:
    table: bytes  # a line for each word: the word, a tab and its count. Scoring needs no more
    unk: str
    folded: int  # how many distinct words of the corpus `unk` stands for
    has_synonyms: bool = False  # whether a word also stands for its `respellings`

    @classmethod
    def parsed(cls, text: str, unk: str, folded: int, has_synonyms: bool) -> "Vocabulary":
        """Of a stored table, which machine code will walk. Raises ValueError if it is none."""
        is_table = re.fullmatch(r"(?:\S++\t[0-9]{1,18}+\n)++", text)
        if not (is_table and (text.startswith(f"{END}\t") or f"\n{END}\t" in text)):
            raise ValueError(f"it is not a word and a count on each line, with {END} among them")
        return cls(text.encode(), unk, folded, has_synonyms)

    @classmethod
    def build(
        cls,
        counts: Mapping[str, int],
        unk: str,
        config: VocabularyConfig,
        listed: Collection[str] | None = None,
    ) -> "Vocabulary":
        """From a corpus's counts. A `listed` vocabulary takes no account of min_count."""
        if listed is None:
            words = [word for word, count in counts.items() if count >= config.min_count]
        else:
            words = list(set(listed))
        marks = {START, END, LINE_END, unk}
        words = sorted(
            w for w in words if len(w) <= MAX_WORD_LENGTH and " " not in w and w not in marks
        )
        frequencies = np.array([counts.get(word, 0) for word in words], np.int64)
        order = np.argsort(-frequencies, kind="stable")[: (config.max_size or 2**31) - 2]
        words, kept = [words[index] for index in order.tolist()], frequencies[order].tolist()
        folded = len(counts) - int(np.count_nonzero(kept)) - (LINE_END in counts) - (unk in counts)
        ends = counts.get(LINE_END, 0)
        for mark, count in ((END, ends), (unk, sum(counts.values()) - ends - sum(kept))):
            rank = bisect(range(len(words)), (-count, mark), key=lambda i: (-kept[i], words[i]))
            words.insert(rank, mark)
            kept.insert(rank, count)
        return cls.of(words, kept, unk, folded)

    @classmethod
    def of(cls, words: Iterable[str], counts: Iterable[int], unk: str, folded: int) -> "Vocabulary":
        return cls("".join(map("{}\t{}\n".format, words, counts)).encode(), unk, folded)

    @classmethod
    def of_shares(
        cls, words: list[str], shares: NDArray[np.float64], unk: str, folded: int
    ) -> "Vocabulary":
        """In any order, and with no corpus: they are counted as if in a very large one."""
        order = np.argsort(-shares, kind="stable")
        counts = np.ceil(shares[order] / shares.sum() * 1e12).astype(np.int64).clip(min=1)
        return cls.of([words[index] for index in order], counts.tolist(), unk, folded)

    def with_words_of(self, other: "Vocabulary", most: int | None = None) -> "Vocabulary":
        """The other's new words, up to `most` in all, go in by their counts. These keep their
        counts, and so their order.
        """
        is_new = (other.places_in(self) == OUT_OF_VOCABULARY) & (other.counts > 0)
        new = np.flatnonzero(is_new)[: max((most or 2**31) - len(self), 0)]
        words = self.words + [other.words[index] for index in new]
        counts = np.append(self.counts, other.counts[new])
        order = np.argsort(-counts, kind="stable")
        grown = self.of([words[index] for index in order], counts[order], self.unk, self.folded)
        return replace(self, table=grown.table)

    def places_in(self, other: "Vocabulary") -> NDArray[np.int32]:
        """Each word's id there, or `OUT_OF_VOCABULARY`."""
        ids = other.ids_of(self.words)
        if other.synonyms:
            ids[[word in other.synonyms for word in self.words]] = OUT_OF_VOCABULARY
        ids[[self.end_id, self.unk_id]] = other.end_id, other.unk_id
        return ids

    @cached_property
    def words(self) -> list[str]:
        return self.table.decode().split()[::2]

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.array(self.table.split()[1::2], np.int64)

    def __contains__(self, token: str) -> bool:
        return token in self._ids

    def __len__(self) -> int:
        return self._size

    @cached_property
    def end_id(self) -> int:
        return self.index(END)

    @cached_property
    def unk_id(self) -> int:
        return self.index(self.unk)

    @cached_property
    def case(self) -> Literal["lower", "upper"] | None:
        """That of the words which were seen, but for a few such as the Penn Treebank's N."""
        seen = [w for w, n in zip(self.words, self.counts, strict=True) if n and w[0] != "<"]
        upper, lower = sum(w != w.lower() for w in seen), sum(w != w.upper() for w in seen)
        if min(upper, lower) > max(1, _STRAY_SHARE * len(seen)) or upper == lower:
            return None
        return "lower" if lower > upper else "upper"

    @cached_property
    def synonyms(self) -> dict[str, int]:
        """Spellings that it lacks, each with the id of the word that stands for it."""
        if not self.has_synonyms:
            return {}
        table, marks = self.table, [mark.encode() for mark in APOSTROPHES]
        places = sorted(x.start() for mark in marks for x in re.finditer(mark, table))
        ids, index, start = dict[str, int](), 0, 0
        for place in places:  # without splitting the whole table, which would delay every command
            before, start = start, table.rfind(b"\n", 0, place) + 1
            index += table.count(b"\n", before, start)
            ids[table[start : table.index(b"\t", place)].decode()] = index
        commonest_last = reversed(ids.items())
        return {x: at for word, at in commonest_last for x in respellings(word) if x not in ids}

    def index(self, word: str) -> int:
        """Raises ValueError if it is not there."""
        return self.table.count(b"\n", 0, (b"\n" + self.table).index(f"\n{word}\t".encode()))

    @property
    def oov_penalty(self) -> float:
        """An out-of-vocabulary word has the log-probability of `unk`, less this."""
        return math.log(max(self.folded, len(self)))

    def ids_of(self, tokens: Iterable[str]) -> NDArray[np.int32]:
        return np.fromiter(map(self._ids.get, tokens, repeat(OUT_OF_VOCABULARY)), np.int32)

    def known(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        """The ids, with that of `unk` for each word that is out of vocabulary."""
        return np.where(ids == OUT_OF_VOCABULARY, np.int32(self.unk_id), ids)

    def unigram(self) -> NDArray[np.float64]:
        return unigram_of(self.counts)

    @cached_property
    def _size(self) -> int:
        return self.table.count(b"\n")

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = dict(zip(self.words, range(len(self)), strict=True))
        ids[LINE_END] = ids.pop(END)
        ids.update(self.synonyms)
        return ids


def unigram_of(counts: NDArray[np.int64] | NDArray[np.float64]) -> NDArray[np.float64]:
    """Relative frequencies. An unseen entry counts as half a token, or as less where so many are
    unseen that they would take over 1% of the mass.
    """
    unseen = counts == 0
    floor = min(0.5, counts[~unseen].min(), 0.01 * counts.sum() / max(np.count_nonzero(unseen), 1))
    weights: NDArray[np.float64] = np.where(unseen, floor, counts).astype(np.float64)
    return weights / float(weights.sum())


def inclusion_probabilities(unigram: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """π = min(1, c·u) with Σπ = size, for a `unigram` in falling order."""
    if size >= len(unigram):
        return np.ones_like(unigram)
    tails = np.cumsum(unigram[::-1])[::-1][:size]
    scales = (size - np.arange(size)) / tails  # c, if the words before each one are certain
    scale: float = scales[np.argmax(scales * unigram[:size] <= 1)]
    return np.minimum(1, scale * unigram)


def shortlist_weights(
    unigram: NDArray[np.float64], size: int, phase: float = 0.5
) -> NDArray[np.float32]:
    """1/π for the words of a systematic sample, and 0 for the others. `phase` picks the sample."""
    inclusion = inclusion_probabilities(unigram, size)
    listed = np.diff(np.floor(np.cumsum(inclusion) + phase), prepend=0) > 0
    return np.where(listed, 1 / inclusion, 0).astype(np.float32)


def read_entries(path: str, option: str) -> list[str]:
    """The lines of a word list, each of which starts with a word."""
    lines = [line.strip() for line in read_list(path, "a word list") if line.strip()]
    if any(line.split()[0] == "<eps>" for line in lines):  # Kaldi's words.txt
        lines = [line for line in lines if line.split()[0] not in ("<eps>", "#0")]
    if not lines:
        raise NceLmError(f"{option} {path} lists no words. It needs one word on each line.")
    return lines


def read_word_list(path: str) -> list[str]:
    return [line.split()[0] for line in read_entries(path, "--vocab")]


class Coverage:
    """Numbers the tokens of a text to be scored, and warns if many are unknown."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.words = self.unknown = 0
        self._vocabulary = vocabulary
        self._sample: set[str] = set()
        self._has_warned = False

    def ids_of(self, tokens: list[str]) -> NDArray[np.int32]:
        ids = self._vocabulary.ids_of(tokens)
        noted = np.flatnonzero(ids == OUT_OF_VOCABULARY)[: _SAMPLE_SIZE - len(self._sample)]
        self._sample.update(tokens[index][: MAX_WORD_LENGTH + 1] for index in noted)
        return ids

    def count(self, ids: NDArray[np.int32]) -> None:
        self.words += int(np.count_nonzero(ids != self._vocabulary.end_id))
        self.unknown += int(np.count_nonzero(ids == OUT_OF_VOCABULARY))

    @property
    def is_due(self) -> bool:
        """Whether it would warn."""
        return self.unknown > HIGH_OOV_RATE * self.words and not self._has_warned

    def warn(self, name: str) -> None:
        """If there is cause, and only once."""
        if self.is_due:
            self._has_warned = True
            log.warning(
                f"{self.unknown / self.words:.0%} of the words in {name} are out of vocabulary. "
                f"The likely cause is {_likely_cause(self._sample, self._vocabulary)}."
            )


def _likely_cause(unknown_words: set[str], vocabulary: Vocabulary) -> str:
    caseless = {word.lower() for word in vocabulary.words}
    votes = dict.fromkeys((_NO_SPACES, _LONG, _CASE, _PUNCTUATION, _OTHER), 0.0)
    for word in unknown_words:
        parts = regex.findall(r"[\w\p{M}]+", word.lower())
        if word.startswith(LONG_WORD) or len(word) > MAX_WORD_LENGTH:
            votes[_LONG] += 1
        elif word in (START, END):
            votes[_OTHER] += 0.5
        elif regex.search(_UNSPACED, word):
            votes[_NO_SPACES] += 1
        elif word.lower() in caseless:
            votes[_CASE] += 1
        elif parts and caseless.issuperset(parts):
            votes[_PUNCTUATION] += 1
        else:
            votes[_OTHER] += 0.5  # any text has some of these, so prefer a cause with a cure
    return max(votes, key=votes.__getitem__)
