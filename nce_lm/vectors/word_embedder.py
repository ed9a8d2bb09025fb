"""Embeds texts with word vectors. A text's vector is a weighted sum of its words', of length 1.

A run of word vectors has a matrix that was trained for this: see `text_training/word_runs.py`. Any
other vectors are weighted by Arora et al.'s smooth inverse frequency. A word's vector is multiplied
by a / (a + its frequency), and loses its component along a direction that all texts have in common.
The paper finds that direction from a batch of texts. Here it is the direction of the training
text's mean, so that no text's vector depends on the others.
"""

from collections.abc import Iterable
from itertools import chain, compress

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Floats, Indices
from nce_lm.config.schema import TextConfig
from nce_lm.embedding.bags import NO_ROW, Bags, float_table
from nce_lm.io.packed import PackedTexts
from nce_lm.io.symbols import LINE_END
from nce_lm.text.file_encoder import tokenise_segments
from nce_lm.text.tokenizers import PhraseTokenizer, Tokenizer, WhitespaceTokenizer, WordTokenizer
from nce_lm.vectors.word_vectors import WordVectors, row_norms, unit_rows

_SMOOTHING = 1e-3  # The paper's a: the frequency at which a word has half its weight.
_MAX_CACHED_NUMBERS = 1 << 24  # In the vectors of the words that a thread has met.


class WordEmbedder:
    """The `Embedder` of word vectors."""

    def __init__(self, vectors: WordVectors) -> None:
        self._vectors = vectors
        self.tokenizer: Tokenizer = vectors.tokenizer or WordTokenizer(TextConfig("unicode"))
        self._idle_caches: list[_WordCache] = []
        # What a guessed vector loses, and is then multiplied by.
        self._common_direction = np.zeros(vectors.dim, np.float32)
        self._guess_weight = 1.0
        if vectors.text_matrix is not None:
            usual_length = np.median(row_norms(vectors.text_matrix))
            self._guess_weight = float(usual_length / np.median(vectors.norms))
            return
        frequencies = vectors.counts / max(vectors.counts.sum(), 1)
        self._word_weights = np.asarray(_SMOOTHING / (_SMOOTHING + frequencies), np.float32)
        weighted_counts = (vectors.counts * self._word_weights).astype(np.float32)
        self._common_direction = np.asarray(unit_rows(weighted_counts[None] @ vectors.matrix)[0])

    @property
    def dim(self) -> int:
        return self._vectors.dim

    def embed(self, texts: PackedTexts, out: Floats | None = None) -> Floats:
        """See `Embedder`. Tokens that have no vector are passed over."""
        if out is None:
            out = np.empty((len(texts), self.dim), np.float32)
        if not isinstance(self.tokenizer, WhitespaceTokenizer | WordTokenizer):
            out[:] = unit_rows(self._sum_tokens([self._split(text) for text in texts]))
            return out

        # No token crosses a space, so each word between spaces is worked out only once.
        try:
            cache = self._idle_caches.pop()
        except IndexError:
            cache = _WordCache(self.dim)
        bags, new_words = cache.encode(texts)
        cache.append(self._sum_tokens([self._split_word(word) for word in new_words]))
        cache.sum_bags(bags, out)
        if not cache.is_full:
            self._idle_caches.append(cache)
        return out

    def embed_word_lists(self, word_lists: Iterable[list[str]]) -> Floats:
        """Do as `embed` does, for texts that the caller has already split into words."""
        token_lists = [list(map(self._vectors.normalise, words)) for words in word_lists]
        if isinstance(self.tokenizer, PhraseTokenizer):
            token_lists = list(map(self.tokenizer.join_phrases, token_lists))
        return unit_rows(self._sum_tokens(token_lists))

    def known_rows(self, rows: Indices | slice = slice(None)) -> Floats:
        """Return what each of those words of the vocabulary adds to a text."""
        if self._vectors.text_matrix is not None:
            return np.array(self._vectors.text_matrix[rows])
        weighted = self._vectors.matrix[rows] * self._word_weights[rows, None]
        return self._without_common_direction(weighted)

    def _split(self, text: bytes) -> list[str]:
        text = self.tokenizer.remove_invisibles(text)
        return list(chain.from_iterable(tokenise_segments(text, self.tokenizer)))

    def _split_word(self, word: str) -> list[str]:
        if word.isascii() and word.isalpha():
            return [self.tokenizer.fold_case(word)]
        return self._split(f"{word}\n".encode())

    def _sum_tokens(self, token_lists: list[list[str]]) -> Floats:
        """Return the sum of each list's weighted vectors."""
        tokens = list(chain.from_iterable(token_lists))
        # The lists get a small table, with a row for each of their distinct tokens.
        token_ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
        rows = np.fromiter(map(token_ids.__getitem__, tokens), np.int32, len(tokens))
        sizes = np.fromiter(map(len, token_lists), np.int32)
        return Bags.from_sizes(sizes, rows).sums(self._weighted_vectors(list(token_ids)))

    def _weighted_vectors(self, tokens: list[str]) -> Floats:
        """Return what each token adds to a text. A guessed vector weighs what a rare word does."""
        rows = np.array([self._find_row(token) for token in tokens], np.intp)
        table = self.known_rows(rows)
        is_unseen = rows == NO_ROW  # As an index, that gave them the last word's vector.
        guesses = self._vectors.guess_vectors(list(compress(tokens, is_unseen)))
        table[is_unseen] = self._guess_weight * self._without_common_direction(guesses)
        table[[token in (LINE_END, self.tokenizer.unk) for token in tokens]] = 0
        return table

    def _without_common_direction(self, rows: Floats) -> Floats:
        result: Floats = rows - np.outer(rows @ self._common_direction, self._common_direction)
        return result

    def _find_row(self, token: str) -> int:
        vectors = self._vectors
        row = vectors.row_by_word.get(token)
        if row is None and not (token.isascii() and token.isalpha()):
            row = vectors.find_row(token)
        if row is None and not vectors.tokenizer:
            # A file does not say whether its training text was in lower case.
            row = vectors.row_by_word.get(token.lower())
        return NO_ROW if row is None else row


class _WordCache:
    """Numbers the words between spaces, and keeps what each adds to a text, for one thread."""

    def __init__(self, dim: int) -> None:
        self._words = core.WordTable()
        self._rows = np.zeros((0, dim), np.float32)  # Only the first `_num_rows` count.
        self._num_rows = 0

    @property
    def is_full(self) -> bool:
        return max(self._rows[: self._num_rows].size, self._words.num_bytes()) > _MAX_CACHED_NUMBERS

    def encode(self, texts: PackedTexts) -> tuple[Bags, list[str]]:
        """Return each text's bag, and the new words. Their rows must be appended next."""
        word_ids = self._words.find_or_add_all(texts.data)
        new_words = self._words.spellings_from(self._num_rows).tobytes().decode().split(" ")[:-1]
        # A line end is a word too, so each text's bag ends with the last of its own.
        (line_end_id,) = self._words.look_up_each([LINE_END], False)
        line_ends = np.append(0, core.find_line_ends_in_ids(word_ids, line_end_id))
        num_lines_before = core.find_line_ends(texts.data).searchsorted(texts.offsets, "right")
        return Bags(line_ends[num_lines_before].astype(np.int32), word_ids), new_words

    def append(self, rows: Floats) -> None:
        end = self._num_rows + len(rows)
        if end > len(self._rows):
            grown = np.empty((2 * end, rows.shape[1]), np.float32)
            grown[: self._num_rows] = self._rows[: self._num_rows]
            self._rows = grown
        self._rows[self._num_rows : end] = rows
        self._num_rows = end

    def sum_bags(self, bags: Bags, out: Floats) -> None:
        """Write each bag's sum to `out`, scaled to length 1."""
        float_table(self._rows).sum_bags(*bags, True, out)
