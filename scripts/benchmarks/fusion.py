"""Whisper with `FusionProcessor`, beside a KenLM model of the same text and tokens"""

import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import islice, product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from rapidfuzz.distance.Levenshtein import distance

from benchmarks import kenlm
from benchmarks.decoding import recordings
from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm import core
from nce_lm.units import LN_10

_RECOGNISERS = "openai/whisper-tiny", "openai/whisper-base"
_WEIGHTS = 0.15, 0.1, 0.2  # the default comes first
_PEER_WEIGHTS = 0.05, 0.1  # with more, it errs more
_BONUSES = 0, 4  # nats for each token, without which KenLM favours short outputs
_BEAMS, _CANDIDATES, _TIMED = 4, 16, 12
Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Whisper:
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.processor = AutoProcessor.from_pretrained(name)
        self.model = AutoModelForSpeechSeq2Seq.from_pretrained(name)
        self.tokenizer = self.processor.tokenizer

    def encode(self, samples: np.ndarray) -> Any:
        with torch.autocast("cpu", enabled=False):
            inputs = self.processor(samples, sampling_rate=16000, return_tensors="pt")
        return self.model.get_encoder()(inputs.input_features)

    def decode(self, encoded: Any, *fusions: Processor, copies: int = 1) -> list[list[str]]:
        ids = self.model.generate(
            encoder_outputs=type(encoded)(encoded[0].expand(copies, -1, -1)),
            language="en",
            num_beams=_BEAMS,
            max_new_tokens=128,
            logits_processor=[*fusions],
        )
        return [*map(self.words, self.tokenizer.batch_decode(ids, skip_special_tokens=True))]

    def words(self, text: str) -> list[str]:
        return self.tokenizer.normalize(text).split()

    def each_way(self, samples: np.ndarray, fusions: Sequence[Processor]) -> list[list[str]]:
        """In one batch, which is several times as fast as a search for each."""

        def each(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            rows = zip(fusions, ids.split(_BEAMS), scores.split(_BEAMS), strict=True)
            with torch.autocast("cpu", enabled=False):
                return torch.cat([fusion(*own) for fusion, *own in rows])

        with self._narrow(), self._sharing((encoded := self.encode(samples))[0]):
            return self.decode(type(encoded)(encoded[0][:, :1]), each, copies=len(fusions))

    def _narrow(self) -> torch.autocast:
        return torch.autocast("cpu", enabled=core.HAS_FAST_BF16)

    @contextmanager
    def _sharing(self, audio: torch.Tensor) -> Iterator[None]:
        """All the rows attend to one copy of the recording."""

        def heads(layer: Any, x: torch.Tensor) -> torch.Tensor:
            return x.view(1, -1, layer.num_heads, layer.head_dim).transpose(1, 2)

        def attend(layer: Any, pair: list, hidden_states: torch.Tensor, **_: object) -> tuple:
            queries = heads(layer, layer.q_proj(hidden_states))
            mixed = torch.nn.functional.scaled_dot_product_attention(queries, *pair)
            return layer.out_proj(mixed.transpose(1, 2).reshape(hidden_states.shape)), None

        with ExitStack() as stack:
            for layer in (x.encoder_attn for x in self.model.get_decoder().layers):
                pair = [heads(layer, x(audio)).contiguous() for x in (layer.k_proj, layer.v_proj)]
                stack.enter_context(patch.object(layer, "forward", partial(attend, layer, pair)))
            yield


@torch.no_grad()
def run(bench: Bench) -> None:
    if not (bench.audio and kenlm.is_installed()):
        show("fusion", kenlm.MISSING if bench.audio else "skipped: it needs --audio")
        return
    from nce_lm import load
    from nce_lm.decoders import FusionProcessor

    tokenizer = Whisper(_RECOGNISERS[0]).tokenizer
    peer, seconds = _peer(bench, tokenizer)
    train = "train", bench.train, "--tokenizer", f"hf:{_RECOGNISERS[0]}", "--out"
    execute([*NCE_LM, *train, run := bench.scratch / "fused", "--time", f"{bench.time}s"])
    show("training", f"KenLM {seconds:.0f} s, and nce-lm {bench.time} s")
    ours = [FusionProcessor(load(run), tokenizer, weight) for weight in _WEIGHTS]
    theirs = [partial(_by_hand, peer, tokenizer, *x) for x in product(_PEER_WEIGHTS, _BONUSES)]
    for name in _RECOGNISERS:
        whisper, heard = Whisper(name), [*recordings(bench.audio)]
        _errors(whisper, name, heard, ours, theirs)
        _silence(whisper, ours[0])
        _overhead(whisper, [x[1] for x in heard[:: max(len(heard) // _TIMED, 1)]], ours[0])


def _peer(bench: Bench, tokenizer: Any) -> tuple[Any, float]:
    with (
        bench.train.open(encoding="utf-8") as source,
        (path := bench.scratch / "tokens.txt").open("w") as file,
    ):
        lines = (f" {' '.join(x.split())}" for x in source if x.strip())
        while some := [*islice(lines, 2000)]:
            cut = tokenizer.backend_tokenizer.encode_batch_fast(some, add_special_tokens=False)
            file.writelines(" ".join(map(str, x.ids)) + "\n" for x in cut)
    built = kenlm.KenLm(path, bench.scratch)
    return importlib.import_module("kenlm").Model(str(built.binary)), built.seconds


def _by_hand(
    peer: Any, tokenizer: Any, weight: float, bonus: float, ids: torch.Tensor, scores: torch.Tensor
) -> torch.Tensor:
    end, (values, candidates) = tokenizer.eos_token_id, scores.topk(_CANDIDATES)
    gains = [
        [
            _log_prob(peer, tuple(x for x in row[-4:] if x < end), str(x) if x < end else "</s>")
            + bonus * (x < end)
            for x in own
        ]
        for row, own in zip(ids.tolist(), candidates.tolist(), strict=True)
    ]
    fused = values + weight * torch.tensor(gains)
    return torch.full_like(scores, -torch.inf).scatter(1, candidates, fused)


@cache
def _log_prob(peer: Any, history: tuple[int, ...], token: str) -> float:
    line = " ".join(map(str, [*history, token]))
    return LN_10 * [*peer.full_scores(line, len(history) < 4, False)][-1][0]


def _errors(whisper: Whisper, name: str, heard: list, ours: list, theirs: list) -> None:
    """Each speaker gets the settings that were best for the others."""
    truths = [whisper.words(text) for *_, text in heard]
    ways = [lambda _, scores: scores, *ours, *theirs]
    errors = np.array(
        [
            [distance(x, truth) for x in whisper.each_way(samples, ways)]
            for (_, samples, _), truth in zip(heard, truths, strict=True)
        ]
    )
    speakers, words = np.array([x[0].split("-")[0] for x in heard]), sum(map(len, truths))
    draws = np.random.default_rng(0).integers(len(heard), size=(10_000, len(heard)))

    def fitted(own: np.ndarray) -> np.ndarray:
        return own[range(len(own)), [own[speakers != x].sum(0).argmin() for x in speakers]]

    alone = errors[:, 0]
    show(name, f"{alone.sum() / words:.2%} of {words:,} words, by {len({*speakers})} speakers")
    for label, own in {
        "the default weight": errors[:, 1],
        "a fitted weight": fitted(errors[:, 1 : 1 + len(ours)]),
        "KenLM, fitted": fitted(errors[:, 1 + len(ours) :]),
    }.items():
        low, high = np.quantile(own[draws].sum(1) / alone[draws].sum(1) - 1, [0.025, 0.975])
        change = f"{own.sum() / alone.sum() - 1:+.1%} ({low:+.1%} to {high:+.1%})"
        show(f"  {label}", f"{own.sum() / words:.2%}, {change}")
    show("  errors by each setting", " ".join(map(str, errors.sum(0))))


def _silence(whisper: Whisper, fusion: Processor) -> None:
    random, ways = np.random.default_rng(0), [lambda _, scores: scores, fusion]
    hisses = (random.normal(0, x, 16000 * n) for x in (0, 1e-4, 1e-3, 1e-2) for n in (2, 10, 30))
    alone, fused = np.sum([[*map(len, whisper.each_way(x, ways))] for x in hisses], 0)
    show("  words in 12 silences", f"{alone} alone, {fused} with fusion")


def _overhead(whisper: Whisper, heard: list[np.ndarray], fusion: Processor) -> None:
    """Of the search alone, as transformers runs it. The encoder's time is left out."""
    seconds = np.zeros(3)

    def timed(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        began, scores = time.perf_counter(), fusion(ids, scores)
        seconds[2] += time.perf_counter() - began
        return scores

    for encoded, way in product(map(whisper.encode, heard), (0, 1)):
        began, _ = time.perf_counter(), whisper.decode(encoded, *[timed] * way)
        seconds[way] += time.perf_counter() - began
    inside = f"{seconds[2] / (seconds[1] - seconds[2]):+.1%} inside the processor"
    show("  time to decode", f"{seconds[1] / seconds[0] - 1:+.1%} in all, {inside}")
