"""Scores as Python's callers get them."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain, compress, pairwise, repeat
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from nce_lm.base.errors import ConfigError, NceLmError, suggest
from nce_lm.base.units import LN_2, LN_10, perplexity_of
from nce_lm.base.workers import batched_by_size, cached_property
from nce_lm.io.cleaning import clean_string
from nce_lm.io.records import BATCH_BYTES
from nce_lm.lm.scoring.filter_measures import are_repetitive, figures_of
from nce_lm.lm.scoring.own_corpus import OwnCorpusGuard
from nce_lm.lm.scoring.scorer import Scorer, Scores, tokens_of
from nce_lm.text.tokenizers import Tokenizer

Errors = Literal["strict", "skip"]
Measure = Literal["perplexity", "bits-per-byte"]


def _derived(figure: Callable[[Any], float | None]) -> Any:
    return field(default=cached_property(figure), init=False, repr=False, compare=False)


@dataclass(frozen=True)
class Score:
    """Of one text, its end mark included."""

    log_prob: float  # the natural logarithm
    tokens: int
    oov: int
    # Fields, so that a table of scores has them as columns. They are worked out when asked for.
    log10_prob: float = _derived(lambda x: x.log_prob / LN_10)
    perplexity: float = _derived(lambda x: perplexity_of(-x.log_prob, max(x.tokens, 1)))
    bits_per_byte: float = _derived(lambda x: -x.log_prob / LN_2 / max(len(x._source[1]), 1))
    repetition: float | None = _derived(lambda _: None)  # the share of its cost that a memory saves
    # Its tokens' figures as float64, its clean text, the tokenizer, and which tokens count.
    _source: ClassVar[tuple[Any, ...]] = b"", b"", None, None

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self) | {"words": self.words, "token_log_probs": self.token_log_probs}

    @cached_property
    def words(self) -> list[str]:
        """The tokens as the tokenizer found them, with `</s>` after each line."""
        return list(compress(tokens_of(*self._source[1:3]), self._scored))

    @cached_property
    def token_log_probs(self) -> list[float]:
        """The natural logarithm for each of `words`."""
        return list(compress(np.frombuffer(self._source[0]).tolist(), self._scored))

    @property
    def _scored(self) -> Iterable[bool]:
        return repeat(True) if self._source[3] is None else self._source[3]


def scores_of(scorer: Scorer, texts: Iterable[str], errors: Errors) -> Iterator[Score]:
    return chain.from_iterable(map(_each, _in_batches(scorer, texts, errors)))


def judged(
    scorer: Scorer, texts: Iterable[str], by: Measure, errors: Errors
) -> Iterator[tuple[Score, float]]:
    """Each with the figure that a filter ranks it by."""
    refuse_unknown_measure(by)
    guard = OwnCorpusGuard(scorer, "`score` gives its figures all the same.")
    for scores in _in_batches(scorer, texts, errors):
        guard.check(scores, "the text")
        values = np.where(are_repetitive(scores), np.inf, figures_of(by, scores))
        yield from zip(_each(scores), values.tolist(), strict=True)


def refuse_unknown_measure(by: str) -> None:
    if by not in get_args(Measure):
        raise ConfigError(f"`by` cannot be {by!r}. {suggest(by, get_args(Measure))}")


def _in_batches(scorer: Scorer, texts: Iterable[str], errors: Errors) -> Iterator[Scores]:
    if errors not in get_args(Errors):
        raise ConfigError(f"`errors` cannot be {errors!r}. {suggest(errors, get_args(Errors))}")
    cleaned = _cleaned(texts, skips=errors == "skip")
    return map(scorer, batched_by_size(cleaned, lambda data: len(data or b"") + 1, BATCH_BYTES))


def _each(scores: Scores) -> Iterator[Score]:
    columns = (x.tolist() for x in (scores.log_probs, scores.token_counts, scores.oov_counts))
    figures, sizes = scores.token_log_probs.tobytes(), scores.byte_counts.tolist()
    own = map(io.BytesIO(scores.text).read, sizes)  # as they were scored
    rows = zip(zip(*columns, strict=True), pairwise(scores.edges.tolist()), own, strict=True)
    for index, (row, (a, b), text) in enumerate(rows):
        scored = None if scores.unscored_id is None else scores.ids[a:b] != scores.unscored_id
        score = score_of((*row, figures[8 * a : 8 * b]), text, scores.tokenizer, scored)
        if scores.repetitions is not None:
            vars(score)["repetition"] = scores.repetitions.item(index)
        yield score


def score_of(
    figures: tuple[Any, ...], text: bytes, tokenizer: Tokenizer, scored: Any = None
) -> Score:
    """A frozen class's own way is slow."""
    own = (score := object.__new__(Score)).__dict__
    own["log_prob"], own["tokens"], own["oov"], each = figures
    own["_source"] = each, text, tokenizer, scored
    return score


def _cleaned(texts: Iterable[str], skips: bool) -> Iterator[bytes | None]:
    for index, text in enumerate(texts):
        try:
            if not isinstance(text, str):
                raise TypeError(
                    f"score takes strings, and text {index} is of type {type(text).__name__}. "
                    'For a score of NaN where a text is missing, give errors="skip".'
                )
            data = clean_string(text, f"text {index}")
        except (TypeError, NceLmError):
            if not skips:
                raise
            data = None
        yield data
