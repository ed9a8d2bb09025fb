"""Loads an ARPA file or a KenLM binary through the `kenlm` module, as a member of a mixture.

KenLM reads only uncompressed files in its own layout, and cannot list a model's words. So this
module gives it a tidy copy where one is needed, and reads the words from the file itself.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nce_lm.base.errors import NceLmError, requiring_extra
from nce_lm.base.logarithms import LN_10
from nce_lm.io.chunks import split_chunks
from nce_lm.io.files import Source, decompress_source
from nce_lm.io.snapshots import ensure_unchanged, path_of_open_file, snapshot_path
from nce_lm.io.symbols import END, START
from nce_lm.lm.model import KenlmModel
from nce_lm.text.vocabulary import Vocabulary

_BINARY_MAGIC = b"mmap lm http://kheafield.com/code"
_WORD_COUNT = slice(108, 116)  # The bytes of a binary's header that hold its number of words.
_FIRST_TAIL_BYTES = 1 << 20  # How much of a binary's end is first searched for its words.
_MAX_MEAN_WORD_BYTES = 1000  # The search gives up once it has read this much for each word.
_UNK = "<unk>"
_DATA_HEADING = re.compile(rb"(?m)^\W*\\data\\\s*$")
_KENLM_LAYOUT = re.compile(rb"\\data\\\n(ngram \d+=\d+\n){2,}\n\\1-grams:\n\S+\t\S+[\t\n]")


def is_kenlm_file(path: Path) -> bool:
    """Return whether the path is an ARPA file or a KenLM binary, which may be compressed."""
    if not path.is_file():
        return False
    head, _ = _decompress(path, str(path))
    return head.startswith(_BINARY_MAGIC) or bool(_DATA_HEADING.search(head))


def load_kenlm(path: Path, name: str) -> KenlmModel:
    """Load an ARPA file or a KenLM binary, which messages call `name`."""
    with requiring_extra("kenlm", "ufal-kenlm", f"{name} is an ARPA or KenLM file, and so"):
        import kenlm
    config = kenlm.Config()
    config.show_progress = False
    config.arpa_complain = kenlm.ARPALoadComplain.NONE
    snapshot_owner = _SnapshotOwner()
    with ensure_unchanged(path, name), ExitStack() as stack:
        head, blocks = _decompress(path, name)
        is_binary = head.startswith(_BINARY_MAGIC)
        if is_binary and not _as_source(path, name).compression_suffix:
            # KenLM maps its file, which must then never change. So give it a private copy or, if
            # none can be made, have it read the user's file into memory.
            readable = snapshot_path(path, snapshot_owner)
            if readable is None:
                readable = path
                config.load_method = kenlm.LoadMethod.READ
        else:
            # Most builds of KenLM undo no compression, and it maps even an ARPA file.
            contents = blocks if is_binary else _in_kenlm_layout(head, blocks)
            readable = stack.enter_context(_temporary_copy(contents, name))
        try:
            ngrams = kenlm.Model(os.fsencode(readable), config)
        except (OSError, ValueError) as error:
            cause = _extract_cause(error)
            raise NceLmError(
                f"{name} is damaged or cut short: KenLM cannot read it ({cause:.300})."
            ) from None
        candidates = _read_words(readable, name)
    return KenlmModel(ngrams, _make_vocabulary(ngrams, candidates), snapshot_owner)


class _SnapshotOwner:
    """The snapshot that KenLM has mapped is kept for as long as this object lives."""


def _make_vocabulary(ngrams: Any, candidates: list[str]) -> Vocabulary:
    """Return the candidates that the model knows, with its unigram probabilities as frequencies."""
    import kenlm

    known = {word for word in candidates if word in ngrams}
    words = sorted((known | {END, _UNK}) - {START})
    no_history = kenlm.State()
    ngrams.NullContextWrite(no_history)
    unused_state = kenlm.State()
    log_probs = [LN_10 * ngrams.BaseScore(no_history, word, unused_state) for word in words]
    return Vocabulary.from_probabilities(words, np.exp(log_probs), _UNK, num_folded_words=0)


def _as_source(path: Path, name: str) -> Source:
    return Source(name, path, path.stat().st_size)


def _decompress(path: Path, name: str) -> tuple[bytes, Iterator[bytes]]:
    """Return the beginning of the decompressed file, and the blocks of the whole of it."""
    source = _as_source(path, name)
    return decompress_source(source, source.blocks())


@contextmanager
def _temporary_copy(contents: Iterator[bytes], name: str) -> Iterator[Path]:
    """Yield the path of a private file with those contents, which not even a kill leaves behind."""
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(tempfile.TemporaryFile())
            copy.writelines(contents)
            copy.flush()
        except OSError as error:
            raise NceLmError(
                f"cannot make a temporary copy of {name} for KenLM: {error.strerror}. Set TMPDIR "
                "to a folder that has room for it."
            ) from None
        yield path_of_open_file(copy)


def _extract_cause(error: Exception) -> str:
    """Return KenLM's explanation, without its source location or the path of our copy.

    Its message is like "Cannot read model 'PATH' (FILE:LINE threw SomeException. EXPLANATION)".
    """
    cause = str(error).partition("' (")[2] or str(error)
    cause = cause.rpartition("'. ")[2].rpartition("Exception. ")[2]
    return re.sub(r" in /.*?(?= but there|$)", "", cause).strip("() \n")


def _in_kenlm_layout(head: bytes, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Return the contents of an ARPA file, in the only layout that KenLM accepts."""
    return blocks if _KENLM_LAYOUT.match(head) else _rewrite_arpa(_split_lines(blocks))


def _split_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in split_chunks(blocks, 1 << 20):
        yield from chunk.data.split(b"\n")


def _rewrite_arpa(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Rewrite an ARPA file without comments, with tabs between its fields, and with two orders.

    Sphinx's and CMU's tools write comments first, and spaces where KenLM wants tabs. KenLM also
    refuses a model of unigrams alone, so that gets an empty section of bigrams.
    """
    next(filter(_DATA_HEADING.match, lines), None)
    yield b"\\data\\\n"
    orders_listed = 0
    order = 0
    for row in filter(None, map(bytes.split, lines)):
        has_only_unigrams = orders_listed == 1
        if row[0] == b"\\end\\":
            if has_only_unigrams:
                yield b"\n\\2-grams:\n"
            yield b"\n\\end\\\n"
            return
        if row[0].startswith(b"\\"):
            if has_only_unigrams and order == 0:
                yield b"ngram 2=0\n"
            order += 1
            yield b"\n%b\n" % row[0]
        elif order == 0:
            orders_listed += 1
            yield b"%b %b\n" % (row[0], b"".join(row[1:]))
        else:
            words = b" ".join(row[1 : order + 1])
            # The highest order never backs off, so any weight that it lists must not count.
            backoff = [] if has_only_unigrams else row[order + 1 :]
            yield b"\t".join([row[0], words, *backoff]) + b"\n"


def _read_words(path: Path, name: str) -> list[str]:
    """Return the words of an uncompressed model, and perhaps a few other strings.

    The kenlm module can test a word, but cannot list them.
    """
    with path.open("rb") as file:
        file.seek(0)  # On macOS, a path in /dev/fd opens where KenLM stopped reading.
        head = file.read(_WORD_COUNT.stop)
        if head.startswith(_BINARY_MAGIC):
            words = _read_words_of_binary(file, name, int.from_bytes(head[_WORD_COUNT], "little"))
        else:
            file.seek(0)
            rows = map(bytes.split, takewhile(lambda line: b"\\2-grams:" not in line, file))
            words = [row[1] for row in rows if len(row) > 1]
    try:
        # KenLM lets a word contain non-ASCII white space, but no text here can have such a word.
        return [word for word in map(bytes.decode, words) if word.split() == [word]]
    except UnicodeDecodeError as error:
        raise NceLmError(
            f"{name} has the word {error.object!r:.60}, which is not UTF-8. Convert its ARPA file, "
            "for example with iconv -f cp1252 -t utf-8."
        ) from None


def _read_words_of_binary(file: BinaryIO, name: str, count: int) -> list[bytes]:
    """Return the `count` words that end a binary file. A NUL follows each, and <unk> is the first.

    Ever longer tails of the file are searched for an <unk> that has enough words after it.
    """
    size = file.seek(0, os.SEEK_END)
    tail = b""
    while len(tail) < size:
        tail_size = 4 * len(tail) + _FIRST_TAIL_BYTES
        file.seek(max(size - tail_size, 0))
        tail = file.read()
        start = len(tail)
        while (start := tail.rfind(b"<unk>\0", 0, start)) >= 0:
            words = tail[start:].split(b"\0")
            if len(words) >= count:
                return words
        if len(tail) > count * _MAX_MEAN_WORD_BYTES:
            break
    raise NceLmError(f"{name} does not hold its words. Run build_binary again, without -v.")
