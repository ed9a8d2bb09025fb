"""The features that could be slow, each against the nearest thing that is known to be fast.

Everything runs on one core, with a `fast` model. Each row ends with the ratio of the two costs.

A cost for each token or file leaves out start-up: it is the time of a command on many lines or
files, less its time on one. They are repeated until they take about --seconds. Times are the
processor's, except in the rows that write files, where the waits for the disk count too.
"""

import importlib.util
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

import nce_lm
from benchmarks import models
from benchmarks.commands import NCE_LM, Command, run_command, time_command
from benchmarks.harness import Bench
from benchmarks.labelled import LABEL_PREFIX
from benchmarks.peers import fasttext, kenlm
from benchmarks.report import show
from benchmarks.timing import Measurement, measure_in_turns
from nce_lm.base import units
from nce_lm.io.cleaning import clean_string
from nce_lm.storage.finding import find_language_model

TITLE = "start-up, output formats, `filter`, `generate`, ARPA and `predict`, on one core"

_NUM_ROUNDS = 3
_NUM_START_UP_ROUNDS = 9
_GROWTH = 10  # of the amount of work, from one trial to the next
_MAX_PERPLEXITY = 150
_LINES_PER_SMALL_FILE = 10
_ARPA_ORDER = 3
_LINES_PER_BLOCK = 10_000

_NUM_MADE_UP_LABELS = 20
_NUM_MADE_UP_EXAMPLES = 10_000
_WORDS_PER_SHORT_TEXT = 12
_NUM_TIMED_TEXTS = 3000
_CLASSIFIER_DIM = 96
# Both classifiers' features are words and their pairs.
_FASTTEXT_ARGUMENTS = {"dim": _CLASSIFIER_DIM, "wordNgrams": 2, "bucket": 200_000}
_OUR_CLASSIFIER_SETTINGS = {
    "model.dim": _CLASSIFIER_DIM,
    "classifier.pairs": True,
    "classifier.characters": "0",
    "train.epochs": 1,
}

_SECONDS_PER_UNIT = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def run(bench: Bench) -> None:
    if not hasattr(os, "sched_setaffinity"):
        show("slow-paths", "skipped: it needs Linux, to keep programs on one core")
        return
    folder = models.fast_model(bench).folder
    file = bench.make_folder() / "fast.ncelm"
    run_command([*NCE_LM, "export", "-m", folder, "--out", file])
    lines = list(_read_lines(bench.unseen_text or bench.test))
    with _on_one_core():
        _show_start_up(bench, file, lines)
        _show_kenlm_format(bench, file, lines)
        _show_own_corpus(bench, folder, lines)
        _show_against_exact_eval(bench, file, lines)
        _show_arpa_export(bench, folder)
        _show_one_prediction(bench)
        _show_small_files(bench, file, lines)


# The rows


def _show_start_up(bench: Bench, model: Path, lines: list[str]) -> None:
    one_line = bench.write_lines("one", lines[:1])
    timings = [
        partial(_processor_time, [*NCE_LM, "score", "-m", model], one_line),
        partial(_processor_time, [sys.executable, "-c", "import numpy"]),
    ]
    ours, numpy = measure_in_turns(timings, _NUM_START_UP_ROUNDS)
    _show_ratio("start-up, for one line", ours, numpy, "ms", "`import numpy`")


def _show_kenlm_format(bench: Bench, model: Path, lines: list[str]) -> None:
    score = [*NCE_LM, "score", "-m", model]
    timings = [
        _time_per_token(bench, model, [*score, "--format", "kenlm"], lines),
        _time_per_token(bench, model, score, lines),
    ]
    formatted, plain = measure_in_turns(timings, _NUM_ROUNDS)
    _show_ratio("score --format kenlm, a token", formatted, plain, "ns", "plain scoring")


def _show_own_corpus(bench: Bench, folder: Path, lines: list[str]) -> None:
    """Both texts have equally many distinct lines, so that the processor's caches help alike."""
    num_corpus_lines = sum(1 for _ in _read_lines(bench.train))
    stride = max(num_corpus_lines // len(lines), 1)
    corpus_lines = list(islice(_read_lines(bench.train), 0, None, stride))
    command = [*NCE_LM, "filter", "-m", folder, "--max", _MAX_PERPLEXITY]
    timings = [
        _time_per_token(bench, folder, command, corpus_lines),
        _time_per_token(bench, folder, command, lines),
    ]
    own, other = measure_in_turns(timings, _NUM_ROUNDS)
    _show_ratio("filter on its own corpus, a token", own, other, "ns", "other text")


def _show_against_exact_eval(bench: Bench, model: Path, lines: list[str]) -> None:
    by_word = [*NCE_LM, "score", "-m", model, "--format", "surprisal", "--by", "word"]
    timings = [
        _time_per_token(bench, model, by_word, lines),
        _time_per_generated_token(bench, model),
        _time_per_token(bench, model, [*NCE_LM, "eval", "-m", model, "-"], lines),
    ]
    surprisal, generation, evaluation = measure_in_turns(timings, _NUM_ROUNDS)
    _show_ratio("surprisal --by word, a token", surprisal, evaluation, "µs", "exact `eval`")
    _show_ratio("generate, a token", generation, evaluation, "µs", "exact `eval`")


def _show_arpa_export(bench: Bench, folder: Path) -> None:
    """lmplz reads the model's own tokens, and prunes as an export does. Start-up is included."""
    label = "export --format arpa"
    if not kenlm.is_installed():
        show(label, kenlm.MISSING_MESSAGE)
        return
    scratch = bench.make_folder()
    lmplz = ["lmplz", "-o", _ARPA_ORDER, "-S", "1G", "-T", scratch, "--discount_fallback"]
    lmplz += ["--skip_symbols", "--arpa", scratch / "peer.arpa", *kenlm.pruning_options((0, 1))]
    peer = run_command(lmplz, _write_tokenised_corpus(bench, folder))
    export = [*NCE_LM, "export", "-m", folder, "--order", _ARPA_ORDER]
    ours = run_command([*export, "--out", scratch / "ours.arpa"])
    _show_ratio(label, ours.seconds, peer.seconds, "s", "lmplz")
    our_memory = units.format_size(ours.peak_memory)
    show("  peak memory", f"{our_memory}, against {units.format_size(peer.peak_memory)} for lmplz")
    shutil.rmtree(scratch)


def _show_one_prediction(bench: Bench) -> None:
    """Both models have the same width and features. Each call is given a list of one text."""
    label = "Classifier.predict, a short text"
    if not importlib.util.find_spec("fasttext"):
        show(label, "skipped: it needs fasttext")
        return
    examples = _write_made_up_examples(bench)
    folder = bench.make_folder()
    nce_lm.train_classifier(examples, out=folder, settings=_OUR_CLASSIFIER_SETTINGS)
    peer = fasttext.load(fasttext.train(bench, examples, _FASTTEXT_ARGUMENTS).path)
    texts = _cut_short_texts(bench.test, _NUM_TIMED_TEXTS)

    def time_each(predict: Callable[[list[str]], object]) -> float:
        start = time.thread_time()
        for text in texts:
            predict([text])
        return (time.thread_time() - start) / len(texts)

    timings: list[Measurement] = [
        # A model that is loaded afresh has no words cached from the last round.
        lambda: time_each(nce_lm.load_classifier(folder).predict),
        lambda: time_each(peer.predict),
    ]
    ours, theirs = measure_in_turns(timings, _NUM_START_UP_ROUNDS)
    _show_ratio(label, ours, theirs, "µs", "fastText")


def _show_small_files(bench: Bench, model: Path, lines: list[str]) -> None:
    text = "\n".join(lines[:_LINES_PER_SMALL_FILE]) + "\n"

    def time_files(num_files: int) -> float:
        scratch = bench.make_folder()
        shards = scratch / "shards"
        shards.mkdir()
        for index in range(num_files):
            (shards / f"{index}.txt").write_text(text, "utf-8")
        command = [*NCE_LM, "filter", "-m", model, "--max", _MAX_PERPLEXITY]
        seconds = time_command([*command, shards, "--out", scratch / "clean"])
        shutil.rmtree(scratch)
        return seconds

    num_files = _choose_amount(bench, time_files)
    timing = partial(_time_without_start_up, time_files, num_files, num_files - 1)
    (seconds,) = measure_in_turns([timing], _NUM_ROUNDS)
    show("filter --out, a small file", _format_time(seconds, "ms"))


def _show_ratio(label: str, seconds: float, baseline: float, unit: str, baseline_name: str) -> None:
    costs = f"{_format_time(seconds, unit)}, against {_format_time(baseline, unit)}"
    show(label, f"{costs} for {baseline_name}: {seconds / baseline:.2f}x")


def _format_time(seconds: float, unit: str) -> str:
    return f"{seconds / _SECONDS_PER_UNIT[unit]:,.1f} {unit}"


# Timing


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Keep this thread, and every program that it starts, on one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _processor_time(command: Command, stdin: Path = Path(os.devnull)) -> float:
    """Return the seconds of processor time that a command takes, with the kernel's work for it."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    time_command(command, stdin)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime - before.ru_utime) + (after.ru_stime - before.ru_stime)


def _time_per_token(bench: Bench, model: Path, command: Command, lines: list[str]) -> Measurement:
    """Return a measurement of the seconds for each token, of a command that reads those lines."""

    def repeat_lines(count: int) -> list[str]:
        return list(islice(cycle(lines), count))

    def time_lines(count: int) -> float:
        return _processor_time(command, bench.write_lines("lines", repeat_lines(count)))

    num_lines = _choose_amount(bench, time_lines)
    num_tokens = _count_tokens(model, repeat_lines(num_lines)[1:])
    return partial(_time_without_start_up, time_lines, num_lines, num_tokens)


def _time_per_generated_token(bench: Bench, model: Path) -> Measurement:
    """Return a measurement of the seconds for each token that `generate` writes."""
    command = [*NCE_LM, "generate", "-m", model, "--seed", 0, "--count"]

    def time_lines(count: int) -> float:
        return _processor_time([*command, count])

    num_lines = _choose_amount(bench, time_lines)
    lines = run_command([*command, num_lines]).output.splitlines()
    return partial(_time_without_start_up, time_lines, num_lines, _count_tokens(model, lines[1:]))


def _choose_amount(bench: Bench, time_items: Callable[[int], float]) -> int:
    """Return how many lines or files take about --seconds more than one does."""
    start_up = time_items(1)
    amount = _GROWTH
    while True:
        seconds = time_items(amount) - start_up
        if seconds > start_up / 2:  # Less could be due to a slow start.
            return max(round(amount * bench.seconds_per_timing / seconds), 2)
        amount *= _GROWTH


def _time_without_start_up(
    time_items: Callable[[int], float], num_items: int, num_units: int
) -> float:
    """Return the seconds for each unit, where all the items but the first hold `num_units`."""
    return (time_items(num_items) - time_items(1)) / num_units


# Texts


def _read_lines(path: Path) -> Iterator[str]:
    """Yield a file's lines as nce-lm cleans them, without their line ends."""
    with path.open(encoding="utf-8") as file:
        while block := "".join(islice(file, _LINES_PER_BLOCK)):
            yield from clean_string(block, str(path)).decode().split("\n")[:-1]


def _count_tokens(model: Path, lines: Sequence[str]) -> int:
    """Return the number of the model's tokens in those lines, with their ends."""
    tokenizer = find_language_model(model).tokenizer
    count_in_line = cache(lambda line: len(tokenizer.split(line)) + 1)
    return sum(map(count_in_line, lines))


def _write_tokenised_corpus(bench: Bench, model: Path) -> Path:
    """Write the training text as the model's tokens, with spaces between them, for lmplz."""
    tokenizer = find_language_model(model).tokenizer
    path = bench.scratch / "tokenised.txt"
    with path.open("w", encoding="utf-8") as file:
        for line in _read_lines(bench.train):
            print(*tokenizer.split(line), file=file)
    return path


def _cut_short_texts(path: Path, count: int) -> list[str]:
    """Return at most that many texts of a few words each, from the start of a file."""
    words = (word for line in _read_lines(path) for word in line.split())
    texts = (" ".join(islice(words, _WORDS_PER_SHORT_TEXT)) for _ in range(count))
    return [text for text in texts if text]


def _write_made_up_examples(bench: Bench) -> Path:
    """Write short texts of the corpus, each labelled by the part of the corpus that it is from."""
    texts = _cut_short_texts(bench.train, _NUM_MADE_UP_EXAMPLES)
    examples = [
        f"{LABEL_PREFIX}{index * _NUM_MADE_UP_LABELS // len(texts)} {text}"
        for index, text in enumerate(texts)
    ]
    return bench.write_lines("examples", examples)
