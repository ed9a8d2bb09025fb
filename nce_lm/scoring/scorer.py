"""Scores records, each from a fresh start."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.corpus.coverage import Coverage
from nce_lm.corpus.encoding import EncodedText, split_tokens
from nce_lm.corpus.marks import END, LINE_END
from nce_lm.corpus.tokenizers import Tokenizer
from nce_lm.corpus.vocabulary import OUT_OF_VOCABULARY
from nce_lm.errors import NceLmError
from nce_lm.scoring.evaluation import Evaluator
from nce_lm.scoring.overlap import Overlap

LN_10 = math.log(10)


@dataclass(frozen=True)
class Scores:
    """Of a batch of records. One that was skipped has a single token, with a score of NaN."""

    text: bytes
    tokenizer: Tokenizer
    ids: NDArray[np.int32]
    token_log_probs: NDArray[np.float64]
    edges: NDArray[np.intp]  # of the records, among the tokens

    @cached_property
    def log_probs(self) -> NDArray[np.float64]:
        return np.add.reduceat(self.token_log_probs, self.edges[:-1])

    @property
    def token_counts(self) -> NDArray[np.intp]:
        return np.diff(self.edges)

    @property
    def oov_counts(self) -> NDArray[np.intp]:
        return np.add.reduceat(self.ids == OUT_OF_VOCABULARY, self.edges[:-1], dtype=np.intp)

    @property
    def perplexities(self) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return np.exp(-self.log_probs / self.token_counts)

    def tokens(self) -> Iterator[str]:
        """Split again on demand: as strings, a long line's tokens would fill the memory."""
        tokens = chain.from_iterable(split_tokens(self.text, self.tokenizer))
        return (END if token == LINE_END else token for token in tokens)

    def differences(self, against: "Scores") -> NDArray[np.float64]:
        """Moore and Lewis's cross-entropy difference, in log₁₀ units for each of these tokens.

        One count divides both sides, so the other model may have another tokenizer.
        """
        return (against.log_probs - self.log_probs) / (LN_10 * self.token_counts)


class Scorer:
    def __init__(self, evaluator: Evaluator, tokenizer: Tokenizer, run: Path) -> None:
        self.evaluator = evaluator
        self.coverage = Coverage(evaluator.vocabulary)
        self._overlap = Overlap()
        self._tokenizer = tokenizer
        self._run = run

    def __call__(self, texts: Sequence[bytes | None]) -> Scores:
        """Of one or more clean texts. One with no line is scored as a blank line."""
        records = [text or b"\n" for text in texts]
        text = b"".join(records)
        ids = np.concatenate([*map(self.coverage.ids_of, split_tokens(text, self._tokenizer))])
        self.coverage.count(ids)
        line_ends = np.flatnonzero(ids == self.evaluator.vocabulary.end_id) + 1
        last_lines = np.cumsum([record.count(b"\n") for record in records]) - 1
        edges = np.append(0, line_ends[last_lines])
        log_probs = np.empty(len(ids))
        encoded = EncodedText(ids, np.zeros(1, np.int64), len(text))
        for scored in self.evaluator.score_tokens(encoded):
            log_probs[scored.places] = scored.log_probs
            if scored.mixture:
                self._overlap.add(scored.mixture)
        self._overlap.warn(f"the text that {self._run} is scoring")
        refuse_non_finite(float(log_probs.sum()), self._run)
        log_probs[edges[:-1][[text is None for text in texts]]] = math.nan
        return Scores(text, self._tokenizer, ids, log_probs, edges)


def refuse_non_finite(value: float, run: Path) -> None:
    if not math.isfinite(value):
        raise NceLmError(
            f"a score is {value}: the weights in {run} are damaged or have diverged. "
            "Copy the run folder again, or train anew."
        )
