"""GPT-2, which many filter by: its bits per byte and its speed, on raw text"""

import math
import time

import torch

from benchmarks.harness import Bench, show

_NAME = "openai-community/gpt2"


@torch.no_grad()
def run(bench: Bench) -> None:
    """Each line alone, with a line break for its start and its end."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (x.from_pretrained(_NAME) for x in (AutoTokenizer, AutoModelForCausalLM))
    lines = [" ".join(x.split()) for x in bench.test.read_text("utf-8").split("\n") if x.strip()]
    nats, reach, began = 0.0, model.config.n_positions, time.perf_counter()
    for line in lines:
        ids = torch.tensor(tokenizer.encode(f"\n{line}\n"))
        for start in range(0, len(ids) - 1, reach - 1):
            part = ids[None, start : start + reach]
            nats += float(model(part, labels=part).loss) * (part.shape[1] - 1)
    size, seconds = sum(len(x.encode()) + 1 for x in lines), time.perf_counter() - began
    speed = f"{size / seconds / 1e6:.4f} MB/s on {bench.runtime.threads} threads"
    show("GPT-2, 124 million weights", f"{nats / math.log(2) / size:.3f} bits a byte, {speed}")
