"""training tokens a second with counts: on every core, on one, and beside a busy process"""

import json
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm.training.costs import batch_tokens

_WIDTHS = 32, 128
_STEPS = 20  # timed together, so that the stalls count too
_TOKENS = 1_000_000  # for a whole command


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
            f"{speed:,.0f} tokens/s, {one / every:.2f}x one thread's; "
            f"beside a busy process, {one / shared:.2f}x",
        )
        if bench.earlier:
            epochs = min(_TOKENS / len(corpus.text.ids), 1)
            options = "--dim", dim, "--epochs", epochs, "--set", "train.sequences=64"
            now, then = (_speed(bench, x, *options) for x in (NCE_LM, bench.earlier_command))
            show("  as a command", f"{now:,.0f}; {bench.earlier} {then:,.0f}: {now / then:.1f}x")


def _speed(bench: Bench, command: Sequence[object], *options: object) -> float:
    valid = bench.write("few", bench.valid.read_text("utf-8").split("\n")[:50])
    texts = bench.train, "--valid", valid, "--out", bench.empty_the_cache() / "run"
    more = "--min-count", 1, "--ngrams", 5, "--json"
    trained = execute([*command, "train", *texts, *options, *more])
    return json.loads(trained.output)["tokens_per_second"]
