"""Estimates how long each stage of a run will take, so that a plan can meet a time limit.

Each estimate is some arithmetic, at a speed that one timed matrix product gives, plus fixed costs.
A weight costs 2 operations for each token in a forward pass, and 6 with the backward pass. The
constants are rough, since the training loop keeps to the time limit by the clock. For torch,
whose devices vary most, a plan also corrects them by timing some steps.
"""

from dataclasses import replace

from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config
from nce_lm.devices.ranks import ONE_RANK
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.backends.compiled import CORE_ARCHITECTURES
from nce_lm.lm.fitting.log_z_head import HEAD_BATCH, HeadPlan
from nce_lm.lm.fitting.quick_validation import QUICK_TOKENS, QUICK_WORDS
from nce_lm.lm.nn.architectures import count_network_weights
from nce_lm.lm.training.core_learner import can_train_in_core, count_shards
from nce_lm.lm.training.learner import batch_tokens, noise_words_per_token

# Counting.
_SERIAL_SECONDS_PER_WORK = 7e-9  # For each unit of `counting_work`.
_PARALLEL_SECONDS_PER_WORK = 8e-9
_SECONDS_PER_MERGED_NGRAM = 2e-7  # For each distinct n-gram of either side.

# Training in torch.
_TORCH_EFFICIENCY = 0.65  # As a fraction of the device's speed at a plain matrix product.
_CPU_SECONDS_PER_TOKEN = 3e-6  # For look-ups, losses and updates.
_CPU_SECONDS_PER_STEP = 5e-3  # For Python, and for threads that wait for each other.
_CPU_SECONDS_PER_CONTEXT = 1.2e-6  # For searching the counts, and for the gate.
_CPU_SECONDS_PER_SCORE = 5e-10
_GPU_SECONDS_PER_STEP = 4e-3  # For launching kernels.
_GPU_BYTES_PER_SECOND = 1e12  # A typical server GPU's memory.
_GPU_BYTES_PER_SCORE = 46  # All the passes of a step read and write this much for each noise score,
_GPU_BYTES_PER_ROW_FLOAT = 56  # and this much for each number of a table's row that is updated.
_UNSHARED_NOISE_COST = 50  # One token's own noise word costs as much as this many shared ones.
_DISTINCT_NOISE_FRACTION = 0.55  # Of the noise words, once their repeats are merged.

# Timing torch's steps. With NCE a step's time hardly depends on the vocabulary, so a small one
# stands in for a large one, whose table would take seconds to fill.
_MAX_TIMED_VOCABULARY = 50_000
_TIMING_COST_IN_STEPS = 40  # The whole timing, with its set-up, takes about as long as this many.

# Training in the core. The constants mean the same as torch's.
_CORE_EFFICIENCY = {"fp32": 1.1, "bf16": 1.6}
_CORE_SECONDS_PER_TOKEN = 8e-7
_CORE_SECONDS_PER_CONTEXT = 2e-7
_CORE_SECONDS_PER_STEP = 4e-4
_CORE_UNSHARED_NOISE_COST = 10  # In shared noise words, for each of a token's own.
# Without dropout on its input, the network reads a recurring word once, and does this much work.
_WORK_WITHOUT_REPEATS = 0.75

_CORE_EVALUATION_FRACTION = 0.5  # Of the time that torch takes to evaluate.
_SECONDS_PER_HEAD_STEP = 7e-4


def counting_work(order: int) -> int:
    """Return the work of counting one token. It is a unit for each context, and three more."""
    return order + 2 if order else 0


class CountingSpeed:
    """The cost of counting a corpus's n-grams, and of merging them with those of any parent."""

    def __init__(self, inherited_ngrams: int, threads: int) -> None:
        self.fixed_seconds = _SECONDS_PER_MERGED_NGRAM * inherited_ngrams
        self.seconds_per_work = _SERIAL_SECONDS_PER_WORK + _PARALLEL_SECONDS_PER_WORK / threads
        if inherited_ngrams:
            # A token has about one distinct n-gram for every three units of its work.
            self.seconds_per_work += _SECONDS_PER_MERGED_NGRAM / 3

    def seconds(self, config: Config, corpus_tokens: int) -> float:
        """Return the time to count as much of the corpus as the settings ask for."""
        counted_tokens = min(config.train.counted_tokens or 0, corpus_tokens)
        work = counting_work(config.model.ngrams or 0) * counted_tokens
        return self.fixed_seconds + self.seconds_per_work * work


class Speed:
    """The cost of running a network on one runtime. Making it times a matrix product."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._flops = _TORCH_EFFICIENCY * runtime.measure_flops()
        self._torch_step_factor = 1.0  # A timed step's seconds, over its estimated seconds.

    def correct_by_timing(self, config: Config, vocabulary_size: int, max_seconds: float) -> None:
        """Time torch's step with those settings, and scale all later estimates of steps to agree.

        It does nothing if the core will train, or if the timing would take over `max_seconds`.
        """
        if can_train_in_core(config, self._runtime):
            return
        # Only one rank is timed, on its own part of a batch.
        num_sequences = (config.train.sequences or 0) // self._runtime.ranks.count
        config = with_settings(config, {"train.sequences": num_sequences})
        vocabulary_size = min(vocabulary_size, _MAX_TIMED_VOCABULARY)
        per_token = self._torch_training_per_token(config, vocabulary_size, num_ranks=1)
        estimated_seconds = per_token * batch_tokens(config)
        if _TIMING_COST_IN_STEPS * estimated_seconds > max_seconds:
            return
        from nce_lm.devices.torch_runtime import TorchRuntime
        from nce_lm.lm.training.timed_steps import time_step

        assert isinstance(self._runtime, TorchRuntime)
        seconds = time_step(config, vocabulary_size, replace(self._runtime, ranks=ONE_RANK))
        self._torch_step_factor = seconds / estimated_seconds

    def training_seconds(self, config: Config, vocabulary_size: int, tokens: float) -> float:
        """Return the time to train on that many tokens."""
        if can_train_in_core(config, self._runtime):
            return tokens * self._core_training_per_token(config, vocabulary_size)
        per_token = self._torch_training_per_token(
            config, vocabulary_size, self._runtime.ranks.count
        )
        return tokens * per_token * self._torch_step_factor

    def evaluation_seconds(self, config: Config, num_words: int, tokens: float) -> float:
        """Return the time to score that many tokens, if each ln Z is a sum over `num_words`."""
        network = 2 * count_network_weights(config.model) / self._flops
        output_layer = self._scoring_per_token(config, num_words)
        seconds = tokens * (network + output_layer + _CPU_SECONDS_PER_TOKEN)
        if self._runtime.suits_core and config.model.arch in CORE_ARCHITECTURES:
            return seconds * _CORE_EVALUATION_FRACTION
        return seconds

    def validation_seconds(self, config: Config, vocabulary_size: int) -> float:
        """Return the time for one quick validation."""
        return self.evaluation_seconds(config, min(vocabulary_size, QUICK_WORDS), QUICK_TOKENS)

    def head_seconds(self, config: Config, vocabulary_size: int, head: HeadPlan) -> float:
        """Return the time to fit the ln Z head."""
        if vocabulary_size <= head.words:  # The vocabulary itself serves as the head.
            return 0.0
        examples = self.evaluation_seconds(config, min(vocabulary_size, QUICK_WORDS), head.tokens)
        # A step has two matrix products, one for the scores and one for the gradient.
        step = _SECONDS_PER_HEAD_STEP + 2 * HEAD_BATCH * self._scoring_per_token(config, head.words)
        return examples + head.steps * step

    def _torch_training_per_token(
        self, config: Config, vocabulary_size: int, num_ranks: int
    ) -> float:
        network = 6 * count_network_weights(config.model) / self._flops
        # A backward pass costs twice the forward one. The softmax's also computes the scores again.
        if config.objective.name == "softmax":
            output_layer = 4 * self._scoring_per_token(config, vocabulary_size)
        else:
            noise_words = self._noise_cost_in_words(config, vocabulary_size)
            output_layer = 3 * self._scoring_per_token(config, noise_words)
        if self._runtime.is_cpu:
            overhead = _CPU_SECONDS_PER_TOKEN + _CPU_SECONDS_PER_STEP / batch_tokens(config)
            overhead += _CPU_SECONDS_PER_CONTEXT * _contexts_per_token(config)
        else:
            overhead = _GPU_SECONDS_PER_STEP / batch_tokens(config)
            overhead += self._gpu_memory_seconds_per_token(config, num_ranks)
        # Every rank updates the rows of all, so only the arithmetic is divided among them.
        return (network + output_layer) / num_ranks + overhead

    def _gpu_memory_seconds_per_token(self, config: Config, num_ranks: int) -> float:
        """Return the time of a GPU's passes over the noise scores and over the tables' rows."""
        assert config.model.dim
        score_bytes = _GPU_BYTES_PER_SCORE * noise_words_per_token(config) / num_ranks
        num_rows = 2  # the input and the target
        if not config.noise.shared:
            num_rows += noise_words_per_token(config)
        row_bytes = _GPU_BYTES_PER_ROW_FLOAT * num_rows * config.model.dim
        return (score_bytes + row_bytes) / _GPU_BYTES_PER_SECOND

    def _noise_cost_in_words(self, config: Config, vocabulary_size: int) -> float:
        """Return how many words of a plain matrix product cost torch as much as a token's noise."""
        noise_words = noise_words_per_token(config)
        if not config.noise.shared:
            return noise_words * _UNSHARED_NOISE_COST
        merges_repeats = self._runtime.is_cpu and self._runtime.ranks.count == 1
        if merges_repeats:
            return _DISTINCT_NOISE_FRACTION * min(noise_words, vocabulary_size)
        return noise_words

    def _core_training_per_token(self, config: Config, vocabulary_size: int) -> float:
        assert config.model.dim
        network_weights: float = count_network_weights(config.model)
        input_dropout, _ = config.model.dropouts
        if not input_dropout:
            network_weights *= _WORK_WITHOUT_REPEATS
        noise_words = _DISTINCT_NOISE_FRACTION * min(noise_words_per_token(config), vocabulary_size)
        if not config.noise.shared:
            noise_words = _CORE_UNSHARED_NOISE_COST * noise_words_per_token(config)
        operations = 6 * (network_weights + noise_words * config.model.dim)

        threads = self._runtime.threads
        efficiency = _CORE_EFFICIENCY[self._runtime.precision]
        # `_flops` is the speed of all the threads together, at torch's efficiency.
        on_one_thread = operations * threads * _TORCH_EFFICIENCY / efficiency / self._flops
        contexts = _contexts_per_token(config)
        on_one_thread += _CORE_SECONDS_PER_TOKEN + _CORE_SECONDS_PER_CONTEXT * contexts
        in_parallel = on_one_thread / count_shards(config, threads)
        return in_parallel + _CORE_SECONDS_PER_STEP / batch_tokens(config)

    def _scoring_per_token(self, config: Config, num_words: float) -> float:
        """Return the time to compute that many words' scores from one hidden vector."""
        assert config.model.dim
        per_word = 2 * config.model.dim / self._flops
        if self._runtime.is_cpu:
            per_word += _CPU_SECONDS_PER_SCORE
        return num_words * per_word


def _contexts_per_token(config: Config) -> int:
    """Return how many contexts each token is counted after, and looked up after."""
    return max((config.model.ngrams or 0) - 1, 0)
