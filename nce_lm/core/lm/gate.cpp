#include "lm/gate.h"

namespace NCE_ISA {
namespace {

// It brings the logarithms of counts to a range that suits a network's inputs.
constexpr float LOG_COUNT_SCALE = 0.25F;
// These do the same for the cache, where a vote is less than 1 and a match is short.
constexpr float VOTE_SCALE = 4;
constexpr float LOG_LENGTH_SCALE = 0.5F;

Matrix make_column_per_token(i64 num_rows, i64 max_tokens) {
  return Matrix::with_odd_stride(round_up(num_rows, TRANSPOSE_BLOCK), max_tokens);
}

}  // namespace

GateInputs::GateInputs(GateLayout layout, i64 max_tokens)
    : layout(layout),
      features(make_column_per_token(layout.num_features(), max_tokens)),
      presences(make_column_per_token(layout.num_components(), max_tokens)),
      probs(make_column_per_token(layout.num_components(), max_tokens)) {
  fill(presences[SOFTMAX_COMPONENT], max_tokens, 1);
}

// Each pruned occurrence is taken to be a successor that was seen once, as most were. So the
// features are nearly what they were before pruning.
void GateInputs::describe_contexts(const GateEvidence& evidence, i64 num_tokens) {
  const TokenCounts& counts = evidence.counts;
  for (i64 level = 0; level < layout.num_levels; ++level) {
    const i64 discounted = layout.discounted_component(level);
    const i64 uniform = layout.uniform_component(level);
    for (i64 i = 0; i < num_tokens; i += LANES) {
      const Floats num_repeats = load(counts.repeats[level] + i);
      const Floats num_kept = load(counts.num_successors[level] + i);
      const Floats num_successors = num_kept + load(counts.pruned[level] + i);

      // A context's total count is its successors plus its repeats.
      store(features[layout.total_feature(level)] + i,
            LOG_COUNT_SCALE * log(1 + num_successors + num_repeats));
      store(features[layout.successors_feature(level)] + i,
            LOG_COUNT_SCALE * log(1 + num_successors));
      store(features[layout.diversity_feature(level)] + i,
            num_successors / maximum(num_successors + num_repeats, 1));

      store(presences[discounted] + i, if_positive(num_repeats, broadcast(1)));
      store(presences[uniform] + i, num_kept / maximum(num_successors, 1));
    }
  }
  if (layout.has_cache) {
    describe_cache(evidence.cache, num_tokens);
  }
}

inline void GateInputs::describe_cache(CacheEvidence cache, i64 num_tokens) {
  for (i64 i = 0; i < num_tokens; i += LANES) {
    const Floats word_votes = load(cache.word_votes() + i);
    const Floats phrase_votes = load(cache.phrase_votes() + i);
    store(features[layout.word_votes_feature()] + i,
          LOG_COUNT_SCALE * log(1 + VOTE_SCALE * word_votes));
    store(features[layout.phrase_votes_feature()] + i,
          LOG_COUNT_SCALE * log(1 + VOTE_SCALE * phrase_votes));
    store(features[layout.longest_match_feature()] + i,
          LOG_LENGTH_SCALE * log(1 + load(cache.longest_match() + i)));
    store(presences[layout.cached_word_component()] + i, if_positive(word_votes, broadcast(1)));
    store(presences[layout.cached_phrase_component()] + i, if_positive(phrase_votes, broadcast(1)));
  }
}

void GateInputs::compute_probs(const GateEvidence& evidence, i64 num_tokens) {
  const TokenCounts& counts = evidence.counts;
  if (layout.has_cache) {
    copy(probs[layout.cached_word_component()], evidence.cache.word_probs(), num_tokens);
    copy(probs[layout.cached_phrase_component()], evidence.cache.phrase_probs(), num_tokens);
  }
  for (i64 level = 0; level < layout.num_levels; ++level) {
    for (i64 i = 0; i < num_tokens; i += LANES) {
      const Floats count = load(counts.ngram_counts[level] + i);
      store(probs[layout.discounted_component(level)] + i,
            maximum(count - 1, 0) / maximum(load(counts.repeats[level] + i), 1));
      store(probs[layout.uniform_component(level)] + i,
            if_positive(count, 1 / maximum(load(counts.num_successors[level] + i), 1)));
    }
  }
}

GateParameters::GateParameters(const WeightReader& read_weight, GateLayout layout, i64 dim,
                               i64 gate_dim)
    : gate_dim(gate_dim),
      from_hidden(read_weight("gate.of_hidden.weight", gate_dim * dim)),
      from_counts(read_weight("gate.of_counts.weight", gate_dim * layout.num_features())),
      inner_biases(read_weight("gate.of_counts.bias", gate_dim)),
      output(read_weight("gate.output.weight", layout.num_components() * gate_dim)),
      output_biases(read_weight("gate.output.bias", layout.num_components())),
      sharpness(read_weight("gate.sharpness", 1)[0]),
      corrections(
          read_weight("gate.corrections", (layout.num_levels + 1) * layout.num_components())) {}

Gate::Workspace::Workspace(const Gate& gate)
    : inputs(gate.layout, CHUNK_SIZE),
      num_known_contexts(CHUNK_SIZE),
      learnt_logits(make_column_per_token(gate.layout.num_components(), CHUNK_SIZE)),
      priors(make_column_per_token(gate.layout.num_components(), CHUNK_SIZE)),
      inner(CHUNK_SIZE, gate.gate_dim),
      token_logits(CHUNK_SIZE, gate.layout.num_components()) {}

Gate::Gate(const GateParameters& parameters, GateLayout layout, i64 dim)
    : layout(layout),
      gate_dim(parameters.gate_dim),
      from_hidden(
          build_linear_layer(parameters.from_hidden, parameters.inner_biases, dim, gate_dim)),
      from_counts(build_linear_layer(parameters.from_counts, {}, layout.num_features(), gate_dim)),
      output(build_linear_layer(parameters.output, {}, gate_dim, layout.num_components(),
                                parameters.sharpness)),
      output_addends(layout.num_levels + 1, layout.num_components()),
      sharpness(parameters.sharpness) {
  from_hidden.quantise();
  const i64 num_components = layout.num_components();
  for (i64 num_known = 0; num_known <= layout.num_levels; ++num_known) {
    for (i64 component = 0; component < num_components; ++component) {
      const float correction = parameters.corrections.empty()
                                   ? 0
                                   : parameters.corrections[num_known * num_components + component];
      output_addends[num_known][component] =
          correction + sharpness * parameters.output_biases[component];
    }
  }
}

// Fills the workspace's `priors` and `num_known_contexts`. The softmax's prior is always 0. That of
// a discounted component, or of one of the cache's, is 0 unless it is masked.
inline void Gate::compute_priors(const TokenCounts& counts, i64 num_tokens,
                                 Workspace& workspace) const {
  const View presences = workspace.inputs.presences;
  const View priors = workspace.priors;
  float* num_known = workspace.num_known_contexts.data();
  const Floats masked = broadcast(MASKED_LOGIT);
  fill(num_known, num_tokens);
  for (i64 level = 0; level < layout.num_levels; ++level) {
    const i64 discounted = layout.discounted_component(level);
    const i64 uniform = layout.uniform_component(level);
    for (i64 i = 0; i < num_tokens; i += LANES) {
      store(priors[discounted] + i, if_positive(load(presences[discounted] + i), Floats{}, masked));
      const Floats kept_fraction = load(presences[uniform] + i);
      store(priors[uniform] + i,
            if_positive(kept_fraction, sharpness * log(kept_fraction), masked));
      const Floats num_successors =
          load(counts.num_successors[level] + i) + load(counts.pruned[level] + i);
      store(num_known + i, load(num_known + i) + if_positive(num_successors, broadcast(1)));
    }
  }
  for (i64 cached = layout.cached_word_component(); cached < layout.num_components(); ++cached) {
    for (i64 i = 0; i < num_tokens; i += LANES) {
      store(priors[cached] + i, if_positive(load(presences[cached] + i), Floats{}, masked));
    }
  }
}

void Gate::compute_logits(View hidden, const GateEvidence& evidence, i64 num_tokens, bool use_int8,
                          Workspace& workspace) const {
  workspace.inputs.describe_contexts(evidence, num_tokens);
  compute_priors(evidence.counts, num_tokens, workspace);
  for (i64 token = 0; token < num_tokens; ++token) {
    const auto num_known = i64(workspace.num_known_contexts[token]);
    copy(workspace.token_logits[token], output_addends[num_known], layout.num_components());
  }
  from_hidden.apply(workspace.inner, hidden, num_tokens, use_int8);
  from_counts.accumulate(workspace.inner, workspace.inputs.features.transposed(), num_tokens);
  apply_relu(workspace.inner.data, num_tokens * padded(gate_dim));
  output.accumulate(workspace.token_logits, workspace.inner, num_tokens);
  transpose(workspace.learnt_logits, workspace.token_logits, num_tokens, layout.num_components());
}

void Gate::compute_weights(View hidden, const GateEvidence& evidence, i64 num_tokens, bool use_int8,
                           Workspace& workspace, View mixture_weights) const {
  compute_logits(hidden, evidence, num_tokens, use_int8, workspace);
  const TokenCounts& counts = evidence.counts;
  const i64 num_components = layout.num_components();
  for (i64 i = 0; i < num_tokens; i += LANES) {
    const auto logit = [&](i64 component) {
      return load(workspace.learnt_logits[component] + i) + load(workspace.priors[component] + i);
    };
    Floats max_logit = logit(SOFTMAX_COMPONENT);
    for (i64 component = 1; component < num_components; ++component) {
      max_logit = maximum(logit(component), max_logit);
    }
    std::array<Floats, 2 * MAX_ORDER + 1> odds;
    Floats total_odds{};
    for (i64 component = 0; component < num_components; ++component) {
      odds[component] = exp(logit(component) - max_logit);
      total_odds += odds[component];
    }

    store(mixture_weights[SOFTMAX_COMPONENT] + i,
          logit(SOFTMAX_COMPONENT) - max_logit - log(total_odds));
    for (i64 level = 0; level < layout.num_levels; ++level) {
      const i64 discounted = layout.discounted_component(level);
      const i64 uniform = layout.uniform_component(level);
      const Floats num_repeats = maximum(load(counts.repeats[level] + i), 1);
      const Floats num_successors = maximum(load(counts.num_successors[level] + i), 1);
      store(mixture_weights[discounted] + i, odds[discounted] / (total_odds * num_repeats));
      store(mixture_weights[uniform] + i, odds[uniform] / (total_odds * num_successors));
    }
    for (i64 cached = layout.cached_word_component(); cached < num_components; ++cached) {
      store(mixture_weights[cached] + i, odds[cached] / total_odds);
    }
  }
}

// It is never inlined, so that single words and running text are rounded in the same way.
[[gnu::noinline]] void Gate::mix(View mixture_weights, const GateEvidence& evidence, i64 num_tokens,
                                 float* log_probs, float* softmax_posteriors) const {
  for (i64 i = 0; i < num_tokens; i += LANES) {
    Floats observed_term{};
    for (i64 level = 0; level < layout.num_levels; ++level) {
      const Floats count = load(evidence.counts.ngram_counts[level] + i);
      const Floats per_repeat = load(mixture_weights[layout.discounted_component(level)] + i);
      const Floats per_successor = load(mixture_weights[layout.uniform_component(level)] + i);
      observed_term += if_positive(count, (count - 1) * per_repeat + per_successor);
    }
    if (layout.has_cache) {
      const Floats word_weight = load(mixture_weights[layout.cached_word_component()] + i);
      const Floats phrase_weight = load(mixture_weights[layout.cached_phrase_component()] + i);
      observed_term += word_weight * load(evidence.cache.word_probs() + i);
      observed_term += phrase_weight * load(evidence.cache.phrase_probs() + i);
    }
    const Floats log_softmax_term =
        load(mixture_weights[SOFTMAX_COMPONENT] + i) + load(log_probs + i);
    const MixtureProb mixture = add_terms(log_softmax_term, observed_term);
    store(log_probs + i, mixture.log_prob);
    store(softmax_posteriors + i, mixture.softmax_posterior);
  }
}

}  // namespace NCE_ISA
