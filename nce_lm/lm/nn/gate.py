"""The gate, which mixes the network's softmax with distributions that come from n-gram counts.

    p(w | h) = Σ_i π_i(h) · p_i(w | h)

The p_i are the *components*, and the π_i are the *gate weights*. A model of order N looks at the
N - 1 contexts of a history: its last word, its last two words, and so on. With c(w) the count of w
after a context, the 2N - 1 components are, in this order:

    the softmax                                                        1 component
    for each context, "discounted": in proportion to max(c(w) - 1, 0)  N - 1 components
    for each context, "uniform": even over the words with c(w) > 0     N - 1 components

A model with a *history cache* has two more, which predict the history's own words and phrases
again. `core/lm/history_cache.h` computes those. All the components but the softmax are called
*observed*, since they have only words that were seen, in the corpus or in the history.

Any absolute discount is a blend of a context's two components, so the gate in effect learns to
smooth the counts. A component that has no words is *masked*: its gate weight is zero.

This is the reference. The C++ core has the only other copy of the gate and of its features.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nce_lm.base.arrays import Floats
from nce_lm.lm.ngrams.counts import TokenCounts
from nce_lm.lm.nn.architectures import (
    DEFAULT_GATE_DIM,
    INITIAL_SOFTMAX_LOGIT,
    MASKED_LOGIT,
    GateShape,
)

# The logarithms of counts are divided by this, which brings them near 1, like the other inputs.
_LOG_COUNT_SCALE = 4
# These do the same for the cache, where a vote is less than 1 and a match is short.
_VOTE_SCALE = 4
_LOG_LENGTH_SCALE = 2


class CountEvidence(NamedTuple):
    """What each context's counts say of a token. Every field is float32 [tokens, contexts]."""

    discounted_total: Tensor  # Σ max(c(w) - 1, 0), which normalises the discounted component
    num_successors: Tensor  # the words with c(w) > 0, which normalises the uniform component
    discounted_prob: Tensor  # the token's probability under the discounted component
    uniform_prob: Tensor  # the token's probability under the uniform component
    pruned_total: Tensor  # the summed counts of the successors that pruning removed


def count_evidence(counts: TokenCounts, device: torch.device) -> CountEvidence:
    """Turn the raw counts of some tokens into their probabilities under each context."""
    by_token = torch.from_numpy(counts.array).to(device).transpose(1, 2)
    ngram_count, discounted_total, num_successors, pruned_total = by_token
    uniform_count = ngram_count.clamp(max=1)
    discounted_count = ngram_count - uniform_count
    return CountEvidence(
        discounted_total=discounted_total,
        num_successors=num_successors,
        discounted_prob=discounted_count / discounted_total.clamp(min=1),
        uniform_prob=uniform_count / num_successors.clamp(min=1),
        pruned_total=pruned_total,
    )


def gate_features(counts: TokenCounts, device: torch.device, cache: Floats | None = None) -> Tensor:
    """Return all that the gate needs from the counts and any cache, as float32 [tokens, features].

    None of it depends on the model's weights, so it can be computed ahead of a training step. A
    row has three sections, which `Gate.split_features` takes apart:

        3 · contexts      the gate's inputs: ln(1 + total) / 4, ln(1 + num_successors) / 4,
                          and num_successors / total
        2 · contexts + 1  a prior that is added to each component's logit, or MASKED_LOGIT
        2 · contexts      the token's log-probability under each component but the softmax

    `cache` is the [5, tokens] evidence of `core.HistoryCache`. It adds three inputs to the end of
    the first section, and two components to the end of each other.

    Pruned n-grams are taken to have been seen once each, as most were. The gate's inputs are then
    nearly what they were before pruning. Such n-grams belong only to the uniform component, so its
    prior is the logarithm of the fraction of its words that remain, which passes the weight of the
    missing words to the other components.
    """
    evidence = count_evidence(counts, device)
    unpruned_successors = evidence.num_successors + evidence.pruned_total
    unpruned_total = evidence.discounted_total + unpruned_successors
    inputs = [
        unpruned_total.log1p() / _LOG_COUNT_SCALE,
        unpruned_successors.log1p() / _LOG_COUNT_SCALE,
        unpruned_successors / unpruned_total.clamp(min=1),
    ]

    zeros = torch.zeros_like(unpruned_total)
    # This is NaN for a context with no successors, but is masked there.
    log_kept_fraction = (evidence.num_successors / unpruned_successors).log()
    softmax_prior = zeros[:, :1]
    discounted_priors = zeros.where(evidence.discounted_total > 0, MASKED_LOGIT)
    uniform_priors = log_kept_fraction.where(evidence.num_successors > 0, MASKED_LOGIT)
    priors = [softmax_prior, discounted_priors, uniform_priors]

    log_probs = [evidence.discounted_prob.log(), evidence.uniform_prob.log()]

    if cache is not None:
        by_token = torch.from_numpy(cache).to(device).T
        total_votes, longest_match, cache_probs = by_token.split([2, 1, 2], -1)
        inputs.append((_VOTE_SCALE * total_votes).log1p() / _LOG_COUNT_SCALE)
        inputs.append(longest_match.log1p() / _LOG_LENGTH_SCALE)
        priors.append(torch.zeros_like(total_votes).where(total_votes > 0, MASKED_LOGIT))
        log_probs.append(cache_probs.log())
    return torch.cat([*inputs, *priors, *log_probs], -1).contiguous()


class GateFeatures(NamedTuple):
    """The three sections of `gate_features`."""

    inputs: Tensor  # [..., inputs]
    priors: Tensor  # [..., components]
    observed_log_probs: Tensor  # [..., components - 1]
    num_contexts: int

    @property
    def is_unmasked(self) -> Tensor:
        """[..., components]: whether each component has any words."""
        return self.priors > MASKED_LOGIT

    @property
    def num_known_contexts(self) -> Tensor:
        """[...]: how many of the history's contexts the corpus has."""
        log_num_successors = self.inputs[..., self.num_contexts : 2 * self.num_contexts]
        return log_num_successors.count_nonzero(-1)


class GateWeights(NamedTuple):
    """The gate's output for some histories, with what is needed to fit its correction."""

    log_weights: Tensor  # [..., components]: ln π
    logits: Tensor  # [..., components]: with the priors, but before the correction
    features: GateFeatures  # which they were computed from

    @property
    def is_unmasked(self) -> Tensor:
        return self.features.is_unmasked

    @property
    def num_known_contexts(self) -> Tensor:
        return self.features.num_known_contexts


class GatedPrediction(NamedTuple):
    """The probabilities of some targets under the whole model, and how they were made up."""

    log_probs: Tensor  # [...]: ln p(y | h)
    component_log_probs: Tensor  # [..., components]: ln p_i(y | h)
    gate_weights: GateWeights

    @property
    def softmax_posteriors(self) -> Tensor:
        """The fraction of each target's probability that came from the softmax: π₀ · p₀ / p.

        It carries no gradient.
        """
        log_softmax_term = self.gate_weights.log_weights[..., 0] + self.component_log_probs[..., 0]
        return (log_softmax_term - self.log_probs).detach().exp()


class Gate(nn.Module):
    """A small network that weighs the components, from the hidden vector and the contexts' counts.

        logits = output(relu(of_counts(inputs) + of_hidden(hidden))) + priors
        π = softmax(logits)

    In evaluation mode the logits are first corrected, because the network may know its training
    text by heart and new text may differ from it:

        logits ← sharpness · logits + corrections[number of known contexts]

    Those two buffers are not learnt by gradients. Each validation fits them to held-out text.
    """

    sharpness: Tensor  # a scalar
    corrections: Tensor  # [contexts + 1, components]

    def __init__(self, dim: int, shape: GateShape, gate_dim: int = DEFAULT_GATE_DIM) -> None:
        super().__init__()
        self.shape = shape
        num_components = shape.num_components
        # These attributes' names are the names of the weights in stored models.
        self.of_counts = nn.Linear(shape.num_inputs, gate_dim)
        self.of_hidden = nn.Linear(dim, gate_dim, bias=False)
        self.output = nn.Linear(gate_dim, num_components)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        nn.init.constant_(self.output.bias[:1], INITIAL_SOFTMAX_LOGIT)
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer("corrections", torch.zeros(shape.num_contexts + 1, num_components))

    def forward(self, hidden: Tensor, features: Tensor) -> GateWeights:
        """Return the gate weights, given [..., dim] hidden vectors and their `gate_features`."""
        sections = self.split_features(features)
        activations = (self.of_counts(sections.inputs) + self.of_hidden(hidden.float())).relu()
        logits = self.output(activations) + sections.priors
        final_logits = logits
        if not self.training:
            corrected = self.sharpness * logits + self.corrections[sections.num_known_contexts]
            final_logits = corrected.where(sections.is_unmasked, MASKED_LOGIT)
        return GateWeights(final_logits.log_softmax(-1), logits, sections)

    def mix(self, hidden: Tensor, features: Tensor, softmax_log_probs: Tensor) -> GatedPrediction:
        """Return ln Σ_i π_i · p_i(y) for each target y, given its ln p₀(y) under the softmax."""
        weights: GateWeights = self(hidden, features)
        observed_log_probs = weights.features.observed_log_probs
        component_log_probs = torch.cat([softmax_log_probs.unsqueeze(-1), observed_log_probs], -1)
        log_probs = (weights.log_weights + component_log_probs).logsumexp(-1)
        return GatedPrediction(log_probs, component_log_probs, weights)

    def split_features(self, features: Tensor) -> GateFeatures:
        """Return views of the three sections of `gate_features`."""
        shape = self.shape
        inputs, priors, observed_log_probs = features.split(shape.feature_widths, -1)
        return GateFeatures(inputs, priors, observed_log_probs, shape.num_contexts)
