"""Trains on a GPU, with the same loss as the core but in large batches.

Every batch has tensors of the same shapes, and nothing is read back from the device during a step,
so the host never waits for it. Short batches are padded with line ends, which learn nothing.

Autograd sees only the rows that a batch uses. Their gradients are then added into the tables by
hand, so that no gradient is ever as large as a table.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nce_lm.base.arrays import Floats, Ids
from nce_lm.core import BLOCK_WORDS
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.vectors.training.backend import Backend, TrainingSetup
from nce_lm.vectors.training.sampling import Chunk

_MAX_BATCH_WORDS = 1 << 15
# A batch must be small beside the corpus. But it is never less than one block.
_MIN_BATCHES_PER_EPOCH = 1000


class _BatchBags(NamedTuple):
    """The bags of a batch's words, end to end, and padded to a fixed number of *entries*."""

    positions: Tensor  # (entries,): the position in the batch of the word that has this entry.
    rows: Tensor  # (entries,): its row in the input table.
    is_real: Tensor  # (entries, 1): False for padding.
    sizes: Tensor  # (words, 1): the number of rows in each word's bag.


class _TruePairs(NamedTuple):
    """The part of a batch's loss in which skip-gram and CBOW differ."""

    loss: Tensor  # Summed over the batch.
    hidden: Tensor  # (words, dim)
    weights: Tensor  # (words,): the total weight of each hidden vector's true targets.


class TorchBackend(Backend):
    """Learns from `batch_words` words at a time."""

    chunks_per_step = 1

    def __init__(self, setup: TrainingSetup, dim: int, runtime: TorchRuntime) -> None:
        self._objective = objective = setup.objective
        self._sampler = setup.sampler
        self._max_step = setup.max_step
        self._runtime = runtime
        self._inputs = torch.zeros(len(setup.input_usage.counts), dim, device=runtime.device)
        self._contexts = torch.zeros(len(setup.context_usage.counts), dim, device=runtime.device)

        words_per_epoch = setup.sampler.kept_counts.sum()
        max_words = int(min(words_per_epoch / _MIN_BATCHES_PER_EPOCH, _MAX_BATCH_WORDS))
        self.batch_words = BLOCK_WORDS * max(max_words // BLOCK_WORDS, 1)
        # There is room for the bags of an average batch. One that needs more is cut short.
        self._bag_sizes = objective.bags.sizes
        mean_entries = round(self.batch_words * setup.input_usage.counts.sum() / words_per_epoch)
        self._batch_entries = max(mean_entries, int(self._bag_sizes.max()))

        input_factors, context_factors = setup.rate_factors(self.batch_words)
        self._input_factors = runtime.to_device(input_factors[:, None])
        self._context_factors = runtime.to_device(context_factors[:, None])
        self._bag_starts = self._ids_on_device(objective.bags.starts)
        self._bag_rows = self._ids_on_device(objective.bags.rows)
        self._offsets = runtime.to_device(objective.offsets)
        self._window_weights = _window_weights(objective.window, runtime.device)

    def learn(self, chunks: Sequence[Chunk], rate: float) -> Tensor:
        totals = torch.zeros(2, device=self._runtime.device)
        blocks_per_batch = self.batch_words // BLOCK_WORDS
        for chunk in chunks:
            words, noise = self._sampler.sample(chunk)
            for index, batch in enumerate(self._batches(words)):
                # Padding makes more blocks than the sampler drew for, so some noise is used twice.
                block_ids = index * blocks_per_batch + np.arange(blocks_per_batch)
                batch_noise = noise.take(block_ids, axis=0, mode="wrap")
                totals += self.learn_batch(
                    self._ids_on_device(batch), self._ids_on_device(batch_noise), rate
                )
        loss, pair_weight = totals.unbind()
        return loss / pair_weight.clamp(min=1)

    def decay(self, amount: float) -> None:
        self._inputs.mul_((-amount * self._input_factors).exp_())
        self._contexts.mul_((-amount * self._context_factors).exp_())

    def tables(self) -> tuple[Floats, Floats]:
        return self._inputs.cpu().numpy(), self._contexts.cpu().numpy()

    def load_tables(self, inputs: Floats, contexts: Floats) -> None:
        self._inputs.copy_(torch.from_numpy(inputs))
        self._contexts.copy_(torch.from_numpy(contexts))

    def learn_batch(self, words: Tensor, noise: Tensor, rate: float) -> Tensor:
        """Take one step of SGD on (batch_words,) words, with (blocks, draws) noise words.

        Return a tensor of two numbers: the summed loss, and the total weight of the true pairs.
        """
        bags = self._gather_bags(words)
        input_vectors = self._inputs.new_zeros(len(words), self._inputs.shape[1])
        input_vectors.index_add_(0, bags.positions, self._inputs[bags.rows] * bags.is_real)
        input_vectors.div_(bags.sizes).requires_grad_()
        targets = torch.cat([words, noise.flatten()])
        target_vectors = self._contexts[targets].requires_grad_()

        loss, pair_weight = self._loss(words, noise, input_vectors, target_vectors)
        input_grads, target_grads = torch.autograd.grad(loss, [input_vectors, target_vectors])

        entry_factors = self._input_factors[bags.rows] * bags.is_real
        factor_sums = entry_factors.new_zeros(len(words), 1)
        factor_sums.index_add_(0, bags.positions, entry_factors)
        input_grads = self._clip(input_grads, rate * factor_sums / bags.sizes)
        target_factors = self._context_factors[targets]
        target_grads = self._clip(target_grads, rate * target_factors)

        # As in fastText, each row of a bag gets the whole gradient of the bag's mean.
        input_updates = input_grads[bags.positions].mul_(entry_factors)
        self._inputs.index_add_(0, bags.rows, input_updates, alpha=-rate)
        self._contexts.index_add_(0, targets, target_grads * target_factors, alpha=-rate)
        return torch.stack([loss.detach(), pair_weight])

    def _clip(self, gradients: Tensor, rates: Tensor) -> Tensor:
        """Shorten each gradient that, at its rate, would move a vector by over `max_step`."""
        steps = rates * gradients.norm(dim=1, keepdim=True)
        return gradients.div((steps / self._max_step).clamp_(min=1))

    def _loss(
        self, words: Tensor, noise: Tensor, input_vectors: Tensor, target_vectors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the total weight of the true pairs.

        `target_vectors` has the context rows of the words, and then those of the noise.
        """
        true_vectors, noise_vectors = target_vectors.tensor_split([len(words)])
        if self._objective.is_cbow:
            pairs = self._cbow_pairs(words, input_vectors, true_vectors)
        else:
            pairs = self._skipgram_pairs(words, input_vectors, true_vectors)

        # (blocks, BLOCK_WORDS, draws): each hidden vector against all the noise of its block.
        noise_scores = torch.baddbmm(
            self._offsets[noise][:, None],
            pairs.hidden.unflatten(0, (len(noise), -1)),
            noise_vectors.unflatten(0, noise.shape).mT,
        )
        # The mean over the draws stands for each of a true pair's `noise_ratio` noise words.
        noise_loss = pairs.weights @ functional.softplus(noise_scores).mean(2).flatten()
        return pairs.loss + self._objective.noise_ratio * noise_loss, pairs.weights.sum()

    def _skipgram_pairs(
        self, words: Tensor, input_vectors: Tensor, true_vectors: Tensor
    ) -> _TruePairs:
        neighbour_weights = self._neighbour_weights(words)
        products = (input_vectors[:, :, None] * self._windows(true_vectors)).sum(1)
        scores = products + self._windows(self._offsets[words])  # (words, 2 · window + 1)
        loss = (neighbour_weights * functional.softplus(-scores)).sum()
        return _TruePairs(loss, input_vectors, neighbour_weights.sum(1))

    def _cbow_pairs(self, words: Tensor, input_vectors: Tensor, true_vectors: Tensor) -> _TruePairs:
        neighbour_weights = self._neighbour_weights(words)
        total_weights = neighbour_weights.sum(1)
        sums = (self._windows(input_vectors) * neighbour_weights[:, None]).sum(2)
        means = sums / total_weights.clamp(min=1e-9)[:, None]
        # As in word2vec, the hidden vector has the value of the mean, but the gradient of the sum.
        hidden = sums + (means - sums).detach()
        has_neighbours = (total_weights > 0).float()
        scores = (hidden * true_vectors).sum(1) + self._offsets[words]
        loss = has_neighbours @ functional.softplus(-scores)
        return _TruePairs(loss, hidden, has_neighbours)

    def _neighbour_weights(self, words: Tensor) -> Tensor:
        """Return (words, 2 · window + 1) weights, which are 0 outside each word's line."""
        is_end = words == self._objective.end_id
        # Lines are numbered from 1, to differ from line ends and from the padding of `_windows`.
        line_numbers = torch.where(is_end, -1, is_end.cumsum(0) + 1)
        is_same_line = self._windows(line_numbers) == line_numbers[:, None]
        return self._window_weights * (is_same_line & ~is_end[:, None])

    def _windows(self, values: Tensor) -> Tensor:
        """Turn (words, ...) into (words, ..., 2 · window + 1): the values around each position.

        There are zeros beyond the ends of the batch.
        """
        window = self._objective.window
        padding = (0, 0) * (values.dim() - 1) + (window, window)  # It lists the last axis first.
        return functional.pad(values, padding).unfold(0, 2 * window + 1, 1)

    def _gather_bags(self, words: Tensor) -> _BatchBags:
        """Lay the words' bags end to end. A line end's bag is left out.

        For bags of sizes 2, 1 and 3, the entries' positions are 0, 0, 1, 2, 2, 2, and then padding.
        Each entry finds its word by a search, so that no shape depends on the words.
        """
        stored_ends = self._bag_starts[words + 1]
        sizes = stored_ends - self._bag_starts[words]
        batch_ends = (sizes * (words != self._objective.end_id)).cumsum(0)
        entries = torch.arange(self._batch_entries, device=words.device)
        positions = torch.searchsorted(batch_ends, entries, right=True).clamp_(max=len(words) - 1)
        is_real = entries < batch_ends[-1]
        # An entry is as far from its bag's end in the batch as it is in `_bag_rows`.
        stored_entries = (stored_ends - batch_ends)[positions] + entries
        rows = self._bag_rows[stored_entries * is_real]  # Padding reads the first entry.
        return _BatchBags(positions, rows, is_real[:, None], sizes[:, None])

    def _batches(self, words: Ids) -> Iterator[Ids]:
        """Cut the words into batches whose bags fit, and pad each to `batch_words`."""
        end_id = self._objective.end_id
        entries_before = np.append(0, (self._bag_sizes[words] * (words != end_id)).cumsum())
        start = 0
        while start < len(words):
            entry_limit = entries_before[start] + self._batch_entries
            end_that_fits = int(entries_before.searchsorted(entry_limit, "right")) - 1
            batch = words[start : min(start + self.batch_words, end_that_fits)]
            yield np.pad(batch, (0, self.batch_words - len(batch)), constant_values=end_id)
            start += len(batch)

    def _ids_on_device(self, ids: Ids) -> Tensor:
        return self._runtime.to_device(ids).long()


def _window_weights(window: int, device: torch.device) -> Tensor:
    """Return (window + 1 - distance) / window for each place in a window, and 0 for its centre."""
    distances = torch.arange(-window, window + 1, device=device).abs()
    return (window + 1 - distances) * (distances > 0) / window
