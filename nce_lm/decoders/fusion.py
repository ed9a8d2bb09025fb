"""Shallow fusion: a model inside the searches of `transformers`."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np

from nce_lm.arrays import Array, Floats
from nce_lm.decoders.bases import Given, base, model_of
from nce_lm.decoders.reading import Reading
from nce_lm.errors import ConfigError

# A decoder knows how common its tokens are, so only what the context adds to that counts. When
# unsure it reaches for common ones, so those above this log-frequency pay half the excess too.
_COMMON = -10.0
_LEEWAY = 0.01  # of the likeliest token's probability, by which the special tokens' may move
# Whisper invents text for silence, and a model would help it on. It shows silence by the entropy
# of its first token and, to a beam search, by the probability that the search has suppressed.
_SILENT_ENTROPY, _SPOKEN_SHARE = 3.8, 0.85

_Processor = base("transformers", "LogitsProcessor", "transformers")


class _History(NamedTuple):
    state: Hashable
    owes_space: bool = False


class _Layout(NamedTuple):
    """For scores of some width, on some device."""

    firsts: Array  # [2, width]: the model's first id for each token, without a space owed and with
    is_scored: Any
    is_special: Any
    only_scored: Any  # 0, or minus infinity


class FusionProcessor(_Processor):  # type: ignore[misc, valid-type]
    """For `generate(…, logits_processor=[fusion])`, with any search and in batches.

    Args:
        model: trained with the decoder's tokenizer, or its path.
        tokenizer: the decoder's, or the processor that holds it.
        weight: of the model against the decoder. It may be changed between calls.
    """

    def __init__(self, model: Given, tokenizer: Any, weight: float = 0.15) -> None:
        super().__init__()
        self.weight, self._model = weight, model_of(model)
        self._refuse_bad_weight()
        run = self._model._engine.run
        if not hasattr(own := getattr(tokenizer, "tokenizer", tokenizer), "added_tokens_decoder"):
            raise ConfigError("`tokenizer` is the decoder's, from AutoTokenizer.from_pretrained.")
        self._reading = Reading(run, own)
        self._openings = self._reading.restarts - self._reading.ordinary
        self._start = _History(self._model.start())
        usual = np.log(run.vocabulary.unigram(), dtype=np.float32)
        self._usual = usual + (usual - _COMMON).clip(0) / 2
        self._latest: dict[tuple[int, ...], _History] = {}
        self._is_silent: dict[int, bool] = {}
        self._layouts: dict[object, _Layout] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """The model shares out the probability that the decoder gave to the tokens that it scores.
        Their total moves too, so that beams can be told apart, but only as far as leaves the
        special tokens' probability nearly as it was. So it favours neither short texts nor long.
        """
        self._refuse_bad_weight()
        if not self.weight:
            return scores
        layout, histories = self._layout_for(scores), self._followed(rows := input_ids.tolist())
        log_probs = scores.float().log_softmax(-1)
        gains = log_probs.new_tensor(self._gains(histories, layout.firsts))
        chances = log_probs.exp()
        scored, special = (chances.mul(x).sum(-1) for x in (layout.is_scored, layout.is_special))
        fused = (log_probs + layout.only_scored).add_(gains).logsumexp(-1)
        mean = (fused - scored.log()).nan_to_num(0, 0, 0)[:, None]
        most = (_LEEWAY * chances.amax(-1) / special).log1p().nan_to_num(0)[:, None]
        changes = gains.sub_(mean).mul_(layout.is_scored)
        changes.addcmul_(mean.clamp(-most, most), 1 - layout.is_special)
        for row, tokens in enumerate(rows):
            # A model likes "no, no, no", and would lead the search round it.
            if _repeats([*takewhile(lambda x: x not in self._openings, reversed(tokens))]):
                changes[row].clamp_(max=0)
        if self._reading.is_whisper:
            changes[self._silent_rows(scores, chances, scored)] = 0
        return scores + changes.to(scores.dtype)

    def _silent_rows(self, scores: Any, chances: Any, scored: Any) -> list[int]:
        """Each is judged when it may first have text. Beams stay among their recording's rows."""
        for row in {*range(len(scores))} - self._is_silent.keys():
            if scored[row] > 0:
                entropy, left = -chances[row].xlogy(chances[row]).sum(), scores[row].exp().sum()
                self._is_silent[row] = entropy > _SILENT_ENTROPY and not _SPOKEN_SHARE < left < 1.01
        return [row for row in range(len(scores)) if self._is_silent.get(row)]

    def _gains(self, histories: Sequence[_History], firsts: Array) -> Floats:
        log_probs = self._model.next_log_probs([x.state for x in histories])
        log_probs -= self._usual
        log_probs *= self.weight
        return np.stack(
            [
                row.take(firsts[int(x.owes_space)])
                for row, x in zip(log_probs, histories, strict=True)
            ]
        )

    def _followed(self, rows: list[list[int]]) -> list[_History]:
        """A row is known by its tokens, so beams may be reordered."""
        earlier, latest = self._latest, dict[tuple[int, ...], _History]()
        for row in map(tuple, rows):
            before = earlier.get(row[:-1])
            latest[row] = self._read(before, row[-1:]) if before else self._read(self._start, row)
        if not any(x[:-1] in earlier for x in latest):  # a new search
            self._is_silent.clear()
        self._latest = latest
        return [latest[tuple(row)] for row in rows]

    def _read(self, history: _History, tokens: Sequence[int]) -> _History:
        reading, (state, owes_space) = self._reading, history
        for token in tokens:
            if token in reading.restarts:
                state, owes_space = self._start
            elif spellings := reading.spellings.get(token):
                for index in spellings[owes_space]:
                    state = self._model.advance(state, index)[1]
                owes_space = False
            else:
                owes_space |= token in reading.spaces
        return _History(state, owes_space)

    def _layout_for(self, scores: Any) -> _Layout:
        if (key := (width := scores.shape[-1], scores.device)) not in self._layouts:
            spellings, ordinary = self._reading.spellings, self._reading.ordinary
            firsts = [
                [spellings[n][owed][0] if n in spellings else 0 for n in range(width)]
                for owed in (0, 1)
            ]
            masks = [
                [n in spellings for n in range(width)],
                [n not in ordinary for n in range(width)],
            ]
            is_scored, is_special = scores.float().new_tensor(masks)
            self._layouts[key] = _Layout(np.array(firsts), is_scored, is_special, is_scored.log())
        return self._layouts[key]

    def _refuse_bad_weight(self) -> None:
        if not 0 <= self.weight < math.inf:
            raise ConfigError("`weight` must be a finite number, 0 or more.")


def _repeats(backwards: list[int]) -> bool:
    pairs = [*pairwise(backwards)]
    return bool(pairs) and pairs[0] in pairs[1:]
