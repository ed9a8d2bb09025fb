"""each network with its own defaults and no counts, for the same epochs"""

from benchmarks import quality
from benchmarks.harness import Bench, show
from nce_lm.lm.nn.networks import NETWORKS


def run(bench: Bench) -> None:
    for arch in NETWORKS:
        show(arch, quality.describe(bench.train_model("--arch", arch, "--ngrams", 0)))
