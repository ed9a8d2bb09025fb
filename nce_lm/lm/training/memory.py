"""Estimates the memory that training needs, so that a run which cannot fit is refused at once."""

from nce_lm.base.names import option, setting_name
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.nn.architectures import count_network_weights
from nce_lm.lm.training.core_learner import can_train_in_core, count_shards
from nce_lm.lm.training.learner import batch_tokens, noise_words_per_token

# All these numbers of bytes are rough.
_FIXED_BYTES = 400e6  # For Python and torch.
_FLOAT_BYTES = 4
_OTHER_BYTES_PER_WORD = 200  # For all that a word has besides its vectors.
_BYTES_PER_NETWORK_WEIGHT = 24  # With its gradient and its optimizer's state.
# The next three are for each number of a token's vector.
_SPAN_BYTES_PER_LAYER = 32  # For a token before the batch, which a layer still looks back at.
_ACTIVATION_BYTES_PER_LAYER = 100
_GRADIENT_BYTES_PER_OTHER_RANK = 40  # Every rank gathers the row gradients of all.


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

    bytes_per_word = _FLOAT_BYTES * _count_tables(config) * model.dim + _OTHER_BYTES_PER_WORD
    tables = vocabulary_size * bytes_per_word
    network = _BYTES_PER_NETWORK_WEIGHT * network_weights
    span_tokens = (model.span or 0) * (config.train.sequences or 0)
    span_per_layer = _SPAN_BYTES_PER_LAYER * span_tokens * model.dim // num_ranks
    activation_bytes = _ACTIVATION_BYTES_PER_LAYER * model.layers
    gradient_bytes = _GRADIENT_BYTES_PER_OTHER_RANK * (num_ranks - 1)
    batch = rank_tokens * model.dim * (activation_bytes + gradient_bytes)

    dim, sequences = option("--dim"), setting_name("train.sequences")
    needs = {
        f"{option('--max-vocab')} or {dim}": tables,
        f"{dim} or {setting_name('model.layers')}": network,
        setting_name("model.span"): span_per_layer * model.layers,
        f"{sequences} or {setting_name('train.window')}": batch,
        f"{option('-k')} or {sequences}": _noise_bytes(config, rank_tokens),
    }
    if can_train_in_core(config, runtime):
        # Each shard has its own gradients, and its own copy of the noise.
        noise_floats = 3 * model.dim * noise_words_per_token(config)
        per_shard = _FLOAT_BYTES * (network_weights + noise_floats)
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
