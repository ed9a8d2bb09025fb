"""Training in torch: any model, on any device, with any number of ranks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nce_lm.base.arrays import Integers
from nce_lm.config.schema import Config
from nce_lm.devices.ranks import ONE_RANK
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.compiled import ARCHITECTURES, CoreBackend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.backends.pytorch import TorchBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.nn.model import Batch, TorchModel
from nce_lm.lm.training.graphs import GraphedStep
from nce_lm.lm.training.learner import LanguageLearner, counted_corpus
from nce_lm.lm.training.step import TorchStep, make_torch_batch
from nce_lm.nce.noise import CorpusStatistics
from nce_lm.storage.run_folder import MetricsRow
from nce_lm.storage.tensors import Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import TargetTokens
from nce_lm.training.batches import BatchPosition


class TorchLearner(LanguageLearner):
    runtime: TorchRuntime

    def __init__(
        self,
        corpus: Corpus,
        plan: Config,
        runtime: TorchRuntime,
        pairs: tuple[Integers, Integers] | None = None,
    ) -> None:
        """Bigram noise needs the `pairs`."""
        super().__init__(corpus, plan, runtime)
        self.model = TorchModel(plan.model, corpus.vocabulary.unigram(), plan.train.seed)
        self.model.to(runtime.device).configure_gamma(plan.objective)
        self.parameters = self.model.count_parameters()
        self.torch_step = TorchStep(
            self.model, CorpusStatistics(self.noise_unigram, pairs), plan, runtime
        )
        self._graphed = None
        if plan.runtime.cuda_graphs and not (runtime.is_cpu or runtime.ranks.count > 1):
            self._graphed = GraphedStep(self.torch_step)

    def step(self, batch: Batch, rate_factor: float) -> Tensor:
        return (self._graphed or self.torch_step)(batch, rate_factor)

    def prepared(
        self, data: Iterator[tuple[TargetTokens, BatchPosition]]
    ) -> Iterator[tuple[Batch, BatchPosition]]:
        runtime, counted = (
            self.runtime,
            counted_corpus(self.corpus.text.ids, self.counts, self.plan),
        )
        return runtime.prefetched(lambda x: (make_torch_batch(x[0], counted, runtime), x[1]), data)

    def network(self, parts: LanguageModel, is_alone: bool = False) -> NetworkBackend:
        runtime = replace(self.runtime, ranks=ONE_RANK) if is_alone else self.runtime
        if runtime.suits_core and parts.config.model.arch in ARCHITECTURES:
            return CoreBackend(replace(parts, weights=self.weights()), Compute(runtime.threads))
        return TorchBackend(parts, Compute(runtime.threads, runtime), self.model)

    def correct_gate(self, corrections: Arrays) -> None:
        tensors = {name: torch.from_numpy(x) for name, x in corrections.items()}
        self.model.load_state_dict(tensors, strict=False)

    def extra_metrics(self) -> MetricsRow:
        return {"gamma": self.model.gamma.item()}

    def weights(self) -> Arrays:
        return _arrays(self.model.state_dict())

    def load_weights(self, weights: Arrays) -> None:
        self.model.load_weights(weights)
        self.model.configure_gamma(self.plan.objective)

    def state(self) -> Arrays:
        step = self.torch_step
        assert step.generator
        own = {"position": np.array(self.position), "random": step.generator.get_state().numpy()}
        own |= _arrays({f"memory.{index}": tensor for index, tensor in enumerate(step.state)})
        state = _arrays(step.optimizer_state())
        for rank, arrays in enumerate(self.runtime.ranks.gather(own)):
            state |= {f"rank{rank}.{name}": array for name, array in arrays.items()}
        return state

    def load_state(self, state: Arrays, is_same_arithmetic: bool) -> None:
        step, runtime, prefix = self.torch_step, self.runtime, f"rank{self.runtime.ranks.rank}."
        assert step.generator
        for name, tensor in step.optimizer_state().items():
            tensor.copy_(torch.from_numpy(state[name].reshape(tensor.shape)))
        self.position = BatchPosition(*state[prefix + "position"].tolist())
        if is_same_arithmetic and prefix + "random" in state:  # the core has none
            step.generator.set_state(torch.from_numpy(state[prefix + "random"]))
            while (name := f"{prefix}memory.{len(step.state)}") in state:
                tensor = runtime.to_device(state[name])
                step.state += (tensor.view(torch.bfloat16) if tensor.itemsize == 2 else tensor,)
        else:
            step.generator = runtime.generator(self.plan.train.seed, *self.position)


def _arrays(tensors: dict[str, Tensor]) -> Arrays:
    """numpy has no bf16, so its bits are kept as integers."""
    return {
        name: (tensor.view(torch.int16) if tensor.itemsize == 2 else tensor).cpu().numpy()
        for name, tensor in tensors.items()
    }
