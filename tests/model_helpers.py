"""Small models, random inputs and reference formulas, for tests that work below the commands.

`helpers.py` has what a test needs to run the commands. Throughout this file, `size` is the number
of words in the vocabulary, and an assignment is a setting written as "section.key=value".
"""

from functools import cache

import numpy as np
import torch
from helpers import CPU, settings
from torch.nn.functional import logsigmoid
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nce_lm.config.schema import Config, ModelConfig
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.compiled import CoreBackend
from nce_lm.lm.backends.pytorch import TorchBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.counts import NONE
from nce_lm.lm.nn.architectures import ARCHITECTURES
from nce_lm.lm.nn.gate import gate_features
from nce_lm.lm.nn.model import Batch, TorchModel
from nce_lm.lm.nn.networks import NETWORKS
from nce_lm.lm.training.step import TorchStep
from nce_lm.nce.noise import NOISES, ContextFreeNoise, CorpusStatistics
from nce_lm.nce.objectives import LOSSES
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.vocabulary import Vocabulary

# Settings to parametrise tests over. Each choice is a tuple of assignments.


def _network_shape(arch):
    """Return the layers and the span that tests give to a network of this architecture."""
    layers = 1 if arch == "log-bilinear" else 2
    span = 4 if ARCHITECTURES[arch].default_span else None
    return {"layers": layers, "span": span}


def _network_assignments(arch):
    shape = [f"model.{key}={value}" for key, value in _network_shape(arch).items() if value]
    return f"model.arch={arch}", *shape


# The names of the noise distributions that do not depend on the history.
CONTEXT_FREE = [name for name, noise in NOISES.items() if issubclass(noise, ContextFreeNoise)]
# Every valid way to draw noise.
SAMPLERS = [
    ("noise.name=batch", "noise.shared=yes"),
    ("noise.name=bigram", "noise.shared=no"),
    *(
        (f"noise.name={name}", f"noise.shared={shared}")
        for name in CONTEXT_FREE
        for shared in ("yes", "no")
    ),
]
# Every valid pair of an objective and a way to draw noise, without and with the full softmax.
NCE_PAIRS = [(f"objective.name={name}", *sampler) for name in LOSSES for sampler in SAMPLERS]
PAIRS = [*NCE_PAIRS, ("objective.name=softmax", "noise.shared=yes")]
# Every architecture but the default LSTM, and then the LSTM with n-gram counts.
NETWORK_CHOICES = [
    *(_network_assignments(arch) for arch in NETWORKS if arch != "lstm"),
    ("model.ngrams=3",),
]
# The settings of a tiny model. No rate or penalty is zero, so each has an effect on a step.
PLAN = [
    "model.dim=8",
    "model.layers=1",
    "noise.samples=40",
    "noise.shared=yes",
    "train.learning_rate=0.01",
    "train.row_learning_rate=0.03",
    "train.weight_decay=0.5",
    "train.row_weight_decay=0.2",
    "train.activation_penalty=0.1",
]


# Text as word ids.


def encoded(ids, documents=(0,)):
    """Return the ids as an encoded text, whose documents start at the given positions."""
    return EncodedText(np.array(ids, np.int32), np.array(documents), byte_count=len(ids))


def vocabulary_of(words, counts=None, folded=0):
    """Return a vocabulary of the words, each of which has a count of 1 unless `counts` is given."""
    if counts is None:
        counts = np.ones(len(words))
    lines = [f"{word}\t{count:.0f}\n" for word, count in zip(words, counts, strict=True)]
    return Vocabulary("".join(lines).encode(), "<unk>", folded)


def zipf(size):
    """Return the distribution in which word i has a probability proportional to 1 / (i + 1)."""
    weights = 1 / np.arange(1, size + 1)
    return weights / weights.sum()


def zipf_ids(size):
    """Return 3,000 draws from `zipf`, the same at every call. Word 0 serves as the end mark."""
    return np.random.default_rng(0).choice(size, 3000, p=zipf(size)).astype(np.int32)


@cache
def zipf_counts(size):
    """Return the n-gram counts of `zipf_ids`, up to trigrams."""
    return count_ngrams(zipf_ids(size), 3, 0, size)


def random_batch(size, seed):
    """Return a batch of 4 sequences of 6 tokens, each from a random position in `zipf_ids`."""
    shape = 6, 4
    rng = np.random.default_rng(seed)
    ids = zipf_ids(size)
    positions = rng.integers(1, len(ids), shape)
    starts_history = rng.random(shape) < 0.2
    is_counted = rng.random(positions.size) < 0.8

    counts = zipf_counts(size)
    matches = without_tokens(counts, counts.look_up_at(ids, positions), is_counted)
    features = gate_features(matches.token_counts(), CPU.device).numpy().reshape(*shape, -1)
    inputs = ids[positions - 1].astype(np.int64)
    targets = ids[positions].astype(np.int64)
    return Batch(*map(torch.from_numpy, (inputs, starts_history, targets, features)))


# Models.


def model_config(arch="lstm", **overrides):
    """Return the settings of a tiny network of this architecture."""
    defaults = {"arch": arch, "dim": 8, **_network_shape(arch)}
    return ModelConfig(**(defaults | overrides))


def random_model(config, unigram):
    """Return a torch model with random weights. Unlike in an untrained one, all of them matter."""
    model = TorchModel(config, unigram, seed=0)
    generator = torch.Generator().manual_seed(1)
    table_weights = [table.weight for table in model.tables]
    for weight in (*table_weights, *model.parameters()):
        weight.data.normal_(0, 0.4, generator=generator)
    return model


def make_step(size, *assignments, runtime=CPU):
    """Return the training step of a random model, with the assignments applied on top of `PLAN`."""
    plan = settings(*PLAN, *assignments)
    model = random_model(plan.model, zipf(size)).to(runtime.device)
    model.configure_gamma(plan.objective)
    statistics = CorpusStatistics(zipf(size), zipf_counts(size).bigram_counts())
    return TorchStep(model, statistics, plan, runtime)


def language_model(model_settings, vocabulary, weights, counts=None, log_z_head=None):
    """Return a model that was never stored, and has no tokenizer."""
    config = Config(model=model_settings)
    return LanguageModel(None, config, None, vocabulary, weights, counts, log_z_head)


def core_backend(model, threads=1, allows_int8=False):
    return CoreBackend(model, Compute(threads, allows_int8=allows_int8))


def torch_backend(model, module=None):
    return TorchBackend(model, Compute(CPU.threads, CPU), module)


# Reference formulas, which the fast code is compared with.


def plain_loss(name, penalty, target, noise, target_log_q, noise_log_q, hits, ratio=None):
    """Return each token's loss, computed straight from the formulas in docs/mathematics.md.

    `target` and `noise` are scores. They are [tokens] and [tokens, draws], as are their ln q.
    `hits` is true where a draw is the target itself. `penalty` is the weight of (ln Z)², and
    `ratio` is the noise ratio, which is the number of draws by default.
    """
    ratio = ratio or noise.shape[1]
    target_logit = target - target_log_q - np.log(ratio)
    noise_logits = noise - noise_log_q - np.log(ratio)
    all_logits = torch.cat([target_logit[:, None], noise_logits], 1)
    logits_without_hits = noise_logits.where(~hits, -torch.inf)
    log_z = torch.cat([target[:, None], logits_without_hits], 1).logsumexp(1)
    losses = {
        "binary": -logsigmoid(target_logit) - ratio * logsigmoid(-noise_logits).mean(1),
        "ranking": -all_logits.log_softmax(1)[:, 0],
        "sampled-softmax": log_z - target,
        "negative": -logsigmoid(target) - logsigmoid(-noise).sum(1),
    }
    return losses[name] + penalty * log_z**2


def without_tokens(counts, matches, is_counted):
    """Return the matches as they would be if each token had been left out of the counts.

    This is the reference for `core/lm/leave_one_out.cpp`. A token for which `is_counted` is false
    was never in the counts, so nothing is subtracted for it.

    Each field of `matches` is [order - 1, tokens], with a row for each length of context. `total`
    sums the counts of a context's kept n-grams, and `pruned_total` those of its pruned ones.
    `min_counts` is indexed by an n-gram's length.
    """
    is_removed = is_counted & (matches.context_id != NONE)
    removed_count = is_removed.astype(int)

    # An n-gram that only just reached its minimum count would have been pruned without this token.
    ngram_min_count = counts.min_counts[matches.context_length + 1]
    is_ngram_lost = is_removed & (matches.ngram_count == ngram_min_count)
    ngram_count = np.where(is_ngram_lost, 0, np.maximum(matches.ngram_count - removed_count, 0))
    total = matches.total - matches.ngram_count + ngram_count

    # The same can happen to the context itself.
    context_count = matches.total + matches.pruned_total - removed_count
    is_context_lost = context_count < counts.min_counts[matches.context_length]
    return matches._replace(
        ngram_count=ngram_count,
        total=total,
        num_successors=matches.num_successors - is_ngram_lost.astype(int),
        pruned_total=np.where(is_context_lost, 0, context_count - total),
    )


# Watching torch.


class Recorder(TorchDispatchMode):
    """Records every torch operation that runs inside `with Recorder() as recorder`."""

    def __init__(self):
        super().__init__()
        self.calls = []  # (operator, every tensor among its arguments and results)
        self.whole = []  # (operator, args, kwargs, result)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        values = tree_leaves((args, kwargs, result))
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self.calls.append((operator, tensors))
        self.whole.append((operator, args, kwargs, result))
        return result


def record_graph_on_cpu(work, _generator):
    """Imitate a CUDA graph: numbers and addresses stay as recorded, and `work` never runs again."""
    with Recorder() as recorder:
        work()
    is_first_replay = True

    def replay():
        nonlocal is_first_replay
        if is_first_replay:  # Unlike CUDA's, this recording has already run the operators.
            is_first_replay = False
            return
        for operator, args, kwargs, recorded_result in recorder.whole:
            if not operator.is_view:
                run_into(recorded_result, operator, args, kwargs)

    return replay


def run_into(recorded_result, operator, args, kwargs):
    """Run the operator again, and leave its result in the tensors that it was recorded with."""
    detached_args = tree_map_only(torch.Tensor, lambda tensor: tensor.data, args)
    # The LSTM's kernel returns the workspace for its backward pass only if gradients are enabled.
    with torch.set_grad_enabled(operator is torch.ops.aten.mkldnn_rnn_layer.default):
        result = operator(*detached_args, **kwargs)
    for recorded, new in zip(tree_leaves(recorded_result), tree_leaves(result), strict=True):
        if recorded is not None and recorded.data_ptr() != new.data_ptr():
            recorded.data.copy_(new)
