"""A model's stored parts, and the one interface behind which machine code or torch runs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Context, LogZ, ModelConfig
from nce_lm.ngrams.evidence import Counts, Found
from nce_lm.ngrams.hashed import Hashed
from nce_lm.ngrams.trie import Trie
from nce_lm.stored.run import BEST, CONFIG, COUNTS, HEAD, Run
from nce_lm.stored.tensors import MISMATCH, Arrays
from nce_lm.text.encoding import EncodedText
from nce_lm.text.vocabulary import Vocabulary

Item = TypeVar("Item")


class Parts(NamedTuple):
    config: ModelConfig
    vocabulary: Vocabulary
    weights: Arrays  # packed or not
    counts: Counts | None = None
    head: Arrays | None = None

    @classmethod
    def of(cls, run: Run) -> "Parts":
        """Mapped, with the weights that did best on the held-out text."""
        config, vocabulary, report, head = run.config.model, run.vocabulary, run.report, None
        with run.reading(CONFIG):
            has_span = config.arch in ("transformer", "log-bilinear")
            for size in ["dim", "layers"] + ["span"] * has_span:
                if getattr(config, size) is None:
                    raise ValueError(f"it has no model.{size}")
        with run.reading(BEST):
            weights, facts = run.packed(BEST)
            if facts["step"] != report.get("best_step", facts["step"]):
                raise ValueError("it is from another step than report.json names")
        if run.has_head:
            with run.reading(HEAD):
                head = run.tensors(HEAD).arrays
                if head["vectors"].shape != (len(head["offsets"]), config.dim):
                    raise ValueError(MISMATCH)
        return cls(config, vocabulary, weights, stored_counts(run), head)


class Way(NamedTuple):
    """How a score becomes a log-probability."""

    log_z: LogZ
    penalty: float = 0.0  # in nats, on a word that is out of vocabulary
    shortlist_size: int = 0
    constant: float = 0.0  # for `mean`


class Answers(NamedTuple):
    """For some tokens of a text."""

    places: slice | NDArray[np.intp]
    log_probs: NDArray[np.float64]
    log_zs: NDArray[np.float32]
    reliances: NDArray[np.float32]  # how much of each probability comes from the softmax
    never: int = 0  # how many of their longest n-grams were never counted,
    once: int = 0  # and how many just once


class Backend(ABC):
    ranks = 1
    reach: int | None  # the most words of a history that the network sees

    @abstractmethod
    def answers(
        self, text: EncodedText, way: Way, context: Context = "line", found: Found | None = None
    ) -> Iterator[Answers]:
        """Every token once, on one of the ranks, in any order. `found` stands in for the counts."""

    def gather(self, value: Item) -> list[Item]:
        """From every rank."""
        return [value]


def stored_counts(run: Run) -> Counts | None:
    if not (order := run.config.model.ngrams):
        return None
    arrays, size, end_id = run.tensors(COUNTS).arrays, len(run.vocabulary), run.vocabulary.end_id
    with run.reading(COUNTS):
        counts = Hashed(arrays, order, size, end_id) if "keys" in arrays else Trie(arrays, end_id)
        if (counts.order, counts.size) != (order, size):
            raise ValueError(MISMATCH)
    return counts
