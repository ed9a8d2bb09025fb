"""Training tokens a second, against other output layers on the same network.

The peers are torch's full and adaptive softmax, and Pytorch-NCE. The network with no output layer
shows the most that any of them could reach in torch. Each peer's fastest batch size is found
first, and then its steps are timed in turns with ours. The n-gram counts are left out.
"""

import importlib.util

from benchmarks.harness import Bench
from benchmarks.peers import output_layers
from benchmarks.report import show
from benchmarks.training_steps import (
    WITHOUT_COUNTS,
    make_training_step,
    plan_training,
    prepare_benchmark_corpus,
)
from nce_lm.lm.training.learner import batch_tokens

TITLE = (
    "training tokens a second with one network and no counts, each peer at its fastest batch size"
)

_PEERS = {
    **output_layers.SOFTMAXES,
    "pytorch-nce": output_layers.PytorchNce,
    "the network alone, a ceiling": output_layers.NetworkAlone,
}


def run(bench: Bench) -> None:
    corpus = prepare_benchmark_corpus(bench, bench.train)
    plan = plan_training(bench, corpus, WITHOUT_COUNTS)
    our_step = make_training_step(bench, corpus, plan)
    our_batch_size = batch_tokens(plan)
    print(f"V = {len(corpus.vocabulary):,}, width {plan.model.dim}, k = {plan.noise.samples:,}")
    for name, peer_class in _PEERS.items():
        if peer_class is output_layers.PytorchNce and not importlib.util.find_spec("nce"):
            show(name, "skipped: not installed")
            continue
        peer = peer_class(corpus, plan).to(bench.runtime.device)
        speeds = output_layers.measure_speed_by_batch_size(bench, corpus, peer)
        peer_batch_size = output_layers.fastest_batch_size(speeds)
        peer_step = output_layers.make_peer_step(bench, corpus, peer, peer_batch_size)

        our_seconds, peer_seconds = bench.seconds_per_call_in_turns(our_step, peer_step)
        our_speed = our_batch_size / our_seconds
        peer_speed = peer_batch_size / peer_seconds
        show(
            name,
            f"{peer_speed:,.0f} tokens/s at a batch of {peer_batch_size:,}; "
            f"nce-lm {our_speed:,.0f} at {our_batch_size:,}, {our_speed / peer_speed:.2f}x",
        )
        by_batch_size = [f"{batch_size:,}: {speed:,.0f}" for batch_size, speed in speeds.items()]
        show("  by batch size", "; ".join(by_batch_size))
