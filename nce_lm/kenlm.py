"""The `kenlm` module's names, so that a script needs to change only its import and its model.

Scores are log₁₀, as there.
"""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import total_ordering
from typing import Any, NamedTuple

from nce_lm.api.model import load
from nce_lm.base.errors import NceLmError
from nce_lm.base.logarithms import LN_10, perplexity_from_nats
from nce_lm.base.properties import cached_property
from nce_lm.io.cleaning import clean_string
from nce_lm.io.files import PathLike
from nce_lm.io.normalising import without_invisibles
from nce_lm.io.symbols import END, START
from nce_lm.lm.backends.base import AdvanceFunction
from nce_lm.lm.decoding.states import FRAGMENT
from nce_lm.lm.scoring.options import ScoringOptions
from nce_lm.lm.scoring.scorer import Scorer

__all__ = [
    "ARPALoadComplain",
    "Config",
    "FullScoreReturn",
    "LanguageModel",
    "LoadMethod",
    "Model",
    "State",
]

LoadMethod = IntEnum(
    "LoadMethod", "LAZY POPULATE_OR_LAZY POPULATE_OR_READ READ PARALLEL_READ", start=0
)
ARPALoadComplain = IntEnum("ARPALoadComplain", "ALL EXPENSIVE NONE", start=0)


@dataclass
class Config:
    """It has no effect: a model is always mapped, and in silence."""

    load_method: int = LoadMethod.POPULATE_OR_READ
    show_progress: bool = True
    arpa_complain: int = ARPALoadComplain.ALL


class FullScoreReturn(NamedTuple):
    log_prob: float
    ngram_length: int
    oov: bool


@total_ordering
class State:
    """What a model remembers of the words so far. A new one is the null context."""

    __slots__ = ("_own",)

    def __init__(self) -> None:
        self._own: Hashable = FRAGMENT

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._own == other._own

    def __lt__(self, other: "State") -> bool:
        """In an order with no meaning, so that a heap can break its ties."""
        return hash(self) < hash(other)

    def __hash__(self) -> int:
        return hash(self._own)

    def __copy__(self) -> "State":
        (copy := State())._own = self._own
        return copy

    def __deepcopy__(self, memo: object = None) -> "State":
        return self.__copy__()


class _UnreadableError(NceLmError, OSError):
    """The `kenlm` module raises an OSError."""


class Model:
    """A run's folder, an exported file or a mixture."""

    def __init__(self, path: PathLike | bytes, config: Config | None = None) -> None:
        self.path = os.fsencode(os.path.abspath(path))  # noqa: PTH100
        try:
            self._model = load(os.fsdecode(path), device="cpu")
        except NceLmError as error:
            raise _UnreadableError(str(error)) from None
        self.order = self._model._backend.model.order

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __repr__(self) -> str:
        return f"<Model from {os.path.basename(self.path)!r}>"  # noqa: PTH119

    def __contains__(self, word: str | bytes) -> bool:
        return word in ("<s>", b"<s>") or word in self._model

    def score(self, sentence: str | bytes, bos: bool = True, eos: bool = True) -> float:
        if bos and eos and type(sentence) is str and sentence.isascii() and "s>" not in sentence:
            # The same, but sooner.
            text = clean_string(sentence.replace("\n", " "), "the sentence")
            if figures := self._scorer.try_shortcut(text or b"\n"):
                return figures[0] / LN_10
            return self._model.score([text.decode()])[0].log10_prob
        line, bos, eos = _without_marks(sentence, bos, eos)
        return self._model.score(line, bos=bos, eos=eos).log_prob / LN_10

    def perplexity(self, sentence: str | bytes) -> float:
        """For each word and the end mark, whatever the model's tokens are."""
        words = self._words_of(_without_marks(sentence, True, True)[0])
        return perplexity_from_nats(-LN_10 * self.score(sentence), len(words) + 1)

    def full_scores(
        self, sentence: str | bytes, bos: bool = True, eos: bool = True
    ) -> Iterator[tuple[float, int, bool]]:
        """For each word: its score, the length of the n-gram found, and whether it is unknown."""
        line, bos, eos = _without_marks(sentence, bos, eos)
        # With a space, a mark inside the line is an unknown word, as it is to `score`.
        words = [f" {x}" if x == END else x for x in self._words_of(line)]
        state = self._model.start(bos=bos)
        for most, word in enumerate(words + [END] * bool(eos), 1 + bool(bos)):
            log_prob, state, length = self._advance(state, word)
            yield log_prob / LN_10, min(length, most), word not in self

    def BeginSentenceWrite(self, state: State) -> None:
        state._own = self._model.start()

    def NullContextWrite(self, state: State) -> None:
        state._own = FRAGMENT

    def BaseScore(self, in_state: State, word: str | bytes, out_state: State) -> float:
        log_prob, out_state._own, _ = self._advance(in_state._own, word)
        return log_prob / LN_10

    def BaseFullScore(
        self, in_state: State, word: str | bytes, out_state: State
    ) -> FullScoreReturn:
        log_prob, out_state._own, length = self._advance(in_state._own, word)
        return FullScoreReturn(log_prob / LN_10, length, word not in self)

    def _words_of(self, line: str) -> list[str]:
        is_lax = self._model._backend.model.config.text.normalise
        return (without_invisibles(line) if is_lax else line).split()

    @cached_property
    def _scorer(self) -> Scorer:
        return self._model._scorer(ScoringOptions())

    @cached_property
    def _advance(self) -> AdvanceFunction:
        return self._model._advance


LanguageModel = Model


def _without_marks(sentence: str | bytes, bos: bool, eos: bool) -> tuple[str, bool, bool]:
    """A mark that is spelt out stands for its argument."""
    text = sentence.decode(errors="replace") if isinstance(sentence, bytes) else sentence
    line = text.replace("\n", " ").strip()
    bare = line
    while bare != (less := bare.removeprefix(START).removesuffix(END).strip()):
        bare = less
    return bare, bos or line.startswith(START), eos or line.endswith(END)
