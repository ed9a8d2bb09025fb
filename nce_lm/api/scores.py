"""`Score`, and the way from Python's strings to their scores.

The scorer works on batches of clean bytes, and answers with arrays. This module cleans and batches
the strings, and cuts the arrays into a `Score` for each.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain, compress, pairwise, repeat
from typing import Any, ClassVar, Literal, TypeVar, get_args

import numpy as np

from nce_lm.api.arguments import refuse_unknown_choice
from nce_lm.base.arrays import Booleans
from nce_lm.base.errors import NceLmError
from nce_lm.base.logarithms import LN_2, LN_10, perplexity_from_nats
from nce_lm.base.properties import cached_property
from nce_lm.base.workers import batched_by_size
from nce_lm.io.cleaning import clean_string
from nce_lm.io.packed import PackedTexts
from nce_lm.io.records import BATCH_BYTES
from nce_lm.lm.scoring.filter_measures import are_repetitive, measure_values, refuse_unknown_measure
from nce_lm.lm.scoring.own_corpus import OwnCorpusGuard
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.lm.scoring.scores import Scores, iterate_tokens
from nce_lm.text.tokenizers import Tokenizer

Errors = Literal["strict", "skip"]

_Item = TypeVar("_Item")

_FLOAT64_BYTES = 8


def _lazy_field(compute: Callable[[Any], float | None]) -> Any:
    """Return a field whose value is computed from the score when it is first read.

    It is a field, and not a property, so that a table of scores has it as a column.
    """
    return field(default=cached_property(compute), init=False, repr=False, compare=False)


def _perplexity(score: "Score") -> float:
    return perplexity_from_nats(-score.log_prob, max(score.tokens, 1))


def _bits_per_byte(score: "Score") -> float:
    _, text, _, _ = score._details
    return -score.log_prob / LN_2 / max(len(text), 1)


@dataclass(frozen=True)
class Score:
    """A language model's score of one text, with its end mark.

    `log_prob` is a natural logarithm, and `oov` is the number of unknown words among the `tokens`.
    `repetition` is the fraction of the text's cost that the document cache saves, if one was used.
    """

    log_prob: float
    tokens: int
    oov: int
    log10_prob: float = _lazy_field(lambda score: score.log_prob / LN_10)
    perplexity: float = _lazy_field(_perplexity)
    bits_per_byte: float = _lazy_field(_bits_per_byte)
    repetition: float | None = _lazy_field(lambda _: None)

    # What the lazy values are computed from: (packed_log_probs, text, tokenizer, is_scored), as
    # `make_score` describes them. It is a plain tuple since one is made for every line.
    _details: ClassVar[tuple[Any, ...]] = b"", b"", None, None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the lazy values themselves, and not the tokenizer that they need."""
        return asdict(self) | {"words": self.words, "token_log_probs": self.token_log_probs}

    @cached_property
    def words(self) -> list[str]:
        """The tokens as the tokenizer found them, with `</s>` after each line."""
        _, text, tokenizer, is_scored = self._details
        return _only_scored(iterate_tokens(text, tokenizer), is_scored)

    @cached_property
    def token_log_probs(self) -> list[float]:
        """The natural log-probability of each of the `words`."""
        packed_log_probs, _, _, is_scored = self._details
        return _only_scored(np.frombuffer(packed_log_probs).tolist(), is_scored)


def _only_scored(items: Iterable[_Item], is_scored: Booleans | None) -> list[_Item]:
    return list(items if is_scored is None else compress(items, is_scored))


def make_score(
    figures: tuple[Any, ...], text: bytes, tokenizer: Tokenizer, is_scored: Booleans | None = None
) -> Score:
    """Return the score of a clean text, much faster than a frozen class's constructor would.

    `figures` is (log_prob, tokens, oov, packed_log_probs). The last is the bytes of a float64 for
    each token. `is_scored` says which tokens count, if not all do: a fragment's end mark does not.
    """
    score = object.__new__(Score)
    fields = score.__dict__
    fields["log_prob"], fields["tokens"], fields["oov"], packed_log_probs = figures
    fields["_details"] = packed_log_probs, text, tokenizer, is_scored
    return score


def score_texts(scorer: Scorer, texts: Iterable[str], errors: Errors) -> Iterator[Score]:
    """Return the score of each text, in order."""
    return chain.from_iterable(map(_split_batch, _score_batches(scorer, texts, errors)))


def judge_texts(
    scorer: Scorer, texts: Iterable[str], by: str, errors: Errors
) -> Iterator[tuple[Score, float]]:
    """Yield each text's score, with the figure that a filter ranks it by."""
    refuse_unknown_measure(by)
    guard = OwnCorpusGuard(scorer, "`score` still gives figures for it.")
    for scores in _score_batches(scorer, texts, errors):
        guard.check(scores, "the text")
        figures = np.where(are_repetitive(scores), np.inf, measure_values(by, scores))
        yield from zip(_split_batch(scores), figures.tolist(), strict=True)


def _score_batches(scorer: Scorer, texts: Iterable[str], errors: Errors) -> Iterator[Scores]:
    refuse_unknown_choice(errors, get_args(Errors), "errors")
    clean_texts = _clean_texts(texts, errors)
    batches = batched_by_size(clean_texts, lambda text: len(text or b"") + 1, BATCH_BYTES)
    return map(scorer.score_records, batches)


def _clean_texts(texts: Iterable[str], errors: Errors) -> Iterator[bytes | None]:
    """Yield each text as clean bytes, or None for a bad one that is to be skipped."""
    for index, text in enumerate(texts):
        try:
            if not isinstance(text, str):
                raise TypeError(
                    f"score takes strings, and text {index} is of type {type(text).__name__}. "
                    'For a score of NaN where a text is missing, give errors="skip".'
                )
            clean_text = clean_string(text, f"text {index}")
        except (TypeError, NceLmError):
            if errors != "skip":
                raise
            clean_text = None
        yield clean_text


def _split_batch(scores: Scores) -> list[Score]:
    """Return a `Score` for each record of a batch."""
    packed_log_probs = PackedTexts(
        scores.token_log_probs.tobytes(), _FLOAT64_BYTES * scores.boundaries[1:]
    )
    figures = zip(
        scores.log_probs.tolist(),
        scores.token_counts.tolist(),
        scores.oov_counts.tolist(),
        packed_log_probs,
        strict=True,
    )
    texts = PackedTexts(scores.text, scores.byte_counts.cumsum())  # As they were scored.
    are_scored: Iterable[Booleans | None] = repeat(None)
    if scores.unscored_id is not None:
        spans = pairwise(scores.boundaries.tolist())
        are_scored = (scores.ids[start:end] != scores.unscored_id for start, end in spans)

    results = list(map(make_score, figures, texts, repeat(scores.tokenizer), are_scored))
    if scores.repetitions is not None:
        for score, repetition in zip(results, scores.repetitions.tolist(), strict=True):
            vars(score)["repetition"] = repetition
    return results
