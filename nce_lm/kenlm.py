"""A stand-in for the `kenlm` module, so that a script needs to change only its import and model.

The names, the arguments and the log₁₀ scores are all as in that module. Decoders call `BaseScore`
for every word of every hypothesis, so this module goes straight to the private parts of
`nce_lm.Model`, as the package's other adapters do (see `nce_lm/decoders/__init__.py`).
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
from nce_lm.lm.decoding.states import FRAGMENT_START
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


class LoadMethod(IntEnum):
    """The values of `Config.load_method`."""

    LAZY = 0
    POPULATE_OR_LAZY = 1
    POPULATE_OR_READ = 2
    READ = 3
    PARALLEL_READ = 4


class ARPALoadComplain(IntEnum):
    """The values of `Config.arpa_complain`."""

    ALL = 0
    EXPENSIVE = 1
    NONE = 2


@dataclass
class Config:
    """KenLM's options for loading. They have no effect: a model is always mapped into memory."""

    load_method: int = LoadMethod.POPULATE_OR_READ
    show_progress: bool = True
    arpa_complain: int = ARPALoadComplain.ALL


class FullScoreReturn(NamedTuple):
    """The result of `Model.BaseFullScore`."""

    log_prob: float  # In log₁₀.
    ngram_length: int  # Of the longest counted n-gram that ends with the word.
    oov: bool  # Whether the word is out of the vocabulary.


@total_ordering
class State:
    """What a model remembers of the words so far. A new one is the null context, with no history.

    KenLM's calls write into a state, so this is a mutable holder for one of our immutable states.
    """

    __slots__ = ("_value",)

    def __init__(self) -> None:
        self._value: Hashable = FRAGMENT_START

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._value == other._value

    def __lt__(self, other: "State") -> bool:
        """Compare in an order that has no meaning, so that a heap can break its ties."""
        return hash(self) < hash(other)

    def __hash__(self) -> int:
        return hash(self._value)

    def __copy__(self) -> "State":
        copy = State()
        copy._value = self._value
        return copy

    def __deepcopy__(self, memo: object = None) -> "State":
        return self.__copy__()


class _UnreadableError(NceLmError, OSError):
    """A model cannot be loaded. Scripts that were written for KenLM catch an OSError."""


class Model:
    """A language model from a run folder or an exported file, with the calls of `kenlm.Model`.

    Wherever a call takes them, `bos` and `eos` say whether the sentence has <s> before it and </s>
    after it.
    """

    def __init__(self, path: PathLike | bytes, config: Config | None = None) -> None:
        try:
            self._model = load(os.fsdecode(path), device="cpu")
        except NceLmError as error:
            raise _UnreadableError(str(error)) from None
        self.path = os.fsencode(os.path.abspath(self._model.path))  # noqa: PTH100
        model_data = self._model._backend.model
        self.order = model_data.order
        # The core has a `BaseScore` that runs no Python. It stands in, unless a subclass has one.
        can_step = not model_data.config.text.reverse
        if can_step and type(self).BaseScore is Model.BaseScore and self._model._core_stepper:
            self.BaseScore = self._model._core_stepper.base_score  # type: ignore[method-assign]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __repr__(self) -> str:
        return f"<Model from {os.path.basename(self.path)!r}>"  # noqa: PTH119

    def __contains__(self, word: str | bytes) -> bool:
        # KenLM's vocabulary has <s>. Ours does not, since it is never predicted.
        return word in ("<s>", b"<s>") or word in self._model

    def score(self, sentence: str | bytes, bos: bool = True, eos: bool = True) -> float:
        """Return the sentence's log₁₀ probability."""
        # The usual sentence gets the same score by a quicker way, since it needs no preparation:
        # ASCII has no invisible characters to remove, and without "s>" there is no <s> or </s>.
        if bos and eos and type(sentence) is str and sentence.isascii() and "s>" not in sentence:
            clean_text = clean_string(sentence.replace("\n", " "), "the sentence")
            # The shortcut scores one short line in a single call to the C++ core. It gives None
            # for a text or a model that it cannot score. An empty sentence is a blank line.
            figures = self._scorer.try_shortcut(clean_text or b"\n")
            if figures is not None:
                log_prob, _num_tokens, _num_oov, _token_log_probs = figures
                return log_prob / LN_10
            # It is passed in a list, since `score` would try the shortcut again for a string.
            return self._model.score([clean_text.decode()])[0].log10_prob
        line, bos, eos = _strip_line_marks(sentence, bos, eos)
        return self._model.score(line, bos=bos, eos=eos).log_prob / LN_10

    def perplexity(self, sentence: str | bytes) -> float:
        """Return the perplexity over the sentence's words and </s>, whatever the model's tokens."""
        line, _, _ = _strip_line_marks(sentence, bos=True, eos=True)
        num_predictions = len(self._split_words(line)) + 1
        return perplexity_from_nats(-LN_10 * self.score(sentence), num_predictions)

    def full_scores(
        self, sentence: str | bytes, bos: bool = True, eos: bool = True
    ) -> Iterator[tuple[float, int, bool]]:
        """Yield the fields of a `FullScoreReturn` for each word, and then for </s> if `eos`."""
        line, bos, eos = _strip_line_marks(sentence, bos, eos)
        # A </s> inside the line is an unknown word, as it is to `score`. With a space before it,
        # `advance` does not take it for the end of the line.
        words = [f" {word}" if word == END else word for word in self._split_words(line)]
        if eos:
            words.append(END)
        state = self._model.start(bos=bos)
        # KenLM's n-grams are never longer than the words so far, with one <s> before them.
        for max_ngram_length, word in enumerate(words, start=2 if bos else 1):
            log_prob, state, ngram_length = self._advance(state, word)
            yield log_prob / LN_10, min(ngram_length, max_ngram_length), word not in self

    def BeginSentenceWrite(self, state: State) -> None:
        """Set the state to the start of a sentence."""
        state._value = self._model.start()

    def NullContextWrite(self, state: State) -> None:
        """Set the state to have no history, as at the start of a fragment."""
        state._value = FRAGMENT_START

    def BaseScore(self, in_state: State, word: str | bytes, out_state: State) -> float:
        """Return the word's log₁₀ probability after `in_state`, and set `out_state` to follow it.

        The two states may be the same object.
        """
        log_prob, out_state._value, _ = self._advance(in_state._value, word)
        return log_prob / LN_10

    def BaseFullScore(
        self, in_state: State, word: str | bytes, out_state: State
    ) -> FullScoreReturn:
        """Do as `BaseScore` does, but return the n-gram's length and the word's status too."""
        log_prob, out_state._value, ngram_length = self._advance(in_state._value, word)
        return FullScoreReturn(log_prob / LN_10, ngram_length, word not in self)

    def _split_words(self, line: str) -> list[str]:
        if self._model._backend.model.config.text.normalise:
            line = without_invisibles(line)
        return line.split()

    @cached_property
    def _scorer(self) -> Scorer:
        return self._model._scorer(ScoringOptions())

    @cached_property
    def _advance(self) -> AdvanceFunction:
        return self._model._advance


# The `kenlm` module has both names.
LanguageModel = Model


def _strip_line_marks(sentence: str | bytes, bos: bool, eos: bool) -> tuple[str, bool, bool]:
    """Return the sentence as one line without <s> and </s> at its ends, and then `bos` and `eos`.

    A mark that was written out makes its flag true. It counts once, however often it was written.
    """
    text = sentence.decode(errors="replace") if isinstance(sentence, bytes) else sentence
    line = text.replace("\n", " ").strip()
    bos = bos or line.startswith(START)
    eos = eos or line.endswith(END)
    while line.startswith(START) or line.endswith(END):
        line = line.removeprefix(START).removesuffix(END).strip()
    return line, bos, eos
