"""Opens word vectors, wherever they are kept.

They may be in a stored model of ours, either of word vectors or of a language model, or in a file
of word2vec's, GloVe's or fastText's. They may also be the tokens' rows of text embeddings, ours or
model2vec's. `open_vectors` returns the same `WordVectors` for all of them.
"""

import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nce_lm.base.arrays import Array
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.config.kinds import CLASSIFIER, MIXTURE, TEXT_EMBEDDINGS, WORD_VECTORS
from nce_lm.config.schema import InputConfig
from nce_lm.config.values import parse_ngram_lengths
from nce_lm.embedding.encoders import SubwordEncoder
from nce_lm.embedding.table import Embedder, TextEmbeddings
from nce_lm.io.file_identity import file_stamp
from nce_lm.io.files import Source, decompress_source, find_sources, map_contents
from nce_lm.io.lookalikes import ARCHIVE_SIGNATURES
from nce_lm.io.snapshots import ensure_unchanged
from nce_lm.io.symbols import SPACE_MARK
from nce_lm.storage import fasttext_file
from nce_lm.storage.exported import is_exported
from nce_lm.storage.finding import find_stored
from nce_lm.storage.layout import BEST, MANIFEST, REPORT, TOKENIZER, VECTORS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.vectors.formats import fasttext, static_models, word2vec
from nce_lm.vectors.subwords import SubwordModel
from nce_lm.vectors.weights import (
    CENTRE,
    MATRIX,
    NGRAM_TABLE,
    SCALE,
    TEXT_MATRIX,
    WORD_TABLE,
    finish_vectors,
    real_word_ids,
    stored_ngrams,
)
from nce_lm.vectors.word_embedder import WordEmbedder
from nce_lm.vectors.word_vectors import WordVectors

# word2vec cuts a long word at this many bytes or more, even in the middle of a character.
_CUT_WORD_BYTES = 49

_DEFAULT_INPUT = InputConfig()


class _UnreadableFormat(NamedTuple):
    """A kind of file that users mistake for a file of vectors."""

    pattern: bytes  # It matches the start of such a file.
    description: str
    advice: str


_ARCHIVE_ADVICE = "Unpack it, and give one of its files."
_GENSIM_ADVICE = "Load it in gensim, and call save_word2vec_format on it, or on its .wv."
_UNREADABLE_FORMATS = (
    *(
        _UnreadableFormat(pattern, name, _ARCHIVE_ADVICE)
        for pattern, name in ARCHIVE_SIGNATURES.items()
    ),
    _UnreadableFormat(
        rb"\x80[\x02-\x05]", "a pickle, such as gensim's save writes", _GENSIM_ADVICE
    ),
    _UnreadableFormat(
        rb"\x93NUMPY",
        "a numpy array, which has no words",
        f"Is it part of a model? {_GENSIM_ADVICE}",
    ),
)


def open_vectors(path: Path | None, input_config: InputConfig = _DEFAULT_INPUT) -> WordVectors:
    """Return the vectors in a stored model or in a file or, with no path, those of the latest run.

    `input_config` says how to decode the words of another tool's file.
    """
    path = path or find_stored(None).path
    opened = _open_if_embeddings(path)
    if opened:
        return _tokens_as_words(opened)
    if path.is_dir() or is_exported(path):
        return _read_stored_vectors(find_stored(path))
    (source,) = find_sources([path])
    with ensure_unchanged(path, path):
        vectors = _read_file(source, path, input_config)
        return replace(vectors, identity=tuple(file_stamp(path)))


def open_embedder(path: Path | None) -> tuple[Embedder, list[Path]]:
    """Return what embeds texts for the vectors at a path, and the files that it comes from."""
    path = path or find_stored(None, WORD_VECTORS, TEXT_EMBEDDINGS).path
    opened = _open_if_embeddings(path)
    embedder = opened.embeddings if opened else WordEmbedder(open_vectors(path))
    return embedder, list_files(path)


def list_files(path: Path) -> list[Path]:
    """Return the files that hold the vectors at a path."""
    if not path.is_dir():
        return [path]
    return RunFolder(path).files() or static_models.find_files(path)


class _OpenedEmbeddings(NamedTuple):
    embeddings: TextEmbeddings
    identity: Hashable


def _open_if_embeddings(path: Path) -> _OpenedEmbeddings | None:
    """Open a run of text embeddings or a folder of model2vec's. Return None for anything else."""
    if not path.is_dir():
        return None
    files = static_models.find_files(path)
    if files and not (path / MANIFEST).exists():
        with ensure_unchanged(files[0], files[0]):
            return _OpenedEmbeddings(static_models.read_folder(path), tuple(file_stamp(files[0])))
    run = find_stored(path)
    if run.kind is not TEXT_EMBEDDINGS:
        return None
    if not run.has(REPORT):
        raise NceLmError(
            f"{run.path} has not finished, so it has no table yet. Wait for it, or repeat its "
            f"training with {option('--resume')}."
        )
    with run.reading(TOKENIZER):
        encoder = SubwordEncoder(run.read_text(TOKENIZER))
    with run.reading(VECTORS):
        return _OpenedEmbeddings(
            TextEmbeddings(encoder, run.tensors(VECTORS).arrays), _identity(run)
        )


def _tokens_as_words(opened: _OpenedEmbeddings) -> WordVectors:
    """Return the tokens' rows as word vectors, so that they too can be queried and exported."""
    embeddings = opened.embeddings
    tokens = embeddings.encoder.tokens
    # A unigram model marks the start of a word. Its other tokens get WordPiece's mark instead.
    has_start_marks = any(token[1:] and token.startswith(SPACE_MARK) for token in tokens)
    row_by_word: dict[str, int] = {}
    for row, token in enumerate(tokens):
        word = token
        if has_start_marks:
            word = token[1:] if token.startswith(SPACE_MARK) else f"##{token}"
        if word and token and row != embeddings.encoder.unk_id:
            row_by_word.setdefault(word, row)
    matrix = embeddings.rows()[list(row_by_word.values())]
    return WordVectors(list(row_by_word), matrix, identity=opened.identity, embeddings=embeddings)


def _read_stored_vectors(stored: StoredModel) -> WordVectors:
    """Return a stored model's vectors. A language model's are its table of input words."""
    if stored.kind is MIXTURE:
        raise NceLmError(
            f"{stored.path} is a mixture, so it has no single table of vectors. Name one of its "
            "parts."
        )
    if stored.kind is CLASSIFIER:
        raise NceLmError(f"{stored.path} is a classifier, and has no words. Name another run.")
    vocabulary = stored.vocabulary
    word_ids = real_word_ids(vocabulary)
    with stored.reading(BEST):
        if stored.kind is WORD_VECTORS:
            finished, subwords = _read_trained_vectors(stored)
        else:
            finished = {MATRIX: _read_weights(stored)[WORD_TABLE][word_ids]}
            subwords = None
    words = [vocabulary.words[word_id] for word_id in word_ids]
    counts = vocabulary.counts[word_ids]
    return WordVectors(
        words,
        finished[MATRIX],
        counts,
        stored.tokenizer,
        subwords,
        _identity(stored),
        text_matrix=finished.get(TEXT_MATRIX),
    )


def _identity(stored: StoredModel) -> Hashable:
    """Return the model's identity, or only its run's id if the report that it needs is damaged."""
    try:
        return stored.identity
    except NceLmError:  # The vectors can be used without the report.
        return stored.run_id


def _read_trained_vectors(run: StoredModel) -> tuple[Arrays, SubwordModel | None]:
    """Return a run's finished vectors and its n-grams, reading its weights only if need be."""
    settings = run.config.vectors
    has_subwords = bool(parse_ngram_lengths(settings.subwords))
    has_finished_vectors = run.has(VECTORS)
    weights: Arrays = {}
    if has_subwords or not has_finished_vectors:
        weights = _read_weights(run)

    if has_finished_vectors:
        finished = run.tensors(VECTORS).arrays
    else:
        finished = finish_vectors(weights, run.vocabulary, settings)
    with run.reading(VECTORS if has_finished_vectors else BEST):
        (dim,) = finished[CENTRE].shape
        shape = (len(real_word_ids(run.vocabulary)), dim)
        _check_floats(finished[MATRIX], shape)
        if TEXT_MATRIX in finished:
            _check_floats(finished[TEXT_MATRIX], shape)
    if not has_subwords:
        return finished, None

    ngrams = stored_ngrams(weights, settings)
    _check_floats(weights[NGRAM_TABLE], (*ngrams.keys.shape, dim))
    subwords = SubwordModel(
        ngrams=ngrams,
        table=weights[NGRAM_TABLE],
        centre=finished[CENTRE],
        scale=float(weights.get(SCALE, 1)),
    )
    return finished, subwords


def _check_floats(array: Array, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless the array has floats in that shape."""
    if array.shape != shape or array.dtype.kind != "f":
        raise ValueError(MISMATCH)


def _read_weights(stored: StoredModel) -> Arrays:
    weights = stored.best_weights()
    if len(weights[WORD_TABLE]) != len(stored.vocabulary):
        raise ValueError(MISMATCH)  # The caller's `stored.reading` reports it as damage.
    return weights


def _read_file(source: Source, path: Path, input_config: InputConfig) -> WordVectors:
    """Read another tool's file, which may be compressed. Its first bytes tell its format."""
    head, blocks = decompress_source(source, source.blocks())
    for unreadable in _UNREADABLE_FORMATS:
        if re.match(unreadable.pattern, head, re.DOTALL):
            raise NceLmError(f"{path} is {unreadable.description}. {unreadable.advice}")
    if head.startswith(fasttext_file.MAGIC):
        return _read_fasttext(source, blocks, input_config)
    return word2vec.read_vectors(blocks, path, partial(_decode_word, str(path), input_config))


def _read_fasttext(
    source: Source, blocks: Iterator[bytes], input_config: InputConfig
) -> WordVectors:
    data = map_contents(source, blocks)
    try:
        return fasttext.read_vectors(data, partial(_decode_word, source.name, input_config))
    except fasttext_file.DAMAGE_ERRORS as error:
        raise NceLmError(
            f"cannot read the fastText model {source.name}: {error}. Download it again, or give "
            "its .vec file."
        ) from None


def _decode_word(file_name: str, input_config: InputConfig, word: bytes) -> str | None:
    """Return the text of a file's word, or None if it is to be skipped."""
    try:
        return word.decode(input_config.encoding)
    except UnicodeDecodeError as error:
        was_cut = len(word) >= _CUT_WORD_BYTES and error.end == len(word)
    if input_config.errors == "skip":
        return None
    if was_cut or input_config.errors == "replace":
        return word.decode(input_config.encoding, "replace")
    raise NceLmError(
        f"{file_name} has the word {word!r:.60}, which is not {input_config.encoding}. Name the "
        f"file's encoding with {option('--encoding', 'NAME')} (such as cp1252), or read on with "
        f"{option('--errors', 'skip')}. To train from it, first convert it with `nce-lm vectors "
        "export`, which takes those options."
    )
