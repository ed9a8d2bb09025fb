"""Writes vectors for other tools, compressed or not."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError, NceLmError, cannot_write, log, suggest
from nce_lm.base.system import compressing
from nce_lm.io.outputs import Target
from nce_lm.io.permissions import make_folder
from nce_lm.io.symbols import SPACE
from nce_lm.storage.run_folder import RunFolder
from nce_lm.vectors import fasttext
from nce_lm.vectors.space import WordVectors

LAYOUTS = "text", "binary", "glove", "projector", "fasttext"

_BLOCK_ROWS = 1024
_OTHER_ENDINGS = {".npy", ".npz", ".pkl", ".pickle", ".kv", ".model", ".pt", ".h5", ".ftz"}
_OTHER_ENDINGS |= {".parquet", ".json", ".jsonl", ".csv", ".safetensors"}


def layout_for(out: Path | None, layout: str | None) -> str:
    """That one or, by default, the one that the name suggests. Refuses an unfit `out`."""
    endings = {ending.lower() for ending in out.suffixes[-2:]} if out else set()
    if not layout and (other := endings & _OTHER_ENDINGS):
        raise ConfigError(
            f"cannot write vectors as {other.pop()}. Name a --format ({', '.join(LAYOUTS)}), or "
            "save nce_lm.load_vectors(PATH).matrix from Python."
        )
    layout = layout or ("binary" if ".bin" in endings else "text")
    if layout not in LAYOUTS:
        raise ConfigError(f"--format cannot be {layout!r}. {suggest(layout, LAYOUTS)}")
    if not out and layout == "projector":
        raise ConfigError("--format projector makes two files. Name a folder with --out.")
    return layout


def only(vectors: WordVectors, entries: list[str], name: str) -> WordVectors:
    """Each line of a word list is a phrase that has a vector, or else its first word."""
    wanted, cut, spaced = [], [], {word for word in vectors.words if " " in word}
    for entry in entries:
        uncounted = re.sub(r"\t.*| +[-+\d.]+$", "", entry)  # or without its id
        phrase = entry if entry in spaced else uncounted
        wanted.append(phrase if vectors.find(phrase) is not None else phrase.split()[0])
        cut += [phrase] * (wanted[-1] != phrase)
    if cut:
        log.warning(
            f"{len(cut):,} of the lines of {name}, such as {cut[0]!r:.60}, are no phrase with a "
            "vector, so each stands for its first word. `vectors train --phrases` learns phrases."
        )
    chosen, missing = vectors.chosen(wanted)
    if not chosen.words:
        raise NceLmError(f"no word of {name} has a vector. Check their case and spelling.")
    if missing:
        advice = " With `vectors train --subwords 3-6`, nearly any word has one."
        log.warning(
            f"{len(missing):,} of the words, such as {missing[0]!r}, have no vector and are left "
            f"out.{'' if vectors.spelling else advice}"
        )
    return chosen


def save(vectors: WordVectors, layout: str, out: Path, inputs: list[Path], overwrite: bool) -> None:
    """The `inputs` are files or runs."""
    files: dict[Path, Iterable[bytes]] = {out: encoded(vectors, layout)}
    if layout == "projector":  # with one column, the metadata must have no header
        files = {
            out / "vectors.tsv": (_lines(_spelt(x, b"\t")) for _, x in _blocks(vectors)),
            out / "metadata.tsv": (_lines(names) for names, _ in _blocks(vectors)),
        }
    made_from = [
        x for path in inputs for x in (RunFolder(path).files() if path.is_dir() else [path])
    ]
    with ExitStack() as stack:
        for path, blocks in files.items():
            try:
                make_folder(path.parent, made_from)
            except OSError as error:
                raise cannot_write(path, error) from None
            target = Target(path, "export of vectors", made_from, overwrite)
            with compressing(stack.enter_context(target.writing()), path.suffix) as file:
                file.writelines(blocks)
    log.info(f"Wrote {len(vectors.words):,} vectors to {out}")


def as_token(word: str) -> str:
    return re.sub(r"[\s\0]", SPACE, word)


def encoded(vectors: WordVectors, layout: str) -> Iterator[bytes]:
    """The blocks of one file."""
    if layout == "fasttext":
        yield from fasttext.encoded(replace(vectors, words=[*map(as_token, vectors.words)]))
        return
    if layout != "glove":
        yield b"%d %d\n" % vectors.matrix.shape
    for words, matrix in _blocks(vectors):
        if layout == "binary":
            rows = [row.astype("<f4").tobytes() for row in matrix]
        else:
            rows = _spelt(matrix, b" ")
        yield b"".join(b"%b %b\n" % record for record in zip(words, rows, strict=True))


def _blocks(vectors: WordVectors) -> Iterator[tuple[list[bytes], Floats]]:
    for start in range(0, len(vectors.words), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        yield [as_token(x).encode() for x in vectors.words[rows]], vectors.matrix[rows]


def _spelt(matrix: Floats, separator: bytes) -> list[bytes]:
    template = separator.join([b"%.7g"] * matrix.shape[1])
    return [template % tuple(row) for row in matrix.tolist()]


def _lines(lines: list[bytes]) -> bytes:
    return b"\n".join(lines) + b"\n"
