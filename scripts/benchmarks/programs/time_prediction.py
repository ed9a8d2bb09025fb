"""Prints the seconds that nce-lm or fastText takes to classify some texts, on one core.

    time_prediction.py nce-lm|fasttext MODEL TEXTS.json

The model has classified only one short text before, so none of the others is in any cache.
"""

import json
import os
import sys
import time
from pathlib import Path


def main() -> None:
    library, model_path, texts_path = sys.argv[1:]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if library == "fasttext":
        import fasttext

        predict = fasttext.load_model(model_path).predict
    else:
        import nce_lm

        model = nce_lm.load_classifier(model_path, threads=1)
        predict = model.scores if model.is_scorer else model.predict
    texts = json.loads(Path(texts_path).read_bytes())
    predict(["start"])
    start = time.perf_counter()
    predict(texts)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
