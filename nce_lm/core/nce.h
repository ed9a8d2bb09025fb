// The losses of `nn/objectives.py`, for one token against noise that its batch shares.
#pragma once

#include <cmath>

#include "simd.h"

namespace NCE_ISA {

enum Objective : u8 { RANKING, BINARY, SAMPLED_SOFTMAX };

// The distinct noise words. Δ is a word's score less the logarithm of its expected draws.
struct Noise {
  const float* counts;  // of each one's draws, weighted; 0 in the padding
  const float* shifts;  // from a product with the hidden vector to Δ
  i64 size;
};

struct Contrast {
  double loss;
  double chance;     // of the target, under the estimated softmax
  double of_target;  // the loss's slope in the target's score
  double of_noise;   // and in each noise word's, for each unit of its term
};

// ln(exp first + factor · exp second)
inline double log_sum(double first, double second, double factor) {
  if (first > second || factor == 0)
    return first + std::log(1 + factor * std::exp(min(second - first, 0.0)));
  return second + std::log(factor + std::exp(first - second));
}

// Turns the noise's products into their `terms`. The target is that `column` of the noise if it was
// drawn too, and then its term goes over to it.
inline Contrast contrast(Objective objective, double log_z_penalty, const Noise& noise,
                         float* terms, double score, double delta, i64 column) {
  constexpr double LEAST_LOG_PROB = -60;  // so that a mixture is never zero
  const Floats nothing = splat(-1e30F);
  Floats peaks = nothing, masses{}, softplus{};
  for (i64 at = 0; at < noise.size; at += LANES) {
    const Floats deltas =
        if_positive(load(noise.counts + at), load(terms + at) + load(noise.shifts + at), nothing);
    store(terms + at, deltas), peaks = at_least(deltas, peaks);
  }
  const float peak = highest(peaks);
  for (i64 at = 0; at < noise.size; at += LANES) {
    const Floats deltas = load(terms + at), counts = load(noise.counts + at);
    Floats term = counts * exp(deltas - peak);
    masses += term;
    if (objective == BINARY) {
      const Floats small = exp(if_positive(deltas, -deltas, deltas));
      softplus += counts * (at_least(deltas, 0) + log(1 + small));
      term = counts * if_positive(deltas, splat(1), small) / (1 + small);
    }
    store(terms + at, term);
  }
  const double mass = sum(masses),
               own = column < noise.size ? std::exchange(terms[column], 0.0F) : 0;
  const double hit = objective == BINARY && column < noise.size
                         ? noise.counts[column] * std::exp(delta - peak)
                         : own;
  const double log_z = log_sum(score, peak, max(mass - hit, 0.0));
  Contrast result{log_z_penalty * log_z * log_z, std::exp(max(score - log_z, LEAST_LOG_PROB)), -1,
                  0};
  double of_log_z = 2 * log_z_penalty * log_z;
  if (objective == BINARY) {
    result.loss = log_sum(0, -delta, 1) + sum(softplus);
    result.of_noise = 1, result.of_target = -1 / (1 + std::exp(delta));
  } else if (objective == RANKING) {
    const double whole = log_sum(delta, peak, mass);
    result.loss += whole - delta;
    result.of_noise = std::exp(peak - whole), result.of_target = std::exp(delta - whole) - 1;
  } else {
    result.loss += log_z - score, of_log_z += 1;
  }
  result.of_target += of_log_z * result.chance + result.of_noise * own;  // a hit is not in Ẑ
  if (of_log_z != 0) result.of_noise += of_log_z * std::exp(min(peak - log_z, 60.0));
  return result;
}

}  // namespace NCE_ISA
