// The gate, which mixes the softmax with distributions made from n-gram counts. `Gate` in
// `lm/nn/gate.py` is its reference, and docs/mathematics.md defines it.
//
// Each length of context gives two *components* of the mixture. The *discounted* one is in
// proportion to each successor's count minus one, and the *uniform* one is even over the
// successors. A model may have two more components, from the history's own words
// (history_cache.h). All but the softmax are *observed* components, since they have only words that
// were seen. The gate weights are a softmax over the components' logits:
//
//   logits = output(relu(from_counts(features) + from_hidden(hidden vector))) + ln(presence)
//
// A component's *presence* is 0 if it has no words. Otherwise it is 1, unless pruning has taken
// some of them.
//
// The trainer and the scorer share `GateLayout` and `GateInputs`. They apply the three layers
// separately, since the trainer's weights change and the scorer's are constant and may be in int8.
#pragma once

#include "lm/history_cache.h"
#include "lm/network.h"
#include "ngrams/token_counts.h"

namespace NCE_ISA {

constexpr float MASKED_LOGIT = -1e4;  // for a component that has no words
constexpr i64 SOFTMAX_COMPONENT = 0;

// The order of the gate's features and components. `level` is a context's length minus one.
struct GateLayout {
  // A model without counts has an order of 0.
  GateLayout(i64 order, bool has_cache)
      : num_levels(max<i64>(order - 1, 0)), has_cache(has_cache && order > 0) {}

  i64 num_features() const { return 3 * num_levels + (has_cache ? 3 : 0); }
  i64 total_feature(i64 level) const { return level; }
  i64 successors_feature(i64 level) const { return num_levels + level; }
  i64 diversity_feature(i64 level) const { return 2 * num_levels + level; }
  i64 word_votes_feature() const { return 3 * num_levels; }
  i64 phrase_votes_feature() const { return 3 * num_levels + 1; }
  i64 longest_match_feature() const { return 3 * num_levels + 2; }

  i64 num_components() const { return 1 + 2 * num_levels + (has_cache ? 2 : 0); }
  i64 discounted_component(i64 level) const { return 1 + level; }
  i64 uniform_component(i64 level) const { return 1 + num_levels + level; }
  i64 cached_word_component() const { return 1 + 2 * num_levels; }
  i64 cached_phrase_component() const { return 2 + 2 * num_levels; }

  i64 num_levels;
  bool has_cache;
};

// All that the gate reads of some tokens, apart from their hidden vectors.
struct GateEvidence {
  GateEvidence(GateLayout layout, i64 max_tokens)
      : counts(layout.num_levels, max_tokens), cache(max_tokens) {}

  TokenCountBuffer counts;
  CacheEvidenceBuffer cache;  // It is read only if the gate has a cache.
};

// Turns some tokens' evidence into the gate's inputs.
//
// Its matrices have a column for each token, so that each lane of a vector is a token. Their rows
// are padded with zeros to whole blocks for `transpose`.
class GateInputs {
 public:
  GateInputs(GateLayout layout, i64 max_tokens);

  // Fills `features` and `presences`, which depend only on the tokens' contexts.
  void describe_contexts(const GateEvidence& evidence, i64 num_tokens);
  // Fills `probs`.
  void compute_probs(const GateEvidence& evidence, i64 num_tokens);

  GateLayout layout;
  Matrix features;  // [features, tokens]
  // [components, tokens]: a factor on each component's odds. It is 0 for a component with no words,
  // and otherwise 1, except that a uniform component has only the fraction that was not pruned.
  Matrix presences;
  // [components, tokens]: the token's probability under each component, but 0 for the softmax.
  Matrix probs;

 private:
  void describe_cache(CacheEvidence cache, i64 num_tokens);
};

// A trained gate's stored weights, in torch's layout.
struct GateParameters {
  GateParameters() = default;
  GateParameters(const WeightReader& read_weight, GateLayout layout, i64 dim, i64 gate_dim);

  i64 gate_dim = 0;  // ReLU units
  In<float> from_hidden;
  In<float> from_counts;
  In<float> inner_biases;
  In<float> output;
  In<float> output_biases;
  // These two are fitted to held-out text after training. The logits are multiplied by `sharpness`,
  // and shifted by the row of `corrections` for the number of contexts that the counts know.
  float sharpness = 1;
  In<float> corrections;  // [levels + 1, components], or empty for none
};

// A trained gate, laid out for scoring. It is only read, so threads share it.
class Gate {
 public:
  // One thread's buffers, for up to CHUNK_SIZE tokens.
  struct Workspace {
    explicit Workspace(const Gate& gate);

    GateInputs inputs;
    // Each token's number of contexts that had successors before pruning.
    AlignedFloats num_known_contexts;
    // These two are [components, tokens]. A component's whole logit is their sum.
    Matrix learnt_logits;
    Matrix priors;  // sharpness · ln(presence), or MASKED_LOGIT
    // These two have a row for each token.
    Matrix inner;
    Matrix token_logits;
  };

  Gate() = default;
  Gate(const GateParameters& parameters, GateLayout layout, i64 dim);

  // Fills the workspace, given `hidden`, which is [num_tokens, dim].
  void compute_logits(View hidden, const GateEvidence& evidence, i64 num_tokens, bool use_int8,
                      Workspace& workspace) const;

  // Does all the work that depends only on the tokens' histories, and writes `mixture_weights`,
  // which is [components, tokens]. Each component's row has its gate weight in the form that is
  // quickest to use:
  // - for the softmax, its logarithm;
  // - for a discounted component, the probability that it gives to each repeat of a successor;
  // - for a uniform component, the probability that it gives to each successor;
  // - for a component of the cache, the weight itself.
  void compute_weights(View hidden, const GateEvidence& evidence, i64 num_tokens, bool use_int8,
                       Workspace& workspace, View mixture_weights) const;

  // Replaces each token's log-probability under the softmax by that under the mixture, and writes
  // the fraction of it that came from the softmax. Of the evidence, it reads only what depends on
  // the tokens themselves.
  void mix(View mixture_weights, const GateEvidence& evidence, i64 num_tokens, float* log_probs,
           float* softmax_posteriors) const;

 private:
  void compute_priors(const TokenCounts& counts, i64 num_tokens, Workspace& workspace) const;

  GateLayout layout{0, false};
  i64 gate_dim = 0;
  LinearLayer from_hidden;  // It has the inner biases.
  LinearLayer from_counts;
  LinearLayer output;     // with the sharpness folded in
  Matrix output_addends;  // the biases and the corrections, by the number of known contexts
  float sharpness = 1;
};

struct MixtureProb {
  Floats log_prob;
  Floats softmax_posterior;
};

// Adds the two terms of a word's probability. The softmax's is a logarithm, since it may be too
// small for a float, and it stays one if the observed components have nothing to add.
inline MixtureProb add_terms(Floats log_softmax_term, Floats observed_term) {
  const Floats softmax_term = exp(log_softmax_term);
  const Floats prob = softmax_term + observed_term;
  return {if_positive(observed_term, log(prob), log_softmax_term), softmax_term / prob};
}

}  // namespace NCE_ISA
