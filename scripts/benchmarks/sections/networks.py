"""The perplexity and the training time of each `--arch`, against one another.

The n-gram counts are left out, since they would hide the differences between the networks.
"""

from benchmarks import models
from benchmarks.harness import Bench
from benchmarks.report import show
from nce_lm.lm.nn.networks import NETWORKS

TITLE = "each network with its own defaults and no counts, for the same epochs"


def run(bench: Bench) -> None:
    for arch in NETWORKS:
        model = bench.train_model("--arch", arch, "--ngrams", 0)
        show(arch, models.describe_model(model))
