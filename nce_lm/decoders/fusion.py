"""Shallow fusion: a model inside the searches of `transformers`."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Floats
from nce_lm.base.errors import ConfigError
from nce_lm.decoders.bases import Given, base, model_of
from nce_lm.decoders.evidence import Evidence, TrackRecord, sounds_silent
from nce_lm.decoders.loops import Transcript, ends_in_repeated_pair, loop_penalties
from nce_lm.decoders.reading import Reading
from nce_lm.decoders.search import Search, Step

# A decoder knows how common its tokens are, so only what the context adds to that counts. When it
# is unsure it reaches for common tokens, so those above this log-frequency pay half the excess too.
# Tuned with whisper-tiny on LibriSpeech.
_COMMON_LOG_FREQUENCY = -10.0
# A model is often wrong to rule a token out, above all in another domain, so the context takes no
# more than this from any. Tuned with whisper-tiny on LibriSpeech and 100 clips of Earnings-22.
_LOWEST_LOG_RATIO = -2.3
# The special tokens' probability may move by this share of the likeliest token's.
_LEEWAY = 0.01
# A token that the decoder gives this probability is nearly always right, so it tests the model.
_CONFIDENT = 0.9

_Processor = base("transformers", "LogitsProcessor", "transformers")


class _History(NamedTuple):
    """What has been read of one hypothesis."""

    state: Hashable  # the model's
    owes_space: bool = False  # whether a space came with a mark that the model does not read
    transcript: Transcript = Transcript()


class _Layout(NamedTuple):
    """Tables over the decoder's tokens, for scores of one width on one device."""

    first_ids: Array  # [2, width]: the model's first id for a token, without a space owed and with
    is_scored: Any  # 1 for a token that the model scores, and otherwise 0
    is_special: Any  # 1 for a special token or a timestamp, and otherwise 0


class FusionProcessor(_Processor):  # type: ignore[misc, valid-type]
    """Adds a model's opinion to a decoder's, as `generate(…, logits_processor=[fusion])`.

    It works in greedy search, sampling and beam search, in batches, and with an assistant model.
    It remembers from one search to the next only whether the model fits the decoder's text at all.

    Args:
        model: a model that was trained with the decoder's tokenizer, or its path.
        tokenizer: the decoder's tokenizer, or the processor that holds it.
        weight: the most that the model counts for against the decoder. It counts for less where it
            predicts the decoder's confident tokens badly. It may be changed between calls.
    """

    def __init__(self, model: Given, tokenizer: Any, weight: float = 0.15) -> None:
        super().__init__()
        self.weight = weight
        self._model = model_of(model)
        self._refuse_bad_weight()
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise ConfigError("`tokenizer` is the decoder's, from AutoTokenizer.from_pretrained.")
        run = self._model._backend.model
        self._reading = Reading(run, tokenizer)
        self._openings = self._reading.restarts - self._reading.ordinary
        self._start = _History(self._model.start())
        log_frequencies = np.log(run.vocabulary.unigram(), dtype=np.float32)
        self._log_frequencies = log_frequencies
        self._commonness = (log_frequencies - _COMMON_LOG_FREQUENCY).clip(0) / 2
        self._search = Search(self._read, self._start, Evidence(), self._openings)
        self._track_record = TrackRecord()
        self._layouts: dict[object, _Layout] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Return the decoder's scores for the next token, as the model changes them."""
        self._refuse_bad_weight()
        if not self.weight:
            return scores
        rows = input_ids.tolist()
        layout = self._layout_for(scores)
        step = self._search.follow(rows, scores)
        probs = scores.float().softmax(-1)
        log_probs = self._model.next_log_probs([history.state for history in step.histories])
        if self._reading.is_whisper:
            self._judge_silence(step, rows, scores, probs)
        weight = self.weight if self._track_record.fits() else 0.0
        weights = [weight * step.findings[segment].trust() for segment in step.segments]
        self._measure_fit(step, probs, log_probs, layout)
        gains = probs.new_tensor(self._gains(step.histories, log_probs, weights, layout))
        changes = _balanced(gains, probs, layout)
        for row, history in enumerate(step.histories):
            self._discourage_repeats(history.transcript, changes[row], layout)
        return scores + changes.to(scores.dtype)

    def _judge_silence(
        self, step: Step[_History, Evidence], rows: list[list[int]], scores: Any, probs: Any
    ) -> None:
        """Give each segment its verdict, at the first step at which text is allowed.

        With timestamps that is the second step, since the first token must be a timestamp.
        """
        is_special = self._layout_for(scores).is_special
        for segment, row in step.leading_rows().items():
            evidence = step.findings[segment]
            if evidence.is_silent is None and probs[row] @ (1 - is_special) > 0:
                after_timestamp = rows[row][-1] in self._reading.timestamps
                is_silent = sounds_silent(scores[row], after_timestamp)
                step.findings[segment] = evidence._replace(is_silent=is_silent)

    def _measure_fit(
        self, step: Step[_History, Evidence], probs: Any, log_probs: Floats, layout: _Layout
    ) -> None:
        """Test the model wherever a segment's best beam is sure of its next token."""
        for segment, row in step.leading_rows().items():
            confidence, token = (x.item() for x in probs[row].max(0))
            evidence = step.findings[segment]
            is_reliable = confidence >= _CONFIDENT and not evidence.is_silent
            if is_reliable and token in self._reading.spellings:
                first_id = layout.first_ids[int(step.histories[row].owes_space), token]
                log_prob = float(log_probs[row, first_id])
                step.findings[segment] = evidence.after_token(log_prob)
                self._track_record.add(log_prob)

    def _gains(
        self,
        histories: Sequence[_History],
        log_probs: Floats,
        weights: Sequence[float],
        layout: _Layout,
    ) -> Floats:
        """Return, for each row and each of the decoder's tokens, what the context adds to it."""
        gains = np.empty((len(histories), layout.first_ids.shape[1]), np.float32)
        for row, history in enumerate(histories):
            log_ratios = np.maximum(log_probs[row] - self._log_frequencies, _LOWEST_LOG_RATIO)
            log_ratios -= self._commonness
            log_ratios *= weights[row]
            gains[row] = log_ratios.take(layout.first_ids[int(history.owes_space)])
        return gains

    def _discourage_repeats(self, transcript: Transcript, changes: Any, layout: _Layout) -> None:
        """Lower one row's changes in place, if its text is repeating itself."""
        if ends_in_repeated_pair(transcript.tokens):
            # A model likes "no, no, no", and would lead the search round it.
            changes.clamp_(max=0)
        if not self._reading.is_whisper:  # Other decoders may rightly write lists and tables.
            return
        words = [token for token in transcript.tokens if token not in self._reading.marks]
        for token, penalty in loop_penalties(words).items():
            changes[token] -= penalty
        if transcript.text_penalty():
            changes -= transcript.text_penalty() * (1 - layout.is_special)

    def _read(self, history: _History, tokens: Sequence[int]) -> _History:
        """Return the history after some more of the decoder's tokens."""
        reading = self._reading
        state, owes_space, transcript = history
        for token in tokens:
            if token in self._openings:
                transcript = Transcript()
            elif token in reading.ordinary:
                transcript = transcript.extended(token, reading.lengths[token])
            if token in reading.restarts:
                state = self._start.state
                owes_space = False
            elif token in reading.spellings:
                for index in reading.spellings[token][owes_space]:
                    state = self._model.advance(state, index)[1]
                owes_space = False
            elif token in reading.spaces:
                owes_space = True
        return _History(state, owes_space, transcript)

    def _layout_for(self, scores: Any) -> _Layout:
        width = scores.shape[-1]
        key = width, scores.device
        if key not in self._layouts:
            spellings = self._reading.spellings
            first_ids = [
                [spellings[token][owed][0] if token in spellings else 0 for token in range(width)]
                for owed in (0, 1)
            ]
            is_scored = [token in spellings for token in range(width)]
            is_special = [token not in self._reading.ordinary for token in range(width)]
            masks = scores.float().new_tensor([is_scored, is_special])
            self._layouts[key] = _Layout(np.array(first_ids), *masks)
        return self._layouts[key]

    def _refuse_bad_weight(self) -> None:
        if not 0 <= self.weight < math.inf:
            raise ConfigError("`weight` must be a finite number, 0 or more.")


def _balanced(gains: Any, probs: Any, layout: _Layout) -> Any:
    """Turn gains into changes to the scores that favour neither short texts nor long ones.

    The gains share out the probability that the decoder gave to the tokens that the model scores.
    The total of all text moves too, so that beams can be told apart, but only as far as leaves the
    probability of the end and of timestamps nearly as it was.
    """
    scored = probs * layout.is_scored
    highest = gains.amax(-1, keepdim=True)
    fused = (gains - highest).exp_().mul_(scored).sum(-1, keepdim=True)
    mean_gain = ((fused / scored.sum(-1, keepdim=True)).log() + highest).nan_to_num(0, 0, 0)
    special = (probs * layout.is_special).sum(-1, keepdim=True)
    limit = (_LEEWAY * probs.amax(-1, keepdim=True) / special).log1p().nan_to_num(0)
    changes = gains.sub_(mean_gain).mul_(layout.is_scored)
    return changes.addcmul_(mean_gain.clamp(-limit, limit), 1 - layout.is_special)
