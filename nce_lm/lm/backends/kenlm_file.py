"""An ARPA or KenLM file as a part of a mixture, through the `kenlm` module."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import NceLmError, needing_extra
from nce_lm.base.units import LN_10
from nce_lm.config.schema import Context
from nce_lm.io.chunks import split_chunks
from nce_lm.io.files import Source, unpack
from nce_lm.io.snapshots import path_of_open_file, snapshot_path, unchanged
from nce_lm.io.symbols import END, START
from nce_lm.lm.backends.base import Backend, LogZMethod, State, Step, TokenScores
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.vocabulary import Vocabulary

_BINARY = b"mmap lm http://kheafield.com/code"
_WORD_COUNT = slice(108, 116)  # in a binary's header
_FIRST_TAIL_BYTES = 1 << 20  # How much of a binary's end is first searched for its words.
_MOST_BYTES_FOR_A_WORD = 1000  # on average
_UNK = "<unk>"
_DATA = re.compile(rb"(?m)^\W*\\data\\\s*$")
_AS_KENLM_WRITES = re.compile(rb"\\data\\\n(ngram \d+=\d+\n){2,}\n\\1-grams:\n\S+\t\S+[\t\n]").match


class Foreign(Backend):
    """It is given no word that it lacks."""

    def __init__(self, path: Path, name: str) -> None:
        with needing_extra("kenlm", "ufal-kenlm", f"{name} is an ARPA or KenLM file, and so"):
            import kenlm
        config = kenlm.Config()
        config.show_progress = False
        config.arpa_complain = kenlm.ARPALoadComplain.NONE
        with unchanged(path, name), ExitStack() as stack:
            head, blocks = _unpacked(path, name)
            is_binary = head.startswith(_BINARY)
            if is_binary and not _source_of(path, name).packing:
                readable = snapshot_path(path, self)
                if readable is None:
                    readable = path
                    config.load_method = kenlm.LoadMethod.READ  # The file must not be mapped.
            else:
                # Most builds of KenLM undo no compression, and it maps even an ARPA file.
                contents = blocks if is_binary else _as_kenlm_reads(head, blocks)
                readable = stack.enter_context(_temporary_copy(contents, name))
            try:
                self._model = model = kenlm.Model(os.fsencode(readable), config)
            except (OSError, ValueError) as error:
                cause = _cause_of(error)
                raise NceLmError(
                    f"{name} is damaged or cut short: KenLM cannot read it ({cause:.300})."
                ) from None
            listed = _words_in(readable, name)
        self.order, self.reach, self._new_state = model.order, model.order - 1, kenlm.State
        self.start, null = kenlm.State(), kenlm.State()
        model.BeginSentenceWrite(self.start)
        model.NullContextWrite(null)
        self._words = sorted({END, _UNK, *filter(model.__contains__, listed)} - {START})
        unigram = np.exp(self.next_log_probs([null])[0])
        self.vocabulary = Vocabulary.of_shares(self._words, unigram, _UNK, 0)
        self._words = self.vocabulary.words

    def answers(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        found: Matches | None = None,
    ) -> Iterator[TokenScores]:
        score, words, end_id = self._model.BaseScore, self._words, self.vocabulary.end_id
        state, spare, log_probs = self.start.__copy__(), self._new_state(), []
        for index in text.ids.tolist():
            log_probs.append(score(state, words[index], spare))
            state, spare = spare, state
            if index == end_id:
                self._model.BeginSentenceWrite(state)
        zeros = np.zeros(len(log_probs), np.float32)
        others = zeros, zeros, zeros.view(np.int32)
        yield TokenScores(slice(0, len(zeros)), LN_10 * np.array(log_probs), *others)

    def stepper(self, method: LogZMethod) -> Step:
        def step(state: State, word: int) -> tuple[float, State, int]:
            answer = self._model.BaseFullScore(state, self._words[word], out := self._new_state())
            is_end = word == self.vocabulary.end_id
            return LN_10 * answer.log_prob, self.start if is_end else out, answer.ngram_length

        return step

    def next_log_probs(self, states: Sequence[State]) -> Doubles:
        score, out = self._model.BaseScore, self._new_state()
        return np.array([[LN_10 * score(x, word, out) for word in self._words] for x in states])


def is_foreign(path: Path) -> bool:
    if not path.is_file():
        return False
    head, _ = _unpacked(path, str(path))
    return head.startswith(_BINARY) or bool(_DATA.search(head))


def _source_of(path: Path, name: str) -> Source:
    return Source(name, path, path.stat().st_size)


def _unpacked(path: Path, name: str) -> tuple[bytes, Iterator[bytes]]:
    source = _source_of(path, name)
    return unpack(source, source.blocks())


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


def _cause_of(error: Exception) -> str:
    """Return KenLM's own explanation, without its source location or the path of our copy."""
    cause = str(error).partition("' (")[2] or str(error)
    cause = cause.rpartition("'. ")[2].rpartition("Exception. ")[2]
    return re.sub(r" in /.*?(?= but there|$)", "", cause).strip("() \n")


def _as_kenlm_reads(head: bytes, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Return the contents of an ARPA file, in the only layout that KenLM accepts."""
    return blocks if _AS_KENLM_WRITES(head) else _respaced(_lines_of(blocks))


def _lines_of(blocks: Iterator[bytes]) -> Iterator[bytes]:
    return (x for chunk in split_chunks(blocks, 1 << 20) for x in chunk.data.split(b"\n"))


def _respaced(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Rewrite an ARPA file without comments, with tabs between its fields, and with two orders.

    Sphinx's and CMU's tools write comments first, and spaces where KenLM wants tabs. KenLM also
    refuses a model of unigrams alone, so that gets an empty section of bigrams.
    """
    next(filter(_DATA.match, lines), None)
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


def _words_in(path: Path, name: str) -> list[str]:
    """Return the words of an uncompressed model, and perhaps a few other strings.

    The kenlm module can test a word, but cannot list them.
    """
    with path.open("rb") as file:
        file.seek(0)  # On macOS, a path in /dev/fd opens where KenLM stopped reading.
        head = file.read(_WORD_COUNT.stop)
        if head.startswith(_BINARY):
            words = _words_of_binary(file, name, int.from_bytes(head[_WORD_COUNT], "little"))
        else:
            file.seek(0)
            rows = map(bytes.split, takewhile(lambda line: b"\\2-grams:" not in line, file))
            words = [row[1] for row in rows if len(row) > 1]
    try:
        # No text has a word with white space in it, which KenLM takes only to be ASCII's.
        return [word for word in map(bytes.decode, words) if word.split() == [word]]
    except UnicodeDecodeError as error:
        raise NceLmError(
            f"{name} has the word {error.object!r:.60}, which is not UTF-8. Convert its ARPA file, "
            "for example with iconv -f cp1252 -t utf-8."
        ) from None


def _words_of_binary(file: BinaryIO, name: str, count: int) -> list[bytes]:
    """Return the words that end a binary file. A NUL follows each, and <unk> is the first."""
    size = file.seek(0, os.SEEK_END)
    tail = b""
    while len(tail) < size:
        file.seek(max(size - 4 * len(tail) - _FIRST_TAIL_BYTES, 0))
        tail = file.read()
        start = len(tail)
        while (start := tail.rfind(b"<unk>\0", 0, start)) >= 0:
            words = tail[start:].split(b"\0")
            if len(words) >= count:
                return words
        if len(tail) > count * _MOST_BYTES_FOR_A_WORD:
            break
    raise NceLmError(f"{name} does not hold its words. Run build_binary again, without -v.")
