"""GPT-2's bits per byte and its speed on the test text, to set beside the `raw` section.

Each line is scored alone, with a line break for its start and its end. nce-lm does not run here.
"""

import math
import time

import torch

from benchmarks.harness import Bench
from benchmarks.report import show

TITLE = "GPT-2, which many filter by: its bits per byte and its speed, on raw text"

_MODEL_NAME = "openai-community/gpt2"


@torch.no_grad()
def run(bench: Bench) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(_MODEL_NAME)
    raw_lines = bench.test.read_text("utf-8").split("\n")
    lines = [" ".join(line.split()) for line in raw_lines if line.strip()]
    num_bytes = sum(len(line.encode()) + 1 for line in lines)
    window = model.config.n_positions

    nats = 0.0
    start = time.perf_counter()
    for line in lines:
        ids = torch.tensor(tokenizer.encode(f"\n{line}\n"))
        # A window's first token is not predicted, so the windows of a long line overlap by one.
        for offset in range(0, len(ids) - 1, window - 1):
            batch = ids[None, offset : offset + window]
            num_predicted = batch.shape[1] - 1
            nats += float(model(batch, labels=batch).loss) * num_predicted
    seconds = time.perf_counter() - start

    show(
        "GPT-2, 124 million weights",
        f"{nats / math.log(2) / num_bytes:.3f} bits a byte, "
        f"{num_bytes / seconds / 1e6:.4f} MB/s on {bench.runtime.threads} threads",
    )
