"""The logits processor that adds a model's opinion to a decoder's scores.

At each step, a token to which the model gives the probability p, and whose frequency in the model's
corpus is u, gains

    weight * trust * (max(ln(p / u), -2.3) - max(ln u + 10, 0) / 2)

The ratio p / u is what the context says about the token, since the decoder already knows how common
it is. The gains are then shifted so that they favour neither short texts nor long ones, and repeats
are penalised. A value that is typed `Any` here is a torch tensor, unless it is the tokenizer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Floats
from nce_lm.base.errors import ConfigError
from nce_lm.decoders.fusion.histories import History, HistoryReader
from nce_lm.decoders.fusion.loops import Transcript, ends_in_repeated_pair, loop_penalties
from nce_lm.decoders.fusion.token_map import TokenMap
from nce_lm.decoders.fusion.tracking import SearchTracker, Step
from nce_lm.decoders.fusion.trust import LongTermFit, sounds_silent
from nce_lm.decoders.loading import ModelOrPath, as_model
from nce_lm.decoders.optional import optional_base_class

# An unsure decoder tends to choose common tokens. So a token whose natural log-frequency is above
# this value is penalised by half of the difference.
# Tuned with whisper-tiny on LibriSpeech.
_COMMON_LOG_FREQUENCY = -10.0
# A model is often wrong to rule a token out, above all in another domain, so ln(p / u) counts as
# no lower than this. Tuned with whisper-tiny on LibriSpeech and 100 clips of Earnings-22.
_MIN_LOG_RATIO = -2.3
# The special tokens' probability may move by this fraction of the likeliest token's.
_SPECIAL_TOKEN_LEEWAY = 0.01
# A token that the decoder gives this probability is nearly always right, so it tests the model.
_CONFIDENT_PROBABILITY = 0.9

_LogitsProcessor = optional_base_class("transformers", "LogitsProcessor", package="transformers")


class _Columns(NamedTuple):
    """Arrays with a value for each column of the scores, that is, for each of the decoder's tokens.

    A token that the model reads as several is scored by the first of them. One that it does not
    read has 0 as a placeholder for that id.
    """

    usual_first_ids: Array
    first_ids_after_dropped_space: Array
    is_scored: Any  # 1 for a token that the model reads, and otherwise 0.
    is_special: Any  # 1 for a control token or a timestamp, and otherwise 0.

    def first_ids(self, history: History) -> Array:
        """Return the model's id that stands for each column after that history."""
        if history.has_dropped_space:
            return self.first_ids_after_dropped_space
        return self.usual_first_ids


class FusionProcessor(_LogitsProcessor):  # type: ignore[misc, valid-type]
    """Adds a model's opinion to a decoder's, as `generate(…, logits_processor=[fusion])`.

    It works in greedy search, sampling and beam search, in batches, and with an assistant model.
    It remembers from one search to the next only whether the model fits the decoder's text at all.

    Args:
        model: A model that was trained with the decoder's tokenizer, or its path.
        tokenizer: The decoder's tokenizer, or the processor that holds it.
        weight: The most that the model counts for against the decoder. It counts for less where it
            predicts the decoder's confident tokens badly. It may be changed between calls.
    """

    def __init__(self, model: ModelOrPath, tokenizer: Any, weight: float = 0.15) -> None:
        super().__init__()
        self.weight = weight
        # The history cache favours words that have just been said, so it would start loops.
        self._model = as_model(model)._without_history_cache
        self._refuse_bad_weight()
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise ConfigError(
                "`tokenizer` must be the decoder's tokenizer, from AutoTokenizer.from_pretrained."
            )
        model_data = self._model._backend.model
        self._token_map = TokenMap(model_data, tokenizer)
        reader = HistoryReader(self._model, self._token_map)
        self._tracker = SearchTracker(reader, self._token_map.control_tokens)
        self._long_term_fit = LongTermFit()
        self._log_frequencies = np.log(model_data.vocabulary.unigram(), dtype=np.float32)
        self._common_token_penalties = (self._log_frequencies - _COMMON_LOG_FREQUENCY).clip(0) / 2
        self._columns_by_width_and_device: dict[tuple[int, object], _Columns] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Return the decoder's scores for the next token, as the model changes them.

        `input_ids` is [rows, tokens so far], with a hypothesis in each row. `scores` and the result
        are [rows, the decoder's vocabulary].
        """
        self._refuse_bad_weight()
        if self.weight == 0:
            return scores
        rows = input_ids.tolist()
        columns = self._get_columns(scores)
        step = self._tracker.follow(rows, scores)
        decoder_probs = scores.float().softmax(-1)
        model_log_probs = self._model.next_log_probs([history.state for history in step.histories])

        if self._token_map.is_whisper:
            self._detect_silence(step, rows, scores, decoder_probs)
        weight = self.weight if self._long_term_fit.is_good_enough() else 0.0
        row_weights = [weight * step.evidence[segment].trust() for segment in step.segments]
        # This step's evidence on the fit counts only from the next step.
        self._measure_fit(step, decoder_probs, model_log_probs, columns)

        gains = self._gains(step.histories, model_log_probs, row_weights, columns)
        changes = _remove_length_bias(decoder_probs.new_tensor(gains), decoder_probs, columns)
        for row, history in enumerate(step.histories):
            self._discourage_repeats(history.transcript, changes[row], columns)
        return scores + changes.to(scores.dtype)

    def _detect_silence(
        self, step: Step, rows: list[list[int]], scores: Any, decoder_probs: Any
    ) -> None:
        """Record whether each segment is silent, at the first step at which text is allowed.

        With timestamps that is the second step, since the first token must be a timestamp.
        """
        is_special = self._get_columns(scores).is_special
        for segment, row in step.best_rows().items():
            evidence = step.evidence[segment]
            if evidence.is_silent is not None:
                continue
            text_probability = decoder_probs[row] @ (1 - is_special)
            if text_probability > 0:
                is_after_timestamp = rows[row][-1] in self._token_map.timestamps
                is_silent = sounds_silent(scores[row], is_after_timestamp)
                step.evidence[segment] = evidence._replace(is_silent=is_silent)

    def _measure_fit(
        self, step: Step, decoder_probs: Any, model_log_probs: Floats, columns: _Columns
    ) -> None:
        """Test the model wherever a segment's best beam is sure of its next token.

        The model's log-probability for that token joins `step.evidence` and the long-term fit.
        """
        for segment, row in step.best_rows().items():
            likeliest = decoder_probs[row].max(0)
            token = likeliest.indices.item()
            is_confident = likeliest.values.item() >= _CONFIDENT_PROBABILITY
            evidence = step.evidence[segment]
            if is_confident and not evidence.is_silent and token in self._token_map.model_ids:
                model_id = columns.first_ids(step.histories[row])[token]
                log_prob = float(model_log_probs[row, model_id])
                step.evidence[segment] = evidence.after_token(log_prob)
                self._long_term_fit.add(log_prob)

    def _gains(
        self,
        histories: Sequence[History],
        model_log_probs: Floats,
        row_weights: Sequence[float],
        columns: _Columns,
    ) -> Floats:
        """Return the gains of the formula at the top of this file, as [rows, columns]."""
        gains = np.empty((len(histories), len(columns.usual_first_ids)), np.float32)
        for row, history in enumerate(histories):
            by_model_id = np.maximum(model_log_probs[row] - self._log_frequencies, _MIN_LOG_RATIO)
            by_model_id -= self._common_token_penalties
            by_model_id *= row_weights[row]
            gains[row] = by_model_id.take(columns.first_ids(history))
        return gains

    def _discourage_repeats(self, transcript: Transcript, changes: Any, columns: _Columns) -> None:
        """Lower one row's changes in place, if its text is repeating itself."""
        if ends_in_repeated_pair(transcript.tokens):
            # A model likes "no, no, no", and would lead the search round it.
            changes.clamp_(max=0)
        if not self._token_map.is_whisper:  # Other decoders may rightly write lists and tables.
            return
        punctuation = self._token_map.punctuation
        word_tokens = [token for token in transcript.tokens if token not in punctuation]
        for token, penalty in loop_penalties(word_tokens).items():
            changes[token] -= penalty
        text_penalty = transcript.text_penalty()
        if text_penalty:
            changes -= text_penalty * (1 - columns.is_special)

    def _get_columns(self, scores: Any) -> _Columns:
        """Return the arrays for those scores, which may be wider than the tokenizer has tokens."""
        key = (scores.shape[-1], scores.device)
        if key not in self._columns_by_width_and_device:
            self._columns_by_width_and_device[key] = _make_columns(self._token_map, scores)
        return self._columns_by_width_and_device[key]

    def _refuse_bad_weight(self) -> None:
        if not 0 <= self.weight < math.inf:
            raise ConfigError("`weight` must be a finite number, 0 or more.")


def _make_columns(token_map: TokenMap, scores: Any) -> _Columns:
    width = scores.shape[-1]
    usual_ids = [0] * width
    ids_after_space = [0] * width
    for token, model_ids in token_map.model_ids.items():
        if token < width:
            usual_ids[token] = model_ids.usual[0]
            ids_after_space[token] = model_ids.after_dropped_space[0]
    is_scored = [token in token_map.model_ids for token in range(width)]
    is_special = [token not in token_map.text_tokens for token in range(width)]
    make_tensor = scores.float().new_tensor
    return _Columns(
        np.array(usual_ids),
        np.array(ids_after_space),
        make_tensor(is_scored),
        make_tensor(is_special),
    )


def _remove_length_bias(gains: Any, decoder_probs: Any, columns: _Columns) -> Any:
    """Turn gains into changes to the scores that favour neither short texts nor long ones.

    The tensors are [rows, columns], and `gains` is overwritten. With the decoder's probabilities q,
    and sums over the tokens that the model scores,

        mean gain = ln(sum(q * exp(gain)) / sum(q))

    Subtracting that leaves those tokens' total probability as it was, so that the gains only move
    it among them. But the mean gain also tells a good beam from a bad one. So it is added back to
    all text, as far as that leaves the probability of the end and of timestamps nearly unchanged.
    """
    scored_probs = decoder_probs * columns.is_scored
    max_gain = gains.amax(-1, keepdim=True)  # Taken out of the exponent, to avoid an overflow.
    fused_total = (gains - max_gain).exp_().mul_(scored_probs).sum(-1, keepdim=True)
    mean_gain = (fused_total / scored_probs.sum(-1, keepdim=True)).log() + max_gain
    # It is not finite if the decoder allows none of the scored tokens, as when a token is forced.
    mean_gain = mean_gain.nan_to_num(nan=0, posinf=0, neginf=0)

    special_total = (decoder_probs * columns.is_special).sum(-1, keepdim=True)
    leeway = _SPECIAL_TOKEN_LEEWAY * decoder_probs.amax(-1, keepdim=True)
    # Adding s to all text scales the special tokens' odds by exp(-s), so their probability moves by
    # at most about special_total * (exp(|s|) - 1). This is the |s| at which that equals the leeway.
    max_shift = (leeway / special_total).log1p().nan_to_num(nan=0)
    text_shift = mean_gain.clamp(-max_shift, max_shift)

    changes = gains.sub_(mean_gain).mul_(columns.is_scored)
    return changes.addcmul_(text_shift, 1 - columns.is_special)
