"""How the time and the memory of counting 5-grams grow with the corpus. There is no peer.

Counting runs in a process of its own, from token ids. Its time is also shown over n log₂ n, for n
tokens, which should be about the same in both rows.
"""

import math
import sys

from benchmarks.commands import PROGRAMS_FOLDER, run_command
from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.training_steps import prepare_benchmark_corpus
from nce_lm.base import units

TITLE = "counting 5-grams in a sixth of the corpus and in all of it; memory is without mapped files"


def run(bench: Bench) -> None:
    corpus = prepare_benchmark_corpus(bench, bench.train)
    ids = corpus.text.ids
    ids_file = bench.scratch / "ids"
    ids.tofile(ids_file)
    for num_tokens in (len(ids) // 6, len(ids)):
        command = [sys.executable, PROGRAMS_FOLDER / "count_ngrams.py", ids_file, num_tokens]
        command += [corpus.vocabulary.end_id, len(corpus.vocabulary), bench.runtime.threads]
        result = run_command(command)
        seconds, num_ngrams, num_bytes = map(float, result.output.split())
        nanoseconds = 1e9 * seconds / num_tokens / math.log2(num_tokens)
        show(
            f"{num_tokens:,} tokens",
            f"{seconds:.1f} s, or {nanoseconds:.1f} ns · n log₂ n; "
            f"{num_ngrams:,.0f} n-grams in {units.format_size(num_bytes)}; "
            f"memory {units.format_size(result.peak_private_memory)}",
        )
