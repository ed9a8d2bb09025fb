"""Other ways to train nce-lm's network in torch, which differ in their output layers."""

import torch
from torch import Tensor, nn

from benchmarks.harness import Bench
from benchmarks.training_steps import Step
from nce_lm.config.schema import Config
from nce_lm.lm.nn.networks import NETWORKS
from nce_lm.text.corpus import Corpus
from nce_lm.training.batches import iterate_batches

_WINDOW = 32  # tokens in each sequence of a batch
_SEQUENCES_PER_BATCH = (16, 32, 64, 128, 256, 512, 1024, 2048)  # the sizes that are tried
_BYTES_PER_LOGIT = 16  # a rough allowance for it, its gradient and their temporary copies
_ADAPTIVE_CUTOFFS = (1000, 10_000, 50_000)


class PeerModel(nn.Module):
    """nce-lm's network, between a plain embedding and the output layer of a subclass."""

    has_sparse_embedding = False

    def __init__(self, corpus: Corpus, plan: Config) -> None:
        super().__init__()
        assert plan.model.dim
        self.vocabulary_size = len(corpus.vocabulary)
        self.dim = plan.model.dim
        self.embedding = nn.Embedding(
            self.vocabulary_size, self.dim, sparse=self.has_sparse_embedding
        )
        self.network = NETWORKS[plan.model.arch](plan.model)

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.parameters(), fused=True)]

    def logits_per_token(self) -> int:
        """Estimate the activations of one token, to tell whether a batch fits in memory."""
        raise NotImplementedError

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss, from [window, sequences, dim] and [window, sequences]."""
        raise NotImplementedError


class FullSoftmax(PeerModel):
    def __init__(self, corpus: Corpus, plan: Config) -> None:
        super().__init__(corpus, plan)
        self.output = nn.Linear(self.dim, self.vocabulary_size)

    def logits_per_token(self) -> int:
        return self.vocabulary_size

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.output(hidden.flatten(0, 1)), targets.flatten())


class AdaptiveSoftmax(PeerModel):
    has_sparse_embedding = True

    def __init__(self, corpus: Corpus, plan: Config) -> None:
        super().__init__(corpus, plan)
        cutoffs = [cutoff for cutoff in _ADAPTIVE_CUTOFFS if cutoff < self.vocabulary_size - 1]
        if not cutoffs:  # torch needs one, however small the vocabulary.
            cutoffs = [2]
        self.output = nn.AdaptiveLogSoftmaxWithLoss(self.dim, self.vocabulary_size, cutoffs)

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        dense_parameters = [*self.network.parameters(), *self.output.parameters()]
        return [
            torch.optim.Adam(dense_parameters, fused=True),
            torch.optim.SparseAdam([self.embedding.weight]),
        ]

    def logits_per_token(self) -> int:
        return self.vocabulary_size // 10

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # It cannot mix precisions.
            return self.output(hidden.flatten(0, 1).float(), targets.flatten()).loss


class PytorchNce(PeerModel):
    """Pytorch-NCE's layer, with nce-lm's number of noise words and its own recipe's optimizer."""

    def __init__(self, corpus: Corpus, plan: Config) -> None:
        from nce import IndexLinear

        super().__init__(corpus, plan)
        assert plan.noise.samples
        self.num_noise_words = plan.noise.samples
        # In fp32, the distribution would fail the layer's check of its sum.
        noise = torch.from_numpy(corpus.vocabulary.unigram())
        self.output = IndexLinear(
            self.dim, self.vocabulary_size, noise=noise, noise_ratio=self.num_noise_words
        )
        self.output.float()

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, fused=True)]

    def logits_per_token(self) -> int:
        return 4 * self.num_noise_words

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.output(targets, hidden)


class NetworkAlone(PeerModel):
    """No output layer and no updates to words: what any trainer of this network has to spend."""

    def __init__(self, corpus: Corpus, plan: Config) -> None:
        super().__init__(corpus, plan)
        self.embedding.requires_grad_(False)

    def logits_per_token(self) -> int:
        return 8 * self.dim

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return hidden.square().mean()


SOFTMAXES: dict[str, type[PeerModel]] = {
    "full softmax": FullSoftmax,
    "adaptive softmax": AdaptiveSoftmax,
}


def autocast_like_nce_lm(bench: Bench) -> torch.autocast:
    """Return a context in which a peer has the precision that nce-lm trains in."""
    runtime = bench.runtime
    return torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.precision == "bf16")


def make_peer_step(bench: Bench, corpus: Corpus, peer: PeerModel, batch_size: int) -> Step:
    """Return a function that fetches a batch of so many tokens, and trains the peer on it."""
    num_sequences = batch_size // _WINDOW
    stream = iterate_batches(
        corpus.text, corpus.vocabulary.end_id, "line", _WINDOW, num_sequences, seed=0
    )
    optimizers = peer.make_optimizers()

    def step() -> None:
        batch, _ = next(stream)
        inputs = bench.runtime.to_device(batch.inputs)
        targets = bench.runtime.to_device(batch.targets)
        starts = bench.runtime.to_device(batch.resets_history)
        with autocast_like_nce_lm(bench):
            hidden, _ = peer.network(peer.embedding(inputs.long()), starts, (), None)
            loss = peer.loss(hidden, targets.long())
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def measure_speed_by_batch_size(bench: Bench, corpus: Corpus, peer: PeerModel) -> dict[int, float]:
    """Return the peer's tokens a second, by the tokens in a batch.

    The batch is doubled until it would take half of the memory, or until two doublings in a row
    have brought no gain.
    """
    speeds: dict[int, float] = {}
    for num_sequences in _SEQUENCES_PER_BATCH:
        batch_size = num_sequences * _WINDOW
        bytes_needed = batch_size * peer.logits_per_token() * _BYTES_PER_LOGIT
        if speeds and bytes_needed > bench.runtime.memory() / 2:
            break
        seconds = bench.seconds_per_call(make_peer_step(bench, corpus, peer, batch_size))
        speeds[batch_size] = batch_size / seconds
        if batch_size >= 4 * fastest_batch_size(speeds):
            break
    return speeds


def fastest_batch_size(speeds: dict[int, float]) -> int:
    return max(speeds, key=lambda batch_size: speeds[batch_size])
