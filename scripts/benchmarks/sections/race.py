"""How soon nce-lm reaches the test perplexity of KenLM's 5-gram, and of Pytorch-NCE.

A model is trained under each of --times, and timed from raw text to the saved model. Short runs
are repeated with each seed, and their medians are taken. The results are also plotted.
--brief leaves out Pytorch-NCE.
"""

import statistics

from benchmarks import models, pictures
from benchmarks.harness import EARLIER_PREFIX, Bench, TrainedModel, parse_time_limit
from benchmarks.peers import kenlm, pytorch_nce
from benchmarks.pictures import Point
from benchmarks.report import show

TITLE = "test perplexity against the time from raw text to a saved model, beside the peers"

_NO_BUDGET = "none"
_DEFAULT_TIME_LIMITS = ("15", "60", "240", _NO_BUDGET)
_REPEAT_UNDER_SECONDS = 120
_KENLM = "KenLM 5-gram"


def run(bench: Bench) -> None:
    results = {_KENLM: _measure_kenlm(bench)}
    if not bench.is_brief:
        results["Pytorch-NCE"] = pytorch_nce.estimate_published_result(bench)
    peers = {name: point for name, point in results.items() if point}
    our_points = _measure_ours(bench, peers)
    for name, peer in peers.items():
        _show_time_to_match(name, peer, our_points)
    series = {"nce-lm": our_points} | {name: [point] for name, point in peers.items()}
    cost_label = "seconds, from raw text to a saved model"
    pictures.plot_perplexity_against_cost("race", bench, series, cost_label)


def _measure_kenlm(bench: Bench) -> Point | None:
    if not kenlm.is_installed():
        show(_KENLM, kenlm.MISSING_MESSAGE)
        return None
    peer = models.kenlm_model(bench)
    times = [peer.seconds]
    if peer.seconds < _REPEAT_UNDER_SECONDS:
        for _ in range(bench.num_seeds - 1):
            times.append(kenlm.KenLm(bench.train, bench.scratch).seconds)
    show(_KENLM, f"valid {peer.perplexity(bench.valid):.1f}, in {_list_values(times)} s")
    return Point(statistics.median(times), peer.perplexity(bench.test))


def _measure_ours(bench: Bench, peers: dict[str, Point]) -> list[Point]:
    """Show a row for each time limit, and return the points of all but the earlier commit's."""
    points = []
    for limit in bench.time_limits or _DEFAULT_TIME_LIMITS:
        if limit == _NO_BUDGET:
            points.append(
                _show_median(models.describe_budget(bench), [models.default_model(bench)])
            )
            continue
        if limit.endswith("x") and _KENLM not in peers:
            show(f"--time {limit}", "skipped: it is relative to KenLM, which is not installed")
            continue
        kenlm_seconds = peers[_KENLM].cost if limit.endswith("x") else 0
        seconds = parse_time_limit(limit, kenlm_seconds)
        options = ("--time", f"{seconds:g}s")
        label = " ".join(options)
        if limit.startswith(EARLIER_PREFIX):
            model = bench.train_model(*options, program=bench.earlier_nce_lm)
            show(f"{bench.earlier_commit} {label}", models.describe_model(model))
            continue
        seeds = bench.seeds if seconds < _REPEAT_UNDER_SECONDS else [0]
        runs = [bench.train_model(*options, "--seed", seed) for seed in seeds]
        points.append(_show_median(label, runs))
    return points


def _show_median(label: str, runs: list[TrainedModel]) -> Point:
    """Show the run with the middle perplexity, and return the median time and perplexity."""
    runs = sorted(runs, key=lambda model: model.test_perplexity)
    perplexities = [model.test_perplexity for model in runs]
    description = models.describe_model(runs[len(runs) // 2])
    if len(runs) > 1:
        description += f"; test {_list_values(perplexities)}"
    show(f"nce-lm {label}", description)
    median_seconds = statistics.median(model.seconds for model in runs)
    return Point(median_seconds, statistics.median(perplexities))


def _show_time_to_match(name: str, peer: Point, our_points: list[Point]) -> None:
    """Show the shortest of our runs whose perplexity is at least as good as the peer's."""
    times = [point.cost for point in our_points if point.perplexity <= peer.perplexity]
    when = f"by {min(times):.0f} s, {peer.cost / min(times):.1f}x as fast" if times else "never"
    show(name, f"test {peer.perplexity:.1f} in {peer.cost:,.0f} s; nce-lm is there {when}")


def _list_values(values: list[float]) -> str:
    return " / ".join(f"{value:.1f}" for value in values)
