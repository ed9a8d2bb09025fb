"""`Vectors`: word vectors as a Python program uses them."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import python_names
from nce_lm.base.workers import batched_by_size, cached_property
from nce_lm.config.schema import TextConfig
from nce_lm.io.cleaning import clean_string
from nce_lm.io.files import PathLike
from nce_lm.io.symbols import LINE_END
from nce_lm.text.encoding import split_tokens
from nce_lm.text.tokenizers import Phrased, Words
from nce_lm.vectors import sets, space, writers
from nce_lm.vectors.space import WordVectors

Sentence = str | Iterable[str]
Terms = str | Floats | Iterable[str | Floats]

_BATCH_TOKENS = 1 << 18


@dataclass(frozen=True, repr=False, eq=False)
class Vectors:
    """From `train_vectors`, `load_vectors` or `Model.vectors`. It pickles as its path."""

    path: Path
    _space: WordVectors
    _recipe: tuple[Callable[..., "Vectors"], tuple[Any, ...]]  # that loads it again

    def __post_init__(self) -> None:
        self.matrix.flags.writeable = False  # the rows' lengths are remembered

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    def __repr__(self) -> str:
        return f"<{len(self):,} vectors of {self.matrix.shape[1]} dimensions from {self.path}>"

    def __len__(self) -> int:
        return len(self._space.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self._space.words)

    def __contains__(self, word: object) -> bool:
        """Whether it is in the vocabulary. With subwords, other words have vectors too."""
        return isinstance(word, str) and self._space.find(word) is not None

    def __getitem__(self, words: str | Iterable[str]) -> Floats:
        """A word's vector, or a row for each of several. An unknown word raises a KeyError."""
        rows = [self._space.vector(word) for word in _listed(words)]
        matrix = np.array(rows, np.float32).reshape(-1, self.matrix.shape[1])
        return matrix[0] if isinstance(words, str) else matrix

    @cached_property
    def words(self) -> list[str]:
        """By falling frequency. It is a copy, so sorting it does no harm to the queries."""
        return list(self._space.words)

    @property
    def matrix(self) -> Floats:
        """A row for each of `words`, to be read only."""
        return self._space.matrix

    def nearest(
        self, words: Terms = (), minus: Terms = (), count: int = 10
    ) -> list[tuple[str, float]]:
        """The words nearest to a sum of unit vectors, with their cosines, leaving out the sum's
        own. A vector may stand for a word.
        """
        query = [(1, x) for x in self._terms(words)] + [(-1, x) for x in self._terms(minus)]
        if count < 0 or not query:
            raise ConfigError("`nearest` needs at least one word, and a `count` of 0 or more.")
        return space.nearest(self._space, query, count)

    def similarity(self, first: str, second: str) -> float:
        """The cosine."""
        return float(np.dot(*space.unit(self[first, second])))

    def embed(self, sentences: str | Iterable[Sentence]) -> Floats:
        """A row for each sentence, which is a string or a list of words; or a vector for one
        string. Rare words weigh more. A sentence with no known word has zeros.
        """
        if isinstance(sentences, str):
            return np.asarray(self.embed([sentences])[0])
        batches = batched_by_size(map(self._tokens_of, sentences, count()), len, _BATCH_TOKENS)
        return np.concatenate([self.matrix[:0], *map(self._space.embed, batches)])

    def evaluate(self, *files: PathLike) -> list[dict[str, Any]]:
        """What `nce-lm vectors eval --json` prints for each set."""
        with python_names():
            return list(sets.measure(lambda: self._space, [os.fspath(x) for x in files]))

    def export(self, out: PathLike, *, format: str | None = None, overwrite: bool = False) -> None:
        """As `nce-lm vectors export`."""
        with python_names():
            layout = writers.layout_for(Path(out), format)
            writers.save(self._space, layout, Path(out), [self.path], overwrite)

    def to_gensim(self) -> Any:
        """A copy of the known words' vectors as gensim's `KeyedVectors`."""
        try:
            from gensim.models import KeyedVectors
        except ImportError as error:
            raise NceLmError(f"`to_gensim` needs gensim ({error}). Install it with pip.") from None
        keyed = KeyedVectors(self.matrix.shape[1])
        keyed.add_vectors(self._space.words, self.matrix)
        keyed.expandos["count"] = self._space.counts.copy()
        return keyed

    def _terms(self, terms: Any) -> list[Any]:
        if isinstance(terms, np.ndarray) and terms.dtype.kind == "f" and terms.ndim == 1:
            if len(terms) != self.matrix.shape[1] or not np.isfinite(terms).all():
                raise ConfigError(f"a vector must be {self.matrix.shape[1]} finite numbers.")
            return [terms.astype(np.float32)]
        if isinstance(terms, Iterable) and not isinstance(terms, str | bytes):
            return [term for each in terms for term in self._terms(each)]
        return _listed(terms)

    def _tokens_of(self, sentence: Sentence, index: int) -> list[str]:
        tokenizer = self._space.tokenizer or Words(TextConfig("unicode"))
        if isinstance(sentence, str):
            parts = split_tokens(
                tokenizer.visible(clean_string(sentence, f"sentence {index}")), tokenizer
            )
            tokens = [token for part in parts for token in part]
        else:
            tokens = [*map(self._space.normalised, _listed(sentence))]
            tokens = tokenizer.joined(tokens) if isinstance(tokenizer, Phrased) else tokens
        return [token for token in tokens if token not in (LINE_END, tokenizer.unk)]


def _listed(words: Any) -> list[str]:
    is_many = isinstance(words, Iterable) and not isinstance(words, str | bytes)
    listed = list(words) if is_many else [words]
    for word in listed:
        if not isinstance(word, str):
            raise TypeError(f"words and sentences are strings, and {word!r:.60} is not.")
    return listed
