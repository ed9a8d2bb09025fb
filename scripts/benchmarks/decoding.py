"""a word at a time: `BaseScore`, and pyctcdecode on wav2vec2's output, beside KenLM"""

import importlib
import statistics
import time
import wave
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rapidfuzz.distance.Levenshtein import distance

import nce_lm
from benchmarks import kenlm, quality
from benchmarks.harness import Bench, show
from nce_lm import kenlm as ours

_RECOGNISER = "facebook/wav2vec2-base-960h"
_ALPHAS, _BETAS = (0.5, 0.3, 0.8), (1.5, 0.0)  # pyctcdecode's defaults come first
_TURNS, _LINES_PER_TURN = 15, 2000


def run(bench: Bench) -> None:
    if not kenlm.is_installed():
        show("decoding", kenlm.MISSING)
        return
    peer, fast = quality.peer_model(bench).binary, quality.fast_model(bench).report["run"]
    base_score(bench, fast, peer)
    if bench.audio:
        decode(*listen(bench.audio), fast, peer)
    else:
        show("pyctcdecode", "skipped: it needs --audio")


def base_score(bench: Bench, fast: str, peer: Path) -> None:
    def speed(module: Any, model: Any, lines: list[list[str]]) -> float:
        state, out, began = module.State(), module.State(), time.perf_counter()
        for words in lines:
            model.BeginSentenceWrite(state)
            for word in words:
                model.BaseScore(state, word, out)
                state, out = out, state
        return sum(map(len, lines)) / (time.perf_counter() - began)

    theirs, turns = importlib.import_module("kenlm"), []
    timers = partial(speed, ours, ours.Model(fast)), partial(speed, theirs, theirs.Model(str(peer)))
    with peer.open("rb") as binary:  # or KenLM would be timed on the disk
        while binary.read(1 << 24):
            pass
    with (bench.unseen or bench.test).open(encoding="utf-8") as file:
        while len(turns) < _TURNS and (lines := [*islice(file, _LINES_PER_TURN)]):
            turns.append([timer([[*x.split(), "</s>"] for x in lines]) for timer in timers])
    calls, peers = map(statistics.median, zip(*turns, strict=True))
    show("BaseScore, fast", f"{calls:,.0f} calls/s, {calls / peers:.2f}x KenLM's {peers:,.0f}")


class Recording(NamedTuple):
    name: str
    samples: np.ndarray  # at 16 kHz, from -1 to 1
    text: str  # the true words


def recordings(folder: Path) -> Iterator[Recording]:
    """Read the recordings that the file `text` lists, with a name and words on each line."""
    for line in (folder / "text").read_text("utf-8").splitlines():
        name, text = line.split(None, 1)
        with wave.open(str(folder / f"{name}.wav")) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        yield Recording(name, samples, text)


@torch.no_grad()
def listen(folder: Path) -> tuple[list[str], list[np.ndarray], list[list[str]]]:
    """The recogniser's labels, its log-probabilities for each recording, and the true words."""
    from transformers import AutoModelForCTC, AutoProcessor

    processor = AutoProcessor.from_pretrained(_RECOGNISER)
    recogniser, heard, truths = AutoModelForCTC.from_pretrained(_RECOGNISER), [], []
    for _, samples, text in recordings(folder):
        inputs = processor(samples, sampling_rate=16000, return_tensors="pt")
        heard.append(recogniser(**inputs).logits[0].log_softmax(-1).numpy())
        truths.append(text.lower().split())
    labels = processor.tokenizer.convert_ids_to_tokens([*range(heard[0].shape[1])])
    return [label.lower() for label in labels], heard, truths


def decode(
    labels: list[str], heard: list[np.ndarray], truths: list[list[str]], fast: str, peer: Path
) -> None:
    """Each half of the recordings gets the weights that were best on the other."""
    from pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel

    from nce_lm.decoders import PyctcdecodeLM

    def decoder(model: object = None) -> BeamSearchDecoderCTC:
        return BeamSearchDecoderCTC(Alphabet.build_alphabet(labels), model)

    def errors_and_seconds(decode: Callable[..., str], at: int) -> tuple[float, float]:
        began = time.perf_counter()
        return distance(decode(heard[at]).split(), truths[at]), time.perf_counter() - began

    model, words, places = nce_lm.load(fast), sum(map(len, truths)), range(len(heard))
    listed = model._engine.run.vocabulary.words
    decoders = {
        "KenLM 5-gram": decoder(
            LanguageModel(importlib.import_module("kenlm").Model(str(peer)), listed)
        ),
        "fast": decoder(PyctcdecodeLM(model)),
    }
    plain = decoder()
    alone = sum(errors_and_seconds(plain.decode, at)[0] for at in places)
    show("no model", f"{alone / words:.2%} of {words:,} words")
    trials = []
    for alpha, beta in product(_ALPHAS, _BETAS):
        for each in decoders.values():
            each.reset_params(alpha=alpha, beta=beta)
        trials.append(
            [[errors_and_seconds(x.decode, at) for x in decoders.values()] for at in places]
        )
    for name, (errors, seconds) in zip(decoders, np.transpose(trials, (2, 3, 0, 1)), strict=True):
        even, odd = errors[:, ::2].sum(1), errors[:, 1::2].sum(1)
        tuned = (even[odd.argmin()] + odd[even.argmin()]) / words
        ratio = seconds[0].sum() / np.array(trials)[0, :, 0, 1].sum()
        usual = f"{errors[0].sum() / words:.2%} in {seconds[0].sum():.1f} s, {ratio:.2f}x KenLM's"
        show(name, f"{usual}; {tuned:.2%} with tuned weights")
