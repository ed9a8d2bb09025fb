// The NCE losses and their gradients, for one example against its noise.
//
// The language model and the classifier both use it, so a "word" here may be a label.
// docs/mathematics.md defines the losses. With a word's score s(w), and k draws from the noise
// distribution q, they are written in terms of
//
//   Δ(w) = s(w) - ln(k · q(w)), where the logarithm is NCE's *correction* for the noise, and
//   Ẑ = exp s(target) + Σ exp Δ(n) over the draws n that are not the target, which estimates Z.
#pragma once

#include <cmath>

#include "simd/floats.h"

namespace NCE_ISA {

enum Objective : u8 { RANKING, BINARY, SAMPLED_SOFTMAX, NEGATIVE };

// Returns whether the loss classifies each word by itself. The word's logit is then Δ under BINARY,
// and s under NEGATIVE.
constexpr bool is_logistic(Objective objective) {
  return objective == BINARY || objective == NEGATIVE;
}

// An example's noise words, among which its target is at most once. The arrays are padded.
struct Noise {
  const float* counts;         // how often each was drawn, which may be weighted; 0 in the padding
  const float* delta_offsets;  // Δ(w) minus the product of w's vector with the hidden vector
  i64 size;                    // without the padding
  const float* corrections = nullptr;  // Only NEGATIVE needs them.
};

struct NceTarget {
  double score;
  double delta;
  i64 noise_index;  // its index among the noise words, or at least their number if it is not one
};

struct NceLoss {
  double loss;
  double target_prob;      // exp s(target) / Ẑ
  double target_gradient;  // of the loss, with respect to the target's score
  double noise_factor;     // It turns the terms from `compute_noise_terms` into gradients.
};

// Returns ln(exp first + factor · exp second), without overflow.
inline double log_add_exp(double first, double second, double factor) {
  if (first > second || factor == 0) {
    return first + std::log(1 + factor * std::exp(min(second - first, 0.0)));
  }
  return second + std::log(factor + std::exp(first - second));
}

// Sums over the noise words, each weighted by its count.
struct NoiseSums {
  float max_delta;
  double mass;     // Σ exp(Δ - max_delta)
  float softplus;  // Σ ln(1 + exp logit), for a logistic loss only
};

// Replaces each noise word's product with the hidden vector, in `row`, by its *term*: its gradient,
// up to a factor that all the noise words share. That is count · sigmoid(logit) for a logistic
// loss, and otherwise count · exp(Δ - max_delta).
inline NoiseSums compute_noise_terms(Objective objective, const Noise& noise, float* row) {
  const Floats negligible = broadcast(NEGLIGIBLE_SCORE);
  Floats maxima = negligible;
  for (i64 i = 0; i < noise.size; i += LANES) {
    const Floats deltas = if_positive(load(noise.counts + i),
                                      load(row + i) + load(noise.delta_offsets + i), negligible);
    store(row + i, deltas);
    maxima = maximum(deltas, maxima);
  }
  const float max_delta = reduce_max(maxima);

  Floats masses{};
  Floats softpluses{};
  for (i64 i = 0; i < noise.size; i += LANES) {
    const Floats deltas = load(row + i);
    const Floats counts = load(noise.counts + i);
    Floats terms = counts * exp(deltas - max_delta);
    masses += terms;
    if (is_logistic(objective)) {
      const Floats logits = objective == NEGATIVE ? deltas + load(noise.corrections + i) : deltas;
      // Both the softplus and the sigmoid are found from exp(-|logit|), which cannot overflow.
      const Floats exp_minus_abs = exp(if_positive(logits, -logits, logits));
      softpluses += counts * (maximum(logits, 0) + log(1 + exp_minus_abs));
      terms = counts * if_positive(logits, broadcast(1), exp_minus_abs) / (1 + exp_minus_abs);
    }
    store(row + i, terms);
  }
  return {max_delta, reduce_sum(masses), reduce_sum(softpluses)};
}

// Returns one example's loss, and its gradients with respect to the scores.
//
// On entry, `row` has each noise word's product with the hidden vector. On return it has their
// terms, which `noise_factor` turns into gradients. If the target was also drawn as noise, its term
// is zero, and `target_gradient` includes the gradient of those draws.
//
// Under RANKING and SAMPLED_SOFTMAX, the loss includes log_z_penalty · (ln Ẑ)². Under the other
// two, the penalty must be 0.
inline NceLoss compute_nce_loss(Objective objective, double log_z_penalty, const Noise& noise,
                                float* row, const NceTarget& target) {
  constexpr double MIN_LOG_PROB = -60;  // It keeps a mixture's probability above zero.
  constexpr double MAX_EXPONENT = 60;   // It keeps the noise factor within a float's range.
  const NoiseSums sums = compute_noise_terms(objective, noise, row);
  const double max_delta = sums.max_delta;

  // The draws that hit the target count in the NCE losses, but not in Ẑ.
  double hit_term = 0;
  double hit_mass = 0;
  if (target.noise_index < noise.size && noise.counts[target.noise_index] > 0) {
    hit_term = std::exchange(row[target.noise_index], 0.0F);
    hit_mass = is_logistic(objective)
                   ? noise.counts[target.noise_index] * std::exp(target.delta - max_delta)
                   : hit_term;
  }
  const double log_z = log_add_exp(target.score, max_delta, max(sums.mass - hit_mass, 0.0));

  NceLoss result{.loss = log_z_penalty * log_z * log_z,
                 .target_prob = std::exp(max(target.score - log_z, MIN_LOG_PROB)),
                 .target_gradient = -1,
                 .noise_factor = 0};
  double log_z_gradient = 2 * log_z_penalty * log_z;
  if (is_logistic(objective)) {
    // softplus(-logit(target)) + Σ softplus(logit(n))
    const double logit = objective == NEGATIVE ? target.score : target.delta;
    result.loss = log_add_exp(0, -logit, 1) + sums.softplus;
    result.noise_factor = 1;
    result.target_gradient = -1 / (1 + std::exp(logit));
  } else if (objective == RANKING) {
    // -Δ(target) + ln(exp Δ(target) + Σ exp Δ(n))
    const double log_total = log_add_exp(target.delta, max_delta, sums.mass);
    result.loss += log_total - target.delta;
    result.noise_factor = std::exp(max_delta - log_total);
    result.target_gradient = std::exp(target.delta - log_total) - 1;
  } else {
    // -s(target) + ln Ẑ. The first term's gradient is the -1 that `target_gradient` starts with.
    result.loss += log_z - target.score;
    log_z_gradient += 1;
  }

  // Pass the gradient of ln Ẑ on to the scores. The target also takes the gradient of the draws
  // that hit it. Those are not in Ẑ, so they use `noise_factor` before ln Ẑ has added to it.
  result.target_gradient += log_z_gradient * result.target_prob + result.noise_factor * hit_term;
  if (log_z_gradient != 0) {
    result.noise_factor += log_z_gradient * std::exp(min(max_delta - log_z, MAX_EXPONENT));
  }
  return result;
}

}  // namespace NCE_ISA
