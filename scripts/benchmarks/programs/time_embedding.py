"""Prints the seconds that nce-lm or model2vec takes to embed a file's lines, on one core.

    time_embedding.py nce-lm|model2vec FOLDER FILE

The model has embedded only one word before, so none of the text is in any cache.
"""

import os
import sys
import time
from pathlib import Path


def main() -> None:
    library, folder, file = sys.argv[1:]
    os.environ |= {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if library == "model2vec":
        from model2vec import StaticModel

        embed = StaticModel.from_pretrained(folder).encode
    else:
        import nce_lm

        embed = nce_lm.load_vectors(folder).embed
    texts = Path(file).read_text("utf-8").splitlines()
    embed(["start"])
    start = time.perf_counter()
    embed(texts)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
