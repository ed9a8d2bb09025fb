"""training tokens a second with one network and no counts, each peer at its fastest batch size"""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.harness import Bench, show
from nce_lm.config.schema import Config
from nce_lm.lm.nn.networks import NETWORKS
from nce_lm.lm.training.learner import batch_tokens
from nce_lm.text.preparation import Corpus
from nce_lm.training.batches import batches

_WINDOW = 32
_SEQUENCES = 16, 32, 64, 128, 256, 512, 1024, 2048
_BYTES_PER_LOGIT = 16


class Peer(nn.Module):
    """nce-lm's network between a plain embedding and a peer's output layer."""

    sparse_embedding = False

    def __init__(self, corpus: Corpus, plan: Config) -> None:
        super().__init__()
        self.size, self.dim = len(corpus.vocabulary), plan.model.dim
        self.embedding = nn.Embedding(self.size, self.dim, sparse=self.sparse_embedding)
        self.network = NETWORKS[plan.model.arch](plan.model)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.parameters(), fused=True)]

    def logits_per_token(self) -> int:
        raise NotImplementedError

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError


class FullSoftmax(Peer):
    def __init__(self, corpus: Corpus, plan: Config) -> None:
        super().__init__(corpus, plan)
        self.output = nn.Linear(self.dim, self.size)

    def logits_per_token(self) -> int:
        return self.size

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.output(hidden.flatten(0, 1)), targets.flatten())


class AdaptiveSoftmax(Peer):
    sparse_embedding = True

    def __init__(self, corpus: Corpus, plan: Config) -> None:
        super().__init__(corpus, plan)
        cutoffs = [cutoff for cutoff in (1000, 10000, 50000) if cutoff < self.size - 1]
        self.output = nn.AdaptiveLogSoftmaxWithLoss(self.dim, self.size, cutoffs or [2])

    def optimizers(self) -> list[torch.optim.Optimizer]:
        dense = [*self.network.parameters(), *self.output.parameters()]
        return [
            torch.optim.Adam(dense, fused=True),
            torch.optim.SparseAdam([self.embedding.weight]),
        ]

    def logits_per_token(self) -> int:
        return self.size // 10

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # it cannot mix precisions
            return self.output(hidden.flatten(0, 1).float(), targets.flatten()).loss


class PytorchNce(Peer):
    """With nce-lm's number of noise words, and the optimizer of its own recipe."""

    def __init__(self, corpus: Corpus, plan: Config) -> None:
        from nce import IndexLinear

        super().__init__(corpus, plan)
        self.samples = plan.noise.samples
        noise = torch.from_numpy(corpus.vocabulary.unigram())  # in fp32 it fails its sum check
        self.output = IndexLinear(self.dim, self.size, noise=noise, noise_ratio=self.samples)
        self.output.float()

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, fused=True)]

    def logits_per_token(self) -> int:
        return 4 * self.samples

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.output(targets, hidden)


class NetworkAlone(Peer):
    """No output layer and no word updates: what any trainer of this network has to spend."""

    def __init__(self, corpus: Corpus, plan: Config) -> None:
        super().__init__(corpus, plan)
        self.embedding.requires_grad_(False)

    def logits_per_token(self) -> int:
        return 8 * self.dim

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return hidden.square().mean()


SOFTMAXES = {"full softmax": FullSoftmax, "adaptive softmax": AdaptiveSoftmax}


def run(bench: Bench) -> None:
    corpus = bench.prepare(bench.train)
    plan = bench.plan(corpus, "model.ngrams=0")
    ours, batch = bench.stepper(corpus, plan), batch_tokens(plan)
    print(f"V = {len(corpus.vocabulary):,}, width {plan.model.dim}, k = {plan.noise.samples:,}")
    peers = {
        **SOFTMAXES,
        "pytorch-nce": PytorchNce,
        "the network alone, a ceiling": NetworkAlone,
    }
    for name, kind in peers.items():
        if kind is PytorchNce and not importlib.util.find_spec("nce"):
            show(name, "skipped: not installed")
            continue
        peer = kind(corpus, plan).to(bench.runtime.device)
        speeds = speeds_of(bench, corpus, peer)
        fastest = max(speeds, key=speeds.__getitem__)
        theirs = peer_stepper(bench, corpus, peer, fastest)
        our_seconds, their_seconds = bench.seconds_in_turns(ours, theirs)
        our_speed, their_speed = batch / our_seconds, fastest / their_seconds
        show(
            name,
            f"{their_speed:,.0f} tokens/s at a batch of {fastest:,}; nce-lm {our_speed:,.0f} at "
            f"{batch:,}, {our_speed / their_speed:.2f}x",
        )
        show("  by batch size", "; ".join(f"{n:,}: {speed:,.0f}" for n, speed in speeds.items()))


def speeds_of(bench: Bench, corpus: Corpus, peer: Peer) -> dict[int, float]:
    """By batch size, doubling it while it fits in memory and has not clearly stopped paying."""
    speeds: dict[int, float] = {}
    for sequences in _SEQUENCES:
        batch = sequences * _WINDOW
        if (
            speeds
            and batch * peer.logits_per_token() * _BYTES_PER_LOGIT > bench.runtime.memory() / 2
        ):
            break
        speeds[batch] = batch / bench.seconds_per_call(peer_stepper(bench, corpus, peer, batch))
        if batch >= 4 * max(speeds, key=speeds.__getitem__):
            break
    return speeds


def peer_stepper(bench: Bench, corpus: Corpus, peer: Peer, batch: int) -> Callable[[], None]:
    data = batches(corpus.text, corpus.vocabulary.end_id, "line", _WINDOW, batch // _WINDOW, seed=0)
    optimizers = peer.optimizers()

    def step() -> None:
        inputs, targets, starts = map(bench.runtime.tensor, next(data)[0][:3])
        with bench.autocast():
            hidden, _ = peer.network(peer.embedding(inputs.long()), starts, (), None)
            loss = peer.loss(hidden, targets.long())
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step
