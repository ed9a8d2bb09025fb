"""How training scales from one thread to all of them.

The most that the machine's cores can give is found first: each runs a one-thread trainer of its
own, in a separate process. The trainer on all threads is held against that. The *serial share* is
the time in which only one thread works, between the core's steps, as a fraction of the time that
one thread needs for the same steps. The last row is the speed at which one thread could fill
batches for a GPU.
"""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.timing import Measurement, busy_process, measure_in_turns
from benchmarks.training_steps import (
    make_benchmark_learner,
    make_training_step,
    measure_training_speed,
    plan_training,
    prepare_benchmark_corpus,
    step_of,
)
from nce_lm.config.schema import Config
from nce_lm.lm.training.core_learner import CoreLearner
from nce_lm.lm.training.counts import count_corpus
from nce_lm.lm.training.learner import batch_tokens, counted_corpus
from nce_lm.lm.training.step import make_torch_batch
from nce_lm.text.corpus import Corpus
from nce_lm.training.batches import iterate_batches

TITLE = "training tokens a second with counts: on every core, on one, and beside a busy process"

_WIDTHS = (32, 128)
_NUM_ROUNDS = 5
_GPU_WINDOW = 32  # tokens
_GPU_SEQUENCES = 512
_GPU_BATCHES_PER_TIMING = 64


def run(bench: Bench) -> None:
    corpus = prepare_benchmark_corpus(bench, bench.train)
    for dim in _WIDTHS:
        plan = plan_training(bench, corpus, {"model.dim": dim})
        if bench.runtime.is_cpu:
            _show_scaling(bench, corpus, plan)
    _show_gpu_batch_speed(bench, corpus, plan)


def _show_scaling(bench: Bench, corpus: Corpus, plan: Config) -> None:
    seconds = bench.seconds_per_timing
    with _independent_trainers(bench, corpus, plan) as in_processes:
        learner = make_benchmark_learner(bench, corpus, plan)
        assert isinstance(learner, CoreLearner)
        in_threads = partial(measure_training_speed, step_of(learner), plan, seconds)
        one_thread_step = make_training_step(bench, corpus, plan, threads=1)
        on_one_thread = partial(measure_training_speed, one_thread_step, plan, seconds)
        measurements = [in_processes, in_threads, on_one_thread, busy_process()(in_threads)]
        independent, parallel, single, contended = measure_in_turns(measurements, _NUM_ROUNDS)

    serial_seconds = _measure_serial_seconds_per_token(learner, plan, 2 * seconds)
    threads = bench.runtime.threads
    show(f"width {plan.model.dim}, one thread", f"{single:,.0f} tokens/s")
    show(
        f"  {threads} independent processes",
        f"{independent:,.0f} tokens/s, {independent / single:.2f}x one thread's",
    )
    show(
        f"  {threads} threads",
        f"{parallel:,.0f} tokens/s, {parallel / independent:.1%} of the processes'; "
        f"serial share {serial_seconds * single:.1%}, at a batch of {batch_tokens(plan):,}",
    )
    show("  beside a busy process", f"{contended / single:.2f}x one thread's")


@contextmanager
def _independent_trainers(bench: Bench, corpus: Corpus, plan: Config) -> Iterator[Measurement]:
    """Start a one-thread trainer for each core, and yield a measurement of their total speed."""

    def serve(connection: Connection) -> None:
        step = make_training_step(bench, corpus, plan, threads=1)
        while True:
            connection.send(measure_training_speed(step, plan, seconds=connection.recv()))

    def measure(seconds: float = bench.seconds_per_timing) -> float:
        for connection in connections:
            connection.send(seconds)
        return sum(connection.recv() for connection in connections)

    context = multiprocessing.get_context("fork")
    connections = []
    processes = []
    try:
        for _ in range(bench.runtime.threads):
            our_end, their_end = context.Pipe()
            process = context.Process(target=serve, args=(their_end,), daemon=True)
            process.start()
            their_end.close()
            connections.append(our_end)
            processes.append(process)
        measure(seconds=0)  # This waits until all are ready.
        yield measure
    finally:
        for process in processes:
            process.kill()
            process.join()


class _TimedTrainer:
    """Stands in for the core's trainer, and adds up the time that its steps take."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.num_steps = 0
        self.seconds = 0.0

    def step(self, *arguments: Any) -> float:
        start = time.perf_counter()
        loss = self._trainer.step(*arguments)
        self.seconds += time.perf_counter() - start
        self.num_steps += 1
        return loss


def _measure_serial_seconds_per_token(learner: CoreLearner, plan: Config, seconds: float) -> float:
    """Train for that long, and return the time outside the core's steps, for each token."""
    timed = _TimedTrainer(learner._trainer)
    learner._trainer = timed
    start = time.perf_counter()
    measure_training_speed(step_of(learner), plan, seconds)
    serial_seconds = time.perf_counter() - start - timed.seconds
    return serial_seconds / (timed.num_steps * batch_tokens(plan))


def _show_gpu_batch_speed(bench: Bench, corpus: Corpus, plan: Config) -> None:
    """Show how fast one thread makes large batches, with the n-gram features of each token."""
    counts = count_corpus(corpus, plan, bench.runtime.threads)
    counted = counted_corpus(corpus.text, corpus.vocabulary.unigram(), counts, plan)
    end_id = corpus.vocabulary.end_id
    stream = iterate_batches(corpus.text, end_id, "line", _GPU_WINDOW, _GPU_SEQUENCES, seed=0)

    def fill_batches() -> list[object]:
        return [
            make_torch_batch(tokens, counted, bench.runtime)
            for tokens, _ in islice(stream, _GPU_BATCHES_PER_TIMING)
        ]

    num_tokens = _GPU_BATCHES_PER_TIMING * _GPU_WINDOW * _GPU_SEQUENCES
    speed = num_tokens / bench.seconds_per_call(fill_batches)
    show("batches for a GPU", f"{speed:,.0f} tokens/s on one thread")
