"""Training in the core, for the usual model on a CPU. `TorchStep` is its reference."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Integers, aligned_zeros
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import Config, ModelConfig
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.compiled import CoreBackend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.nn.architectures import GATE_WIDTH, INITIAL_SOFTMAX_LOGIT, INITIAL_VECTOR_BOUND
from nce_lm.lm.training.learner import MIN_SOFTMAX_WEIGHT, LanguageLearner, counted_corpus
from nce_lm.nce.alias import alias_table
from nce_lm.nce.distributions import DISTRIBUTIONS
from nce_lm.storage.run_folder import MetricsRow
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import TargetTokens
from nce_lm.training.batches import BatchPosition

_FEWEST_SEQUENCES = 4  # in a share. Fewer would spend their time on reading the weights
OBJECTIVES = "ranking", "binary", "sampled-softmax"  # in the core's order


def can_train_in_core(config: Config, runtime: Runtime) -> bool:
    """Settings that are still open count as the plan will settle them."""
    model, noise = config.model, config.noise
    return (
        runtime.suits_core
        and (config.runtime.precision != "bf16" or core.HAS_FAST_BF16)
        and (model.arch, model.layers or 1, (model.dim or 0) % core.CACHE_LINE_FLOATS)
        == ("lstm", 1, 0)
        and config.objective.name in OBJECTIVES
        and noise.name in DISTRIBUTIONS
        and noise.shared is not False
    )


def count_shards(plan: Config, threads: int) -> int:
    return max(min(threads, (plan.train.sequences or 0) // _FEWEST_SEQUENCES), 1)


class CoreLearner(LanguageLearner):
    needs_free_cores = False

    def __init__(self, corpus: Corpus, plan: Config, runtime: Runtime) -> None:
        super().__init__(corpus, plan, runtime)
        dense, tables, fixed = _first_weights(
            plan.model, corpus.vocabulary.unigram(), plan.train.seed
        )
        self._weights, self._dense, self._tables = dense | tables | fixed, dense, tables
        self.parameters = sum(x.size for x in (dense | tables).values())
        self._state: Arrays = {"dense.steps": np.zeros((), np.int64)}
        for n, weight in enumerate(dense.values()):
            self._state |= {f"dense.{x}.{n}": np.zeros_like(weight) for x in ("mean", "square")}
        for n, table in enumerate(tables.values()):
            self._state[f"table{n}.rows"] = np.zeros((len(table), 3), np.float32)
            self._state[f"table{n}.decay_due"] = np.zeros(())
        shape = 1, plan.train.sequences or 0, plan.model.dim or 0
        self._state |= {f"rank0.memory.{n}": np.zeros(shape, np.float32) for n in (0, 1)}
        self._q = DISTRIBUTIONS[plan.noise.name](self.noise_unigram, plan.noise.power)
        self._kept, self._aliases = alias_table(self._q)
        self._fix_gamma()

    def step(self, batch: TargetTokens, rate_factor: float) -> float:
        train, state = self.plan.train, self._state
        assert train.learning_rate and train.row_learning_rate
        state["dense.steps"] += 1
        steps, row_rate = int(state["dense.steps"]), train.row_learning_rate * rate_factor
        for n in range(len(self._tables)):
            state[f"table{n}.decay_due"] += row_rate * (train.row_weight_decay or 0)
        rates = train.learning_rate * rate_factor, row_rate, float(state["table0.decay_due"])
        tokens = batch.inputs, batch.targets, batch.resets_history.view(np.uint8), batch.positions
        return self._trainer.step(*tokens, *self.draws(steps), steps, *rates)

    def draws(self, step: int) -> tuple[Integers, int]:
        """The noise, and dropout's seed. The step's number is the whole random state."""
        random = np.random.default_rng([self.plan.train.seed, step])
        points = random.random(self.plan.noise.samples or 0) * len(self._q)
        cells = points.astype(np.int64)
        noise = np.where(points - cells < self._kept[cells], cells, self._aliases[cells])
        return noise, int(random.integers(2**31))

    def network(self, parts: LanguageModel, is_alone: bool = False) -> NetworkBackend:
        return CoreBackend(replace(parts, weights=self._weights), Compute(self.runtime.threads))

    def correct_gate(self, corrections: Arrays) -> None:
        self._weights |= corrections

    def extra_metrics(self) -> MetricsRow:
        return {"gamma": float(self._weights["gamma"])}

    def weights(self) -> Arrays:
        return self._weights

    def load_weights(self, weights: Arrays) -> None:
        if {x: y.shape for x, y in weights.items()} != {
            x: y.shape for x, y in self._weights.items()
        }:
            raise ValueError(MISMATCH)
        for name, array in self._weights.items():
            array[...] = weights[name]
        self._fix_gamma()
        with suppress(AttributeError):
            del self._trainer  # which has copies of them

    def state(self) -> Arrays:
        return self._state | {"rank0.position": np.array(self.position)}

    def load_state(self, state: Arrays, is_same_arithmetic: bool) -> None:
        self.position = BatchPosition(*state["rank0.position"].tolist())
        for name, array in self._state.items():
            if "memory" not in name or (name in state and state[name].dtype == array.dtype):
                array[...] = state[name].reshape(array.shape)

    def _fix_gamma(self) -> None:
        if (gamma := self.plan.objective.gamma) is not None:
            self._weights["gamma"][...] = gamma

    @cached_property
    def _trainer(self) -> core.Trainer:
        plan, objective, state = self.plan, self.plan.objective, self._state
        return core.Trainer(
            parameters=[
                (x, state[f"dense.mean.{n}"], state[f"dense.square.{n}"])
                for n, x in enumerate(self._dense.values())
            ],
            tables=[(x, state[f"table{n}.rows"]) for n, x in enumerate(self._tables.values())],
            carried_outputs=state["rank0.memory.0"],
            carried_cells=state["rank0.memory.1"],
            log_unigram=self._weights["log_unigram"],
            log_noise_probs=np.log(self._q).astype(np.float32),
            dim=plan.model.dim,
            window=plan.train.window,
            num_sequences=plan.train.sequences,
            num_noise_samples=plan.noise.samples,
            num_shards=count_shards(plan, self.runtime.threads),
            objective=OBJECTIVES.index(objective.name),
            learns_gamma=objective.learns_gamma,
            use_bf16=self.runtime.precision == "bf16",
            noise_ratio=objective.noise_ratio or plan.noise.samples,
            log_z_penalty=objective.log_z_penalty,
            activation_penalty=plan.train.activation_penalty or 0,
            min_softmax_weight=MIN_SOFTMAX_WEIGHT,
            input_dropout=plan.model.dropouts[0],
            output_dropout=plan.model.dropouts[1],
            weight_decay=plan.train.weight_decay or 0,
            corpus=counted_corpus(self.corpus.text.ids, self.counts, plan),
        )


def _first_weights(
    config: ModelConfig, unigram: Doubles, seed: int
) -> tuple[Arrays, Arrays, Arrays]:
    """As `TorchModel` starts: the dense ones in its order, the tables, and those not learnt."""
    random, dim, order = np.random.default_rng(seed), config.dim or 0, config.ngrams or 0

    def uniform(rows: int, columns: int, bound: float = 0) -> Floats:
        numbers = random.random(dtype=np.float32, out=aligned_zeros(rows, columns))
        numbers -= 0.5
        numbers *= 2 * (bound or columns**-0.5)
        return numbers

    def zeros(*shape: int) -> Floats:
        return np.zeros(shape, np.float32)

    dense = {
        "gamma": zeros(),
        "network.layers.0.input_weight": uniform(4 * dim, dim),
        "network.layers.0.hidden_weight": uniform(4 * dim, dim),
        "network.layers.0.bias": zeros(4 * dim),
        "network.projection.weight": zeros(dim, 2 * dim),
        "network.projection.bias": zeros(dim),
    }
    fixed = {"log_unigram": np.log(unigram).astype(np.float32)}
    if order:
        inputs, parts = 3 * (order - 1), 2 * order - 1
        dense |= {
            "gate.of_counts.weight": uniform(GATE_WIDTH, inputs),
            "gate.of_counts.bias": uniform(1, GATE_WIDTH, inputs**-0.5)[0],
            "gate.of_hidden.weight": uniform(GATE_WIDTH, dim),
            "gate.output.weight": zeros(parts, GATE_WIDTH),
            "gate.output.bias": INITIAL_SOFTMAX_LOGIT * np.eye(parts, dtype=np.float32)[0],
        }
        fixed |= {
            "gate.sharpness": np.ones((), np.float32),
            "gate.corrections": zeros(order, parts),
        }
    names = ["words.weight"] + ["untied_words.weight"] * (not config.tied)
    return dense, {name: uniform(len(unigram), dim, INITIAL_VECTOR_BOUND) for name in names}, fixed
