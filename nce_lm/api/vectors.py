"""`load_vectors` and `Vectors`: word vectors, as a Python program or a command uses them.

A method checks and converts its arguments, and leaves the work to `nce_lm.vectors`. The functions
after the class are shared with the `vectors` commands. A command gives them a `Selection` in place
of loaded `Vectors`, so that a mistake in its other arguments is reported before the slow loading.
"""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nce_lm.api.arguments import optional_model
from nce_lm.api.pickling import pickle_as_path
from nce_lm.api.process import default_threads, entry_point
from nce_lm.api.strings import pack_clean_texts
from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import python_names
from nce_lm.base.properties import cached_property
from nce_lm.base.workers import map_in_threads
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config, InputConfig
from nce_lm.embedding.table import Embedder
from nce_lm.io.files import PathLike
from nce_lm.storage.finding import find_stored
from nce_lm.text.word_lists import read_word_list_lines
from nce_lm.vectors import evaluation, export, queries
from nce_lm.vectors.loading import open_vectors
from nce_lm.vectors.word_embedder import WordEmbedder
from nce_lm.vectors.word_vectors import WordVectors, cosine

FORMATS = export.FORMATS

Sentence = str | Iterable[str]  # A text, or its words.
Terms = str | Floats | Iterable[str | Floats]  # Words or vectors, or just one.

# Texts are embedded in batches, whose bytes and tokens stay in the processor's cache.
_BATCH_CHARACTERS = 1 << 17
_MAX_BATCH_TEXTS = 4096


@entry_point
def load_vectors(
    path: PathLike | None = None, *, encoding: str = "utf-8", errors: str = "strict"
) -> "Vectors":
    """Load the vectors of a run, an exported model, or another tool's file or folder.

    With no path, load those of the latest run under runs/. `encoding` and `errors` say how to read
    the words of a file.
    """
    with python_names(encoding="input.encoding", errors="input.errors"):
        settings = {"input.encoding": encoding, "input.errors": errors}
        reading = with_settings(Config(), settings).input
        location = _path_or_latest_run(optional_model(path, "path")).absolute()
        vectors, _ = load_with_identity(location, reading)
        return vectors


@dataclass(frozen=True, repr=False, eq=False)
class Vectors:
    """Word vectors or text embeddings, from `train_vectors`, `load_vectors` or `Model.vectors`.

    They are pickled as their path, so they are cheap to send to another process.
    """

    path: Path
    _vectors: WordVectors
    _reading: InputConfig  # How a file's words were decoded, for loading it again.

    def __post_init__(self) -> None:
        self.matrix.flags.writeable = False  # The rows' norms are cached, and would go stale.

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle_as_path(load_with_identity, self.path, self._reading, self._vectors.identity)

    def __repr__(self) -> str:
        return f"<{len(self):,} vectors of {self._vectors.dim} dimensions from {self.path}>"

    def __len__(self) -> int:
        return len(self._vectors.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self._vectors.words)

    def __contains__(self, word: object) -> bool:
        """Return whether a word is in the vocabulary. With subwords, others have vectors too."""
        return isinstance(word, str) and self._vectors.find_row(word) is not None

    def __getitem__(self, words: str | Iterable[str]) -> Floats:
        """Return a word's vector, or a row for each of several. An unknown word raises KeyError."""
        if isinstance(words, str):
            return np.array(self._vectors.vector(words), np.float32)
        rows = [self._vectors.vector(word) for word in _as_word_list(words)]
        return np.array(rows, np.float32).reshape(-1, self._vectors.dim)

    @cached_property
    def words(self) -> list[str]:
        """The vocabulary, by falling frequency. It is a copy, so changing it harms no query."""
        return list(self._vectors.words)

    @property
    def matrix(self) -> Floats:
        """A read-only array with a row for each of `words`."""
        return self._vectors.matrix

    def nearest(
        self, words: Terms = (), minus: Terms = (), count: int = 10
    ) -> list[tuple[str, float]]:
        """Return the `count` words nearest to the sum of `words` less `minus`, with their cosines.

        A vector may stand for any word. Each term is scaled to length 1 before it is added, and the
        given words are left out of the answer.
        """
        query = [(1, term) for term in self._as_term_list(words)]
        query += [(-1, term) for term in self._as_term_list(minus)]
        return _find_nearest(self._vectors, query, count)

    def similarity(self, first: str, second: str) -> float:
        """Return the cosine between two words' vectors."""
        first_word, second_word = _as_word_list([first, second])
        return cosine(self._vectors.vector(first_word), self._vectors.vector(second_word))

    def embed(self, sentences: str | Iterable[Sentence]) -> Floats:
        """Return a vector of length 1 for each text, which is a string or a list of words.

        One string alone gets one vector. A text with no known word gets zeros.
        """
        if isinstance(sentences, str):
            return np.asarray(self.embed([sentences])[0])
        texts: list[Any] = list(sentences)
        result = np.empty((len(texts), self._vectors.dim), np.float32)

        def embed_batch(batch: slice) -> None:
            self._embed_batch(texts[batch], result[batch])

        batches = _cut_into_batches(texts)
        threads = default_threads() if len(batches) > 1 else 1
        if threads == 1:
            list(map(embed_batch, batches))
        else:
            list(map_in_threads(embed_batch, batches, threads))
        return result

    def evaluate(self, *files: PathLike) -> list[dict[str, Any]]:
        """Return what `nce-lm vectors eval --json` prints for each set of analogies or pairs."""
        paths = [os.fspath(file) for file in files]
        with python_names():
            return list(evaluate_on_sets(self, paths))

    def export(self, out: PathLike, *, format: str | None = None, overwrite: bool = False) -> None:
        """Write the vectors for other tools, as `nce-lm vectors export` does.

        `format` is "text", "binary", "glove" or "fasttext"; or "projector", "model2vec" or
        "sentence-transformers", for which `out` is a folder. An earlier export is replaced if it is
        untouched, and any other file only with `overwrite`. The files that the vectors were loaded
        from are never replaced.
        """
        with python_names():
            export_to_file(self, format, Path(out), overwrite)

    def to_gensim(self) -> Any:
        """Return a copy of the known words' vectors as gensim's `KeyedVectors`."""
        try:
            from gensim.models import KeyedVectors
        except ImportError as error:
            raise NceLmError(f"`to_gensim` needs gensim ({error}). Install it with pip.") from None
        keyed_vectors = KeyedVectors(self._vectors.dim)
        keyed_vectors.add_vectors(self._vectors.words, self.matrix)
        keyed_vectors.expandos["count"] = self._vectors.counts.copy()
        return keyed_vectors

    @cached_property
    def _embedder(self) -> Embedder:
        return self._vectors.embeddings or WordEmbedder(self._vectors)

    def _embed_batch(self, texts: list[Any], out: Floats) -> None:
        embedder = self._embedder
        word_lists = {}
        if set(map(type, texts)) != {str}:
            word_lists = {
                index: _as_word_list(text)
                for index, text in enumerate(texts)
                if not isinstance(text, str)
            }
        for index, words in word_lists.items():
            texts[index] = " ".join(words)
        embedder.embed(pack_clean_texts(texts), out)
        if word_lists and isinstance(embedder, WordEmbedder):  # It must not split them any further.
            out[list(word_lists)] = embedder.embed_word_lists(word_lists.values())

    def _as_term_list(self, terms: Any) -> list[Any]:
        """Return the words and vectors in an argument, however they are nested, and check them."""
        is_vector = isinstance(terms, np.ndarray) and terms.dtype.kind == "f" and terms.ndim == 1
        if is_vector:
            if len(terms) != self._vectors.dim or not np.isfinite(terms).all():
                raise ConfigError(f"a vector must be {self._vectors.dim} finite numbers.")
            return [terms.astype(np.float32)]
        if not _is_collection(terms):
            return _as_word_list(terms)
        flattened = []
        for term in terms:
            flattened += self._as_term_list(term)
        return flattened


def _cut_into_batches(texts: list[Any]) -> list[slice]:
    """Return slices that each have about `_BATCH_CHARACTERS`, going by a sample of the texts."""
    sample = [text for text in texts[:: 1 + len(texts) // 100] if isinstance(text, str)]
    mean_length = sum(map(len, sample)) // max(len(sample), 1)
    size = min(1 + _BATCH_CHARACTERS // (1 + mean_length), _MAX_BATCH_TEXTS)
    return [slice(first, first + size) for first in range(0, len(texts), size)]


def load_with_identity(path: Path, reading: InputConfig) -> tuple[Vectors, Hashable]:
    """Return the vectors at that path, and a value that tells them from any that replace them."""
    word_vectors = open_vectors(path, reading)
    return Vectors(path, word_vectors, reading), word_vectors.identity


class Selection(NamedTuple):
    """The vectors that a command names, which have yet to be loaded."""

    path: Path | None  # A run or a file. None means the latest run.
    reading: InputConfig  # How to decode the words of a file.
    word_list: str | None = None  # A file that lists the only words that are wanted.


class Answer(NamedTuple):
    """The words nearest to one query, such as "king - man + woman", with their cosines."""

    query: str
    neighbours: list[tuple[str, float]]
    error: str | None = None  # Why there is no answer, as when a word is unknown.


def export_to_file(
    vectors: Vectors | Selection, format: str | None, out: Path, overwrite: bool
) -> None:
    """Write the vectors in that format or, by default, in the one that `out`'s name suggests."""
    format = export.choose_format(out, format)
    word_vectors, inputs = _open(vectors)
    export.save_vectors(word_vectors, format, out, inputs, overwrite)


def export_as_blocks(selection: Selection, format: str | None) -> Iterator[bytes]:
    """Return the blocks of an export, for standard output."""
    format = export.choose_format(None, format)
    return export.encode_vectors(_open(selection).word_vectors, format)


def evaluate_on_sets(
    vectors: Vectors | Selection, set_files: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Return the results for each set of analogies or word pairs, as soon as they are known."""
    return evaluation.evaluate_sets(lambda: _open(vectors).word_vectors, set_files)


def answer_queries(selection: Selection, words: Sequence[str], count: int) -> list[Answer]:
    """Find the `count` nearest words to each query among a command's words.

    A query that fails does not keep the others from their answers.
    """
    word_vectors = _open(selection).word_vectors
    answers = []
    for query in queries.parse_queries(words, word_vectors):
        text = queries.describe_query(query)
        try:
            answers.append(Answer(text, _find_nearest(word_vectors, query, count)))
        except NceLmError as error:
            answers.append(Answer(text, [], str(error)))
    return answers


def _find_nearest(
    word_vectors: WordVectors, query: Sequence[tuple[int, str | Floats]], count: int
) -> list[tuple[str, float]]:
    """Return the words nearest to a query, each of whose terms is a sign and a word or a vector."""
    if count < 0 or not query:
        raise ConfigError("`nearest` needs at least one word, and a `count` of 0 or more.")
    return queries.nearest(word_vectors, query, count)


class _Opened(NamedTuple):
    word_vectors: WordVectors
    inputs: list[Path]  # What they were read from, which an export must not replace.


def _open(vectors: Vectors | Selection) -> _Opened:
    """Load the vectors of a selection, or unwrap those that are loaded already."""
    if isinstance(vectors, Vectors):
        return _Opened(vectors._vectors, [vectors.path])
    word_list = vectors.word_list
    entries = None if word_list is None else read_word_list_lines(word_list, flag="--words")
    path = _path_or_latest_run(vectors.path)
    word_vectors = open_vectors(path, vectors.reading)
    if not (word_list and entries):
        return _Opened(word_vectors, [path])
    listed_vectors = export.select_listed_words(word_vectors, entries, word_list)
    return _Opened(listed_vectors, [path, Path(word_list)])


def _path_or_latest_run(path: Path | None) -> Path:
    return path or find_stored(None).path


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _as_word_list(words: Any) -> list[str]:
    """Return one word, or several, as a list. Raise TypeError for any that is not a string."""
    word_list = list(words) if _is_collection(words) else [words]
    for word in word_list:
        if not isinstance(word, str):
            raise TypeError(f"words and sentences are strings, and {word!r:.60} is not.")
    return word_list
