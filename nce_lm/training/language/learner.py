"""A language model as the loop sees it."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.corpus.batches import Position, Tokens, batches
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.prepared import Corpus
from nce_lm.models.gate import Mixture
from nce_lm.ngrams.keys import words_before
from nce_lm.noise import Statistics
from nce_lm.optim.schedule import rate_factor
from nce_lm.runs.checkpoints import Arrays
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.device import Runtime
from nce_lm.scoring.correction import correct
from nce_lm.scoring.evaluation import Evaluator
from nce_lm.scoring.normalisers import Shortlist
from nce_lm.training.language.costs import batch_tokens
from nce_lm.training.language.counts import counted_part
from nce_lm.training.language.step import Step
from nce_lm.training.learner import Learner

# Validation during training is an estimate, from this many words.
_SHORTLIST_SIZE = 4096


class LanguageLearner(Learner):
    remedy = (
        "Lower train.learning_rate and train.row_learning_rate with --set, or try --precision fp32."
    )
    watched: EncodedText  # a sample of the held-out text

    def __init__(self, trained: TrainedModel, corpus: Corpus, runtime: Runtime) -> None:
        self.step_tokens = batch_tokens(trained.config)
        self.step = Step(trained.model, _statistics(trained, corpus), trained.config, runtime)
        self._trained, self._text, self._runtime = trained, corpus.text, runtime
        self._position = Position()

    def learn(self, spent: float) -> Tensor:
        batch, self._position = next(self._batches)
        return self.step(batch, rate_factor(spent))

    def weights(self) -> Arrays:
        return _arrays(self._trained.model.state_dict())

    def load_weights(self, weights: Arrays) -> None:
        self._trained.model.load_weights(weights)

    def state(self) -> Arrays:
        step = self.step
        assert step.generator
        own = {"position": np.array(self._position), "random": step.generator.get_state().numpy()}
        own |= _arrays({f"memory.{index}": tensor for index, tensor in enumerate(step.state)})
        state = _arrays(step.optimizer_state())
        for rank, arrays in enumerate(self._runtime.ranks.gather(own)):
            state |= {f"rank{rank}.{name}": array for name, array in arrays.items()}
        return state

    def restore(self, state: Arrays, is_same_arithmetic: bool) -> None:
        step, runtime, prefix = self.step, self._runtime, f"rank{self._runtime.ranks.rank}."
        assert step.generator
        for name, tensor in step.optimizer_state().items():
            tensor.copy_(torch.from_numpy(state[name].reshape(tensor.shape)))
        self._position = Position(*state[prefix + "position"].tolist())
        if is_same_arithmetic:
            step.generator.set_state(torch.from_numpy(state[prefix + "random"]))
            while (name := f"{prefix}memory.{len(step.state)}") in state:
                tensor = runtime.tensor(state[name])
                step.state += (tensor.view(torch.bfloat16) if tensor.itemsize == 2 else tensor,)
        else:
            step.generator = runtime.generator(self._trained.config.train.seed, *self._position)

    def watch(self) -> dict[str, float]:
        return {"gamma": self._trained.model.gamma.item()}

    def validate(self) -> dict[str, float]:
        trained, runtime = self._trained, self._runtime
        shortlist = Shortlist(trained.model, trained.vocabulary.unigram(), _SHORTLIST_SIZE, runtime)
        mixtures: list[Mixture] = []
        valid = Evaluator.of(trained, runtime, shortlist)(self.watched, observers=[mixtures.append])
        gate = trained.model.gate
        saved = correct(gate, mixtures, runtime.ranks) if gate else 0.0
        return {
            "valid_perplexity": valid.perplexity * math.exp(-saved / valid.tokens),
            "log_z_mean": valid.log_z_mean,
            "log_z_sd": valid.log_z_sd,
        }

    @cached_property
    def _batches(self) -> Iterator[tuple[list[Tensor], Position]]:
        plan, ranks = self._trained.config, self._runtime.ranks
        assert plan.train.window and plan.train.sequences
        shape = plan.train.window, plan.train.sequences // ranks.count
        end_id, share = self._trained.vocabulary.end_id, (ranks.rank, ranks.count)
        data = batches(
            self._text, end_id, plan.model.context, *shape, plan.train.seed, share, self._position
        )
        return self._runtime.prefetched((self._batch_of(x), position) for x, position in data)

    def _batch_of(self, tokens: Tokens) -> list[Tensor]:
        plan, arrays = self._trained.config, list[NDArray[Any]](tokens[:3])
        if plan.model.ngrams:
            end_id, places = self._trained.vocabulary.end_id, tokens.places
            arrays.append(words_before(self._text.ids, places, plan.model.ngrams - 1, end_id))
            arrays.append(counted_part(self._text, plan).includes(places))
        return [*map(self._runtime.pinned, arrays)]


def _statistics(trained: TrainedModel, corpus: Corpus) -> Statistics:
    """With another run's vocabulary, the model expects other frequencies than the text has."""
    expected, found = trained.vocabulary.unigram(), corpus.unigram
    # Batch noise is the text itself. Any other must also push down the words that the text lacks.
    is_batch = trained.config.noise.name == "batch"
    return Statistics(found if is_batch else (expected + found) / 2, corpus.text.ids)


def _arrays(tensors: dict[str, Tensor]) -> Arrays:
    """numpy has no bf16, so its bits are kept as integers."""
    return {
        name: (tensor.view(torch.int16) if tensor.itemsize == 2 else tensor).cpu().numpy()
        for name, tensor in tensors.items()
    }
