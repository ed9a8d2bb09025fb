"""training tokens a second with counts: on every core, on one, and beside a busy process"""

import subprocess
import sys
from itertools import islice

from benchmarks.harness import Bench, show
from nce_lm.lm.training.learner import batch_tokens, counted_of
from nce_lm.lm.training.step import batch_of
from nce_lm.lm.training.trainer import count_corpus
from nce_lm.training.batches import batches

_WIDTHS = 32, 128
_STEPS = 20  # timed together, so that the stalls count too


def run(bench: Bench) -> None:
    corpus, threads = bench.prepare(bench.train), bench.runtime.threads
    for dim in _WIDTHS:
        plan = bench.plan(corpus, f"model.dim={dim}")
        steps = (bench.stepper(corpus, plan, count) for count in (1, threads))
        rounds = [lambda step=step: [step() for _ in range(_STEPS)] for step in steps]
        one, every = bench.seconds_in_turns(*rounds)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                (shared,) = bench.seconds_in_turns(rounds[1])
            finally:
                busy.kill()
        speed = _STEPS * batch_tokens(plan) / every
        show(
            f"width {dim}, {threads} threads",
            f"{speed:,.0f} tokens/s, {one / every:.2f}x one thread's, as if "
            f"{(threads * every / one - 1) / max(threads - 1, 1):.0%} were serial; "
            f"beside a busy process, {one / shared:.2f}x",
        )
    ids, end_id = corpus.text.ids, corpus.vocabulary.end_id
    counted = counted_of(ids, count_corpus(corpus, plan, threads), plan)
    data = batches(corpus.text, end_id, "line", 32, 512, 0)
    seconds = bench.seconds_per_call(
        lambda: [batch_of(x, counted, bench.runtime) for x, _ in islice(data, 64)]
    )
    show("batches for a GPU", f"{64 * 32 * 512 / seconds:,.0f} tokens/s on one thread")
