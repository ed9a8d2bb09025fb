"""A model's stored parts, and the one interface behind which machine code or torch runs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Context, LogZ, ModelConfig
from nce_lm.ngrams.evidence import Counts, Found
from nce_lm.ngrams.hashed import Hashed
from nce_lm.ngrams.trie import Trie
from nce_lm.nn.distributions import shortlist_weights
from nce_lm.stored.run import BEST, CONFIG, COUNTS, HEAD, Run
from nce_lm.stored.tensors import MISMATCH, Arrays
from nce_lm.text.encoding import EncodedText
from nce_lm.text.unknown import spelling_log_probs
from nce_lm.text.vocabulary import Vocabulary

Item = TypeVar("Item")
# What a backend remembers of a history. It is immutable and hashable.
State = Any
# From a state and a token to its log-probability, the next state, and the length of the longest
# n-gram that the counts have for it. After the end of a line comes the start of the next.
Step = Callable[[State, int], tuple[float, State, int]]

FOREIGN_STATE = "that is not a state of this model. Get one from its `start` or `advance`."


class Parts(NamedTuple):
    config: ModelConfig
    vocabulary: Vocabulary
    weights: Arrays  # packed or not
    counts: Counts | None = None
    head: Arrays | None = None
    # How often it expects each word, if it was trained further and so has left its vocabulary's.
    usage: NDArray[np.floating] | None = None

    def shortlist(self, size: int, phase: float = 0.5) -> NDArray[np.float32]:
        if self.usage is None:
            return shortlist_weights(self.vocabulary.unigram(), size, phase)
        order = np.argsort(-self.usage, kind="stable")
        return shortlist_weights(self.usage[order].astype(float), size, phase)[order.argsort()]

    @classmethod
    def of(cls, run: Run) -> "Parts":
        """Mapped, with the weights that did best on the held-out text."""
        config, vocabulary, report, head = run.config.model, run.vocabulary, run.report, None
        usage = None
        with run.reading(CONFIG):
            has_span = config.arch in ("transformer", "log-bilinear")
            for size in ["dim", "layers"] + ["span"] * has_span:
                if getattr(config, size) is None:
                    raise ValueError(f"it has no model.{size}")
        with run.reading(BEST):
            weights, facts = run.packed(BEST)
            if weights["network.projection.bias"].shape != (config.dim,):  # before it is allocated
                raise ValueError(MISMATCH)
            if facts["step"] != report.get("best_step", facts["step"]):
                raise ValueError("it is from another step than report.json names")
        if run.has_head:
            with run.reading(HEAD):
                head = run.tensors(HEAD).arrays
                usage = head.get("usage")
                if usage is not None and (usage.shape != (len(vocabulary),) or not usage.min() > 0):
                    raise ValueError(MISMATCH)
                head = {x: head[x].astype(np.float32, copy=False) for x in ("vectors", "offsets")}
                if head["vectors"].shape != (*head["offsets"].shape, config.dim) or not (
                    head["offsets"].ndim == 1 <= len(head["offsets"])
                ):
                    raise ValueError(MISMATCH)
        return cls(config, vocabulary, weights, stored_counts(run), head, usage)

    def head_file(self, head: Arrays) -> Arrays:
        return head if self.usage is None else head | {"usage": self.usage.astype(np.float32)}


class Way(NamedTuple):
    """How a score becomes a log-probability."""

    log_z: LogZ
    spells: bool = False  # whether a word that is out of vocabulary pays for its spelling
    shortlist_size: int = 0
    constant: float = 0.0  # for `mean`

    def spelling(self, ids: NDArray[np.int32]) -> NDArray[np.float64]:
        """What is added to each token's log-probability."""
        return self.spells * spelling_log_probs(ids)


class Answers(NamedTuple):
    """For some tokens of a text."""

    places: slice | NDArray[np.intp]
    log_probs: NDArray[np.float64]
    log_zs: NDArray[np.float32]
    reliances: NDArray[np.float32]  # how much of each probability comes from the softmax
    longest: NDArray[np.int32]  # the count of each one's longest n-gram, or 2 if that is less


class Backend(ABC):
    ranks = 1
    reach: int | None  # the most words of a history that the network sees
    start: State  # of a line

    @abstractmethod
    def answers(
        self, text: EncodedText, way: Way, context: Context = "line", found: Found | None = None
    ) -> Iterator[Answers]:
        """Every token once, on one of the ranks, in any order. `found` stands in for the counts."""

    @abstractmethod
    def stepper(self, way: Way) -> Step:
        """For one token at a time. Several threads may use it at once."""

    @abstractmethod
    def next_log_probs(self, state: State) -> NDArray[np.floating]:
        """Exactly, of every token."""

    def gather(self, value: Item) -> list[Item]:
        """From every rank."""
        return [value]


def in_order(backend: Backend, answers: Iterable[Answers], tokens: int) -> Answers:
    """All that the ranks have answered for a text of that many tokens."""
    kinds = np.float64, np.float32, np.float32, np.int32
    figures: Any = [np.empty(tokens, kind) for kind in kinds]
    for some in chain.from_iterable(backend.gather(list(answers))):
        for whole, part in zip(figures, some[1:], strict=True):
            whole[some.places] = part
    return Answers(slice(0, tokens), *figures)


def stored_counts(run: Run) -> Counts | None:
    if not (order := run.config.model.ngrams):
        return None
    arrays, size, end_id = run.tensors(COUNTS).arrays, len(run.vocabulary), run.vocabulary.end_id
    with run.reading(COUNTS):
        counts = Hashed(arrays, order, size, end_id) if "keys" in arrays else Trie(arrays, end_id)
        if (counts.order, counts.size) != (order, size):
            raise ValueError(MISMATCH)
    return counts
