"""Word vectors as the loop sees them."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from nce_lm.config.schema import Config, ngram_lengths
from nce_lm.corpus.order import BLOCK_TOKENS, Walk
from nce_lm.corpus.prepared import Corpus
from nce_lm.runs.checkpoints import Arrays
from nce_lm.runtime.device import Runtime
from nce_lm.training.learner import Learner
from nce_lm.training.vectors import kernel
from nce_lm.training.vectors.batched import Batched
from nce_lm.training.vectors.plan import refuse_if_too_large
from nce_lm.training.vectors.problem import Problem
from nce_lm.training.vectors.threaded import Threaded
from nce_lm.vectors.subwords import Subwords

_INITIAL_NORM = 0.6  # word2vec's tenth of this only delays learning
_DECAYS_IN_EPOCH = 8  # each is a pass over the tables


class VectorLearner(Learner):
    remedy = "Lower train.row_learning_rate with --set."

    def __init__(self, plan: Config, corpus: Corpus, runtime: Runtime) -> None:
        dim, vocabulary = plan.model.dim, corpus.vocabulary
        assert dim and plan.vectors.step_tokens and plan.train.row_learning_rate
        self.step_tokens = plan.vectors.step_tokens
        self.subwords = Subwords.of(vocabulary.words, ngram_lengths(plan.vectors.subwords))
        refuse_if_too_large(2 * len(vocabulary) + len(self.subwords.keys), dim, runtime)
        bags = self.subwords.bags(vocabulary.words, own_rows=True)
        marks = vocabulary.end_id, vocabulary.unk_id
        problem = Problem.of(plan, corpus.counts, marks, bags, runtime)
        self.engine = (Threaded if runtime.is_cpu else Batched)(problem, dim, runtime)
        bound = _INITIAL_NORM * (3 / dim) ** 0.5
        self.engine.inputs.uniform_(-bound, bound, generator=runtime.generator(plan.train.seed))
        self._rate, self._seed = plan.train.row_learning_rate, plan.train.seed
        self._weight_decay = plan.vectors.weight_decay or 0.0
        self._walk = Walk(len(corpus.text.ids), plan.train.seed)
        keep = (problem.keep * 2**31).astype(np.uint32)
        ids = np.asarray(corpus.text.ids)
        self._subsample = partial(kernel.subsample, ids, keep=keep, end_id=problem.end_id)

    def compile(self) -> None:
        """By a step on no text."""
        self.engine([(partial(self._subsample, np.zeros((1, 2), np.int64), seed=0), 0)], 0.0)

    def learn(self, spent: float) -> Tensor:
        # The place in the text is the whole random state.
        random = np.random.default_rng([self._seed, self._walk.taken])
        rate, decays = self._rate * (1 - spent), self._decays_so_far()
        count = max(min(self.engine.pieces, self.step_tokens // BLOCK_TOKENS), 1)
        sizes = np.diff(np.linspace(0, self.step_tokens, count + 1).round()).astype(int)
        seeds = random.integers(2**63, size=(count, 2)).tolist()
        pieces = [
            (partial(self._subsample, self._walk.take(size), seed=first), second)
            for size, (first, second) in zip(sizes.tolist(), seeds, strict=True)
        ]
        if due := self._weight_decay * (self._decays_so_far() - decays) / _DECAYS_IN_EPOCH:
            tables = self.engine.inputs, self.engine.contexts
            for table, factors in zip(tables, self.engine.rates, strict=True):
                table.mul_((-due * rate * factors).exp_())
        return self.engine(pieces, rate)

    def weights(self) -> Arrays:
        tables = {name: table.cpu().numpy() for name, table in self._tables().items()}
        return tables | {"ngrams.keys": self.subwords.keys}

    def state(self) -> Arrays:
        return {"position": np.array(self._walk.taken)}

    def load_weights(self, weights: Arrays) -> None:
        for name, table in self._tables().items():
            if weights[name].shape != table.shape:
                raise ValueError("it does not match config.yaml and vocabulary.tsv")
            table.copy_(torch.from_numpy(weights[name]))

    def restore(self, state: Arrays, is_same_arithmetic: bool) -> None:
        self._walk.taken = int(state["position"])

    def _decays_so_far(self) -> int:
        return self._walk.taken * _DECAYS_IN_EPOCH // self._walk.tokens

    def _tables(self) -> dict[str, Tensor]:
        words, ngrams = self.engine.inputs.tensor_split([len(self.engine.contexts)])
        contexts = self.engine.contexts
        return {"words.weight": words, "ngrams.weight": ngrams, "contexts.weight": contexts}
