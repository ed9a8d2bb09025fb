"""Whisper's beam search in transformers, and its shallow fusion with KenLM, for `fusion`."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import islice
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.speech import SAMPLE_RATE
from nce_lm import core
from nce_lm.base.logarithms import LN_10

# As in transformers: from the ids so far, [beams, length], and the next token's scores,
# [beams, vocabulary], to new scores.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]

_NUM_BEAMS = 4
_MAX_TOKENS_PER_CLIP = 128
_KENLM_CANDIDATES = 16  # the tokens of each beam that KenLM scores at each step
_KENLM_HISTORY = 4  # tokens, for a 5-gram
_LINES_PER_BATCH = 2000


class Whisper:
    """One of Whisper's sizes. Its transcripts are lists of words, in its normalised spelling."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.name = name
        self.processor = AutoProcessor.from_pretrained(name)
        self.model = AutoModelForSpeechSeq2Seq.from_pretrained(name)
        self.tokenizer = self.processor.tokenizer

    def split_words(self, text: str) -> list[str]:
        return self.tokenizer.normalize(text).split()

    def encode(self, samples: np.ndarray) -> Any:
        """Return the encoder's output for a clip of up to 30 seconds."""
        with torch.autocast("cpu", enabled=False):
            inputs = self.processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return self.model.get_encoder()(inputs.input_features)

    def decode(
        self, encoded: Any, *processors: LogitsProcessor, num_copies: int = 1
    ) -> list[list[str]]:
        """Search a batch of copies of an encoded clip, and return a transcript for each copy."""
        copies = type(encoded)(encoded.last_hidden_state.expand(num_copies, -1, -1))
        ids = self.model.generate(
            encoder_outputs=copies,
            language="en",
            num_beams=_NUM_BEAMS,
            max_new_tokens=_MAX_TOKENS_PER_CLIP,
            logits_processor=list(processors),
        )
        texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [self.split_words(text) for text in texts]

    def transcribe_clip_with_each(
        self, samples: np.ndarray, processors: Sequence[LogitsProcessor]
    ) -> list[list[str]]:
        """Return a clip's transcript under each of the processors.

        One search of a batch is faster than a search for each, so every processor gets a copy of
        the clip, and sees only the beams of that copy.
        """

        def process_each_copy(ids: Tensor, scores: Tensor) -> Tensor:
            copies = zip(processors, ids.split(_NUM_BEAMS), scores.split(_NUM_BEAMS), strict=True)
            with torch.autocast("cpu", enabled=False):
                return torch.cat(
                    [process(copy_ids, copy_scores) for process, copy_ids, copy_scores in copies]
                )

        with torch.autocast("cpu", enabled=core.HAS_FAST_BF16), self._sharing_the_audio():
            return self.decode(self.encode(samples), process_each_copy, num_copies=len(processors))

    def transcribe_long(self, samples: np.ndarray, *processors: LogitsProcessor) -> list[str]:
        """Transcribe a recording of over 30 seconds, by transformers' long-form search."""
        inputs = self.processor(
            samples,
            sampling_rate=SAMPLE_RATE,
            return_tensors="pt",
            truncation=False,
            padding="longest",
            return_attention_mask=True,
        )
        with self._sharing_the_audio():
            (ids,) = self.model.generate(
                **inputs,
                language="en",
                num_beams=_NUM_BEAMS,
                return_timestamps=True,
                logits_processor=list(processors),
            )
        return self.split_words(self.tokenizer.decode(ids, skip_special_tokens=True))

    @contextmanager
    def _sharing_the_audio(self) -> Iterator[None]:
        """Make all the rows of a search attend to one copy of the audio, which saves time."""
        with ExitStack() as stack:
            for layer in self.model.get_decoder().layers:
                attention = _SharedCrossAttention(layer.encoder_attn)
                stack.enter_context(patch.object(layer.encoder_attn, "forward", attention))
            yield


class _SharedCrossAttention:
    """A decoder layer's cross-attention, for a batch whose rows all have the same audio.

    The keys and the values are computed from the first row alone, once for each piece of audio.
    The queries of all the rows then attend to them as if they were one sequence.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._audio: Tensor | None = None

    def __call__(
        self, hidden_states: Tensor, key_value_states: Tensor, **_: object
    ) -> tuple[Tensor, None]:
        layer = self._layer
        if key_value_states is not self._audio:
            self._audio = key_value_states
            self._keys = self._split_heads(layer.k_proj(key_value_states[:1])).contiguous()
            self._values = self._split_heads(layer.v_proj(key_value_states[:1])).contiguous()
        queries = self._split_heads(layer.q_proj(hidden_states))
        mixed = torch.nn.functional.scaled_dot_product_attention(queries, self._keys, self._values)
        return layer.out_proj(mixed.transpose(1, 2).reshape(hidden_states.shape)), None

    def _split_heads(self, states: Tensor) -> Tensor:
        """Reshape [rows, length, dim] to [1, heads, rows * length, head_dim]."""
        return states.view(1, -1, self._layer.num_heads, self._layer.head_dim).transpose(1, 2)


def train_kenlm_on_token_ids(bench: Bench, tokenizer: Any) -> tuple[Any, float]:
    """Return a `kenlm.Model` whose words are Whisper's token ids, and its seconds to build."""
    path = bench.scratch / "tokens.txt"
    with bench.train.open(encoding="utf-8") as source, path.open("w") as file:
        # Whisper's transcripts start with a space.
        lines = (" " + " ".join(line.split()) for line in source if line.strip())
        while batch := list(islice(lines, _LINES_PER_BATCH)):
            encoded = tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            file.writelines(" ".join(map(str, line.ids)) + "\n" for line in encoded)
    built = kenlm.KenLm(path, bench.scratch)
    return importlib.import_module("kenlm").Model(str(built.binary)), built.seconds


class KenLmFusion:
    """A logits processor that adds KenLM's scores to each beam's best candidates.

    A candidate gains `weight * (log_prob + token_bonus)`, in nats, and every other token is ruled
    out. Ids from `end_id` up are Whisper's special tokens: KenLM sees any of them as </s>, and they
    get no bonus.
    """

    def __init__(self, model: Any, end_id: int, weight: float, token_bonus: float) -> None:
        self._model = model
        self._end_id = end_id
        self._weight = weight
        self._token_bonus = token_bonus

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        candidate_scores, candidates = scores.topk(_KENLM_CANDIDATES)
        gains = []
        for beam, beam_candidates in zip(ids.tolist(), candidates.tolist(), strict=True):
            history = tuple(token for token in beam[-_KENLM_HISTORY:] if token < self._end_id)
            gains.append([self._gain(history, token) for token in beam_candidates])
        fused_scores = candidate_scores + self._weight * torch.tensor(gains)
        return torch.full_like(scores, -torch.inf).scatter(1, candidates, fused_scores)

    def _gain(self, history: tuple[int, ...], token: int) -> float:
        if token >= self._end_id:
            return _kenlm_log_prob(self._model, history, "</s>")
        return _kenlm_log_prob(self._model, history, str(token)) + self._token_bonus


@cache
def _kenlm_log_prob(model: Any, history: tuple[int, ...], word: str) -> float:
    """Return the natural log-probability of a word. A short history is the start of a line."""
    line = " ".join([*map(str, history), word])
    is_start = len(history) < _KENLM_HISTORY
    log10_probs = [log10_prob for log10_prob, _, _ in model.full_scores(line, is_start, False)]
    return LN_10 * log10_probs[-1]
