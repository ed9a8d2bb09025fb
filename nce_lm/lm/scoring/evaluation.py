"""Perplexity, and the other totals over a text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee

import numpy as np

from nce_lm.base.arrays import Array
from nce_lm.base.errors import log
from nce_lm.base.progress import Update, ignore, task
from nce_lm.base.units import LN_2, perplexity_of
from nce_lm.config.schema import Config, Context
from nce_lm.io.files import Source, name_of
from nce_lm.io.lines import read_for_scoring
from nce_lm.lm.backends.base import Backend, LogZMethod, TokenScores, in_order
from nce_lm.lm.scoring.calibration import Calibration, Overlap
from nce_lm.lm.scoring.document_cache import remembered
from nce_lm.lm.scoring.scorer import Engine
from nce_lm.storage.layout import SPLITS
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.encoding import encode_for_scoring
from nce_lm.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Evaluation:
    """The figures that `nce-lm eval` reports."""

    perplexity: float
    perplexity_known: float
    bits_per_byte: float
    tokens: int
    oov: int
    lines: int
    log_z_mean: float
    log_z_sd: float


@dataclass
class _Moments:
    """The mean and the standard deviation of values that come in batches."""

    count: int = 0
    _sum: float = 0.0
    _squares: float = 0.0

    def add(self, numbers: Array) -> None:
        values = numbers.astype(np.float64)
        self.count += len(values)
        self._sum += float(values.sum())
        self._squares += float(np.square(values).sum())

    def __add__(self, other: "_Moments") -> "_Moments":
        return _Moments(
            self.count + other.count, self._sum + other._sum, self._squares + other._squares
        )

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def sd(self) -> float:
        return math.sqrt(max(self._squares / self.count - self.mean * self.mean, 0))


def evaluate(
    engine: Engine, sources: Sequence[Source], config: Config, context: Context | None = None
) -> Evaluation:
    """Exactly, on the sources or, with none, on the run's held-out text.

    Of `config`, only `input`, `eval` and `model.memory` count. The rest is the model's own.
    """
    run, workers = engine.run, engine.threads
    if config.eval.oov_penalty and not run.config.eval.oov_penalty:
        log.info("To match this run's own report, add --no-oov-penalty.")
    context = context or run.config.model.context
    name = name_of(sources) if sources else SPLITS["valid"]
    with (
        read_for_scoring(sources, config.input, run.config.text, workers, context)
        if sources
        else run.open_text("valid") as text
    ):
        encoded = encode_for_scoring(text, name, run.tokenizer, run.vocabulary, workers)
    method = engine.method("exact", config.eval.oov_penalty)
    context, remembers = engine.reading(context, config.model.memory is not False)
    answers = engine.backend.answers(encoded, method, context)
    with task("Evaluating", len(encoded.ids)) as update:
        answers = _with_memory(engine, encoded, method, answers, update) if remembers else answers
        evaluation = add_up(engine.backend, run.vocabulary, encoded, answers, name, update)
    engine.refuse_non_finite(evaluation.perplexity)
    return evaluation


def measure(
    engine: Engine, text: EncodedText, name: str, *, calibrates: bool = False
) -> tuple[Evaluation, Calibration | None]:
    """Exactly, under the run's own settings."""
    config = engine.run.config
    method = engine.method("exact", config.eval.oov_penalty)
    answers: Iterable[TokenScores]
    answers, *kept = tee(engine.backend.answers(text, method, config.model.context), 1 + calibrates)
    with task(f"Evaluating {name}", len(text.ids)) as update:
        if engine.reading(config.model.context)[1]:
            answers = _with_memory(engine, text, method, answers, update)
        figures = add_up(engine.backend, engine.run.vocabulary, text, answers, name, update)
        return figures, engine.calibrated(text, method, *kept) if calibrates else None


def _with_memory(
    engine: Engine,
    text: EncodedText,
    method: LogZMethod,
    answers: Iterable[TokenScores],
    update: Update,
) -> Iterator[TokenScores]:
    """It needs them in order, so one rank answers for all."""

    def counted() -> Iterator[TokenScores]:
        done = 0
        for some in answers:
            update(done := done + len(some.log_probs) * engine.backend.ranks)
            yield some

    whole = in_order(engine.backend, counted(), len(text.ids))
    if not engine.runtime or engine.runtime.ranks.is_leader:
        more = text.documents, engine.run.vocabulary.unk_id, method.spelling(text.ids)
        yield whole._replace(log_probs=remembered(text.ids, whole.log_probs, *more))


def add_up(
    backend: Backend,
    vocabulary: Vocabulary,
    text: EncodedText,
    answers: Iterable[TokenScores],
    name: str | None = None,
    update: Update = ignore,
) -> Evaluation:
    """Over all the ranks. A text with a name gets a warning if the model has counted it."""
    log_z, overlap = _Moments(), Overlap()
    oov = lines = 0
    nats = known_nats = 0.0
    for some in answers:
        ids = text.ids[some.places]
        known = ids >= 0
        oov += int(np.count_nonzero(~known))
        lines += int(np.count_nonzero(ids == vocabulary.end_id))
        nats -= float(some.log_probs.sum())
        known_nats -= float(some.log_probs[known].sum())
        log_z.add(some.log_zs)
        overlap.add(some.longest)
        update(log_z.count * backend.ranks)
    if name:
        overlap.warn(name)
    log_z = sum(backend.gather(log_z), _Moments())
    oov, lines, nats, known_nats = map(
        sum, zip(*backend.gather((oov, lines, nats, known_nats)), strict=True)
    )
    return Evaluation(
        perplexity=perplexity_of(nats, log_z.count),
        perplexity_known=perplexity_of(known_nats, max(log_z.count - oov, 1)),
        bits_per_byte=nats / LN_2 / text.byte_count,
        tokens=log_z.count,
        oov=oov,
        lines=lines,
        log_z_mean=log_z.mean,
        log_z_sd=log_z.sd,
    )


def unigram_perplexity(text: EncodedText, vocabulary: Vocabulary) -> float:
    """The `perplexity_known` of the words' frequencies alone."""
    costs = -np.log(vocabulary.unigram())
    nats = tokens = 0.0
    for ids in text.blocks():
        known = ids[ids >= 0]
        nats, tokens = nats + costs[known].sum(), tokens + len(known)
    return math.exp(nats / tokens)
