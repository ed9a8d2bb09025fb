"""Scores records of any length: from their clean text, through token ids, to `Scores`."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Self

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Ids, Indices
from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.io.normalising import find_lines_with_invisibles
from nce_lm.io.packed import PackedTexts
from nce_lm.lm.backends.base import Backend
from nce_lm.lm.backends.compiled import CoreBackend, ShortTextScore
from nce_lm.lm.backends.log_z import choose_log_z, default_log_z
from nce_lm.lm.scoring.fragments import FragmentScorer
from nce_lm.lm.scoring.leave_one_out import make_leave_one_out_scorer
from nce_lm.lm.scoring.options import ScoringOptions
from nce_lm.lm.scoring.plain import PlainScorer, TokenScorer
from nce_lm.lm.scoring.scores import Scores
from nce_lm.lm.scoring.short_texts import ShortTextScorer
from nce_lm.lm.scoring.streams import (
    FileStreamScorer,
    RecordStreamScorer,
    network_context,
    uses_document_cache,
)
from nce_lm.text.file_encoder import reversed_line_positions
from nce_lm.text.token_encoder import TokenEncoder

# With fewer multiplications than this for a token and a thread, Python takes longer than the core.
_MIN_COST_TO_KEEP_THREADS_BUSY = 100_000

_DEFAULT_OPTIONS = ScoringOptions()
_ONE_DOCUMENT = np.zeros(1, np.intp)
_EVERY_LINE = slice(None)


class Scorer:
    """Scores each record from a fresh start. Several threads may use one scorer at once."""

    # Scores one short record quickly, or returns None if it must go through `score_records`.
    try_shortcut: Callable[[bytes], ShortTextScore | None]

    def __init__(self, backend: Backend, options: ScoringOptions = _DEFAULT_OPTIONS) -> None:
        options.check()
        if options.is_for_filter or not options.memory:
            backend = backend.without_history_cache
        model = backend.model
        self.backend = backend
        self.model = model
        self.options = options
        self.tokenizer = model.tokenizer
        self.uses_document_cache = uses_document_cache(model, options.context, options.memory)
        # Whether a line has its start and its end, in the direction that the model reads.
        self._reverses = model.config.text.reverse
        self.has_line_start = options.eos if self._reverses else options.bos
        self._has_line_end = options.bos if self._reverses else options.eos

        self._encoder = TokenEncoder(model.tokenizer, model.vocabulary, backend.compute.threads)
        self.coverage = self._encoder.coverage
        log_z = options.log_z or default_log_z(model)
        self._method = choose_log_z(backend, log_z, options.oov_penalty)
        self._score_tokens = self._make_token_scorer()
        self._score_stream: RecordStreamScorer | FileStreamScorer = self._make_stream_scorer()
        self.try_shortcut = self._make_shortcut()
        self._warn_if_trained_on_streams()

    def score_records(self, texts: Sequence[bytes | None]) -> Scores:
        """Score clean texts, each of any number of lines.

        An empty text is scored as a blank line. None stands for a record that could not be read.
        """
        if not texts:
            return self._no_scores()
        if isinstance(texts, PackedTexts):
            return self._score_packed(texts)
        scores = self._score_packed(PackedTexts.from_texts([text or b"\n" for text in texts]))
        if None in texts:
            is_missing = [text is None for text in texts]
            record_starts = scores.boundaries[:-1]
            scores.token_log_probs[record_starts[is_missing]] = math.nan
            scores.log_probs[is_missing] = math.nan  # These totals may have been cached already.
        return scores

    def score_lines(self, text: bytes, last_lines: Indices | slice = _EVERY_LINE) -> Scores:
        """Score clean text. Each line is a record, unless `last_lines` says where records end."""
        end_id = self.model.vocabulary.end_id
        ids = self._encoder(text)
        line_ends = core.find_line_ends_in_ids(ids, end_id)
        boundaries = np.append(0, line_ends[last_lines])
        # Reversing each line is its own inverse, so the same index puts the scores back in order.
        reading_order = reversed_line_positions(line_ends) if self._reverses else slice(None)

        if self.options.context == "stream":
            log_probs, repetitions = self._score_documents(ids, boundaries, reading_order)
            return Scores(text, self.tokenizer, ids, log_probs, boundaries, last_lines, repetitions)

        log_probs = self._score_tokens(ids[reading_order], boundaries[1:], _ONE_DOCUMENT)
        log_probs = log_probs[reading_order]
        unscored_id = None
        if not self._has_line_end:
            log_probs[line_ends - 1] = 0
            unscored_id = end_id
        scores = Scores(
            text, self.tokenizer, ids, log_probs, boundaries, last_lines, unscored_id=unscored_id
        )
        self.backend.refuse_non_finite(float(scores.log_probs.sum()))
        return scores

    def as_one_document(self) -> Self:
        """Return a copy that takes all the records of all its calls to be one document.

        That matters only under the context "stream". Only one thread may use the copy.
        """
        scorer = copy(self)
        scorer._score_stream = FileStreamScorer(self._make_stream_scorer())
        return scorer

    def branch(self) -> Self:
        """Return a copy that has read the same document so far, and goes on independently."""
        scorer = copy(self)
        scorer._score_stream = copy(self._score_stream)
        return scorer

    @property
    def is_limited_by_python(self) -> bool:
        """Whether it is so fast that its threads would idle while a batch is read and printed."""
        threads = self.backend.compute.threads
        if threads == 1 or not isinstance(self.backend, CoreBackend):
            return False
        return self.backend.cost_per_token(self._method) < _MIN_COST_TO_KEEP_THREADS_BUSY * threads

    def _make_token_scorer(self) -> TokenScorer:
        context = network_context(self.model, self.options.context)
        plain = PlainScorer(self.backend, self._method, context)
        if not self.has_line_start:
            return FragmentScorer(plain, self.model.vocabulary, self._method)
        if self.options.leave_out == "never":
            return plain
        is_corpus = self.options.leave_out == "always"
        return make_leave_one_out_scorer(self.backend, self._method, context, is_corpus) or plain

    def _make_stream_scorer(self) -> RecordStreamScorer:
        return RecordStreamScorer(
            self._score_tokens, self.model, self._method, self.uses_document_cache
        )

    def _make_shortcut(self) -> Callable[[bytes], ShortTextScore | None]:
        is_plain = isinstance(self._score_tokens, PlainScorer) and self.options.context == "line"
        reads_whole_lines_forwards = self._has_line_end and not self._reverses
        if is_plain and reads_whole_lines_forwards and isinstance(self.backend, CoreBackend):
            return ShortTextScorer(self.backend, self._method, self._encoder).score
        return lambda text: None

    def _warn_if_trained_on_streams(self) -> None:
        if self.model.config.model.context == "stream" and self.options.context == "line":
            stream = option("--context", "stream")
            log.warning(
                f"{self.model.source.path} was trained with {stream}, but each line is scored from "
                f"a fresh start, which it seldom saw. Score with {stream} too, or train with "
                f"{option('--context', 'line')}."
            )

    def _score_packed(self, records: PackedTexts) -> Scores:
        if records.may_have_invisibles:
            records = self._without_invisibles(records)
        empty_records = np.flatnonzero(records.sizes == 0)
        if len(empty_records):
            records = records.replace(empty_records, [b"\n"] * len(empty_records))
        last_lines = core.find_line_ends(records.data).searchsorted(records.ends)
        return self.score_lines(records.data, last_lines)

    def _without_invisibles(self, records: PackedTexts) -> PackedTexts:
        """Remove the invisible characters that the tokenizer ignores, which may remove whole lines.

        That keeps them from counting among a record's bytes.
        """
        lines = find_lines_with_invisibles(records.data)
        if len(lines) == 0:
            return records
        line_ends = core.find_line_ends(records.data)[lines]
        indices = np.unique(records.ends.searchsorted(line_ends))
        new_texts = [self.tokenizer.remove_invisibles(text) for text in records.select(indices)]
        return records.replace(indices, new_texts)

    def _score_documents(
        self, ids: Ids, boundaries: Indices, reading_order: Indices | slice
    ) -> tuple[Doubles, Doubles | None]:
        """Return the tokens' log-probabilities in a stream, and the records' `repetitions`.

        Those are the fractions of their costs that the document cache saves, or None without it.
        """
        scores = self._score_stream(ids[reading_order], boundaries)
        log_probs = scores.log_probs[reading_order]
        without_document_cache = scores.without_document_cache[reading_order]
        self.backend.refuse_non_finite(float(without_document_cache.sum()))
        if not self.uses_document_cache:
            return log_probs, None
        # The tiny term keeps a record that costs nothing from dividing 0 by 0.
        totals = np.add.reduceat(log_probs, boundaries[:-1]) - 1e-9
        totals_without_document_cache = (
            np.add.reduceat(without_document_cache, boundaries[:-1]) - 1e-9
        )
        return log_probs, 1 - totals / totals_without_document_cache

    def _no_scores(self) -> Scores:
        return Scores(
            text=b"",
            tokenizer=self.tokenizer,
            ids=np.zeros(0, np.int32),
            token_log_probs=np.zeros(0),
            boundaries=np.zeros(1, np.intp),
            last_lines=np.zeros(0, np.intp),
            repetitions=np.zeros(0) if self.uses_document_cache else None,
        )
