"""Trains the usual model in the core, without torch: a one-layer LSTM under NCE, on a CPU.

The weights and the optimizers' state are numpy arrays, which `core.Trainer` updates in place. This
module keeps them under the names that torch's learner saves. `step.py` is the reference for what a
step computes.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.compiled import CoreBackend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.nn.architectures import DEFAULT_GATE_DIM
from nce_lm.lm.training.core_noise import CORE_NOISES, build_sampler, choose_noise_source, step_seed
from nce_lm.lm.training.initialisation import initial_weights
from nce_lm.lm.training.learner import LanguageLearner, min_softmax_weight, noise_words_per_token
from nce_lm.nce.bigrams import BigramCounts
from nce_lm.storage.run_folder import MetricsRow
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import TargetTokens
from nce_lm.training.batches import BatchPosition
from nce_lm.training.core_objectives import CORE_OBJECTIVES, core_objective

# A thread with fewer sequences than this would spend its time on reading the weights.
_MIN_SEQUENCES_PER_SHARD = 4

# RMSProp keeps a mean square, a bias correction and the weight decay applied so far, for each row.
_STATE_FLOATS_PER_ROW = 3

# Names in a checkpoint. The last two are the LSTM's recurrent state.
_POSITION = "rank0.position"
_LSTM_OUTPUTS = "rank0.memory.0"
_LSTM_CELLS = "rank0.memory.1"


def can_train_in_core(config: Config, runtime: Runtime) -> bool:
    """Return whether the core can train this model.

    A setting that is still open (None) is no obstacle: the plan will choose what the core accepts.
    """
    model = config.model
    supports_precision = config.runtime.precision != "bf16" or core.HAS_FAST_BF16
    is_one_layer_lstm = model.arch == "lstm" and (model.layers or 1) == 1
    is_whole_cache_lines = (model.dim or 0) % core.CACHE_LINE_FLOATS == 0
    return (
        runtime.suits_core
        and supports_precision
        and is_one_layer_lstm
        and is_whole_cache_lines
        and config.objective.name in CORE_OBJECTIVES
        and config.noise.name in CORE_NOISES
    )


def count_shards(config: Config, threads: int) -> int:
    """Return how many parts the core splits a batch's sequences into. Each gets one thread."""
    max_shards = (config.train.sequences or 0) // _MIN_SEQUENCES_PER_SHARD
    return max(min(threads, max_shards), 1)


class CoreLearner(LanguageLearner):
    """The learner for any settings that `can_train_in_core` accepts.

    Only bigram noise needs `bigram_counts`.
    """

    needs_free_cores = False

    def __init__(
        self,
        corpus: Corpus,
        config: Config,
        runtime: Runtime,
        bigram_counts: BigramCounts | None = None,
    ) -> None:
        super().__init__(corpus, config, runtime)
        initial = initial_weights(config.model, corpus.vocabulary.unigram(), config.train.seed)
        self._dense = list(initial.dense.values())
        self._tables = list(initial.tables.values())
        self._weights = initial.dense | initial.tables | initial.fixed  # The same arrays, by name.
        self._set_fixed_gamma()
        self.parameters = sum(array.size for array in self._dense + self._tables)
        self._state = self._initial_state()

        self._sampler = build_sampler(config.noise, self.noise_unigram, bigram_counts)

    def step(self, batch: TargetTokens, rate_factor: float) -> float:
        train, state = self.config.train, self._state
        assert train.learning_rate and train.row_learning_rate
        dense_rate = train.learning_rate * rate_factor
        row_rate = train.row_learning_rate * rate_factor

        # Count the step, as `advance` does for torch's optimizers in `nn/optimizers.py`.
        step_number = int(state["dense.steps"]) + 1
        state["dense.steps"].fill(step_number)
        # A table's weight decay is lazy. "decay_due" is the sum of rate · decay over all the steps,
        # the same for every table, and a row catches up with it when the row is next updated.
        decay_due = float(state["table0.decay_due"]) + row_rate * (train.row_weight_decay or 0)
        for index in range(len(self._tables)):
            state[f"table{index}.decay_due"].fill(decay_due)

        return self._trainer.step(
            batch.inputs,
            batch.targets,
            batch.resets_history.view(np.uint8),
            batch.positions,
            step_seed(train.seed, step_number),
            step_number,
            dense_rate,
            row_rate,
            decay_due,
        )

    def draw_noise(self, step_number: int, inputs: Ids) -> Ids:
        """Return the noise words that a step draws for a batch with those inputs.

        They are [k] if the batch shares them, and otherwise [window, sequences, k]. The core draws
        them by itself, so this is only for comparing its steps with torch's.
        """
        seed = step_seed(self.config.train.seed, step_number)
        num_draws = noise_words_per_token(self.config)
        if self.config.noise.shared:
            any_previous_word = np.zeros(1, np.int32)  # Shared noise does not depend on it.
            return core.draw_noise(self._sampler, seed, any_previous_word, num_draws)
        words = core.draw_noise(self._sampler, seed, inputs, num_draws)
        return words.reshape(*inputs.shape, num_draws)

    def backend(self, model: LanguageModel, is_alone: bool = False) -> NetworkBackend:
        return CoreBackend(replace(model, weights=self._weights), Compute(self.runtime.threads))

    def correct_gate(self, correction: Arrays) -> None:
        self._weights |= correction

    def extra_metrics(self) -> MetricsRow:
        return {"gamma": float(self._weights["gamma"])}

    def weights(self) -> Arrays:
        return self._weights

    def load_weights(self, weights: Arrays) -> None:
        if _shapes(weights) != _shapes(self._weights):
            raise ValueError(MISMATCH)
        for name, array in self._weights.items():
            array[...] = weights[name]
        self._set_fixed_gamma()
        with suppress(AttributeError):
            del self._trainer  # It has copies of the old weights, so it must be made again.

    def state(self) -> Arrays:
        return self._state | {_POSITION: np.array(self.position)}

    def load_state(self, state: Arrays, is_same_arithmetic: bool) -> None:
        self.position = BatchPosition(*state[_POSITION].tolist())
        for name, array in self._state.items():
            if name in (_LSTM_OUTPUTS, _LSTM_CELLS):
                # torch may have saved these in bf16, or not at all. They then start from zero.
                is_usable = name in state and state[name].dtype == array.dtype
                if not is_usable:
                    continue
            array[...] = state[name].reshape(array.shape)

    def _initial_state(self) -> Arrays:
        """Return the optimizers' state and the recurrent state, by their names in a checkpoint."""
        state: Arrays = {"dense.steps": np.zeros((), np.int64)}
        for index, weight in enumerate(self._dense):  # AdamW's first and second moments.
            state[f"dense.mean.{index}"] = np.zeros_like(weight)
            state[f"dense.square.{index}"] = np.zeros_like(weight)
        for index, table in enumerate(self._tables):
            state[f"table{index}.rows"] = np.zeros((len(table), _STATE_FLOATS_PER_ROW), np.float32)
            state[f"table{index}.decay_due"] = np.zeros(())
        num_layers = 1
        shape = (num_layers, self.config.train.sequences or 0, self.config.model.dim or 0)
        state[_LSTM_OUTPUTS] = np.zeros(shape, np.float32)
        state[_LSTM_CELLS] = np.zeros(shape, np.float32)
        return state

    def _set_fixed_gamma(self) -> None:
        """If the user has given the objective's gamma a value, put that in the weights."""
        gamma = self.config.objective.gamma
        if gamma is not None:
            self._weights["gamma"][...] = gamma

    @cached_property
    def _trainer(self) -> core.Trainer:
        """The core's trainer. It is made at the first step, when the counts have been set."""
        config, objective, state = self.config, self.config.objective, self._state
        input_dropout, output_dropout = config.model.dropouts
        parameters = [
            (weight, state[f"dense.mean.{index}"], state[f"dense.square.{index}"])
            for index, weight in enumerate(self._dense)
        ]
        tables = [(table, state[f"table{index}.rows"]) for index, table in enumerate(self._tables)]
        return core.Trainer(
            parameters=parameters,
            tables=tables,
            carried_outputs=state[_LSTM_OUTPUTS],
            carried_cells=state[_LSTM_CELLS],
            log_unigram=self._weights["log_unigram"],
            sampler=self._sampler,
            dim=config.model.dim,
            window=config.train.window,
            num_sequences=config.train.sequences,
            gate_dim=config.model.gate_dim or DEFAULT_GATE_DIM,
            num_noise_samples=noise_words_per_token(config),
            num_shards=count_shards(config, self.runtime.threads),
            objective=core_objective(objective.name),
            noise_source=int(choose_noise_source(config.noise)),
            learns_gamma=objective.learns_gamma,
            use_bf16=self.runtime.precision == "bf16",
            noise_ratio=objective.noise_ratio or noise_words_per_token(config),
            log_z_penalty=objective.log_z_penalty,
            activation_penalty=config.train.activation_penalty or 0,
            min_softmax_weight=min_softmax_weight(config),
            input_dropout=input_dropout,
            output_dropout=output_dropout,
            weight_decay=config.train.weight_decay or 0,
            corpus=self.counted_corpus,
        )


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
