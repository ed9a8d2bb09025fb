"""Estimates the memory that training needs, so that a run which cannot fit is refused at once."""

from nce_lm.base.names import option, setting_name
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.nn.architectures import count_network_weights
from nce_lm.lm.training.core_learner import can_train_in_core, count_shards
from nce_lm.lm.training.learner import batch_tokens, noise_words_per_token

_FIXED_BYTES = 400e6  # For Python and torch.


def check_memory(config: Config, vocabulary_size: int, runtime: Runtime) -> str:
    """Raise NceLmError if one rank would need more memory than it has.

    Otherwise return a phrase that names the settings to lower, should memory run out after all.
    """
    needs = _bytes_by_settings(config, vocabulary_size, runtime)
    settings_to_lower = max(needs, key=lambda settings: needs[settings])
    what = f"{vocabulary_size:,} words at width {config.model.dim:,}"
    runtime.refuse_if_over_memory(_FIXED_BYTES + sum(needs.values()), what, settings_to_lower)
    return settings_to_lower


def _bytes_by_settings(config: Config, vocabulary_size: int, runtime: Runtime) -> dict[str, int]:
    """Return the rough bytes for each use of memory, by a phrase that names its settings."""
    model = config.model
    assert model.dim and model.layers
    num_ranks = runtime.ranks.count
    rank_tokens = batch_tokens(config) // num_ranks
    network_weights = count_network_weights(model)

    tables = vocabulary_size * (4 * _count_tables(config) * model.dim + 200)
    network = 24 * network_weights  # With its gradients and its optimizer's state.
    span_per_layer = 32 * (model.span or 0) * (config.train.sequences or 0) * model.dim // num_ranks
    activations = rank_tokens * model.dim * (100 * model.layers + 40 * (num_ranks - 1))

    dim, sequences = option("--dim"), setting_name("train.sequences")
    needs = {
        f"{option('--max-vocab')} or {dim}": tables,
        f"{dim} or {setting_name('model.layers')}": network,
        setting_name("model.span"): span_per_layer * model.layers,
        f"{sequences} or {setting_name('train.window')}": activations,
        f"{option('-k')} or {sequences}": _noise_bytes(config, rank_tokens),
    }
    if can_train_in_core(config, runtime):
        # Each shard has its own gradients, and its own copy of the noise.
        per_shard = 4 * network_weights + 12 * model.dim * noise_words_per_token(config)
        shards = count_shards(config, runtime.threads) * per_shard
        needs[f"{option('--threads')}, {dim} or {option('-k')}"] = shards
    return needs


def _count_tables(config: Config) -> int:
    """Return how many [vocabulary, dim] arrays of floats are in memory at once."""
    # Loading the best checkpoint maps a second copy of each table.
    num_tables = 2 if config.model.tied else 4
    if config.objective.name == "softmax":  # Its gradients are dense.
        num_tables += 4
    return num_tables


def _noise_bytes(config: Config, rank_tokens: int) -> int:
    dim = config.model.dim
    assert dim
    if config.objective.name == "softmax":
        return 0
    if config.noise.shared:  # Each noise word has one vector, and a score for each token.
        return 16 * (rank_tokens + dim) * noise_words_per_token(config)
    return 16 * rank_tokens * (dim + 8) * noise_words_per_token(config)
