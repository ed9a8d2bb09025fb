"""Whisper with `FusionProcessor`, on long recordings, and on clips beside KenLM"""

import importlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain, cycle, islice, product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from rapidfuzz.distance.Levenshtein import distance

from benchmarks import kenlm
from benchmarks.decoding import Recording, recordings
from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm import core
from nce_lm.base.units import LN_10

_RECOGNISERS = "openai/whisper-tiny", "openai/whisper-base"
_WEIGHTS = 0.15, 0.1, 0.2  # the default comes first
_PEER_WEIGHTS = 0.05, 0.1  # with more, it errs more
_BONUSES = 0, 4  # nats for each token, without which KenLM favours short outputs
_BEAMS = 4
_CANDIDATES = 16  # tokens that KenLM scores at each step
_TIMED = 12  # clips
_RATE = 16_000  # samples a second
_LONG_SECONDS = 60, 60, 60, 120  # the least length of each long recording, in turn
_FOREIGN_SECONDS = "20"  # of training, for the model of another domain
Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Whisper:
    """One of Whisper's sizes, with the searches that the benchmark uses."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.name = name
        self.processor = AutoProcessor.from_pretrained(name)
        self.model = AutoModelForSpeechSeq2Seq.from_pretrained(name)
        self.tokenizer = self.processor.tokenizer

    def encode(self, samples: np.ndarray) -> Any:
        """Return the encoder's output for a clip of up to 30 seconds."""
        with torch.autocast("cpu", enabled=False):
            inputs = self.processor(samples, sampling_rate=_RATE, return_tensors="pt")
        return self.model.get_encoder()(inputs.input_features)

    def decode(self, encoded: Any, *fusions: Processor, copies: int = 1) -> list[list[str]]:
        """Return the words of an encoded clip, once for each copy in the batch."""
        ids = self.model.generate(
            encoder_outputs=type(encoded)(encoded[0].expand(copies, -1, -1)),
            language="en",
            num_beams=_BEAMS,
            max_new_tokens=128,
            logits_processor=[*fusions],
        )
        return [*map(self.words, self.tokenizer.batch_decode(ids, skip_special_tokens=True))]

    def transcribe(self, samples: np.ndarray, *fusions: Processor) -> list[str]:
        """Return the words of a recording of over 30 seconds, by transformers' long-form search."""
        inputs = self.processor(
            samples,
            sampling_rate=_RATE,
            return_tensors="pt",
            truncation=False,
            padding="longest",
            return_attention_mask=True,
        )
        with self._sharing_the_audio():
            (ids,) = self.model.generate(
                **inputs,
                language="en",
                num_beams=_BEAMS,
                return_timestamps=True,
                logits_processor=[*fusions],
            )
        return self.words(self.tokenizer.decode(ids, skip_special_tokens=True))

    def words(self, text: str) -> list[str]:
        return self.tokenizer.normalize(text).split()

    def each_way(self, samples: np.ndarray, fusions: Sequence[Processor]) -> list[list[str]]:
        """Return a clip's words with each processor. One batch is faster than a search for each."""

        def each(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            rows = zip(fusions, ids.split(_BEAMS), scores.split(_BEAMS), strict=True)
            with torch.autocast("cpu", enabled=False):
                return torch.cat([fusion(*arguments) for fusion, *arguments in rows])

        with torch.autocast("cpu", enabled=core.HAS_FAST_BF16), self._sharing_the_audio():
            return self.decode(self.encode(samples), each, copies=len(fusions))

    @contextmanager
    def _sharing_the_audio(self) -> Iterator[None]:
        """Make all the rows of a search attend to one copy of the audio, which saves time."""
        with ExitStack() as stack:
            for layer in self.model.get_decoder().layers:
                shared = _SharedAttention(layer.encoder_attn)
                stack.enter_context(patch.object(layer.encoder_attn, "forward", shared))
            yield


class _SharedAttention:
    """A decoder layer's cross-attention, for a batch whose rows all have the same audio."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._audio: torch.Tensor | None = None

    def __call__(
        self, hidden_states: torch.Tensor, key_value_states: torch.Tensor, **_: object
    ) -> tuple[torch.Tensor, None]:
        layer = self._layer
        if key_value_states is not self._audio:
            self._audio = key_value_states
            self._keys = self._heads(layer.k_proj(key_value_states[:1])).contiguous()
            self._values = self._heads(layer.v_proj(key_value_states[:1])).contiguous()
        queries = self._heads(layer.q_proj(hidden_states))
        mixed = torch.nn.functional.scaled_dot_product_attention(queries, self._keys, self._values)
        return layer.out_proj(mixed.transpose(1, 2).reshape(hidden_states.shape)), None

    def _heads(self, states: torch.Tensor) -> torch.Tensor:
        return states.view(1, -1, self._layer.num_heads, self._layer.head_dim).transpose(1, 2)


@torch.no_grad()
def run(bench: Bench) -> None:
    if not bench.audio:
        show("fusion", "skipped: it needs --audio")
        return
    from nce_lm.decoders import FusionProcessor

    tokenizer = Whisper(_RECOGNISERS[0]).tokenizer
    model = _trained(bench.train, bench.time, bench.scratch / "fused")
    ours = [FusionProcessor(model, tokenizer, weight) for weight in _WEIGHTS]
    defaults = {"the default weight": ours[0]}
    if bench.other:
        foreign = _trained(bench.other / "train.txt", _FOREIGN_SECONDS, bench.scratch / "foreign")
        defaults["another domain"] = FusionProcessor(foreign, tokenizer)
    theirs: list[Processor] = []
    if kenlm.is_installed():
        peer, seconds = _peer(bench, tokenizer)
        theirs = [partial(_by_hand, peer, tokenizer, *x) for x in product(_PEER_WEIGHTS, _BONUSES)]
        show("training", f"KenLM {seconds:.0f} s, and nce-lm {bench.time} s")
    else:
        show("KenLM", kenlm.MISSING)
    clips = list(recordings(bench.audio))
    for whisper in map(Whisper, _RECOGNISERS):
        long_errors(whisper, list(long_recordings(clips)), defaults)
        fixed = {label: [fusion] for label, fusion in defaults.items()}
        clip_errors(whisper, clips, fixed | {"a fitted weight": ours, "KenLM, fitted": theirs})
        silence(whisper, ours[0])
        overhead(whisper, [x.samples for x in clips[:: max(len(clips) // _TIMED, 1)]], ours[0])


def _trained(corpus: Path, seconds: str, out: Path) -> Path:
    options = "--tokenizer", f"hf:{_RECOGNISERS[0]}", "--time", f"{seconds}s", "--out", out
    execute([*NCE_LM, "train", corpus, *options])
    return out


def long_recordings(clips: Sequence[Recording]) -> Iterator[Recording]:
    """Join the clips, in order, into recordings of one to three minutes with pauses of faint noise.

    Most pauses are under a second, and one in five takes 3 to 20 seconds.
    """
    random = np.random.default_rng(0)
    lengths = cycle(_LONG_SECONDS)
    seconds = next(lengths)
    sounds: list[np.ndarray] = []
    texts: list[str] = []
    for clip in clips:
        pause = random.uniform(3, 20) if random.random() < 0.2 else random.uniform(0.2, 1)
        loudness = 10 ** random.uniform(-4, -2.5)
        sounds += [clip.samples, random.normal(0, loudness, int(pause * _RATE))]
        texts.append(clip.text)
        if sum(map(len, sounds)) >= seconds * _RATE:
            yield Recording(clip.name, np.concatenate(sounds), " ".join(texts))
            seconds = next(lengths)
            sounds = []
            texts = []


def has_loop(words: Sequence[str]) -> bool:
    """Return whether a phrase comes at least three times in a row, and fills at least six words."""
    for period in range(1, len(words) // 3 + 1):
        is_copy = bytes(x == y for x, y in zip(words, words[period:], strict=False))
        if b"\1" * max(2 * period, 6 - period) in is_copy:
            return True
    return False


def long_errors(
    whisper: Whisper, heard: Sequence[Recording], fusions: Mapping[str, Processor]
) -> None:
    """Show the errors and the loops in long recordings, alone and with each processor."""
    if not heard:
        show(f"{whisper.name}, long", "skipped: it needs a minute of audio")
        return
    truths = [whisper.words(recording.text) for recording in heard]
    word_count = sum(map(len, truths))

    def errors_and_loops(*processors: Processor) -> tuple[np.ndarray, np.ndarray]:
        transcripts = [whisper.transcribe(recording.samples, *processors) for recording in heard]
        errors = list(map(distance, transcripts, truths))
        return np.array(errors), np.array(list(map(has_loop, transcripts)))

    alone, loops_alone = errors_and_loops()
    size = f"{word_count:,} words in {len(heard)} recordings"
    show(f"{whisper.name}, long", f"{alone.sum() / word_count:.2%} of {size}")
    show("    errors in each", f"{' '.join(map(str, alone))}; loops: {loops_alone.sum()}")
    for label, fusion in fusions.items():
        errors, loops = errors_and_loops(fusion)
        show(f"  {label}", f"{errors.sum() / word_count:.2%}, {_change(errors, alone)}")
        show("    errors in each", f"{' '.join(map(str, errors))}; loops: {loops.sum()}")
        if 0 < loops_alone.sum() < len(heard):  # Ending Whisper's own loops flatters the model.
            show(
                "    where it had no loop alone", _change(errors[~loops_alone], alone[~loops_alone])
            )


def _change(errors: np.ndarray, alone: np.ndarray) -> str:
    """Describe the change in the total of errors, with a 95% bootstrap interval over recordings."""
    draws = np.random.default_rng(0).integers(len(alone), size=(10_000, len(alone)))
    low, high = np.quantile(errors[draws].sum(1) / alone[draws].sum(1) - 1, [0.025, 0.975])
    return f"{errors.sum() / alone.sum() - 1:+.1%} ({low:+.1%} to {high:+.1%})"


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


def clip_errors(
    whisper: Whisper, clips: Sequence[Recording], choices: Mapping[str, Sequence[Processor]]
) -> None:
    """Show the errors in short clips, alone and with each group of processors.

    From a group, each speaker gets the processor that was best for the other speakers.
    """
    ways = list(dict.fromkeys([_unchanged, *chain.from_iterable(choices.values())]))
    truths = [whisper.words(clip.text) for clip in clips]
    errors = np.array(
        [
            [distance(words, truth) for words in whisper.each_way(clip.samples, ways)]
            for clip, truth in zip(clips, truths, strict=True)
        ]
    )
    speakers = np.array([clip.name.split("-")[0] for clip in clips])
    word_count = sum(map(len, truths))
    alone = errors[:, 0]
    size = f"{word_count:,} words, by {len(set(speakers))} speakers"
    show(f"{whisper.name}, clips", f"{alone.sum() / word_count:.2%} of {size}")
    for label, group in choices.items():
        if not group:
            continue
        columns = errors[:, [ways.index(way) for way in group]]
        best = [columns[speakers != speaker].sum(0).argmin() for speaker in speakers]
        fitted = columns[range(len(clips)), best]
        show(f"  {label}", f"{fitted.sum() / word_count:.2%}, {_change(fitted, alone)}")
    show("  errors by each setting", " ".join(map(str, errors.sum(0))))


def _unchanged(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return scores


def silence(whisper: Whisper, fusion: Processor) -> None:
    """Show how many words Whisper invents for hiss."""
    random = np.random.default_rng(0)
    ways = [_unchanged, fusion]
    hisses = (random.normal(0, x, _RATE * n) for x in (0, 1e-4, 1e-3, 1e-2) for n in (2, 10, 30))
    alone, fused = np.sum([[*map(len, whisper.each_way(x, ways))] for x in hisses], 0)
    show("  words in 12 silences", f"{alone} alone, {fused} with fusion")


def overhead(whisper: Whisper, heard: list[np.ndarray], fusion: Processor) -> None:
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
