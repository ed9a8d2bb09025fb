"""The language models that several sections use. Each is trained once, when it is first needed."""

from functools import cache

from benchmarks.harness import Bench, TrainedModel
from benchmarks.peers.kenlm import KenLm
from nce_lm.base import units


@cache
def default_model(bench: Bench) -> TrainedModel:
    return bench.train_model()


@cache
def fast_model(bench: Bench) -> TrainedModel:
    return bench.train_model("--config", "fast")


def fast_and_default_models(bench: Bench) -> dict[str, TrainedModel]:
    return {"fast": fast_model(bench), "default": default_model(bench)}


@cache
def kenlm_model(bench: Bench) -> KenLm:
    """Return KenLM's unpruned 5-gram, in the probing layout, which is its fastest."""
    return KenLm(bench.train, bench.scratch)


def describe_budget(bench: Bench) -> str:
    """Say how long `default_model` and `fast_model` train for."""
    return f"--epochs {bench.epochs:g}" if bench.epochs else "with no budget"


def describe_model(model: TrainedModel) -> str:
    """Summarise a model's perplexities, its width and the cost of training it."""
    report = model.report
    return (
        f"valid {model.valid_perplexity:.1f}, test {model.test_perplexity:.1f}, "
        f"{model.seconds:.0f} s, width {report['config']['model']['dim']}, "
        f"{report['tokens_trained']:,} tokens at {report['tokens_per_second']:,.0f}/s, "
        f"peak {units.format_size(model.peak_private_memory)}"
    )
