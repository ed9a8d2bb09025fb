"""A model's stored parts, and the one interface behind which the core or torch runs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Doubles, Floats, Ids, Indices
from nce_lm.config.schema import Context, LogZ, ModelConfig
from nce_lm.lm.fitting.gate import Gate
from nce_lm.lm.loading import load_counts
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.nce.shortlist import shortlist_weights
from nce_lm.storage.layout import BEST, CONFIG, LOG_Z_HEAD
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.storage.verification import expects_log_z_head
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.spelling import spelling_log_probs
from nce_lm.text.vocabulary import Vocabulary

Item = TypeVar("Item")
# What a backend remembers of a history. It is immutable and hashable.
State = Any
# From a state and a token to its log-probability, the next state, and the length of the longest
# n-gram that the counts have for it. After the end of a line comes the start of the next.
Step = Callable[[State, int], tuple[float, State, int]]
Advance = Callable[[State, str | bytes | int], tuple[float, State, int]]  # the same for a word

FOREIGN_STATE = "that is not a state of this model. Get one from its `start` or `advance`."


class Parts(NamedTuple):
    config: ModelConfig
    vocabulary: Vocabulary
    weights: Arrays  # packed or not
    counts: Trie | None = None
    head: Arrays | None = None
    # How often it expects each word, if it was trained further and so has left its vocabulary's.
    usage: NDArray[np.floating] | None = None

    def shortlist(self, method: "LogZMethod") -> Floats:
        size, phase = method.shortlist_size, method.phase
        if self.usage is None:
            return shortlist_weights(self.vocabulary.unigram(), size, phase)
        order = np.argsort(-self.usage, kind="stable")
        return shortlist_weights(self.usage[order].astype(float), size, phase)[order.argsort()]

    @classmethod
    def of(cls, run: StoredModel) -> "Parts":
        """Mapped, with the weights that did best on the held-out text."""
        config, vocabulary, report, head = run.config.model, run.vocabulary, run.report, None
        usage = None
        with run.reading(CONFIG):
            has_span = config.arch in ("transformer", "log-bilinear")
            for size in ["dim", "layers"] + ["span"] * has_span:
                if getattr(config, size) is None:
                    raise ValueError(f"it has no model.{size}")
        with run.reading(BEST):
            weights, facts = run.tensors(BEST)
            if weights["network.projection.bias"].shape != (config.dim,):  # before it is allocated
                raise ValueError(MISMATCH)
            if facts["step"] != report.get("best_step", facts["step"]):
                raise ValueError("it is from another step than report.json names")
        if expects_log_z_head(run):
            with run.reading(LOG_Z_HEAD):
                head = run.tensors(LOG_Z_HEAD).arrays
                usage = head.get("usage")
                if usage is not None and (usage.shape != (len(vocabulary),) or not usage.min() > 0):
                    raise ValueError(MISMATCH)
                head = {x: head[x].astype(np.float32, copy=False) for x in ("vectors", "offsets")}
                if head["vectors"].shape != (*head["offsets"].shape, config.dim) or not (
                    head["offsets"].ndim == 1 <= len(head["offsets"])
                ):
                    raise ValueError(MISMATCH)
        return cls(config, vocabulary, weights, load_counts(run), head, usage)

    def head_file(self, head: Arrays) -> Arrays:
        return head if self.usage is None else head | {"usage": self.usage.astype(np.float32)}


class LogZMethod(NamedTuple):
    """How a score becomes a log-probability."""

    log_z: LogZ
    spells: bool = False  # whether a word that is out of vocabulary pays for its spelling
    shortlist_size: int = 0
    constant: float = 0.0  # for `mean`
    phase: float = 0.5  # picks the shortlist

    def spelling(self, ids: Ids) -> Doubles:
        """What is added to each token's log-probability."""
        return self.spells * spelling_log_probs(ids)


class TokenScores(NamedTuple):
    """For some tokens of a text."""

    places: slice | Indices
    log_probs: Doubles
    log_zs: Floats
    reliances: Floats  # how much of each probability comes from the softmax
    longest: Ids  # the count of each one's longest n-gram, or 2 if that is less

    @classmethod
    def empty(cls, places: slice) -> "TokenScores":
        kinds = np.float64, np.float32, np.float32, np.int32
        return cls._make([places, *(np.empty(places.stop - places.start, x) for x in kinds)])


class Softmax(NamedTuple):
    """The network alone, for each token of a text."""

    hidden: Floats
    log_probs: Doubles
    log_zs: Floats


class Backend(ABC):
    ranks = 1
    reach: int | None  # the most words of a history that the network sees
    start: State  # of a line

    @abstractmethod
    def answers(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        found: Matches | None = None,
    ) -> Iterator[TokenScores]:
        """Every token once, on one of the ranks, in any order. `found` stands in for the counts."""

    @abstractmethod
    def stepper(self, method: LogZMethod) -> Step:
        """For one token at a time. Several threads may use it at once."""

    @abstractmethod
    def next_log_probs(self, states: Sequence[State]) -> NDArray[np.floating]:
        """[states, V]: exactly, of every token."""

    def gather(self, value: Item) -> list[Item]:
        """From every rank."""
        return [value]


class Network(Backend):
    """A single model of ours."""

    parts: Parts

    @property
    @abstractmethod
    def weights(self) -> Arrays:
        """As they are now, with none packed."""

    @abstractmethod
    def softmax(self, text: EncodedText, method: LogZMethod, context: Context = "line") -> Softmax:
        """On every rank."""

    @abstractmethod
    def read(self, latest: Ids, memory: Any) -> tuple[Floats, Any]:
        """Reads the last of each row's `latest` words. Gives the hidden vectors, and what is
        remembered for the next call. That is None at first.
        """

    @abstractmethod
    def unpacked(self, state: State) -> tuple[Ids, Any]:
        """As `read` takes it."""

    def output_layer(self, words: Any = slice(None)) -> tuple[Floats, Floats]:
        """Their vectors, and the parts of their scores that need no history."""
        weights = self.weights
        table = weights.get("untied_words.weight", weights["words.weight"])
        return table[words], weights["log_unigram"][words] - weights["gamma"]

    def blank_history(self, rows: int) -> Ids:
        """The `latest` words at the start of a line."""
        config = self.parts.config
        reach = max(config.ngrams or 1, config.span or 1)
        return np.full((rows, reach), self.parts.vocabulary.end_id, np.int32)

    def distributions(self, hidden: Floats, latest: Ids) -> Floats:
        """[rows, V]: the exact log-probability of every token after each."""
        vectors, offsets = self.output_layer()
        scores: Floats = hidden @ vectors.T + offsets
        scores -= scores.max(1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(1, np.float64, keepdims=True))
        if counts := self.parts.counts:
            marks = (self.parts.vocabulary.end_id, 0)  # any word will do after each
            text = np.pad(latest, ((0, 0), (1, 1)), constant_values=((0, 0), marks))
            places = np.arange(text.shape[1] - 1, text.size, text.shape[1])
            found = counts.look_up_places(text.ravel(), places)
            shares = Gate(self.weights, hidden, found).shares
            scores += np.log(shares[:, :1])
            seen = np.nonzero(counted := counts.spread(found, shares[:, 1:]))
            scores[seen] = np.logaddexp(scores[seen], np.log(counted[seen]))
        return scores

    def next_log_probs(self, states: Sequence[State]) -> Floats:
        latest, hidden = self.blank_history(len(states)), []
        for row, (words, memory) in zip(latest, map(self.unpacked, states), strict=True):
            hidden.append(self.read(words, memory)[0])
            row[-words.size :] = words[0, -len(row) :]
        return self.distributions(np.concatenate(hidden), latest)


def in_order(backend: Backend, answers: Iterable[TokenScores], tokens: int) -> TokenScores:
    """All that the ranks have answered for a text of that many tokens."""
    whole: Any = TokenScores.empty(slice(0, tokens))
    for some in chain.from_iterable(backend.gather(list(answers))):
        if isinstance(some.places, slice) and some.places == whole.places:
            return some
        for array, part in zip(whole[1:], some[1:], strict=True):
            array[some.places] = part
    return TokenScores._make(whole)
