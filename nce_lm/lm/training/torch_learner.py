"""Trains in torch: any model, on any device, with any number of ranks.

`step.py` does the arithmetic. This module feeds it batches, and saves and restores its state.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nce_lm.config.schema import Config
from nce_lm.devices.ranks import ONE_RANK
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.compiled import CORE_ARCHITECTURES, CoreBackend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.backends.pytorch import TorchBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.nn.model import Batch, TorchModel
from nce_lm.lm.training.graphs import make_step_function
from nce_lm.lm.training.learner import LanguageLearner
from nce_lm.lm.training.step import TorchStep, make_torch_batch
from nce_lm.nce.bigrams import BigramCounts
from nce_lm.nce.noise import CorpusStatistics
from nce_lm.storage.run_folder import MetricsRow
from nce_lm.storage.tensors import Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import TargetTokens
from nce_lm.training.batches import BatchPosition


class TorchLearner(LanguageLearner):
    """The learner for any settings. Only bigram noise needs `bigram_counts`."""

    runtime: TorchRuntime

    def __init__(
        self,
        corpus: Corpus,
        config: Config,
        runtime: TorchRuntime,
        bigram_counts: BigramCounts | None = None,
    ) -> None:
        super().__init__(corpus, config, runtime)
        self.module = TorchModel(config.model, corpus.vocabulary.unigram(), config.train.seed)
        self.module.to(runtime.device)
        self.module.configure_gamma(config.objective)
        self.parameters = self.module.count_parameters()

        statistics = CorpusStatistics(self.noise_unigram, bigram_counts)
        self.torch_step = TorchStep(self.module, statistics, config, runtime)
        self._take_step = make_step_function(self.torch_step, config)

    def step(self, batch: Batch, rate_factor: float) -> Tensor:
        return self._take_step(batch, rate_factor)

    def prepare_batches(
        self, batches: Iterator[tuple[TargetTokens, BatchPosition]]
    ) -> Iterator[tuple[Batch, BatchPosition]]:
        runtime = self.runtime  # A closure over `self` would keep the learner alive in a cycle.
        corpus = self.counted_corpus

        def prepare(item: tuple[TargetTokens, BatchPosition]) -> tuple[Batch, BatchPosition]:
            tokens, position = item
            return make_torch_batch(tokens, corpus, runtime), position

        return runtime.prefetched(prepare, batches)

    def backend(self, model: LanguageModel, is_alone: bool = False) -> NetworkBackend:
        runtime = replace(self.runtime, ranks=ONE_RANK) if is_alone else self.runtime
        if runtime.suits_core and model.config.model.arch in CORE_ARCHITECTURES:
            return CoreBackend(replace(model, weights=self.weights()), Compute(runtime.threads))
        return TorchBackend(model, Compute(runtime.threads, runtime), self.module)

    def correct_gate(self, correction: Arrays) -> None:
        tensors = {name: torch.from_numpy(array) for name, array in correction.items()}
        self.module.load_state_dict(tensors, strict=False)

    def extra_metrics(self) -> MetricsRow:
        return {"gamma": self.module.gamma.item()}

    def weights(self) -> Arrays:
        return _to_arrays(self.module.state_dict())

    def load_weights(self, weights: Arrays) -> None:
        self.module.load_weights(weights)
        self.module.configure_gamma(self.config.objective)

    def state(self) -> Arrays:
        step = self.torch_step
        assert step.generator
        # The optimizers' state is the same on every rank, but each has its own of the following.
        rank_state = {
            "position": np.array(self.position),
            "random": step.generator.get_state().numpy(),
        }
        recurrent_state = enumerate(step.recurrent_state)
        rank_state |= _to_arrays({f"memory.{index}": tensor for index, tensor in recurrent_state})

        state = _to_arrays(step.optimizer_state())
        for rank, arrays in enumerate(self.runtime.ranks.gather(rank_state)):
            state |= {f"rank{rank}.{name}": array for name, array in arrays.items()}
        return state

    def load_state(self, state: Arrays, is_same_arithmetic: bool) -> None:
        step = self.torch_step
        assert step.generator
        for name, tensor in step.optimizer_state().items():
            tensor.copy_(torch.from_numpy(state[name].reshape(tensor.shape)))
        prefix = f"rank{self.runtime.ranks.rank}."
        self.position = BatchPosition(*state[f"{prefix}position"].tolist())

        was_saved_by_torch = f"{prefix}random" in state  # The core has no random state to save.
        if not (is_same_arithmetic and was_saved_by_torch):
            # After another device, precision or learner, start new random and recurrent states.
            step.generator = self.runtime.generator(self.config.train.seed, *self.position)
            return
        step.generator.set_state(torch.from_numpy(state[f"{prefix}random"]))
        tensors: list[Tensor] = []
        while (name := f"{prefix}memory.{len(tensors)}") in state:
            tensor = self.runtime.to_device(state[name])
            is_bf16 = tensor.itemsize == 2  # `_to_arrays` has kept its bits as int16.
            tensors.append(tensor.view(torch.bfloat16) if is_bf16 else tensor)
        step.recurrent_state = tuple(tensors)


def _to_arrays(tensors: dict[str, Tensor]) -> Arrays:
    """Return the tensors as numpy arrays. numpy has no bf16, so its bits are kept as int16."""
    arrays = {}
    for name, tensor in tensors.items():
        storable = tensor.view(torch.int16) if tensor.itemsize == 2 else tensor
        arrays[name] = storable.cpu().numpy()
    return arrays
