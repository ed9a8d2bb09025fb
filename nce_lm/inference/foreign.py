"""An ARPA or KenLM file as a part of a mixture, through the `kenlm` module."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import numpy as np

from nce_lm.arrays import Doubles
from nce_lm.config.schema import Context
from nce_lm.corpus.cache import new_draft, using_cache
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.errors import NceLmError, needing_extra
from nce_lm.inference.backend import Backend, LogZMethod, State, Step, TokenScores
from nce_lm.ngrams.counts import Matches
from nce_lm.sources.clean import END, START, split_chunks
from nce_lm.sources.files import Source, unpack
from nce_lm.units import LN_10

_BINARY = b"mmap lm http://kheafield.com/code"
_WORD_COUNT = slice(108, 116)  # in a binary's header
_UNK = "<unk>"
_DATA = re.compile(rb"(?m)^\W*\\data\\\s*$")
_AS_KENLM_WRITES = re.compile(rb"\\data\\\n(ngram \d+=\d+\n)+\n\\1-grams:\n\S+\t\S+[\t\n]").match


class Foreign(Backend):
    """It is given no word that it lacks."""

    def __init__(self, path: Path, name: str) -> None:
        with needing_extra("kenlm", "ufal-kenlm", f"{name} is an ARPA or KenLM file, and so"):
            import kenlm
        config = kenlm.Config()
        config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        with _plain(path, name) as plain:
            try:
                self._model = model = kenlm.Model(os.fsencode(plain), config)
                listed = _words_in(plain, name)
            except (OSError, ValueError) as error:
                cause = str(error).rpartition("'. ")[2].rpartition("Exception. ")[2].strip("() \n")
                raise NceLmError(
                    f"{name} is damaged or cut short: KenLM cannot read it ({cause:.300})."
                ) from None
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


def _unpacked(path: Path, name: str) -> tuple[bytes, Iterator[bytes]]:
    source = Source(name, path, path.stat().st_size)
    return unpack(source, source.blocks())


@contextmanager
def _plain(path: Path, name: str) -> Iterator[Path]:
    """The file, or a copy that the module can read: most of its builds undo no compression."""
    head, blocks = _unpacked(path, name)
    is_usual = head.startswith(_BINARY) or _AS_KENLM_WRITES(head)
    with path.open("rb") as file:
        if is_usual and file.read(len(head)) == head:
            yield path
            return
    with using_cache(), new_draft() as folder:
        with (folder / "model").open("wb") as copy:
            copy.writelines(blocks if is_usual else _respaced(_lines_of(blocks)))
        yield folder / "model"


def _lines_of(blocks: Iterator[bytes]) -> Iterator[bytes]:
    return (x for chunk in split_chunks(blocks, 1 << 20) for x in chunk.data.split(b"\n"))


def _respaced(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Sphinx's and CMU's tools write comments first, and spaces where KenLM wants tabs."""
    order = 0
    next(filter(_DATA.match, lines), None)
    yield b"\\data\\\n"
    for row in filter(None, map(bytes.split, lines)):
        if row[0].startswith(b"\\"):
            yield b"\n%b\n" % row[0]
            if row[0] == b"\\end\\":
                return
            order += 1
        elif order:
            yield b"\t".join([row[0], b" ".join(row[1 : order + 1]), *row[order + 1 :]]) + b"\n"
        else:
            yield b"%b %b\n" % (row[0], b"".join(row[1:]))


def _words_in(path: Path, name: str) -> list[str]:
    """And perhaps a few other strings. The module can test a word, but cannot list them."""
    head, blocks = _unpacked(path, name)
    if head.startswith(_BINARY):
        words = _words_of_binary(path, name, int.from_bytes(head[_WORD_COUNT], "little"))
    else:
        rows = map(bytes.split, takewhile(lambda x: b"\\2-grams:" not in x, _lines_of(blocks)))
        words = [row[1] for row in rows if len(row) > 1]
    try:
        # No text has a word with white space in it, which KenLM takes only to be ASCII's.
        return [word for word in map(bytes.decode, words) if word.split() == [word]]
    except UnicodeDecodeError as error:
        raise NceLmError(
            f"{name} has the word {error.object!r:.60}, which is not UTF-8. Convert its ARPA file, "
            "for example with iconv -f cp1252 -t utf-8."
        ) from None


def _words_of_binary(path: Path, name: str, count: int) -> list[bytes]:
    """They end the file, each with a NUL after it, and <unk> is the first."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = len(data)
        while (start := data.rfind(b"<unk>\0", 0, start)) >= 0:
            if len(words := data[start:].split(b"\0")) >= count:
                return words
    raise NceLmError(f"{name} does not hold its words. Run build_binary again, without -v.")
