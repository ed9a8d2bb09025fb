"""The perplexity of a whole text, and the other figures that `nce-lm eval` reports."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass

import numpy as np

from nce_lm.base.arrays import Ids
from nce_lm.base.errors import log
from nce_lm.base.logarithms import LN_2, perplexity_from_nats
from nce_lm.base.names import option
from nce_lm.base.progress import ProgressCallback, ignore_progress, progress_task
from nce_lm.config.schema import Config, Context
from nce_lm.io.documents import CleanText
from nce_lm.io.files import Source, describe_sources
from nce_lm.io.whole_files import read_evaluation_text
from nce_lm.lm.backends.base import Backend, LogZMethod, TokenScores
from nce_lm.lm.backends.calibration import calibrate
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import Calibration
from nce_lm.lm.scoring.document_cache import mix_in_cache
from nce_lm.lm.scoring.overlap import Overlap
from nce_lm.lm.scoring.streams import network_context, uses_document_cache
from nce_lm.storage.layout import SPLITS
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_evaluation_text
from nce_lm.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Evaluation:
    """The figures that `nce-lm eval` reports."""

    perplexity: float
    perplexity_known: float  # Over just the tokens that are in the vocabulary.
    bits_per_byte: float
    tokens: int
    oov: int  # How many of them are not in the vocabulary.
    lines: int
    log_z_mean: float
    log_z_sd: float


def evaluate(
    backend: Backend, sources: Sequence[Source], config: Config, context: Context | None = None
) -> Evaluation:
    """Evaluate the model exactly on those files or, with none, on its own held-out text.

    Of `config`, only `input`, `eval` and `model.memory` count. The other settings are the model's,
    and so is the context unless one is given.
    """
    uses_memory = config.model.memory is not False
    if not uses_memory:
        backend = backend.without_history_cache
    model = backend.model
    threads = backend.compute.threads
    if config.eval.oov_penalty and not model.config.eval.oov_penalty:
        log.info(f"To match this run's own report, add {option('--no-oov-penalty')}.")
    context = context or model.config.model.context
    opening: AbstractContextManager[CleanText]
    if sources:
        name = describe_sources(sources)
        opening = read_evaluation_text(sources, config.input, model.config.text, threads, context)
    else:
        name = SPLITS["valid"]
        opening = model.source.open_text("valid")
    with opening as clean_text:
        text = encode_evaluation_text(clean_text, name, model.tokenizer, model.vocabulary, threads)

    method = LogZMethod("exact", config.eval.oov_penalty)
    batches = backend.score_in_batches(text, method, network_context(model, context))
    with progress_task("Evaluating", len(text.ids)) as update:
        if uses_document_cache(model, context, is_allowed=uses_memory):
            batches = _with_document_cache(backend, text, method, batches, update)
        evaluation = evaluate_scores(backend, text, batches, name, update)
    backend.refuse_non_finite(evaluation.perplexity)
    return evaluation


def evaluate_encoded(
    backend: Backend, text: EncodedText, name: str, *, calibrates: bool = False
) -> tuple[Evaluation, Calibration | None]:
    """Evaluate the model exactly, under its own settings, on a text that messages call `name`.

    With `calibrates`, also measure the quick ways to find ln Z. That needs a single model.
    """
    model = backend.model
    context = model.config.model.context
    method = LogZMethod("exact", model.config.eval.oov_penalty)
    batches = backend.score_in_batches(text, method, context)
    exact_batches: list[TokenScores] = []
    if calibrates:
        batches = _copying_into(exact_batches, batches)
    with progress_task(f"Evaluating {name}", len(text.ids)) as update:
        if uses_document_cache(model, context):
            batches = _with_document_cache(backend, text, method, batches, update)
        evaluation = evaluate_scores(backend, text, batches, name, update)
        if not calibrates:
            return evaluation, None
        assert isinstance(backend, NetworkBackend)
        exact = backend.join_batches(exact_batches, len(text.ids))
        return evaluation, calibrate(backend, text, exact, method.charges_spelling)


def evaluate_scores(
    backend: Backend,
    text: EncodedText,
    batches: Iterable[TokenScores],
    name: str | None = None,
    update: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Return the figures of a text, given this rank's batches of scores. Every rank must call it.

    If the model seems to have been trained on the text, a warning calls the text `name`. With no
    name there is no warning.
    """
    totals = _Totals()
    overlap = Overlap()
    for batch in batches:
        totals.add_tokens(text.ids[batch.positions], batch, backend.model.vocabulary.end_id)
        overlap.add(batch.longest_ngram_counts)
        update(totals.tokens * backend.num_ranks)
    if name:
        overlap.warn_if_large(name)
    totals_of_each_rank = backend.gather(astuple(totals))
    totals = _Totals(*map(sum, zip(*totals_of_each_rank, strict=True)))
    return totals.to_evaluation(text.byte_count)


def unigram_perplexity(text: EncodedText, vocabulary: Vocabulary) -> float:
    """Return the `perplexity_known` that the words' frequencies alone would give."""
    costs = -np.log(vocabulary.unigram())
    nats = 0.0
    num_tokens = 0
    for ids in text.blocks():
        known_ids = ids[ids >= 0]
        nats += costs[known_ids].sum()
        num_tokens += len(known_ids)
    return math.exp(nats / num_tokens)


@dataclass
class _Totals:
    """Sums over the tokens of a text."""

    tokens: int = 0
    oov: int = 0
    lines: int = 0
    nats: float = 0.0
    known_nats: float = 0.0
    log_z: float = 0.0
    squared_log_z: float = 0.0

    def add_tokens(self, ids: Ids, scores: TokenScores, end_id: int) -> None:
        is_known = ids >= 0
        log_zs = scores.log_zs.astype(np.float64)
        self.tokens += len(ids)
        self.oov += int(np.count_nonzero(~is_known))
        self.lines += int(np.count_nonzero(ids == end_id))
        self.nats -= float(scores.log_probs.sum())
        self.known_nats -= float(scores.log_probs[is_known].sum())
        self.log_z += float(log_zs.sum())
        self.squared_log_z += float(np.square(log_zs).sum())

    def to_evaluation(self, num_bytes: int) -> Evaluation:
        log_z_mean = self.log_z / self.tokens
        log_z_variance = self.squared_log_z / self.tokens - log_z_mean * log_z_mean
        return Evaluation(
            perplexity=perplexity_from_nats(self.nats, self.tokens),
            perplexity_known=perplexity_from_nats(self.known_nats, max(self.tokens - self.oov, 1)),
            bits_per_byte=self.nats / LN_2 / num_bytes,
            tokens=self.tokens,
            oov=self.oov,
            lines=self.lines,
            log_z_mean=log_z_mean,
            log_z_sd=math.sqrt(max(log_z_variance, 0)),
        )


def _with_document_cache(
    backend: Backend,
    text: EncodedText,
    method: LogZMethod,
    batches: Iterable[TokenScores],
    update: ProgressCallback,
) -> Iterator[TokenScores]:
    """Yield the scores with the cache mixed in. That needs them in order, so rank 0 yields all."""
    finished = []
    num_scored = 0
    for batch in batches:
        finished.append(batch)
        num_scored += len(batch.log_probs) * backend.num_ranks
        update(num_scored)
    scores = backend.join_batches(finished, len(text.ids))
    finished.clear()
    runtime = backend.compute.runtime
    if runtime and not runtime.ranks.is_leader:
        return
    unk_id = backend.model.vocabulary.unk_id
    spelling = method.spelling_log_probs(text.ids)
    log_probs = mix_in_cache(text.ids, scores.log_probs, text.document_starts, unk_id, spelling)
    yield scores._replace(log_probs=log_probs)


def _copying_into(
    copies: list[TokenScores], batches: Iterable[TokenScores]
) -> Iterator[TokenScores]:
    for batch in batches:
        copies.append(batch)
        yield batch
