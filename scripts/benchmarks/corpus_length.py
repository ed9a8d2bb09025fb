"""ten copies of the corpus against one; memory is the peak, without mapped files"""

import shutil
import sys
from pathlib import Path

from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm.base import units
from nce_lm.config.loading import dump_settings
from nce_lm.config.schema import updated

_COPIES = 10
# Long enough to get into a second round of batches.
_TRAINED_TOKENS = 1_200_000
_PREPARE = """
import sys, time
from pathlib import Path
from nce_lm.config.loading import read_settings
from nce_lm.config.schema import Config, updated
from nce_lm.base.system import allowed_cores
from nce_lm.text.preparation import prepare
from nce_lm.io.files import find_sources

start = time.perf_counter()
sources, config = find_sources(sys.argv[1:2]), updated(Config(), read_settings(Path(sys.argv[2])))
corpus = prepare(sources, config, hold_out=False, workers=allowed_cores())
print(time.perf_counter() - start, len(corpus.text.ids))
"""


def run(bench: Bench) -> None:
    settings = bench.scratch / "settings.yaml"
    plan = bench.plan(bench.prepare(bench.train), "model.ngrams=0")  # counts grow, up to a limit
    settings.write_text(dump_settings(updated(plan, {"train.epochs": None})))
    for layout, line_end in (("lines", b"\n"), ("one line", b" ")):
        one, many = (_measure(bench, settings, copies, line_end) for copies in (1, _COPIES))
        for label, style, small, large in zip(
            ("preparing, time", "preparing, memory", "training, memory"),
            (units.duration, units.size, units.size),
            one,
            many,
            strict=True,
        ):
            show(f"{layout}: {label}", f"{style(small)} to {style(large)}, {large / small:.2f}x")


def _measure(bench: Bench, settings: Path, copies: int, line_end: bytes) -> tuple[float, int, int]:
    text, valid = bench.scratch / "copies.txt", bench.scratch / "short-valid.txt"
    valid.write_bytes(b"".join(bench.valid.read_bytes().splitlines(keepends=True)[:200]))
    with text.open("wb") as file:
        for _ in range(copies):
            with bench.train.open("rb") as source:
                file.writelines(line.replace(b"\n", line_end) for line in source)
    cache = bench.empty_the_cache()
    prepared = execute([sys.executable, "-c", _PREPARE, text, settings])
    seconds, tokens = map(float, prepared.output.split())
    options = ["--config", settings, "--epochs", min(1, _TRAINED_TOKENS / tokens), "--valid", valid]
    trained = execute([*NCE_LM, "train", text, *options, "--out", cache / "run"])
    shutil.rmtree(cache)
    return seconds, prepared.own_memory, trained.own_memory
