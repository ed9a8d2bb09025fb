"""`load_vectors`, and what the `vectors` commands do with a run's or a file's word vectors."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nce_lm.api.arguments import optional_path
from nce_lm.api.pickling import pickle_as_path
from nce_lm.api.process import entry_point
from nce_lm.api.word_vectors import Vectors
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import python_names
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config, InputConfig
from nce_lm.io.files import PathLike
from nce_lm.storage.finding import find_stored
from nce_lm.text.word_lists import read_word_list_lines
from nce_lm.vectors import evaluation, export, queries
from nce_lm.vectors.loading import open_vectors
from nce_lm.vectors.word_vectors import WordVectors

FORMATS = export.FORMATS


class Selection(NamedTuple):
    """Which vectors are to be exported."""

    path: Path | None  # A run or a file. None means the latest run.
    reading: InputConfig  # How to decode the words of a file.
    word_list: str | None  # A file that lists the only words that are wanted.


class Answer(NamedTuple):
    """The words nearest to one query, such as "king - man + woman", with their cosines."""

    query: str
    neighbours: list[tuple[str, float]]
    error: str | None = None  # Why there is no answer, as when a word is unknown.


@entry_point
def load_vectors(
    path: PathLike | None = None, *, encoding: str = "utf-8", errors: str = "strict"
) -> Vectors:
    """Load the vectors of a run, an exported model, or word2vec's, GloVe's or fastText's file.

    With no path, load those of the latest run under runs/. `encoding` and `errors` say how to read
    the words of a file.
    """
    with python_names(encoding="input.encoding", errors="input.errors"):
        reading = with_settings(
            Config(), {"input.encoding": encoding, "input.errors": errors}
        ).input
        location = _or_latest(optional_path(path, "path")).absolute()
        vectors, _ = load_with_identity(location, reading)
        return vectors


def load_with_identity(path: Path, reading: InputConfig) -> tuple[Vectors, Hashable]:
    """Return the vectors at that path, and a value that tells them from any that replace them."""
    word_vectors = open_vectors(path, reading)
    identity = word_vectors.identity
    pickled = pickle_as_path(load_with_identity, path, reading, identity)
    return Vectors(path, word_vectors, pickled), identity


def export_to_file(selection: Selection, format: str | None, out: Path, overwrite: bool) -> None:
    """Write the vectors in that format or, by default, in the one that `out`'s name suggests."""
    format = export.choose_format(out, format)
    word_vectors, inputs = _open_selection(selection)
    export.save_vectors(word_vectors, format, out, inputs, overwrite)


def export_as_blocks(selection: Selection, format: str | None) -> Iterator[bytes]:
    """Return the blocks of an export, for standard output."""
    format = export.choose_format(None, format)
    word_vectors, _ = _open_selection(selection)
    return export.encode_vectors(word_vectors, format)


def evaluate_on_sets(
    path: Path | None, reading: InputConfig, set_files: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Return the results for each set of analogies or word pairs, as soon as they are known."""
    return evaluation.evaluate_sets(partial(open_vectors, path, reading), set_files)


def answer_queries(
    path: Path | None, reading: InputConfig, words: Sequence[str], count: int
) -> list[Answer]:
    """Find the `count` nearest words to each query among a command's words.

    A query that fails does not keep the others from their answers.
    """
    word_vectors = open_vectors(path, reading)
    answers = []
    for query in queries.parse_queries(words, word_vectors):
        text = queries.describe_query(query)
        try:
            answers.append(Answer(text, queries.nearest(word_vectors, query, count)))
        except NceLmError as error:
            answers.append(Answer(text, [], str(error)))
    return answers


def _open_selection(selection: Selection) -> tuple[WordVectors, list[Path]]:
    """Return the selected vectors, and the files or folders that they were read from."""
    word_list = selection.word_list
    entries = None if word_list is None else read_word_list_lines(word_list, flag="--words")
    path = _or_latest(selection.path)
    word_vectors = open_vectors(path, selection.reading)
    if not (word_list and entries):
        return word_vectors, [path]
    return export.select_listed_words(word_vectors, entries, word_list), [path, Path(word_list)]


def _or_latest(path: Path | None) -> Path:
    return path or find_stored(None).path
