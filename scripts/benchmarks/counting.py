"""counting 5-grams in a sixth of the corpus and in all of it; memory is without mapped files"""

import math
import sys

from benchmarks.harness import Bench, execute, show
from nce_lm.base import units

_COUNT = """
import sys, time
import numpy as np
from nce_lm.lm.ngrams.counting import count_ngrams

ids, (tokens, end_id, size, threads) = np.memmap(sys.argv[1], np.int32, "r"), map(int, sys.argv[2:])
start = time.perf_counter()
counts = count_ngrams(ids[:tokens], 5, end_id, size, threads=threads)
print(time.perf_counter() - start, counts.ngrams, counts.byte_count)
"""


def run(bench: Bench) -> None:
    corpus = bench.prepare(bench.train)
    ids, vocabulary = corpus.text.ids, corpus.vocabulary
    ids.tofile(path := bench.scratch / "ids")
    for tokens in (len(ids) // 6, len(ids)):
        shape = tokens, vocabulary.end_id, len(vocabulary), bench.runtime.threads
        counted = execute([sys.executable, "-c", _COUNT, path, *shape])
        seconds, ngrams, size = map(float, counted.output.split())
        show(
            f"{tokens:,} tokens",
            f"{seconds:.1f} s, or {1e9 * seconds / tokens / math.log2(tokens):.1f} ns · n log₂ n; "
            f"{ngrams:,.0f} n-grams in {units.size(size)}; memory {units.size(counted.own_memory)}",
        )
