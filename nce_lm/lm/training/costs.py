"""Estimates of the time and the memory that a plan needs."""

from nce_lm.config.schema import Config
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.backends.compiled import ARCHITECTURES
from nce_lm.lm.fitting.log_z_head import HEAD_BATCH, HeadPlan
from nce_lm.lm.fitting.quick_validation import QUICK_TOKENS, QUICK_WORDS
from nce_lm.lm.nn.architectures import count_network_weights
from nce_lm.lm.training.core_learner import can_train_in_core, count_shards
from nce_lm.lm.training.learner import batch_tokens

SECONDS_PER_NGRAM = 3e-8  # to count and to store, with their repeats
SECONDS_TO_MERGE = 2e-7  # for each n-gram of either side

_EFFICIENCY = 0.65  # of the device's speed at a plain matrix product
_CPU_SECONDS_PER_TOKEN = 3e-6  # look-ups, losses and updates
_CPU_SECONDS_PER_STEP = 5e-3  # Python, and threads that wait for each other
_CPU_SECONDS_PER_CONTEXT = 1.2e-6  # searching the counts, and the gate
_CPU_SECONDS_PER_SCORE = 5e-10
_FUSED_EFFICIENCY = {"fp32": 1.1, "bf16": 1.6}
_FUSED_SECONDS_PER_TOKEN, _FUSED_SECONDS_PER_CONTEXT, _FUSED_SECONDS_PER_STEP = 8e-7, 2e-7, 4e-4
_COMPILED_SHARE = 0.5  # of torch's time to evaluate
_WITHOUT_REPEATS = 0.75  # of the network's work, when a word that recurs is read once
_DISTINCT_NOISE = 0.55
_ACCELERATOR_SECONDS_PER_STEP = 4e-3  # launching kernels
_SECONDS_PER_HEAD_STEP = 7e-4
_GATHER_COST = 50  # a noise word of one token, in columns of a shared product
_FIXED_BYTES = 400e6  # Python and torch


class Speed:
    """Seconds for a piece of work, from one timed matrix product."""

    def __init__(self, runtime: Runtime) -> None:
        self._is_cpu, self._ranks = runtime.is_cpu, runtime.ranks.count
        self._runtime, self._flops = runtime, _EFFICIENCY * runtime.measure_flops()

    def training(self, plan: Config, vocabulary_size: int, tokens: float) -> float:
        if can_train_in_core(plan, self._runtime):
            return tokens * self._fused(plan, vocabulary_size)
        if plan.objective.name == "softmax":  # the backward pass computes the scores again
            scoring = 4 * self._scoring(plan, vocabulary_size)
        else:
            columns: float = _noise_samples(plan)
            if not plan.noise.shared:
                columns *= _GATHER_COST
            elif self._is_cpu and self._ranks == 1:  # repeated words are merged
                columns = _DISTINCT_NOISE * min(columns, vocabulary_size)
            scoring = 3 * self._scoring(plan, columns)
        fixed = _CPU_SECONDS_PER_TOKEN + _CPU_SECONDS_PER_STEP / batch_tokens(plan)
        fixed += _CPU_SECONDS_PER_CONTEXT * _contexts(plan)
        if not self._is_cpu:
            fixed = _ACCELERATOR_SECONDS_PER_STEP / batch_tokens(plan)
        # Every rank updates the rows of all, so only the arithmetic is shared out.
        return tokens * (
            (6 * count_network_weights(plan.model) / self._flops + scoring) / self._ranks + fixed
        )

    def evaluation(self, plan: Config, vocabulary_size: int, tokens: float) -> float:
        seconds = 2 * count_network_weights(plan.model) / self._flops + self._scoring(
            plan, vocabulary_size
        )
        is_compiled = self._runtime.suits_core and plan.model.arch in ARCHITECTURES
        return tokens * (seconds + _CPU_SECONDS_PER_TOKEN) * (_COMPILED_SHARE if is_compiled else 1)

    def validation(self, plan: Config, vocabulary_size: int) -> float:
        return self.evaluation(plan, min(vocabulary_size, QUICK_WORDS), QUICK_TOKENS)

    def head(self, plan: Config, vocabulary_size: int, head: HeadPlan) -> float:
        if vocabulary_size <= head.words:
            return 0.0
        examples = self.evaluation(plan, min(vocabulary_size, QUICK_WORDS), head.tokens)
        step = _SECONDS_PER_HEAD_STEP + 2 * HEAD_BATCH * self._scoring(plan, head.words)
        return examples + head.steps * step

    def _fused(self, plan: Config, vocabulary_size: int) -> float:
        assert plan.model.dim
        threads, columns = self._runtime.threads, min(_noise_samples(plan), vocabulary_size)
        weights = count_network_weights(plan.model) * (
            1 if plan.model.dropouts[0] else _WITHOUT_REPEATS
        )
        products = 6 * (weights + _DISTINCT_NOISE * columns * plan.model.dim)
        efficiency = _FUSED_EFFICIENCY[self._runtime.precision]
        alone = products * threads * _EFFICIENCY / efficiency / self._flops
        alone += _FUSED_SECONDS_PER_TOKEN + _FUSED_SECONDS_PER_CONTEXT * _contexts(plan)
        return alone / count_shards(plan, threads) + _FUSED_SECONDS_PER_STEP / batch_tokens(plan)

    def _scoring(self, plan: Config, words: float) -> float:
        assert plan.model.dim
        return words * (2 * plan.model.dim / self._flops + self._is_cpu * _CPU_SECONDS_PER_SCORE)


def _contexts(plan: Config) -> int:
    """That each token is looked up with."""
    return max((plan.model.ngrams or 0) - 1, 0)


def counted_ngrams(plan: Config, tokens: int) -> int:
    """With their repeats."""
    return _contexts(plan) * min(plan.train.counted_tokens or 0, tokens)


def _noise_samples(plan: Config) -> int:
    """k"""
    assert plan.train.window
    if plan.noise.name == "batch":
        return batch_tokens(plan) - plan.train.window
    return plan.noise.samples or 0


def refuse_if_too_large(plan: Config, vocabulary_size: int, runtime: Runtime) -> str:
    """Returns the settings behind the greatest need of memory."""
    assert plan.model.dim and plan.model.layers
    dim, ranks = plan.model.dim, runtime.ranks.count
    batch = batch_tokens(plan) // ranks
    softmax = plan.objective.name == "softmax"
    # The softmax has dense gradients. Loading the best checkpoint maps a second table.
    tables = (6 if softmax else 2) + 2 * (not plan.model.tied)
    per_draw = 16 * (batch + dim) if plan.noise.shared else 16 * batch * (dim + 8)
    remembered = 32 * (plan.model.span or 0) * (plan.train.sequences or 0) * dim // ranks
    needs = {
        "--max-vocab or --dim": vocabulary_size * (4 * tables * dim + 200),
        "--dim or model.layers": 24 * count_network_weights(plan.model),
        "model.span": remembered * plan.model.layers,
        "train.sequences or train.window": batch
        * dim
        * (100 * plan.model.layers + 40 * (ranks - 1)),
        "-k or train.sequences": 0 if softmax else per_draw * _noise_samples(plan),
    }
    if can_train_in_core(
        plan, runtime
    ):  # each thread has its own gradients and its own copy of the noise
        each = 4 * count_network_weights(plan.model) + 12 * dim * _noise_samples(plan)
        needs["--threads, --dim or -k"] = count_shards(plan, runtime.threads) * each
    largest = max(needs, key=needs.__getitem__)
    what = f"{vocabulary_size:,} words at width {dim:,}"
    runtime.refuse_if_over_memory(_FIXED_BYTES + sum(needs.values()), what, largest)
    return largest
