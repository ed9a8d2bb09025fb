"""The n-gram counts of a model, stored as a trie. The C++ core packs it and searches it.

Level k holds the n-grams of k + 1 words in dictionary order, so a context's successors lie side by
side in the next level. Level 0 has every word of the vocabulary. An n-gram's *id* is its position
when the levels are laid end to end, so a word's id is the same as in the vocabulary.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids, Integers
from nce_lm.base.errors import NceLmError
from nce_lm.base.properties import cached_property
from nce_lm.lm.ngrams.counts import NONE, Matches, Ngrams
from nce_lm.lm.ngrams.hash_index import LazyIndex

# A number for each n-gram id, which says how much that n-gram is worth keeping.
Grades = NDArray[np.uint16]

# The stored arrays of each level, in the order that the core takes them. For each n-gram, "words"
# has its last word, "firsts" has where its successors start, and "sums" has the running sum of the
# counts. Each of those is bit-packed in blocks, as the blocks' "heads" and their "bits". In
# `core/ngrams/trie.h` they are `words`, `successor_starts` and `count_sums`, each with its
# `headers` and its `payload`.
_LEVEL_ARRAYS = [
    f"{column}.{part}" for column in ("words", "firsts", "sums") for part in ("heads", "bits")
]
# How many n-grams `Trie.iterate` yields at a time, which bounds the memory that it needs.
_NGRAMS_PER_CHUNK = 1 << 18


class Trie:
    """A read-only table of n-gram counts, over arrays that may be mapped from a file.

    Attributes:
        arrays: everything that is stored, by name.
        order: the number of words in the longest n-grams.
        level_sizes: the number of n-grams in each level.
        num_ngrams: the number of n-grams of two words or more.
        min_counts: [order + 1], by an n-gram's length. Any with a lower count have been pruned.
        core: the core's view of the arrays.
        index: a quicker way to look up n-grams, if one was stored with them.
    """

    def __init__(self, arrays: dict[str, Array], end_id: int) -> None:
        """Raise ValueError or TypeError if reading the arrays could go out of their bounds."""
        self.arrays = arrays
        self.end_id = end_id
        self.min_counts = arrays["floors"]
        self.level_sizes: list[int] = arrays["sizes"].tolist()
        self.order = len(self.level_sizes)
        self.vocabulary_size = self.level_sizes[0]
        self.num_ngrams = sum(self.level_sizes[1:])
        columns = tuple(arrays[name] for name in _array_names(self.order))
        # This promises that each context's count is the total of its successors' counts. Only a
        # trie that comes straight from counting makes the promise, and a merged one does not.
        is_unpruned = bool(arrays["is_whole"][0])
        self.core = core.Trie(arrays["sizes"], columns, is_unpruned, end_id)
        self.index = LazyIndex()
        if self.min_counts.shape != (self.order + 1,) or self.min_counts.dtype != np.int64:
            raise ValueError("its floors do not fit its counts")

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @cached_property
    def validated_core(self) -> core.Trie:
        """The core's trie, once its whole structure has been checked.

        Anything that walks over all the n-grams must use this. Look-ups are safe without the check,
        so scoring does not wait for it.
        """
        if not self.core.is_valid():
            raise NceLmError(
                "the model's n-gram counts are damaged: they are out of order. Copy it again, or "
                "train anew."
            )
        return self.core

    def look_up(self, ids: Ids) -> Matches:
        """Return the matches of every token of a text that begins at the start of a line."""
        flat = self.core.look_up_text(np.ascontiguousarray(ids, np.int32))
        # The core returns [1 + tokens, contexts, fields]. The first row is for an added <s>.
        by_token = flat.reshape(len(ids) + 1, self.order - 1, -1)[1:]
        return Matches(*by_token.T)

    def look_up_at(self, ids: Ids, positions: Integers, unk_id: int = 0) -> Matches:
        """Return the matches of the tokens at those positions of a text, in the order given.

        A negative id is an unknown word. The core can only look up running text, so the wanted
        tokens are first copied into one short excerpt, each after the words that are its context.
        """
        sort_order = positions.ravel().argsort(kind="stable")
        sorted_positions = positions.ravel()[sort_order]
        # A token that directly follows the previous one already has its context in the excerpt.
        follows_previous = np.diff(sorted_positions, prepend=-1) == 1
        span_lengths = np.where(follows_previous, 1, self.order)
        excerpt_positions = span_lengths.cumsum() - 1  # each wanted token is the last of its span

        text_offsets = (sorted_positions - excerpt_positions).repeat(span_lengths)
        sources = text_offsets + np.arange(span_lengths.sum())
        excerpt = np.where(sources < 0, self.end_id, np.asarray(ids).take(sources, mode="clip"))
        matches = self.look_up(np.where(excerpt < 0, unk_id, excerpt))

        in_given_order = np.empty_like(excerpt_positions)
        in_given_order[sort_order] = excerpt_positions
        return Matches._make(field.take(in_given_order, 1) for field in matches)

    def look_up_after(self, history: Sequence[int], word: int, unk_id: int = 0) -> Matches:
        """Return the matches of one word after a history."""
        text = np.array([*history[-self.order :], word], np.int32)
        return self.look_up_at(text, np.array([len(text) - 1]), unk_id)

    def mix_count_components(self, matches: Matches, gate_weights: NDArray[np.floating]) -> Floats:
        """Return Σ π_i · p_i(w | h) over the counts' components, for all words: [tokens, V].

        `gate_weights` is π without the softmax's weight, as [tokens, 2 · contexts]. The components
        are defined in `lm/nn/gate.py`.
        """
        num_contexts = self.order - 1
        probabilities = np.zeros((len(gate_weights), self.vocabulary_size), np.float32)
        for row, token in np.argwhere(matches.num_successors).tolist():
            words, counts = self.list_successors(matches.context_id[row, token])
            discounted_weight = gate_weights[token, row]
            uniform_weight = gate_weights[token, num_contexts + row]
            discounted_total = max(counts.sum() - len(words), 1)
            discounted_term = discounted_weight / discounted_total * (counts - 1)
            probabilities[token, words] += discounted_term + uniform_weight / len(words)
        return probabilities

    def list_successors(self, context_id: int) -> tuple[Integers, Integers]:
        """Return the words that followed a context, in ascending order, and their counts."""
        words, counts = self.core.list_successors(int(context_id)).reshape(2, -1)
        return words, counts

    def find_ngrams(self, words: NDArray[np.integer]) -> Integers:
        """Return the ids and the counts of some n-grams, as [2, n-grams].

        `words` is [order, n-grams], with NONE after the end of a short n-gram. Both results are
        zero for an n-gram that the trie lacks. Test the count, since the word 0 also has the id 0.
        """
        return self.core.find_ngrams(np.ascontiguousarray(words, np.int32)).reshape(2, -1)

    def iterate(
        self, order: int | None = None, grades: Grades | tuple[()] = (), min_grade: int = 0
    ) -> Iterator[Ngrams]:
        """Yield the n-grams of up to `order` words, in chunks, in dictionary order.

        With `grades`, skip each n-gram whose grade is below `min_grade`, and its extensions.
        """
        order = order or self.order
        walk = core.TrieWalk(self.validated_core, order, grades, min_grade)
        while True:
            words, counts = walk.next(_NGRAMS_PER_CHUNK)
            if len(counts) == 0:
                return
            yield Ngrams(words.reshape(-1, order).T, counts)

    def bigram_counts(self) -> tuple[Integers, Integers]:
        """Return each bigram's key, first word · V + second word, and its count."""
        (first_words, second_words), counts = Ngrams.concatenate(self.iterate(order=2))
        is_bigram = second_words != NONE
        keys = first_words.astype(np.int64) * self.vocabulary_size + second_words
        return keys[is_bigram], counts[is_bigram]


def unpruned_min_counts(order: int) -> Integers:
    """Return the `min_counts` of a trie that has not been pruned by count."""
    return np.ones(order + 1, np.int64)


def build_trie(
    chunks: Iterable[Ngrams],
    min_counts: Integers,
    vocabulary_size: int,
    end_id: int,
    folder: Path | None = None,
    *,
    adds_to_prefixes: bool = False,
    threads: int = 1,
) -> Trie:
    """Pack n-grams that come in dictionary order. The order of the trie is len(min_counts) - 1.

    With `adds_to_prefixes`, each n-gram's count is also added to its prefixes, which then need not
    be listed. Each level can use one of the threads.

    Memory stays bounded, because the arrays are written to files in `folder` as they grow, and are
    then mapped. The files have no names, so they vanish however the process ends.
    """
    order = len(min_counts) - 1
    with ExitStack() as stack:
        writers = []
        for level in range(order):
            packer = core.LevelPacker(level, order, vocabulary_size, adds_to_prefixes)
            files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in _LEVEL_ARRAYS]
            writers.append(_LevelWriter(packer, files))

        pool = stack.enter_context(ThreadPoolExecutor(threads))
        for words, counts in chunks:
            chunk = Ngrams(np.ascontiguousarray(words), np.ascontiguousarray(counts))
            for task in [pool.submit(writer.add, chunk) for writer in writers]:
                task.result()

        level_sizes = [writer.finish() for writer in writers]
        mapped = [np.memmap(file, np.int64, "r") for writer in writers for file in writer.files]
    arrays: dict[str, Array] = dict(zip(_array_names(order), mapped, strict=True))
    arrays["sizes"] = np.array(level_sizes, np.int64)
    arrays["is_whole"] = np.array([adds_to_prefixes], np.int64)
    arrays["floors"] = min_counts
    return Trie(arrays, end_id)


class _LevelWriter(NamedTuple):
    """Packs one level of a trie into a file for each of `_LEVEL_ARRAYS`."""

    packer: core.LevelPacker
    files: Sequence[IO[bytes]]

    def add(self, chunk: Ngrams) -> None:
        self.packer.add(chunk.words, chunk.counts)
        self._write_packed_data()

    def finish(self) -> int:
        """Complete the files, and return the number of the level's nodes."""
        num_nodes = self.packer.finish()
        self._write_packed_data()
        return num_nodes

    def _write_packed_data(self) -> None:
        for index, file in enumerate(self.files):
            file.write(self.packer.take_array(index).data)
            file.flush()


def _array_names(order: int) -> list[str]:
    return [f"{level}.{name}" for level in range(order) for name in _LEVEL_ARRAYS]
