"""test perplexity against the time from raw text to a saved model, beside the peers"""

import statistics

from benchmarks import kenlm, pictures, quality
from benchmarks.harness import Bench, Trained, limit_of, show
from benchmarks.pictures import Point
from benchmarks.pytorch_nce import published_result

_REPEATED_UNDER = 120  # seconds


def run(bench: Bench) -> None:
    found = {"KenLM 5-gram": _kenlm(bench), "Pytorch-NCE": published_result(bench)}
    peers = {name: point for name, point in found.items() if point}
    ours = []
    for time in bench.times or ("15", "60", "240", "none"):
        if time == "none":
            ours.append(_median(quality.budget(bench), [quality.default_model(bench)]))
            continue
        limit = limit_of(time, peers["KenLM 5-gram"][0] if time[-1] == "x" else 0)
        options = "--time", f"{limit:g}s"
        if time.startswith("earlier:"):
            trained = bench.train_model(*options, command=bench.earlier_command)
            show(f"{bench.earlier} {' '.join(options)}", quality.describe(trained))
            continue
        repeats = len(bench.seeds) if limit < _REPEATED_UNDER else 1
        runs = [bench.train_model(*options, "--seed", seed) for seed in range(repeats)]
        ours.append(_median(" ".join(options), runs))
    for name, (seconds, perplexity) in peers.items():
        soonest = min((time for time, ours in ours if ours <= perplexity), default=None)
        share = f"by {soonest:.0f} s, {seconds / soonest:.1f}x as fast" if soonest else "never"
        show(name, f"test {perplexity:.1f} in {seconds:,.0f} s; nce-lm is there {share}")
    series = {"nce-lm": ours} | {name: [point] for name, point in peers.items()}
    pictures.draw("race", bench, series, "seconds, from raw text to a saved model")


def _kenlm(bench: Bench) -> Point | None:
    if not kenlm.is_installed():
        show("KenLM 5-gram", kenlm.MISSING)
        return None
    peer = quality.peer_model(bench)
    times = [peer.seconds]
    if peer.seconds < _REPEATED_UNDER:
        times += [kenlm.KenLm(bench.train, bench.scratch).seconds for _ in bench.seeds[1:]]
    show("KenLM 5-gram", f"valid {peer.perplexity(bench.valid):.1f}, in {_each(times)} s")
    return statistics.median(times), peer.perplexity(bench.test)


def _median(label: str, runs: list[Trained]) -> Point:
    runs = sorted(runs, key=lambda run: run.report["test"]["perplexity"])
    perplexities = [run.report["test"]["perplexity"] for run in runs]
    spread = f"; test {_each(perplexities)}" if len(runs) > 1 else ""
    show(f"nce-lm {label}", quality.describe(runs[len(runs) // 2]) + spread)
    return statistics.median(run.report["seconds"] for run in runs), statistics.median(perplexities)


def _each(values: list[float]) -> str:
    return " / ".join(f"{value:.1f}" for value in values)
