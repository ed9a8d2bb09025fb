"""How training scales from one thread to all of them. There is no peer.

Steps are timed on one thread and on all, and then on all beside a process that keeps a core busy.
The last row is the speed at which one thread could fill batches for a GPU.
"""

import subprocess
import sys
from itertools import islice

from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.training_steps import (
    make_training_step,
    plan_training,
    prepare_benchmark_corpus,
    repeat_step,
)
from nce_lm.config.schema import Config
from nce_lm.lm.training.counts import count_corpus
from nce_lm.lm.training.learner import batch_tokens, counted_corpus
from nce_lm.lm.training.step import make_torch_batch
from nce_lm.text.corpus import Corpus
from nce_lm.training.batches import iterate_batches

TITLE = "training tokens a second with counts: on every core, on one, and beside a busy process"

_WIDTHS = (32, 128)
_STEPS_PER_TIMING = 20  # They are timed together, so that the median does not hide stalls.
_GPU_WINDOW = 32  # tokens
_GPU_SEQUENCES = 512
_GPU_BATCHES_PER_TIMING = 64


def run(bench: Bench) -> None:
    corpus = prepare_benchmark_corpus(bench, bench.train)
    for dim in _WIDTHS:
        plan = plan_training(bench, corpus, {"model.dim": dim})
        _show_scaling(bench, corpus, plan)
    _show_gpu_batch_speed(bench, corpus, plan)


def _show_scaling(bench: Bench, corpus: Corpus, plan: Config) -> None:
    threads = bench.runtime.threads
    serial_steps = repeat_step(make_training_step(bench, corpus, plan, 1), _STEPS_PER_TIMING)
    parallel_steps = repeat_step(make_training_step(bench, corpus, plan), _STEPS_PER_TIMING)
    serial_seconds, parallel_seconds = bench.seconds_per_call_in_turns(serial_steps, parallel_steps)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            (contended_seconds,) = bench.seconds_per_call_in_turns(parallel_steps)
        finally:
            busy_process.kill()

    speed = _STEPS_PER_TIMING * batch_tokens(plan) / parallel_seconds
    # This is Amdahl's law, solved for the fraction of the work that is serial.
    serial_fraction = (threads * parallel_seconds / serial_seconds - 1) / max(threads - 1, 1)
    show(
        f"width {plan.model.dim}, {threads} threads",
        f"{speed:,.0f} tokens/s, {serial_seconds / parallel_seconds:.2f}x one thread's, "
        f"as if {serial_fraction:.0%} were serial; "
        f"beside a busy process, {serial_seconds / contended_seconds:.2f}x",
    )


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
