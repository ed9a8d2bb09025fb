import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from nce_lm.cli import options
from nce_lm.cli.streams import cannot_write, write_out
from nce_lm.cli.terminal import log, reporting
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.files import atomic

_FORMATS = "text", "binary", "glove", "projector"


def command(
    model: options.Vectors = None,
    layout: Annotated[str | None, options.one_of("--format", _FORMATS, "The layout")] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            parser=options.path,
            help="Default: standard output. A folder for projector.",
        ),
    ] = None,
    words: Annotated[
        str | None, Option(metavar="FILE", help="Only these, one on each line.")
    ] = None,
    quiet: options.Quiet = False,
) -> None:
    """Write a run's vectors for other tools.

    The default format is text, or binary if the name ends in .bin. A name in .gz is compressed.

    \b
      nce-lm vectors export --format binary --out vectors.bin
    """
    with reporting(quiet, streams=True):
        out = None if str(out) == "-" else out
        layout = layout or ("binary" if out and ".bin" in out.suffixes[-2:] else "text")
        _refuse_unfit(out, layout, [model, Path(words) if words else None])
        from nce_lm.corpus.word_list import read_word_list
        from nce_lm.vectors import writing
        from nce_lm.vectors.stored import open_vectors

        wanted = None if words is None else read_word_list(words, "--words")
        vectors = open_vectors(model)
        if wanted:
            vectors, missing = vectors.chosen(wanted)
            if not vectors.words:
                raise NceLmError(f"no word of {words} has a vector. Check their case and spelling.")
            if missing:
                log.warning(
                    f"{len(missing):,} of the words, such as {missing[0]!r}, have no vector and "
                    "are left out. With `vectors train --subwords 3-6`, nearly any word has one."
                )
        if not out:
            for block in writing.encode(vectors, layout):
                write_out(block)
            return
        if layout == "projector":
            for name, blocks in writing.projector_files(vectors).items():
                _save(out / name, blocks)
        else:
            _save(out, writing.encode(vectors, layout))
        log.info(f"Wrote {len(vectors.words):,} vectors to {out}")


def _refuse_unfit(out: Path | None, layout: str, inputs: list[Path | None]) -> None:
    if not out and layout == "projector":
        raise ConfigError("--format projector makes two files. Name a folder with --out.")
    if not out and layout == "binary" and sys.stdout and sys.stdout.isatty():
        raise ConfigError("--format binary is not for a terminal. Name a file with --out.")
    if out and out.suffix in (".bz2", ".xz", ".zst", ".zip"):
        raise ConfigError(
            f"cannot write {out.suffix}. Use .gz, or pipe the output to a compressor."
        )
    if out and out.is_file():
        from nce_lm.runs.folder import RunFolder

        in_a_run = [path.resolve() for path in RunFolder(out.resolve().parent).files()]
        if out.resolve() in [*in_a_run, *(path.resolve() for path in inputs if path)]:
            raise ConfigError(f"{out} is an input, or one of a run's files. Choose another --out.")


def _save(path: Path, blocks: Iterable[bytes]) -> None:
    """A file is replaced whole or not at all. A pipe or a device is written to."""
    try:
        is_special = path.exists() and not path.is_file()
        path.parent.mkdir(parents=True, exist_ok=True)
        target = nullcontext(path) if is_special else atomic(path.resolve())
        with target as draft, draft.open("wb") as file:
            file.writelines(_gzipped(blocks) if path.suffix == ".gz" else blocks)
    except OSError as error:
        raise cannot_write(path, error) from None


def _gzipped(blocks: Iterable[bytes]) -> Iterator[bytes]:
    stream = zlib.compressobj(1, wbits=31)
    yield from map(stream.compress, blocks)
    yield stream.flush()
