#include "lm/gate.h"

namespace NCE_ISA {
namespace {

// It brings the logarithms of counts to a range that suits a network's inputs.
constexpr float LOG_COUNT_SCALE = 0.25F;

Matrix make_column_per_token(i64 num_rows, i64 max_tokens) {
  return Matrix::with_odd_stride(round_up(num_rows, TRANSPOSE_BLOCK), max_tokens);
}

}  // namespace

GateInputs::GateInputs(GateLayout layout, i64 max_tokens)
    : layout(layout),
      features(make_column_per_token(layout.num_features(), max_tokens)),
      presences(make_column_per_token(layout.num_components(), max_tokens)),
      probs(make_column_per_token(layout.num_components(), max_tokens)),
      counts(make_column_per_token(layout.num_levels, max_tokens)),
      repeats(make_column_per_token(layout.num_levels, max_tokens)),
      kept_successors(make_column_per_token(layout.num_levels, max_tokens)),
      pruned(make_column_per_token(layout.num_levels, max_tokens)) {
  fill(presences[SOFTMAX_COMPONENT], max_tokens, 1);
}

// Each pruned occurrence is taken to be a successor that was seen once, as most were. So the
// features are nearly what they were before pruning.
void GateInputs::compute(i64 num_tokens) {
  for (i64 level = 0; level < layout.num_levels; ++level) {
    const i64 discounted = layout.discounted_component(level);
    const i64 uniform = layout.uniform_component(level);
    for (i64 i = 0; i < num_tokens; i += LANES) {
      const Floats count = load(counts[level] + i);
      const Floats num_repeats = load(repeats[level] + i);
      const Floats num_kept = load(kept_successors[level] + i);
      const Floats num_successors = num_kept + load(pruned[level] + i);

      // A context's total count is its successors plus its repeats.
      store(features[layout.total_feature(level)] + i,
            LOG_COUNT_SCALE * log(1 + num_successors + num_repeats));
      store(features[layout.successors_feature(level)] + i,
            LOG_COUNT_SCALE * log(1 + num_successors));
      store(features[layout.diversity_feature(level)] + i,
            num_successors / maximum(num_successors + num_repeats, 1));

      store(presences[discounted] + i, if_positive(num_repeats, broadcast(1)));
      store(presences[uniform] + i, num_kept / maximum(num_successors, 1));
      store(probs[discounted] + i, maximum(count - 1, 0) / maximum(num_repeats, 1));
      store(probs[uniform] + i, if_positive(count, 1 / maximum(num_kept, 1)));
    }
  }
}

GateParameters::GateParameters(const WeightReader& read_weight, GateLayout layout, i64 dim)
    : from_hidden(read_weight("gate.of_hidden.weight", GATE_WIDTH * dim)),
      from_counts(read_weight("gate.of_counts.weight", GATE_WIDTH * layout.num_features())),
      inner_biases(read_weight("gate.of_counts.bias", GATE_WIDTH)),
      output(read_weight("gate.output.weight", layout.num_components() * GATE_WIDTH)),
      output_biases(read_weight("gate.output.bias", layout.num_components())),
      sharpness(read_weight("gate.sharpness", 1)[0]),
      corrections(
          read_weight("gate.corrections", (layout.num_levels + 1) * layout.num_components())) {}

Gate::Workspace::Workspace(GateLayout layout)
    : inputs(layout, CHUNK_SIZE),
      learnt_logits(make_column_per_token(layout.num_components(), CHUNK_SIZE)),
      priors(make_column_per_token(layout.num_components(), CHUNK_SIZE)),
      inner(CHUNK_SIZE, GATE_WIDTH),
      token_logits(CHUNK_SIZE, layout.num_components()) {}

Gate::Gate(const GateParameters& parameters, GateLayout layout, i64 dim)
    : from_hidden(
          build_linear_layer(parameters.from_hidden, parameters.inner_biases, dim, GATE_WIDTH)),
      from_counts(
          build_linear_layer(parameters.from_counts, {}, layout.num_features(), GATE_WIDTH)),
      output(build_linear_layer(parameters.output, {}, GATE_WIDTH, layout.num_components(),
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

// The softmax's prior is always 0, and a discounted component's is 0 unless it is masked.
inline void Gate::compute_priors(i64 num_tokens, Workspace& workspace) const {
  const GateLayout layout = workspace.inputs.layout;
  const View presences = workspace.inputs.presences;
  const View priors = workspace.priors;
  const Floats masked = broadcast(MASKED_LOGIT);
  for (i64 level = 0; level < layout.num_levels; ++level) {
    const i64 discounted = layout.discounted_component(level);
    const i64 uniform = layout.uniform_component(level);
    for (i64 i = 0; i < num_tokens; i += LANES) {
      store(priors[discounted] + i, if_positive(load(presences[discounted] + i), Floats{}, masked));
      const Floats kept_fraction = load(presences[uniform] + i);
      store(priors[uniform] + i,
            if_positive(kept_fraction, sharpness * log(kept_fraction), masked));
    }
  }
}

void Gate::compute_logits(View hidden, const NgramMatch* matches, i64 num_tokens, bool use_int8,
                          Workspace& workspace) const {
  GateInputs& inputs = workspace.inputs;
  const GateLayout layout = inputs.layout;
  for (i64 token = 0; token < num_tokens; ++token) {
    const NgramMatch* row = matches + token * layout.num_levels;
    for (i64 level = 0; level < layout.num_levels; ++level) {
      inputs.set_match(token, level, row[level]);
    }
    const i64 num_known = count_known_contexts(row, layout.num_levels);
    copy(workspace.token_logits[token], output_addends[num_known], layout.num_components());
  }
  inputs.compute(num_tokens);
  compute_priors(num_tokens, workspace);

  from_hidden.apply(workspace.inner, hidden, num_tokens, use_int8);
  from_counts.accumulate(workspace.inner, inputs.features.transposed(), num_tokens);
  apply_relu(workspace.inner.data, num_tokens * GATE_WIDTH);
  output.accumulate(workspace.token_logits, workspace.inner, num_tokens);
  transpose(workspace.learnt_logits, workspace.token_logits, num_tokens, layout.num_components());
}

void Gate::mix(const Workspace& workspace, i64 num_tokens, float* log_probs,
               float* softmax_posteriors) {
  const i64 num_components = workspace.inputs.layout.num_components();
  for (i64 i = 0; i < num_tokens; i += LANES) {
    const auto logit = [&](i64 component) {
      return load(workspace.learnt_logits[component] + i) + load(workspace.priors[component] + i);
    };
    Floats max_logit = logit(SOFTMAX_COMPONENT);
    for (i64 component = 1; component < num_components; ++component) {
      max_logit = maximum(logit(component), max_logit);
    }
    // The mixture's probability is (the softmax's term + count_terms) / total_odds.
    Floats total_odds{};
    Floats count_terms{};
    for (i64 component = 0; component < num_components; ++component) {
      const Floats odds = exp(logit(component) - max_logit);
      total_odds += odds;
      count_terms += odds * load(workspace.inputs.probs[component] + i);
    }
    // The two terms are added in logarithms, since the softmax's may be too small for a float.
    const Floats log_softmax_term = logit(SOFTMAX_COMPONENT) - max_logit + load(log_probs + i);
    const Floats log_count_terms =
        if_positive(count_terms, log(count_terms), log_softmax_term + MASKED_LOGIT);
    const Floats log_scale = maximum(log_softmax_term, log_count_terms);
    const Floats scaled_softmax_term = exp(log_softmax_term - log_scale);
    const Floats scaled_sum = scaled_softmax_term + exp(log_count_terms - log_scale);
    store(log_probs + i, log_scale + log(scaled_sum / total_odds));
    store(softmax_posteriors + i, scaled_softmax_term / scaled_sum);
  }
}

}  // namespace NCE_ISA
