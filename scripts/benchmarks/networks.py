"""each network with its own defaults, for the same epochs"""

from benchmarks import quality
from benchmarks.harness import Bench, show
from nce_lm.models.language_model import NETWORKS


def run(bench: Bench) -> None:
    for arch in NETWORKS:
        is_default = arch == bench.config.model.arch
        trained = quality.default_model(bench) if is_default else bench.train_model("--arch", arch)
        show(arch, quality.describe(trained))
