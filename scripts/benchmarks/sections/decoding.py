"""Scoring a word at a time, as a speech decoder does, against KenLM's Python module.

The first rows give the speed of `BaseScore`, with one candidate after each state and with ten. The
other candidates are drawn from the running text. With --audio, pyctcdecode then decodes wav2vec2's
output with each model, and the rows give word error rates: with pyctcdecode's default weights, and
with weights that are tuned by two-fold cross-validation.
"""

import importlib
import random
import statistics
import time
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rapidfuzz.distance.Levenshtein import distance as edit_distance

import nce_lm
import nce_lm.kenlm
from benchmarks import models
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.report import show
from benchmarks.speech import SAMPLE_RATE, read_recordings

TITLE = "a word at a time: `BaseScore`, and pyctcdecode on wav2vec2's output, beside KenLM"

_RECOGNISER = "facebook/wav2vec2-base-960h"
# The model's weight and the bonus for each word. pyctcdecode's defaults come first.
_ALPHAS_AND_BETAS = list(product((0.5, 0.3, 0.8), (1.5, 0.0)))
_MAX_ROUNDS = 15
_LINES_PER_ROUND = 2000
_CANDIDATES_PER_STATE = (1, 10)
_PEER_NAME = "KenLM 5-gram"


class Utterance(NamedTuple):
    log_probs: np.ndarray  # [frames, labels], from the recogniser
    true_words: list[str]


def run(bench: Bench) -> None:
    if not kenlm.is_installed():
        show("decoding", kenlm.MISSING_MESSAGE)
        return
    peer_binary = models.kenlm_model(bench).binary
    our_folder = models.fast_model(bench).folder
    _compare_base_score(bench, our_folder, peer_binary)
    if not bench.audio_folder:
        show("pyctcdecode", "skipped: it needs --audio")
        return
    labels, utterances = _recognise(bench.audio_folder)
    _compare_ctc_decoding(labels, utterances, our_folder, peer_binary)


def _compare_base_score(bench: Bench, our_folder: Path, peer_binary: Path) -> None:
    """Show the calls a second. The models take turns, and each round has new lines."""
    peer_module = importlib.import_module("kenlm")
    our_model = nce_lm.kenlm.Model(str(our_folder))
    peer_model = peer_module.Model(str(peer_binary))
    with peer_binary.open("rb") as binary:  # Unless it is in the page cache, we time the disk.
        while binary.read(1 << 24):
            pass

    with (bench.unseen_text or bench.test).open(encoding="utf-8") as file:
        sentences = [line.split() for line in islice(file, _MAX_ROUNDS * _LINES_PER_ROUND)]
    running_words = list(chain.from_iterable(sentences))
    generator = random.Random(0)
    for num_candidates in _CANDIDATES_PER_STATE:
        our_speeds = []
        peer_speeds = []
        for first in range(0, len(sentences), _LINES_PER_ROUND):
            lines = [
                [
                    [*generator.choices(running_words, k=num_candidates - 1), word]
                    for word in [*sentence, "</s>"]
                ]
                for sentence in sentences[first : first + _LINES_PER_ROUND]
            ]
            # The first to go brings the words into the cache, so the order is drawn at random.
            turns = [(our_speeds, nce_lm.kenlm, our_model), (peer_speeds, peer_module, peer_model)]
            generator.shuffle(turns)
            for speeds, module, model in turns:
                speeds.append(_measure_base_score(module, model, lines))
        ours = statistics.median(our_speeds)
        theirs = statistics.median(peer_speeds)
        show(
            f"BaseScore, fast, {num_candidates} for each state",
            f"{ours:,.0f} calls/s, {ours / theirs:.2f}x KenLM's {theirs:,.0f}",
        )


def _measure_base_score(module: Any, model: Any, lines: list[list[list[str]]]) -> float:
    """Return the calls a second of a model from `kenlm`, or from a module with its interface.

    Each line has a list of candidates for each of its words. The last is the word that follows.
    """
    state = module.State()
    next_state = module.State()
    start = time.perf_counter()
    for line in lines:
        model.BeginSentenceWrite(state)
        for candidates in line:
            for word in candidates:
                model.BaseScore(state, word, next_state)
            state, next_state = next_state, state
    seconds = time.perf_counter() - start
    return sum(len(candidates) for line in lines for candidates in line) / seconds


@torch.no_grad()
def _recognise(folder: Path) -> tuple[list[str], list[Utterance]]:
    """Return the recogniser's labels and its output for each recording, all in lower case."""
    from transformers import AutoModelForCTC, AutoProcessor

    processor = AutoProcessor.from_pretrained(_RECOGNISER)
    recogniser = AutoModelForCTC.from_pretrained(_RECOGNISER)
    utterances = []
    for recording in read_recordings(folder):
        inputs = processor(recording.samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        log_probs = recogniser(**inputs).logits[0].log_softmax(-1).numpy()
        utterances.append(Utterance(log_probs, recording.text.lower().split()))
    num_labels = utterances[0].log_probs.shape[1]
    labels = processor.tokenizer.convert_ids_to_tokens(list(range(num_labels)))
    return [label.lower() for label in labels], utterances


def _compare_ctc_decoding(
    labels: list[str], utterances: list[Utterance], our_folder: Path, peer_binary: Path
) -> None:
    """Show pyctcdecode's word error rate with no model, with KenLM's and with ours."""
    from pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel

    from nce_lm.decoders import PyctcdecodeLM

    def make_decoder(language_model: Any) -> Any:
        return BeamSearchDecoderCTC(Alphabet.build_alphabet(labels), language_model)

    our_model = nce_lm.load(our_folder)
    peer_model = importlib.import_module("kenlm").Model(str(peer_binary))
    decoders = {
        _PEER_NAME: make_decoder(LanguageModel(peer_model, our_model.tokens)),
        "fast": make_decoder(PyctcdecodeLM(our_model)),
    }
    num_words = sum(len(utterance.true_words) for utterance in utterances)
    plain_decoder = make_decoder(None)
    plain_errors = sum(_count_errors(plain_decoder, utterance) for utterance in utterances)
    show("no model", f"{plain_errors / num_words:.2%} of {num_words:,} words")

    errors, seconds = _decode_with_each_setting(decoders, utterances)
    peer_seconds = seconds[_PEER_NAME][0].sum()
    for name in decoders:
        default_errors = errors[name][0].sum()
        default_seconds = seconds[name][0].sum()
        show(
            name,
            f"{default_errors / num_words:.2%} in {default_seconds:.1f} s, "
            f"{default_seconds / peer_seconds:.2f}x KenLM's; "
            f"{_cross_validate(errors[name]) / num_words:.2%} with tuned weights",
        )


def _decode_with_each_setting(
    decoders: dict[str, Any], utterances: list[Utterance]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return each decoder's errors and its seconds, both as [settings, utterances].

    The decoders take turns on each utterance, so that their times are comparable.
    """
    shape = (len(_ALPHAS_AND_BETAS), len(utterances))
    errors = {name: np.zeros(shape) for name in decoders}
    seconds = {name: np.zeros(shape) for name in decoders}
    for setting, (alpha, beta) in enumerate(_ALPHAS_AND_BETAS):
        for decoder in decoders.values():
            decoder.reset_params(alpha=alpha, beta=beta)
        for index, utterance in enumerate(utterances):
            for name, decoder in decoders.items():
                start = time.perf_counter()
                errors[name][setting, index] = _count_errors(decoder, utterance)
                seconds[name][setting, index] = time.perf_counter() - start
    return errors, seconds


def _count_errors(decoder: Any, utterance: Utterance) -> int:
    return edit_distance(decoder.decode(utterance.log_probs).split(), utterance.true_words)


def _cross_validate(errors: np.ndarray) -> float:
    """Total [settings, utterances], with each half under the best setting of the other half."""
    even_errors = errors[:, ::2].sum(axis=1)
    odd_errors = errors[:, 1::2].sum(axis=1)
    return even_errors[odd_errors.argmin()] + odd_errors[even_errors.argmin()]
