"""exact perplexity, and the time from raw text to a saved model"""

from functools import cache

from benchmarks import kenlm
from benchmarks.harness import Bench, Trained, show
from nce_lm.base import units


def run(bench: Bench) -> None:
    ours = default_model(bench)
    show(f"nce-lm {budget(bench)}", describe(ours))
    if not kenlm.is_installed():
        show("KenLM 5-gram", kenlm.MISSING)
        return
    peer = peer_model(bench)
    valid, test = map(peer.perplexity, (bench.valid, bench.test))
    show("KenLM 5-gram", f"valid {valid:.1f}, test {test:.1f}, {peer.seconds:.0f} s")
    show(
        "nce-lm / KenLM",
        f"{ours.report['test']['perplexity'] / test:.2f}x the perplexity, "
        f"{ours.report['seconds'] / peer.seconds:.1f}x the time",
    )


@cache
def default_model(bench: Bench) -> Trained:
    return bench.train_model()


@cache
def fast_model(bench: Bench) -> Trained:
    return bench.train_model("--config", "fast")


def scoring_models(bench: Bench) -> dict[str, Trained]:
    return {"fast": fast_model(bench), "default": default_model(bench)}


@cache
def peer_model(bench: Bench) -> kenlm.KenLm:
    return kenlm.KenLm(bench.train, bench.scratch)


def budget(bench: Bench) -> str:
    return f"--epochs {bench.epochs:g}" if bench.epochs else "with no budget"


def describe(trained: Trained) -> str:
    report = trained.report
    valid, test = (report[split]["perplexity"] for split in ("valid", "test"))
    return (
        f"valid {valid:.1f}, test {test:.1f}, {report['seconds']:.0f} s, "
        f"width {report['config']['model']['dim']}, {report['tokens_trained']:,} tokens at "
        f"{report['tokens_per_second']:,.0f}/s, peak {units.size(trained.memory)}"
    )
