"""Whisper's word error rate with `FusionProcessor`, against Whisper alone and fusion with KenLM.

A model of Whisper's tokens is trained under the first of --times. With --other, so is a model of
the wrong domain, which should do little harm. Two sizes of Whisper are then each measured on:

- long recordings, which are made by joining the clips of --audio with pauses;
- the clips themselves, also with weights that are fitted on the other speakers;
- silence and hiss, where any word is invented;
- the time that fusion adds to the search.
"""

import time
from collections.abc import Mapping, Sequence
from itertools import chain, cycle, product
from pathlib import Path

import numpy as np
import torch
from rapidfuzz.distance.Levenshtein import distance as edit_distance

from benchmarks.commands import NCE_LM, run_command
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.peers.whisper import KenLmFusion, LogitsProcessor, Whisper, train_kenlm_on_token_ids
from benchmarks.report import show
from benchmarks.speech import SAMPLE_RATE, Recording, read_recordings

TITLE = "Whisper with `FusionProcessor`, on long recordings, and on clips beside KenLM"

_RECOGNISERS = ("openai/whisper-tiny", "openai/whisper-base")  # They have the same tokenizer.
_OUR_WEIGHTS = (0.15, 0.1, 0.2)  # The default comes first.
_KENLM_WEIGHTS = (0.05, 0.1)  # With more weight, it makes more errors.
_KENLM_TOKEN_BONUSES = (0, 4)  # in nats. Without a bonus, KenLM favours short transcripts.
_OTHER_DOMAIN_TRAINING_SECONDS = "20"
_MIN_LONG_RECORDING_SECONDS = (60, 60, 60, 120)  # for each recording in turn
_NUM_TIMED_CLIPS = 12
_NUM_BOOTSTRAP_SAMPLES = 10_000
_MIN_WORDS_IN_LOOP = 6
_HISS_LOUDNESSES = (0, 1e-4, 1e-3, 1e-2)  # standard deviations, where full scale is 1
_HISS_SECONDS = (2, 10, 30)


@torch.no_grad()
def run(bench: Bench) -> None:
    if not bench.audio_folder:
        show("fusion", "skipped: it needs --audio")
        return
    from nce_lm.decoders import FusionProcessor

    tokenizer = Whisper(_RECOGNISERS[0]).tokenizer
    model = _train(bench.train, bench.time_limit, bench.scratch / "fused")
    our_fusions = [FusionProcessor(model, tokenizer, weight) for weight in _OUR_WEIGHTS]
    default_fusion = our_fusions[0]
    untuned_fusions = {"the default weight": default_fusion}
    if bench.other_corpus:
        other_text = bench.other_corpus / "train.txt"
        other_model = _train(other_text, _OTHER_DOMAIN_TRAINING_SECONDS, bench.scratch / "foreign")
        untuned_fusions["another domain"] = FusionProcessor(other_model, tokenizer)

    groups: dict[str, Sequence[LogitsProcessor]]
    groups = {label: [fusion] for label, fusion in untuned_fusions.items()}
    groups["a fitted weight"] = our_fusions
    if kenlm.is_installed():
        peer, peer_seconds = train_kenlm_on_token_ids(bench, tokenizer)
        groups["KenLM, fitted"] = [
            KenLmFusion(peer, tokenizer.eos_token_id, weight, token_bonus)
            for weight, token_bonus in product(_KENLM_WEIGHTS, _KENLM_TOKEN_BONUSES)
        ]
        show("training", f"KenLM {peer_seconds:.0f} s, and nce-lm {bench.time_limit} s")
    else:
        show("KenLM", kenlm.MISSING_MESSAGE)

    clips = read_recordings(bench.audio_folder)
    for name in _RECOGNISERS:
        whisper = Whisper(name)
        _show_long_errors(whisper, _join_into_long_recordings(clips), untuned_fusions)
        _show_clip_errors(whisper, clips, groups)
        _show_words_in_silence(whisper, default_fusion)
        _show_overhead(whisper, clips, default_fusion)


def _train(text: Path, seconds: str, out: Path) -> Path:
    """Train a model of Whisper's tokens, and return its run folder."""
    options = ["--tokenizer", f"hf:{_RECOGNISERS[0]}", "--time", f"{seconds}s", "--out", out]
    run_command([*NCE_LM, "train", text, *options])
    return out


def _no_fusion(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return scores


def _describe_change(errors: np.ndarray, baseline_errors: np.ndarray) -> str:
    """Describe the change in the total of errors, with a 95% bootstrap interval over recordings."""
    num_recordings = len(errors)
    rng = np.random.default_rng(0)
    samples = rng.integers(num_recordings, size=(_NUM_BOOTSTRAP_SAMPLES, num_recordings))
    sampled_changes = errors[samples].sum(axis=1) / baseline_errors[samples].sum(axis=1) - 1
    low, high = np.quantile(sampled_changes, [0.025, 0.975])
    return f"{errors.sum() / baseline_errors.sum() - 1:+.1%} ({low:+.1%} to {high:+.1%})"


def _join_into_long_recordings(clips: Sequence[Recording]) -> list[Recording]:
    """Join the clips, in order, into recordings of one to three minutes with pauses of faint noise.

    Most pauses are under a second, and one in five takes 3 to 20 seconds. Any clips that are left
    over at the end are dropped.
    """
    rng = np.random.default_rng(0)
    min_lengths = cycle(_MIN_LONG_RECORDING_SECONDS)
    min_seconds = next(min_lengths)
    recordings = []
    sounds: list[np.ndarray] = []
    texts: list[str] = []
    for clip in clips:
        is_long_pause = rng.random() < 0.2
        pause_seconds = rng.uniform(3, 20) if is_long_pause else rng.uniform(0.2, 1)
        loudness = 10 ** rng.uniform(-4, -2.5)
        sounds += [clip.samples, rng.normal(0, loudness, int(pause_seconds * SAMPLE_RATE))]
        texts.append(clip.text)
        if sum(map(len, sounds)) >= min_seconds * SAMPLE_RATE:
            recordings.append(Recording(clip.name, np.concatenate(sounds), " ".join(texts)))
            min_seconds = next(min_lengths)
            sounds = []
            texts = []
    return recordings


def _has_loop(words: Sequence[str]) -> bool:
    """Return whether a phrase comes at least three times in a row, and fills at least six words."""
    for phrase_length in range(1, len(words) // 3 + 1):
        # After the phrase's first time, each word of a loop equals the word one phrase earlier.
        num_copies_needed = max(2 * phrase_length, _MIN_WORDS_IN_LOOP - phrase_length)
        num_copies = 0
        for earlier_word, word in zip(words, words[phrase_length:], strict=False):
            num_copies = num_copies + 1 if word == earlier_word else 0
            if num_copies >= num_copies_needed:
                return True
    return False


def _show_long_errors(
    whisper: Whisper, recordings: Sequence[Recording], fusions: Mapping[str, LogitsProcessor]
) -> None:
    """Show the errors and the loops in long recordings, alone and with each fusion."""
    if not recordings:
        show(f"{whisper.name}, long", "skipped: it needs a minute of audio")
        return
    references = [whisper.split_words(recording.text) for recording in recordings]
    num_words = sum(map(len, references))

    def count_errors_and_loops(*processors: LogitsProcessor) -> tuple[np.ndarray, np.ndarray]:
        """Return each recording's number of errors, and whether its transcript has a loop."""
        transcripts = [
            whisper.transcribe_long(recording.samples, *processors) for recording in recordings
        ]
        errors = np.array(list(map(edit_distance, transcripts, references)))
        return errors, np.array(list(map(_has_loop, transcripts)))

    def show_each_recording(errors: np.ndarray, has_loop: np.ndarray) -> None:
        show("    errors in each", f"{' '.join(map(str, errors))}; loops: {has_loop.sum()}")

    baseline_errors, baseline_has_loop = count_errors_and_loops()
    size = f"{num_words:,} words in {len(recordings)} recordings"
    show(f"{whisper.name}, long", f"{baseline_errors.sum() / num_words:.2%} of {size}")
    show_each_recording(baseline_errors, baseline_has_loop)
    for label, fusion in fusions.items():
        errors, has_loop = count_errors_and_loops(fusion)
        change = _describe_change(errors, baseline_errors)
        show(f"  {label}", f"{errors.sum() / num_words:.2%}, {change}")
        show_each_recording(errors, has_loop)
        # Ending Whisper's own loops flatters the model, so the other recordings are shown apart.
        if baseline_has_loop.any() and not baseline_has_loop.all():
            is_sound = ~baseline_has_loop
            change = _describe_change(errors[is_sound], baseline_errors[is_sound])
            show("    where it had no loop alone", change)


def _show_clip_errors(
    whisper: Whisper, clips: Sequence[Recording], groups: Mapping[str, Sequence[LogitsProcessor]]
) -> None:
    """Show the errors in short clips, alone and with each group of fusions.

    From a group, each speaker gets the fusion that was best for the other speakers.
    """
    # A fusion may be in several groups, and is run once.
    processors = list(dict.fromkeys([_no_fusion, *chain.from_iterable(groups.values())]))
    errors = np.zeros((len(clips), len(processors)), int)
    num_words = 0
    for index, clip in enumerate(clips):
        reference = whisper.split_words(clip.text)
        transcripts = whisper.transcribe_clip_with_each(clip.samples, processors)
        errors[index] = [edit_distance(transcript, reference) for transcript in transcripts]
        num_words += len(reference)

    speakers = np.array([clip.speaker for clip in clips])
    baseline_errors = errors[:, 0]
    size = f"{num_words:,} words, by {len(set(speakers))} speakers"
    show(f"{whisper.name}, clips", f"{baseline_errors.sum() / num_words:.2%} of {size}")
    for label, group in groups.items():
        group_errors = errors[:, [processors.index(fusion) for fusion in group]]
        choices = [group_errors[speakers != speaker].sum(axis=0).argmin() for speaker in speakers]
        fitted_errors = group_errors[range(len(clips)), choices]
        change = _describe_change(fitted_errors, baseline_errors)
        show(f"  {label}", f"{fitted_errors.sum() / num_words:.2%}, {change}")
    show("  errors by each setting", " ".join(map(str, errors.sum(axis=0))))


def _show_words_in_silence(whisper: Whisper, fusion: LogitsProcessor) -> None:
    """Show how many words Whisper invents for silence and for hiss."""
    rng = np.random.default_rng(0)
    cases = list(product(_HISS_LOUDNESSES, _HISS_SECONDS))
    num_words_alone = 0
    num_words_fused = 0
    for loudness, seconds in cases:
        hiss = rng.normal(0, loudness, SAMPLE_RATE * seconds)
        alone, fused = whisper.transcribe_clip_with_each(hiss, [_no_fusion, fusion])
        num_words_alone += len(alone)
        num_words_fused += len(fused)
    show(
        f"  words in {len(cases)} silences",
        f"{num_words_alone} alone, {num_words_fused} with fusion",
    )


def _show_overhead(whisper: Whisper, clips: Sequence[Recording], fusion: LogitsProcessor) -> None:
    """Show the time that fusion adds to transformers' own search, leaving out the encoder.

    Fusion can also change the length of a search, so the time inside the processor is shown too.
    """
    seconds_alone = 0.0
    seconds_fused = 0.0
    seconds_in_processor = 0.0

    def timed_fusion(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        nonlocal seconds_in_processor
        start = time.perf_counter()
        fused_scores = fusion(ids, scores)
        seconds_in_processor += time.perf_counter() - start
        return fused_scores

    def time_search(encoded: object, *processors: LogitsProcessor) -> float:
        start = time.perf_counter()
        whisper.decode(encoded, *processors)
        return time.perf_counter() - start

    stride = max(len(clips) // _NUM_TIMED_CLIPS, 1)
    encoded_clips = [whisper.encode(clip.samples) for clip in clips[::stride]]
    for encoded in encoded_clips:
        seconds_alone += time_search(encoded)
        seconds_fused += time_search(encoded, timed_fusion)
    total_overhead = seconds_fused / seconds_alone - 1
    processor_overhead = seconds_in_processor / (seconds_fused - seconds_in_processor)
    show(
        "  time to decode",
        f"{total_overhead:+.1%} in all, {processor_overhead:+.1%} inside the processor",
    )
