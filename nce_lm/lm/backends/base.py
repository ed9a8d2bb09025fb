"""The interface through which the rest of the program gets a model's probabilities.

Token ids are those of `Vocabulary.encode_for_scoring`. An unknown word has a negative id, whose
bits are the float32 log-probability of its spelling. Log-probabilities are natural logarithms.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Booleans, Doubles, Floats, Ids, Indices
from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import Context, LogZ
from nce_lm.lm.model import ScoringModel
from nce_lm.lm.ngrams.counts import TokenCounts
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.spelling import spelling_log_probs

if TYPE_CHECKING:
    from nce_lm.devices.torch_runtime import TorchRuntime

Item = TypeVar("Item")

# What a backend remembers of a history. It is immutable and hashable, and only the backend that
# made it can read it.
State = Any
# Takes a state and a token's id. Returns the token's log-probability, the state after it, and the
# length of the longest counted n-gram that ends with it. After </s> comes the start of a new line.
StepFunction = Callable[[State, int], tuple[float, State, int]]
# The same for a whole word, which may be given as its text or as an id.
AdvanceFunction = Callable[[State, str | bytes | int], tuple[float, State, int]]
# Takes some states. Returns, for each, ln of the probability that the next token is in some set.
SetFunction = Callable[[Sequence[State]], Doubles]

FOREIGN_STATE = "that is not a state of this model. Get one from its `start` or `advance`."


class Compute(NamedTuple):
    """The resources that a backend may use. With no `runtime`, the backend is the C++ core."""

    threads: int
    runtime: "TorchRuntime | None" = None  # The device and the ranks, if torch has been started.
    # Whether the core may multiply in int8 when ln Z comes from the ln Z head. The head's error is
    # far larger than int8's.
    allows_int8: bool = True


class LogZMethod(NamedTuple):
    """How a token's score s becomes a log-probability, s - ln Z. `log_z.py` chooses one."""

    log_z: LogZ  # "exact", "shortlist", "learnt" (by the ln Z head) or "mean" (a constant).
    charges_spelling: bool = False  # Whether an unknown word pays for its spelling too.
    shortlist_size: int = 0  # How many words "shortlist" sums over. See `nce/shortlist.py`.
    constant: float = 0.0  # The ln Z of "mean".
    shortlist_phase: float = 0.5  # From 0 to 1. Each value selects a different shortlist.

    def spelling_log_probs(self, ids: Ids) -> Doubles:
        """Return what is added to each token's log-probability, which is 0 for a known word."""
        if self.charges_spelling:
            return spelling_log_probs(ids)
        return np.zeros(ids.shape)


class TokenScores(NamedTuple):
    """The results for some tokens of a text. Each array has one value for each of them."""

    positions: slice | Indices  # Where they are in the text.
    log_probs: Doubles
    log_zs: Floats
    softmax_posteriors: Floats  # The fraction of the probability that came from the softmax.
    # How often the corpus has the token's full-length n-gram: 0, 1, or 2 for more than once. That
    # n-gram has as many words as the model's order, or fewer near the start of a line.
    longest_ngram_counts: Ids

    @classmethod
    def allocate(cls, positions: slice) -> "TokenScores":
        """Return uninitialised arrays for those tokens."""
        size = positions.stop - positions.start
        return cls(
            positions,
            log_probs=np.empty(size, np.float64),
            log_zs=np.empty(size, np.float32),
            softmax_posteriors=np.empty(size, np.float32),
            longest_ngram_counts=np.empty(size, np.int32),
        )


class Backend(ABC):
    """Computes the probabilities of one model, for whole texts or a token at a time.

    Under torchrun every rank has a backend. All must make the same calls, and they share the work.
    """

    model: ScoringModel
    compute: Compute
    start_state: State  # The state at the start of a line.
    max_history: int | None  # The most tokens that the network looks back, or None for no limit.
    num_ranks = 1

    @abstractmethod
    def score_in_batches(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        given_counts: TokenCounts | None = None,
    ) -> Iterator[TokenScores]:
        """Yield the scores of this rank's part of the text, in any order.

        A history starts afresh at each line or, if the context is "stream", at each document.
        The model looks up the counts of each token's n-grams itself, unless there are
        `given_counts`, as leave-one-out scoring gives its corrected ones.
        """

    @abstractmethod
    def step_function(self, method: LogZMethod) -> StepFunction:
        """Return a function that scores one token after a state. Threads may share it."""

    @abstractmethod
    def next_log_probs(self, states: Sequence[State]) -> NDArray[np.floating]:
        """Return the exact distribution of the token after each state, as [states, vocabulary]."""

    def next_set_function(self, is_member: Booleans) -> SetFunction:
        """Return a function that sums `next_log_probs` over the set of tokens that are marked."""

        def set_log_probs(states: Sequence[State]) -> Doubles:
            probs = np.exp(self.next_log_probs(states)[:, is_member], dtype=np.float64)
            log_probs: Doubles = np.log(probs.sum(axis=1))
            return log_probs

        return set_log_probs

    @property
    def for_single_tokens(self) -> "Backend":
        """The backend of the same model that is quickest when tokens come one at a time."""
        return self

    @property
    @abstractmethod
    def without_history_cache(self) -> "Backend":
        """The backend of the same model in which the history cache always stays empty.

        It gives a text no credit for repeating its own words.
        """

    def gather(self, value: Item) -> list[Item]:
        """Return the values that all the ranks have passed in."""
        return [value]

    def score(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        given_counts: TokenCounts | None = None,
    ) -> TokenScores:
        """Return the scores of the whole text, in order. See `score_in_batches`."""
        batches = self.score_in_batches(text, method, context, given_counts)
        return self.join_batches(batches, len(text.ids))

    def join_batches(self, batches: Iterable[TokenScores], num_tokens: int) -> TokenScores:
        """Put the batches of all the ranks together, in the order of their text."""
        everything = slice(0, num_tokens)
        joined = TokenScores.allocate(everything)
        for batch in chain.from_iterable(self.gather(list(batches))):
            positions = batch.positions
            if isinstance(positions, slice) and positions == everything:
                return batch
            joined.log_probs[positions] = batch.log_probs
            joined.log_zs[positions] = batch.log_zs
            joined.softmax_posteriors[positions] = batch.softmax_posteriors
            joined.longest_ngram_counts[positions] = batch.longest_ngram_counts
        return joined

    def refuse_non_finite(self, value: float) -> None:
        """Raise NceLmError if a figure that was computed from the model is infinite or NaN."""
        if not math.isfinite(value):
            raise NceLmError(
                f"a score is {value}: the weights in {self.model.source.path} are damaged or have "
                "diverged. Copy the run folder again, or train anew."
            )
