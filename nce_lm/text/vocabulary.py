"""The words that a model knows, by falling count."""

import re
from bisect import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Literal

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Ids, Integers
from nce_lm.base.errors import NceLmError
from nce_lm.base.workers import cached_property
from nce_lm.config.schema import VocabularyConfig
from nce_lm.io.clean import END, LINE_END, START
from nce_lm.io.lines import read_list
from nce_lm.io.normalising import APOSTROPHES, with_other_apostrophes
from nce_lm.text.spelling import Spelling

MAX_WORD_LENGTH = 100
# For a word that the vocabulary lacks. A literal <unk> is not one.
OUT_OF_VOCABULARY = -1
# A word that is too long is counted as this, a hash and its size. It has spaces, so it is no token.
LONG_WORD = "long word "

_STRAY_SHARE = 0.005


@dataclass(frozen=True)
class Vocabulary:
    table: bytes  # a line for each word: the word, a tab and its count. Scoring needs no more
    unk: str
    folded: int  # how many distinct words of the corpus `unk` stands for
    takes_respellings: bool = False  # whether a word also stands for itself with other apostrophes

    @classmethod
    def parsed(cls, text: str, unk: str, folded: int, takes_respellings: bool) -> "Vocabulary":
        """Of a stored table. Raises ValueError if it is none."""
        is_table = re.fullmatch(r"(?:\S++\t[0-9]{1,18}+\n)++", text)
        if not (is_table and (text.startswith(f"{END}\t") or f"\n{END}\t" in text)):
            raise ValueError(f"it is not a word and a count on each line, with {END} among them")
        return cls(text.encode(), unk, folded, takes_respellings)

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
    def of_shares(cls, words: list[str], shares: Doubles, unk: str, folded: int) -> "Vocabulary":
        """In any order, and with no corpus: they are counted as if in a very large one."""
        order = np.argsort(-shares, kind="stable")
        counts = np.ceil(shares[order] / shares.sum() * 1e12).astype(np.int64).clip(min=1)
        return cls.of([words[index] for index in order], counts.tolist(), unk, folded)

    def with_words_of(self, other: "Vocabulary", most: int | None = None) -> "Vocabulary":
        """The other's new words, up to `most` in all, go in by their counts. These keep their
        counts, and so their order.
        """
        is_new = (self.ids_of(other.words) == OUT_OF_VOCABULARY) & (other.counts > 0)
        is_new[other.end_id] = False
        new = np.flatnonzero(is_new)[: max((most or 2**31) - len(self), 0)]
        words = self.words + [other.words[index] for index in new]
        counts = np.append(self.counts, other.counts[new])
        order = np.argsort(-counts, kind="stable")
        grown = self.of([words[index] for index in order], counts[order], self.unk, self.folded)
        return replace(self, table=grown.table)

    def places_in(self, other: "Vocabulary") -> Ids:
        """Each word's id there, or `OUT_OF_VOCABULARY`."""
        ids = other.ids_of(self.words)
        if other.respellings:
            ids[[word in other.respellings for word in self.words]] = OUT_OF_VOCABULARY
        ids[[self.end_id, self.unk_id]] = other.end_id, other.unk_id
        return ids

    @cached_property
    def words(self) -> list[str]:
        return self.table.decode().split()[::2]

    @cached_property
    def counts(self) -> Integers:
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
        return case_of(self.seen)

    @property
    def seen(self) -> list[str]:
        return [w for w, n in zip(self.words, self.counts, strict=True) if n and w[0] != "<"]

    @cached_property
    def respellings(self) -> dict[str, int]:
        """Spellings that it lacks, each with the id of the word that stands for it."""
        if not self.takes_respellings:
            return {}
        table, marks = self.table, [mark.encode() for mark in APOSTROPHES]
        places = sorted(x.start() for mark in marks for x in re.finditer(mark, table))
        ids, index, start = dict[str, int](), 0, 0
        for place in places:  # without splitting the whole table, which would delay every command
            before, start = start, table.rfind(b"\n", 0, place) + 1
            index += table.count(b"\n", before, start)
            ids[table[start : table.index(b"\t", place)].decode()] = index
        commonest_last = reversed(ids.items())
        return {
            x: at
            for word, at in commonest_last
            for x in with_other_apostrophes(word)
            if x not in ids
        }

    def index(self, word: str) -> int:
        """Raises ValueError if it is not there."""
        return self.table.count(b"\n", 0, (b"\n" + self.table).index(f"\n{word}\t".encode()))

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling.learnt(self.table)

    @cached_property
    def lexicon(self) -> core.Lexicon:
        """`scoring_ids_of` in the core, for text whose tokens stand between spaces."""
        ids = np.append(np.arange(len(self)), [*self.respellings.values()]).astype(np.int32)
        ids[self.end_id] = OUT_OF_VOCABULARY  # spelt out in a line, it is just an unknown word
        table = self.table + "".join(f"{word}\t\n" for word in self.respellings).encode()
        return core.Lexicon(table, ids, self.end_id, *self.spelling)

    def ids_of(self, tokens: Iterable[str]) -> Ids:
        return np.fromiter(map(self._ids.get, tokens, repeat(OUT_OF_VOCABULARY)), np.int32)

    def scoring_ids_of(self, tokens: Sequence[str]) -> Ids:
        """One that is out of vocabulary has a negative id, which holds the cost of its spelling."""
        ids = self.ids_of(tokens)
        if unknown := [tokens[at] for at in np.flatnonzero(ids < 0).tolist()]:
            sizes = [
                int(x.split()[-1]) if x.startswith(LONG_WORD) else len(x.encode()) for x in unknown
            ]
            ids[ids < 0] = self.spelling.ids_of([*map(str.encode, unknown)], sizes)
        return ids

    def known(self, ids: Ids) -> Ids:
        """The ids, with that of `unk` for each word that is out of vocabulary."""
        return np.where(ids < 0, np.int32(self.unk_id), ids)

    def unigram(self) -> Doubles:
        return unigram_of(self.counts)

    @cached_property
    def _size(self) -> int:
        return self.table.count(b"\n")

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = dict(zip(self.words, range(len(self)), strict=True))
        ids[LINE_END] = ids.pop(END)
        ids.update(self.respellings)
        return ids


def unigram_of(counts: Integers | Doubles) -> Doubles:
    """Relative frequencies. An unseen entry counts as half a token, or as less where so many are
    unseen that they would take over 1% of the mass.
    """
    unseen = counts == 0
    floor = min(0.5, counts[~unseen].min(), 0.01 * counts.sum() / max(np.count_nonzero(unseen), 1))
    weights: Doubles = np.where(unseen, floor, counts).astype(np.float64)
    return weights / float(weights.sum())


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


def case_of(words: Sequence[str]) -> Literal["lower", "upper"] | None:
    """That of all but a few, such as the Penn Treebank's N."""
    upper, lower = sum(w != w.lower() for w in words), sum(w != w.upper() for w in words)
    if min(upper, lower) > max(1, _STRAY_SHARE * len(words)) or upper == lower:
        return None
    return "lower" if lower > upper else "upper"
