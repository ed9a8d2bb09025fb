"""The words that a model knows, with their ids and their counts.

Here a "word" is any token, including a subword. Ids follow falling counts, so 0 is the commonest
word. `</s>` and the unknown word are always among them, at the positions that their counts give.
"""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Literal

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Ids, Integers
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import VocabularyConfig
from nce_lm.io.normalising import APOSTROPHES, with_other_apostrophes
from nce_lm.io.symbols import END, LINE_END, START
from nce_lm.text.spelling import SpellingModel

# In characters. A longer word is always unknown.
MAX_WORD_LENGTH = 100
# The id of a word that the vocabulary lacks. A literal <unk> is not such a word.
OUT_OF_VOCABULARY = -1
# While a corpus is encoded, a word that is too long is replaced by this prefix, a hash and its size
# in bytes. The placeholder has spaces, so it cannot be mistaken for a token.
LONG_WORD_PREFIX = "long word "

_UNLIMITED_SIZE = 2**31
# A vocabulary that is made from probabilities has the counts of a corpus of this many tokens.
_IMAGINARY_CORPUS_TOKENS = 1e12
# In a unigram distribution, each unseen word has this count, but together they have at most this
# fraction of the seen words' total.
_UNSEEN_COUNT = 0.5
_MAX_UNSEEN_FRACTION = 0.01
# A vocabulary still has one letter case if this fraction of its words have the other.
_MAX_OTHER_CASE_FRACTION = 0.005


@dataclass(frozen=True)
class Vocabulary:
    """A model's words, and the mapping from tokens to their ids.

    It is kept as the bytes of `vocabulary.tsv`. Scoring hands those straight to the core, so the
    Python lists and dictionaries are built only when something asks for them.
    """

    table: bytes  # a line for each word, in the order of the ids: the word, a tab and its count
    unk: str  # how the unknown word is spelt
    num_folded_words: int  # the corpus's distinct words that are left out, and counted as `unk`
    # Whether a word also matches when it is written with another kind of apostrophe.
    accepts_variants: bool = False

    @classmethod
    def parse(
        cls, text: str, unk: str, num_folded_words: int, accepts_variants: bool
    ) -> "Vocabulary":
        """Return the vocabulary of a stored table. Raise ValueError if the table is malformed."""
        is_table = re.fullmatch(r"(?:\S++\t[0-9]{1,18}+\n)++", text)
        has_end = text.startswith(f"{END}\t") or f"\n{END}\t" in text
        if not (is_table and has_end):
            raise ValueError(f"it is not a word and a count on each line, with {END} among them")
        return cls(text.encode(), unk, num_folded_words, accepts_variants)

    @classmethod
    def build(
        cls,
        counts: Mapping[str, int],
        unk: str,
        config: VocabularyConfig,
        fixed_words: Collection[str] | None = None,
    ) -> "Vocabulary":
        """Return the vocabulary for a corpus, given the count of each of its tokens.

        It has the commonest words that reach `min_count`, up to `max_size` entries. If there are
        `fixed_words`, it chooses among those instead, however rare they are. All the other tokens
        are counted as `unk`. Words with equal counts are in alphabetical order.

        In `counts`, the end of a line is the token `LINE_END`, which becomes the word `</s>`. A
        literal `<s>` or `</s>` inside a line is just an unknown word.
        """
        if fixed_words is None:
            candidates, min_count = counts, config.min_count
        else:
            candidates, min_count = {word: counts.get(word, 0) for word in fixed_words}, 0
        special_tokens = {START, END, LINE_END, unk}
        words_by_count = defaultdict(list)
        for word, count in candidates.items():
            # A token with a space stands for a word that is too long: see LONG_WORD_PREFIX.
            is_too_long = len(word) > MAX_WORD_LENGTH or " " in word
            if count >= min_count and not is_too_long and word not in special_tokens:
                words_by_count[count].append(word)

        words: list[str] = []
        word_counts: list[int] = []
        max_words = (config.max_size or _UNLIMITED_SIZE) - 2  # </s> and `unk` take two entries
        for count in sorted(words_by_count, reverse=True):
            kept = sorted(words_by_count[count])[: max_words - len(words)]
            words += kept
            word_counts += [count] * len(kept)

        num_distinct = len(counts) - len(counts.keys() & {LINE_END, unk})
        num_folded = num_distinct - (len(words) - word_counts.count(0))
        end_count = counts.get(LINE_END, 0)
        unk_count = sum(counts.values()) - end_count - sum(word_counts)
        _insert_in_order(words, word_counts, END, end_count)
        _insert_in_order(words, word_counts, unk, unk_count)
        return cls.from_words(words, word_counts, unk, num_folded)

    @classmethod
    def from_words(
        cls, words: Iterable[str], counts: Iterable[int], unk: str, num_folded_words: int
    ) -> "Vocabulary":
        """Return the vocabulary of exactly those words, in the order given."""
        table = "".join([f"{word}\t{count}\n" for word, count in zip(words, counts, strict=True)])
        return cls(table.encode(), unk, num_folded_words)

    @classmethod
    def from_probabilities(
        cls, words: list[str], probabilities: Doubles, unk: str, num_folded_words: int
    ) -> "Vocabulary":
        """Return a vocabulary for a model that has unigram probabilities, but no corpus.

        The words may be in any order, and the probabilities need not sum to one. The counts are
        those that a very large corpus would have.
        """
        order = np.argsort(-probabilities, kind="stable")
        expected_counts = probabilities[order] / probabilities.sum() * _IMAGINARY_CORPUS_TOKENS
        counts = np.ceil(expected_counts).astype(np.int64).clip(min=1)
        return cls.from_words(
            [words[index] for index in order], counts.tolist(), unk, num_folded_words
        )

    def with_new_words(self, other: "Vocabulary", max_size: int | None = None) -> "Vocabulary":
        """Return this vocabulary with the other's commonest new words, up to `max_size` in all.

        New words are placed by their counts, so ids change. The old words keep their counts, and so
        their order among themselves.
        """
        is_new = (self.encode(other.words) == OUT_OF_VOCABULARY) & (other.counts > 0)
        is_new[other.end_id] = False  # `encode` does not know </s> by that spelling
        max_new_words = max((max_size or _UNLIMITED_SIZE) - len(self), 0)
        new_ids = np.flatnonzero(is_new)[:max_new_words]
        words = self.words + [other.words[index] for index in new_ids]
        counts = np.append(self.counts, other.counts[new_ids])
        order = np.argsort(-counts, kind="stable")
        grown = self.from_words(
            [words[index] for index in order], counts[order], self.unk, self.num_folded_words
        )
        return replace(self, table=grown.table)

    def __contains__(self, token: str) -> bool:
        return token in self._id_by_token

    def __len__(self) -> int:
        return len(self._line_ends)

    @cached_property
    def words(self) -> list[str]:
        """The word that has each id."""
        return self.table.decode().split()[::2]

    @cached_property
    def counts(self) -> Integers:
        """How often each id occurred in the corpus."""
        return _parse_counts(self.table, self._line_ends)

    def unigram(self) -> Doubles:
        """Return each id's unigram probability, which is never zero."""
        return smoothed_unigram(self.counts)

    @cached_property
    def end_id(self) -> int:
        return self.index(END)

    @cached_property
    def unk_id(self) -> int:
        return self.index(self.unk)

    @property
    def attested_words(self) -> list[str]:
        """The words that occurred in the corpus, except any that start with <, as <unk> does."""
        entries = zip(self.words, self.counts, strict=True)
        return [word for word, count in entries if count and word[0] != "<"]

    @cached_property
    def letter_case(self) -> Literal["lower", "upper"] | None:
        """The letter case of nearly all the seen words, or None if they have no single case."""
        return detect_letter_case(self.attested_words)

    def index(self, word: str) -> int:
        """Return a word's id by searching the table. Raise ValueError if it is not there."""
        entry = f"{word}\t".encode()
        if self.table.startswith(entry):
            return 0
        line_start = self.table.index(b"\n" + entry) + 1
        return int(self._line_ends.searchsorted(line_start)) + 1

    def encode(self, tokens: Iterable[str]) -> Ids:
        """Return each token's id, or `OUT_OF_VOCABULARY`.

        The token `LINE_END` has the id of </s>. A literal </s> inside a line is an unknown word.
        """
        return np.fromiter(map(self._id_by_token.get, tokens, repeat(OUT_OF_VOCABULARY)), np.int32)

    def list_tokens(self) -> tuple[list[str], list[int]]:
        """Return every token that `encode` knows, and the id of each."""
        tokens = [*self.words, *self.apostrophe_variants]
        tokens[self.end_id] = LINE_END
        return tokens, [*range(len(self)), *self.apostrophe_variants.values()]

    def encode_for_scoring(self, tokens: Sequence[str]) -> Ids:
        """Return each token's id. An unknown word's is negative, and holds its spelling's cost.

        The docstring of spelling.py explains those ids.
        """
        ids = self.encode(tokens)
        is_unknown = ids < 0
        unknown_words = [tokens[position] for position in np.flatnonzero(is_unknown).tolist()]
        if unknown_words:
            # The placeholder for a very long word ends with that word's size.
            sizes = [
                int(word.split()[-1]) if word.startswith(LONG_WORD_PREFIX) else len(word.encode())
                for word in unknown_words
            ]
            ids[is_unknown] = self.spelling_model.encode(
                list(map(str.encode, unknown_words)), sizes
            )
        return ids

    def encode_subword_list(self, subwords: bytes) -> Ids:
        """Return what `core_lexicon.encode` would, for a tokenizer's list of all its subwords.

        The vocabulary usually has them all. Then the spelling model need not be fitted.
        """
        ids = self._make_lexicon({}, SpellingModel.uniform()).encode(subwords)
        has_unknown = (ids < 0).any()
        return self.core_lexicon.encode(subwords) if has_unknown else ids

    def replace_oov(self, ids: Ids) -> Ids:
        """Return the ids, with `unk_id` in place of each out-of-vocabulary (negative) one."""
        return np.where(ids < 0, np.int32(self.unk_id), ids)

    def map_ids_to(self, other: "Vocabulary") -> Ids:
        """Return the id that each of these words has in another vocabulary, or `OUT_OF_VOCABULARY`.

        Only exact spellings match, except that the two unknown words match however they are spelt.
        """
        ids = other.encode(self.words)
        if other.apostrophe_variants:
            is_variant = [word in other.apostrophe_variants for word in self.words]
            ids[is_variant] = OUT_OF_VOCABULARY
        ids[self.end_id] = other.end_id
        ids[self.unk_id] = other.unk_id
        return ids

    @cached_property
    def apostrophe_variants(self) -> dict[str, int]:
        """The spellings that differ from a word only in their apostrophes, each with its id.

        A spelling that is a word itself is not listed. If it is a variant of several words, it
        stands for the commonest.
        """
        if not self.accepts_variants:
            return {}
        id_by_word = _find_words_with_apostrophes(self.table, self._line_ends)
        # The words are respelt all at once, as one text. The commonest overwrites the others.
        rarest_first = " ".join(reversed(id_by_word))
        id_by_spelling: dict[str, int] = {}
        for respelt in with_other_apostrophes(rarest_first):
            id_by_spelling.update(
                zip(respelt.split(" "), reversed(id_by_word.values()), strict=True)
            )
        return {
            spelling: word_id
            for spelling, word_id in id_by_spelling.items()
            if spelling not in id_by_word
        }

    @cached_property
    def spelling_model(self) -> SpellingModel:
        """The model that prices the spelling of unknown words."""
        return SpellingModel.fit(self.table)

    @cached_property
    def core_lexicon(self) -> core.WordEncoder:
        """The core's table of these words, which encodes space-separated text for scoring."""
        return self._make_lexicon(self.apostrophe_variants, self.spelling_model)

    def _make_lexicon(self, variants: dict[str, int], spelling: SpellingModel) -> core.WordEncoder:
        table = self.table + "".join(f"{word}\t\n" for word in variants).encode()
        id_by_line = np.append(np.arange(len(self)), list(variants.values())).astype(np.int32)
        id_by_line[self.end_id] = OUT_OF_VOCABULARY  # a literal </s> is just an unknown word
        return core.WordEncoder(
            table, id_by_line, self.end_id, spelling.context_rows, spelling.log_probs
        )

    @cached_property
    def _line_ends(self) -> Integers:
        """The offset in the table just after each id's line."""
        return core.find_line_ends(self.table)

    @cached_property
    def _id_by_token(self) -> dict[str, int]:
        tokens, ids = self.list_tokens()
        return dict(zip(tokens, ids, strict=True))


def smoothed_unigram(counts: Integers | Doubles) -> Doubles:
    """Return the relative frequencies of the counts, with a little probability for each zero.

    An unseen entry counts as half a token. It counts as less if a seen entry does, or if so many
    are unseen that they would take over 1% of the mass.
    """
    is_unseen = counts == 0
    num_unseen = max(np.count_nonzero(is_unseen), 1)
    unseen_count = min(
        _UNSEEN_COUNT,
        counts[~is_unseen].min(),
        _MAX_UNSEEN_FRACTION * counts.sum() / num_unseen,
    )
    weights: Doubles = np.where(is_unseen, unseen_count, counts).astype(np.float64)
    return weights / float(weights.sum())


def detect_letter_case(words: Sequence[str]) -> Literal["lower", "upper"] | None:
    """Return the letter case of the words, or None if they mix both cases or have no letters.

    A few exceptions are allowed, such as the N that stands for a number in the Penn Treebank.
    """
    num_with_upper = sum(word != word.lower() for word in words)
    num_with_lower = sum(word != word.upper() for word in words)
    max_exceptions = max(1, _MAX_OTHER_CASE_FRACTION * len(words))
    if min(num_with_upper, num_with_lower) > max_exceptions or num_with_upper == num_with_lower:
        return None
    return "lower" if num_with_lower > num_with_upper else "upper"


def _insert_in_order(words: list[str], counts: list[int], word: str, count: int) -> None:
    """Insert a word and its count into lists that are sorted by falling count, and then by word."""
    position = bisect(
        range(len(words)), (-count, word), key=lambda index: (-counts[index], words[index])
    )
    words.insert(position, word)
    counts.insert(position, count)


def _parse_counts(table: bytes, line_ends: Integers) -> Integers:
    """Return the count on each line of a vocabulary's table.

    It reads all the counts together, from their last digits to their first, because splitting the
    whole table would delay every command.
    """
    data = np.frombuffer(table, np.uint8)
    counts = np.zeros(len(line_ends), np.int64)
    unfinished_ids = np.arange(len(line_ends))
    offsets = line_ends - 2
    place_value = 1
    while len(unfinished_ids):
        counts[unfinished_ids] += (data[offsets] - ord("0")).astype(np.int64) * place_value
        has_more_digits = data[offsets - 1] != ord("\t")
        unfinished_ids = unfinished_ids[has_more_digits]
        offsets = offsets[has_more_digits] - 1
        place_value *= 10
    return counts


def _find_words_with_apostrophes(table: bytes, line_ends: Integers) -> dict[str, int]:
    """Return the id of each word of a vocabulary's table that has an apostrophe, in order of id.

    It searches the bytes, because splitting the whole table would delay every command.
    """
    offsets = sorted(
        match.start()
        for apostrophe in APOSTROPHES
        for match in re.finditer(apostrophe.encode(), table)
    )
    word_ids = line_ends.searchsorted(offsets, side="right")
    line_starts = np.append(0, line_ends)[word_ids]
    return {
        table[start : table.index(b"\t", start)].decode(): word_id
        for word_id, start in zip(word_ids.tolist(), line_starts.tolist(), strict=True)
    }
