"""Count 5-grams, and print the seconds, the number of n-grams and the bytes that they take.

Usage: count_ngrams.py FILE_OF_INT32_IDS NUM_TOKENS END_ID VOCABULARY_SIZE THREADS
"""

import sys
import time

import numpy as np

from nce_lm.lm.ngrams.counting import count_ngrams

_ORDER = 5


def main() -> None:
    ids = np.memmap(sys.argv[1], np.int32, "r")
    num_tokens, end_id, vocabulary_size, threads = map(int, sys.argv[2:])
    start = time.perf_counter()
    counts = count_ngrams(ids[:num_tokens], _ORDER, end_id, vocabulary_size, threads=threads)
    print(time.perf_counter() - start, counts.num_ngrams, counts.num_bytes)


if __name__ == "__main__":
    main()
