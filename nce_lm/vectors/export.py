"""Exports word vectors for other tools: chooses the format and the words, and writes the files."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from nce_lm.base.compression import open_compressed
from nce_lm.base.errors import ConfigError, NceLmError, log, suggest_name, write_error
from nce_lm.base.names import option
from nce_lm.base.strings import format_count
from nce_lm.io.atomic import DraftGroup
from nce_lm.io.outputs import OutputFile
from nce_lm.io.permissions import make_folder
from nce_lm.vectors.as_embeddings import as_text_embeddings
from nce_lm.vectors.formats import fasttext, static_models, word2vec
from nce_lm.vectors.loading import list_files
from nce_lm.vectors.word_vectors import WordVectors

FORMATS = ("text", "binary", "glove", "projector", "fasttext", *static_models.FORMATS)
_FOLDER_FORMATS = ("projector", *static_models.FORMATS)

# A name with one of these suffixes asks for a format that we do not write.
_UNSUPPORTED_SUFFIXES = {
    ".csv",
    ".ftz",
    ".h5",
    ".json",
    ".jsonl",
    ".kv",
    ".model",
    ".npy",
    ".npz",
    ".parquet",
    ".pickle",
    ".pkl",
    ".pt",
    ".safetensors",
}
# A word list may have a count or an id after each word.
_TRAILING_COLUMNS = r"\t.*| +[-+\d.]+$"


def choose_format(out: Path | None, format: str | None) -> str:
    """Return the format that was asked for or, by default, the one that the output's name suggests.

    `out` is None for standard output. Raise ConfigError if the format cannot be written there.
    """
    format = format or _format_from_name(out)
    if format not in FORMATS:
        raise ConfigError(
            f"{option('--format')} cannot be {format!r}. {suggest_name(format, FORMATS)}"
        )
    if not out and format in _FOLDER_FORMATS:
        raise ConfigError(
            f"{option('--format', format)} makes several files. "
            f"Name a folder with {option('--out')}."
        )
    return format


def select_listed_words(vectors: WordVectors, lines: list[str], list_name: str) -> WordVectors:
    """Return the vectors of the words in a word list, and warn of any that have none."""
    subset, missing = vectors.subset(_listed_words(vectors, lines, list_name))
    if not subset.words:
        raise NceLmError(f"no word of {list_name} has a vector. Check their case and spelling.")
    if missing:
        warning = (
            f"left out {len(missing):,} of the words, such as {missing[0]!r}, for lack of a vector."
        )
        if not vectors.subwords:
            subwords = option("--subwords", "3-6")
            warning += f" If they are trained with {subwords}, nearly any word has one."
        log.warning(warning)
    return subset


def save_vectors(
    vectors: WordVectors, format: str, out: Path, inputs: list[Path], overwrite: bool
) -> None:
    """Write vectors to a file, which is compressed if its name says so, or to a folder.

    `inputs` are the files and run folders that the vectors came from. None of them is replaced.
    """
    if format == "projector":
        files = _projector_files(vectors, out)
    elif format in static_models.FORMATS:
        contents = static_models.encode_files(as_text_embeddings(vectors), format)
        files = {out / name: iter([data]) for name, data in contents.items()}
    else:
        files = {out: encode_vectors(vectors, format)}
    input_files: list[Path] = []
    for path in inputs:
        input_files += list_files(path)

    with DraftGroup() as drafts:  # No file is put in place until all have been written.
        for path, blocks in files.items():
            try:
                make_folder(path.parent, input_files)
            except OSError as error:
                raise write_error(path, error) from None
            target = OutputFile(path, "export of vectors", input_files, overwrite)
            with target.drafting(drafts) as draft, open_compressed(draft, path.suffix) as file:
                file.writelines(blocks)
        try:
            drafts.publish_as_one()
        except OSError as error:
            raise write_error(out, error) from None
    log.info(f"Wrote {format_count(len(vectors.words), 'vector')} to {out}")


def encode_vectors(vectors: WordVectors, format: str) -> Iterator[bytes]:
    """Yield the blocks of a file, in any format that has just one."""
    if format == "fasttext":
        return fasttext.encode_vectors(vectors)
    return word2vec.encode_vectors(vectors, format)


def _format_from_name(out: Path | None) -> str:
    if not out:
        return "text"
    suffixes = {suffix.lower() for suffix in out.suffixes[-2:]}  # The last may be a compression's.
    unsupported = suffixes & _UNSUPPORTED_SUFFIXES
    if unsupported:
        raise ConfigError(
            f"cannot write vectors as {unsupported.pop()}. Name a {option('--format')} "
            f"({', '.join(FORMATS)}), or save nce_lm.load_vectors(PATH).matrix from Python."
        )
    return "binary" if ".bin" in suffixes else "text"


def _listed_words(vectors: WordVectors, lines: list[str], list_name: str) -> list[str]:
    """Return what each line of a word list stands for: a known phrase, or else its first word."""
    # A known word such as "web 2.0" must not lose what looks like its count.
    words_with_spaces = {word for word in vectors.words if " " in word}
    words = []
    unknown_phrases = []
    for line in lines:
        phrase = line if line in words_with_spaces else re.sub(_TRAILING_COLUMNS, "", line)
        word = phrase if vectors.find_row(phrase) is not None else phrase.split()[0]
        words.append(word)
        if word != phrase:
            unknown_phrases.append(phrase)
    if unknown_phrases:
        log.warning(
            f"{len(unknown_phrases):,} of the lines of {list_name}, such as "
            f"{unknown_phrases[0]!r:.60}, are not phrases that have a vector, so each stands for "
            f"its first word. Training with {option('--phrases')} learns phrases."
        )
    return words


def _projector_files(vectors: WordVectors, folder: Path) -> dict[Path, Iterator[bytes]]:
    """Return the blocks of the two files that TensorBoard's embedding projector reads."""
    vector_blocks = (
        _join_lines(word2vec.rows_as_text(matrix, b"\t"))
        for _, matrix in word2vec.in_blocks(vectors)
    )
    # Metadata with only one column must have no header.
    word_blocks = (_join_lines(words) for words, _ in word2vec.in_blocks(vectors))
    return {folder / "vectors.tsv": vector_blocks, folder / "metadata.tsv": word_blocks}


def _join_lines(lines: Iterable[bytes]) -> bytes:
    return b"\n".join(lines) + b"\n"
