"""The training speed of every noise, against that of shared unigram noise. There is no peer.

Each has the plan's settings for a network of width 64 without counts, and for one epoch unless
--epochs says otherwise. Each is also timed beside a busy process, against one thread by itself.
"""

from functools import partial

from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.timing import Measurement, busy_process, measure_in_turns
from benchmarks.training_steps import (
    WITHOUT_COUNTS,
    Settings,
    make_training_step,
    measure_training_speed,
    plan_training,
    prepare_benchmark_corpus,
)
from nce_lm.lm.training.learner import batch_tokens, noise_words_per_token
from nce_lm.text.corpus import Corpus

TITLE = "training tokens a second with each noise, at width 64 without counts"

_FOR_EACH_TOKEN: Settings = {"noise.shared": False}
_NOISES: dict[str, Settings] = {
    "unigram": {},
    "uniform": {"noise.name": "uniform"},
    "log-uniform": {"noise.name": "log-uniform"},
    "batch": {"noise.name": "batch"},
    "bigram": {"noise.name": "bigram"},
    "unigram, for each token": _FOR_EACH_TOKEN,
    "uniform, for each token": {"noise.name": "uniform", **_FOR_EACH_TOKEN},
    "log-uniform, for each token": {"noise.name": "log-uniform", **_FOR_EACH_TOKEN},
}
_NUM_ROUNDS = 3
_TIMING_FRACTION = 0.4  # of --seconds, since there are many timings


def run(bench: Bench) -> None:
    corpus = prepare_benchmark_corpus(bench, bench.train)
    descriptions = []
    on_all_threads = []
    on_one_thread = []
    for settings in _NOISES.values():
        description, (parallel, serial) = _make_measurements(bench, corpus, settings)
        descriptions.append(description)
        on_all_threads.append(parallel)
        on_one_thread.append(serial)

    speeds = measure_in_turns(on_all_threads, _NUM_ROUNDS)
    for index, name in enumerate(_NOISES):
        beside_busy_process = busy_process()(on_all_threads[index])
        contended, alone = measure_in_turns(
            [beside_busy_process, on_one_thread[index]], _NUM_ROUNDS
        )
        show(
            name,
            f"{descriptions[index]}: {speeds[index]:,.0f} tokens/s, "
            f"{speeds[index] / speeds[0]:.2f}x shared unigram's; "
            f"beside a busy process, {contended / alone:.2f}x one thread's",
        )


def _make_measurements(
    bench: Bench, corpus: Corpus, settings: Settings
) -> tuple[str, list[Measurement]]:
    """Return a phrase on the plan, and measurements of its speed on all threads and on one."""
    common = {**WITHOUT_COUNTS, "model.dim": 64, "train.epochs": bench.epochs or 1}
    plan = plan_training(bench, corpus, {**common, **settings})
    seconds = _TIMING_FRACTION * bench.seconds_per_timing
    steps = [make_training_step(bench, corpus, plan, threads) for threads in (None, 1)]
    description = f"k = {noise_words_per_token(plan):,}, a batch of {batch_tokens(plan):,}"
    return description, [partial(measure_training_speed, step, plan, seconds) for step in steps]
